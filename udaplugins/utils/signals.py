"""Handling the signals with which a user, a scheduler or a closed terminal stops a run."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from signal import Signals
from typing import Any
from weakref import WeakSet

STOP_SIGNALS = [s for s in Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")]
_CAN_IDENTIFY_SENDER = hasattr(signal, "sigwaitinfo")  # Not on macOS or Windows
_workers: WeakSet[BaseProcess] = WeakSet()


class SignalExit(SystemExit):
    """Exits with 128 plus the signal number, as a shell reports it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequest:
    """Records the first stop signal. A second SIGINT raises `KeyboardInterrupt`."""

    signal: Signals | None = None
    _has_sigint = False

    def record_signal(self, number: Signals) -> None:
        if number == signal.SIGINT:
            if self._has_sigint:
                raise KeyboardInterrupt
            self._has_sigint = True
            # Logging is not reentrant, so it is unsafe in a signal handler.
            with suppress(OSError):  # Ctrl-C also ends the `tee` that reads the output.
                os.write(2, b"\nSaving after this step. Ctrl-C again quits without saving.\n")
        self.signal = self.signal or number


@contextmanager
def handle_stop_signals(callback: Callable[[Signals], None]) -> Iterator[None]:
    """Within this context, stop signals call `callback`. Outside the main thread, do nothing."""
    previous_handlers: dict[Signals, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
                continue  # Under nohup, the run should outlive its terminal.
            previous_handlers[number] = signal.signal(
                number, lambda received, _: callback(Signals(received))
            )
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def raise_signal_exit(number: Signals) -> None:
    raise SignalExit(number)


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Block stop signals in this thread. New workers and their threads inherit the signal mask."""
    if not _CAN_IDENTIFY_SENDER:
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def start_resource_tracker() -> None:
    """Start `multiprocessing`'s helper process so that it survives SIGUSR1 to the process group.

    Otherwise tqdm's lock or a spawned rank starts it, and its death ends in a traceback at exit.
    """
    if _CAN_IDENTIFY_SENDER:
        with _block_stop_signals():
            resource_tracker.ensure_running()


@contextmanager
def register_new_workers() -> Iterator[None]:
    """Processes started in this context have stop signals blocked, and are terminated at exit.

    Each must call `init_worker_signal_handlers`.
    """
    previous_children = set(multiprocessing.active_children())
    with _block_stop_signals():
        yield
        _workers.update(set(multiprocessing.active_children()) - previous_children)


@atexit.register  # Runs before the handler of `multiprocessing`, which was registered earlier.
def _terminate_workers() -> None:
    for worker in _workers & set(multiprocessing.active_children()):
        # One SIGTERM can be lost: the kernel drops it while another sender's is pending.
        while worker.is_alive():
            worker.terminate()
            worker.join(0.1)


def init_worker_signal_handlers(worker_id: int) -> None:
    """Make a loader worker ignore stop signals, except SIGTERM from its parent.

    Slurm and Ctrl-C signal every process, but the last step still needs its batch. SIGTERM cannot
    simply be ignored: at exit, the parent sends it to each worker and waits for the worker.
    """
    for number in STOP_SIGNALS:
        if number != signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()  # Under forkserver, os.getppid() is the server.
    if parent is None or not _CAN_IDENTIFY_SENDER:
        return

    def wait_for_termination() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait_for_termination, daemon=True).start()

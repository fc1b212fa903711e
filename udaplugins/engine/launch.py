"""Starting a run's processes, and joining them into one process group.

`elastic_launch` does not fit. Its TCP store listens on every interface, it kills ranks that are
still saving after a timeout, it forwards Ctrl-C a second time, and it logs failures as tracebacks.
"""

import atexit
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.config import CfgNode

from udaplugins.utils import (
    InputError,
    RetryableError,
    SignalExit,
    handle_stop_signals,
    start_resource_tracker,
)

# Long enough for rank 0 to count a large dataset's classes while the other ranks wait
_PROCESS_GROUP_TIMEOUT = timedelta(hours=1)
_EXIT_TIMEOUT_SECONDS = 20  # For the other ranks to exit after one has failed
_URL_VARIABLE = "UDAPLUGINS_DIST_URL"


def is_launched() -> bool:
    """Return whether `torchrun` or `launch_processes` started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def join_process_group(cfg: CfgNode) -> None:
    """Connect to the other ranks, with NCCL for CUDA tensors and gloo for everything else."""
    if dist.is_initialized() or not is_launched() or os.environ["WORLD_SIZE"] == "1":
        return
    local_rank, backend = int(os.environ.get("LOCAL_RANK", 0)), "gloo"
    check_device_count(cfg, local_rank + 1)
    if cfg.MODEL.DEVICE == "cuda":
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl"
    url, timeout = os.environ.get(_URL_VARIABLE, "env://"), _PROCESS_GROUP_TIMEOUT
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # The store and the backend connect to different addresses, so they need different hints.
    hint = (
        "Give every machine the address of machine 0 and a free port on it, with "
        "--dist-url tcp://HOST:PORT or with torchrun's --master-addr and --master-port."
    )
    try:
        store, _, _ = next(dist.rendezvous(url, rank, size, timeout=timeout))
        store.set_timeout(timeout)
        hint = (
            "The gloo backend, which runs on GPUs also need, listens at the host name's address. "
            "On each machine, set GLOO_SOCKET_IFNAME to a reachable interface, such as eth0."
        )
        dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    except (RuntimeError, ValueError) as error:
        error_class = RetryableError if isinstance(error, dist.DistError) else InputError
        message = f"Rank {rank} cannot join the process group at {url}: {error}\n{hint}"
        raise error_class(message) from error
    atexit.register(_close_process_group)


def _close_process_group() -> None:
    if (group := dist.group.WORLD) is not None:
        group.abort()  # Otherwise NCCL's shutdown waits for blocked ranks until the timeout.
        dist.destroy_process_group()


def check_device_count(cfg: CfgNode, count: int) -> None:
    if cfg.MODEL.DEVICE not in ("cpu", "cuda"):
        raise InputError(
            f"With several processes, MODEL.DEVICE must be cuda or cpu, not {cfg.MODEL.DEVICE}. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if cfg.MODEL.DEVICE == "cuda" and count > (gpu_count := torch.cuda.device_count()):
        raise InputError(f"Found {gpu_count} GPUs for {count} processes. Start one for each GPU.")


def launch_processes(
    main: Callable[[], object], count: int, machine_count: int, machine_rank: int, url: str | None
) -> None:
    """Run `main`, which must be picklable, in `count` processes on this machine."""
    start_resource_tracker()  # The ranks inherit it.
    thread_count = os.environ.get("OMP_NUM_THREADS") or max(torch.get_num_threads() // count, 1)
    with tempfile.TemporaryDirectory() as directory:
        environment = {
            _URL_VARIABLE: url or Path(directory, "rendezvous").as_uri(),
            "WORLD_SIZE": str(count * machine_count),
            "LOCAL_WORLD_SIZE": str(count),
            "OMP_NUM_THREADS": str(thread_count),
        }
        if machine_count == 1:  # gloo has no authentication, so bind it to the loopback interface.
            environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
        arguments = main, environment, machine_rank * count
        _wait_for_ranks(mp.start_processes(_run_rank, arguments, count, join=False).processes)


def _run_rank(
    local_rank: int, main: Callable[[], object], environment: dict[str, str], first_rank: int
) -> None:
    os.environ.update(environment, RANK=str(first_rank + local_rank), LOCAL_RANK=str(local_rank))
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    try:
        main()
    except Exception:  # torch's wrapper would write the traceback to a file.
        sys.exit(traceback.format_exc())


def _wait_for_ranks(processes: Sequence[BaseProcess]) -> None:
    """Forward stop signals. If a rank fails, exit with the code of the root cause."""
    received: list[signal.Signals] = []

    def forward_signal(number: signal.Signals) -> None:
        received.append(number)
        for process in processes:
            if process.pid and process.is_alive():
                # A terminal sends SIGINT to the ranks too, and a second one quits without saving.
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGTERM if number == signal.SIGINT else number)

    with handle_stop_signals(forward_signal):
        # Polled, because a killed rank's loader workers keep its sentinel open.
        deadline = float("inf")
        while any(x.is_alive() for x in processes) and time.monotonic() < deadline:
            if any(x.exitcode for x in processes):
                deadline = min(deadline, time.monotonic() + _EXIT_TIMEOUT_SECONDS)
            time.sleep(0.1)
        exit_codes = [x.exitcode for x in processes if x.exitcode]
        for process in processes:
            process.kill()
    # A rank that only lost its peer exits with RetryableError's code, or NCCL aborts it.
    code = min(exit_codes, key=lambda x: (x == RetryableError.exit_code, x < 0), default=0)
    if received and not 0 <= code <= 128:
        raise SignalExit(received[0])
    if code < 0:
        raise RetryableError(
            f"A rank was killed by signal {-code} ({signal.strsignal(-code)}), as happens when "
            "memory runs out. Add --resume to continue from the last checkpoint."
        )
    if code:
        sys.exit(code)

import multiprocessing
import os
import signal
import time

import pytest

from udaplugins.data.loaders import Loader
from udaplugins.engine.output_directory import lock_output_directory
from udaplugins.utils import RetryableError


class WorkerPids:
    def __getitem__(self, index):
        return os.getpid()


def run_loader_with_lock(directory, connection):
    with lock_output_directory(directory):
        batches = iter(Loader(WorkerPids(), range(9), 1, 1))
        connection.send(*next(batches))
        time.sleep(600)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_lock_is_released_when_loader_worker_outlives_killed_run(tmp_path):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_loader_with_lock, args=[tmp_path, sender])
    process.start()
    sender.close()
    worker_pid = receiver.recv()
    try:
        assert worker_pid != process.pid
        os.kill(worker_pid, signal.SIGSTOP)  # Otherwise it exits within seconds of its parent.
        with pytest.raises(RetryableError, match="Another run"), lock_output_directory(tmp_path):
            pass
        process.kill()
        process.join()
        with lock_output_directory(tmp_path):
            os.kill(worker_pid, 0)  # Raises if the worker is gone.
    finally:
        process.kill()
        os.kill(worker_pid, signal.SIGKILL)

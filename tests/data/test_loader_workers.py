"""How many worker processes a loader starts, and how it starts them."""

import multiprocessing
import os
import signal
import threading
import warnings

import pytest
import torch
from torch.utils.data import get_worker_info

from udaplugins.data.loaders import Loader


def create_loader(get_sample, worker_count):
    class Samples:  # A local class cannot be pickled.
        def __getitem__(self, index):
            return {"value": get_sample()}

    return Loader(Samples(), range(1), 1, worker_count)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("cpu_count", "local_rank_count", "expected"), [(8, 1, 3), (4, 2, 2), (2, 4, 1)]
)
def test_loader_limits_workers_to_cpus_per_rank(monkeypatch, cpu_count, local_rank_count, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # As under torchrun
    monkeypatch.setattr(os, "process_cpu_count", lambda: cpu_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_rank_count))
    loader = create_loader(lambda: get_worker_info().num_workers, 3)
    assert list(loader) == [[{"value": expected}]]


def test_loader_forks_without_warning_and_restores_process_state():
    def get_process_state():
        return multiprocessing.get_start_method(), signal.pthread_sigmask(signal.SIG_BLOCK, [])

    expected_state = get_process_state()
    timer = threading.Timer(300, print)  # Python warns only if there is a second thread.
    timer.start()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            batches = list(create_loader(os.getppid, 1))
    finally:
        timer.cancel()
    assert batches == [[{"value": os.getpid()}]]
    assert [warning for warning in caught if "fork" in str(warning.message)] == []
    assert get_process_state() == expected_state

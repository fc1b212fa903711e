"""Batches of samples, read ahead by worker processes. Each rank gets its own shard."""

import itertools
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from torch.utils.data import DataLoader

from udaplugins.data.dataset import Dataset, LabeledDataset
from udaplugins.data.run_datasets import RunDatasets
from udaplugins.data.streams import LabeledStream, TargetStream
from udaplugins.distributed import get_shard
from udaplugins.structures import Batch
from udaplugins.utils import InputError, init_worker_signal_handlers, register_new_workers

# Under Python's default, forkserver, a worker imports torch and the user's script again, and needs
# a picklable dataset. Forking after CUDA's initialization is safe, since workers never use CUDA.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@contextmanager
def set_worker_start_method() -> Iterator[None]:
    """Within this context, `multiprocessing` starts processes with `_START_METHOD`."""
    previous_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(_START_METHOD, force=True)
    try:
        with warnings.catch_warnings():
            # Any process that uses torch has threads. Workers use none of their locks.
            warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
            yield
    finally:
        multiprocessing.set_start_method(previous_method, force=True)


def build_train_loader(
    cfg: CfgNode, start_iter: int = 0, datasets: RunDatasets | None = None
) -> Loader:
    """Return infinite labeled batches, from that of step `start_iter`.

    Without `datasets`, it opens `DATASETS.TRAIN` and `DATASETS.TARGET_LABELED`. `cfg` needs its
    classes: see `resolve_classes`.
    """
    stream = LabeledStream(cfg, datasets or RunDatasets.from_config(cfg, ["sources"]))
    return _build_infinite_loader(stream, cfg, start_iter)


def build_target_loader(
    cfg: CfgNode, start_iter: int = 0, datasets: Sequence[Dataset] | None = None
) -> Loader:
    """As `build_train_loader`, for the unlabeled `DATASETS.TARGET`."""
    return _build_infinite_loader(TargetStream(cfg, datasets), cfg, start_iter)


def build_test_loader(cfg: CfgNode, dataset: LabeledDataset) -> Loader:
    """Return batches of one unresized (H, W, 3) `image`, with `name`, `image_id` and `label`."""
    indices = get_shard(len(dataset.records))
    return Loader(_TestSamples(dataset), indices, 1, cfg.DATALOADER.NUM_WORKERS)


def _build_infinite_loader(stream: Any, cfg: CfgNode, start_iter: int) -> Loader:
    size = cfg.SOLVER.IMS_PER_BATCH
    offsets = get_shard(size)
    positions = (step * size + i for step in itertools.count(start_iter) for i in offsets)
    return Loader(stream, positions, len(offsets), cfg.DATALOADER.NUM_WORKERS)


@dataclass(frozen=True)
class _TestSamples:
    dataset: LabeledDataset

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = self.dataset.records[index]
        image, label = self.dataset.read(record)
        tensor = torch.tensor(image)  # Leaves the worker through shared memory, without pickling
        return {"image": tensor, "name": record["name"], "image_id": index, "label": label}


@dataclass(frozen=True)
class _ErrorCapturingDataset(torch.utils.data.Dataset):
    """Returns an `InputError`. If a worker raised it, its message would include a traceback."""

    samples: Any

    def __getitem__(self, position: int) -> Any:
        try:
            return self.samples[position]
        except InputError as error:
            return error


class Loader:
    """Yields lists of `samples[position]`."""

    def __init__(
        self, samples: Any, positions: Iterable[int], batch_size: int, num_workers: int
    ) -> None:
        cpus_per_rank = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._loader = DataLoader(
            _ErrorCapturingDataset(samples),
            batch_size,
            sampler=positions,
            num_workers=min(num_workers, max(cpus_per_rank, 1)),
            collate_fn=list,
            worker_init_fn=init_worker_signal_handlers,
            generator=torch.Generator(),  # Otherwise iterating advances the global generator.
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        # Starts the workers now. If forked during a step, they would retain its activations.
        with set_worker_start_method(), register_new_workers():
            return map(_raise_errors, self._loader)


def _raise_errors(batch: Batch) -> Batch:
    for sample in batch:
        if isinstance(sample, InputError):
            raise sample
    return batch

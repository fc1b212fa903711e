"""Each step's losses, kept on the device until they are logged or a checkpoint is due."""

import math
from typing import NamedTuple

import torch
from detectron2.utils.events import EventStorage
from torch import Tensor

from udaplugins.distributed import gather_objects
from udaplugins.utils import DivergenceError


class StepRecord[Value](NamedTuple):
    iteration: int
    file_names: list[str]
    losses: dict[str, Value]
    scalars: dict[str, Value]  # Logged, but not part of the total loss
    gradient_norm: Value | None  # None under loss scaling, which expects overflows


def create_divergence_error(iteration: int, cause: str, file_names: list[str]) -> DivergenceError:
    return DivergenceError(
        f"Training diverged at step {iteration}: {cause} became infinite or NaN, on "
        f"{', '.join(file_names)}. Lower SOLVER.BASE_LR, or set MODEL.PRECISION fp32."
    )


def check_records(records: list[StepRecord[Tensor]]) -> None:
    """Raise for this rank's first step that diverged, without running a collective."""
    for record in _to_floats(records):
        _check_step([record])


def log_records(records: list[StepRecord[Tensor]], storage: EventStorage) -> None:
    """Check each step, and log its mean over the ranks. Every rank must call this."""
    current_iteration = storage.iter
    for by_rank in zip(*gather_objects(_to_floats(records)), strict=True):
        _check_step(list(by_rank))
        losses = _average_values([record.losses for record in by_rank])
        scalars = _average_values([record.scalars for record in by_rank])
        storage.iter = by_rank[0].iteration
        storage.put_scalars(total_loss=sum(losses.values()), **losses, **scalars)
    storage.iter = current_iteration


def _to_floats(records: list[StepRecord[Tensor]]) -> list[StepRecord[float]]:
    """Read all tensors in one transfer, since each transfer makes the host wait for the GPU."""
    groups = ((*x.losses.values(), *x.scalars.values(), x.gradient_norm) for x in records)
    tensors = [tensor.float() for group in groups for tensor in group if tensor is not None]
    values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [
        StepRecord(
            record.iteration,
            record.file_names,
            {name: next(values) for name in record.losses},
            {name: next(values) for name in record.scalars},
            None if record.gradient_norm is None else next(values),
        )
        for record in records
    ]


def _check_step(by_rank: list[StepRecord[float]]) -> None:
    for record in by_rank:
        if names := [name for name, loss in record.losses.items() if not math.isfinite(loss)]:
            raise create_divergence_error(record.iteration, ", ".join(names), record.file_names)
    if not all(math.isfinite(record.gradient_norm or 0) for record in by_rank):
        file_names = [name for record in by_rank for name in record.file_names]
        raise create_divergence_error(by_rank[0].iteration, "the gradient", file_names)


def _average_values(by_rank: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(x.get(name, 0) for x in by_rank) / len(by_rank) for name in by_rank[0]}

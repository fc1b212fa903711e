"""Collectives between the ranks of a run. With one process, they return at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.utils.comm import get_rank, get_world_size, is_main_process
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from udaplugins.utils import RetryableError


@contextmanager
def _translate_collective_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RetryableError(
            f"Rank {get_rank()} lost its connection to another rank. See that rank's output for "
            f"the cause, then restart all with --resume. ({str(error).splitlines()[0]})"
        ) from error


def gather_objects[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order. It also acts as a barrier."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    with _translate_collective_errors():
        dist.all_gather_object(values, value)
    return values


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Run `function` on rank 0 only, and return its result on every rank."""
    if get_world_size() == 1:
        return function()
    result: list[Any] = [function() if is_main_process() else None]
    with _translate_collective_errors():
        dist.broadcast_object_list(result, 0)
    return result[0]


def get_shard(count: int) -> range:
    """Return this rank's contiguous shard of `range(count)`. Shards are in rank order."""
    rank, size = get_rank(), get_world_size()
    return range(count * rank // size, count * (rank + 1) // size)


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the ranks, in one all-reduce. Integers are rounded."""
    if get_world_size() == 1:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    with _translate_collective_errors():
        dist.all_reduce(flat)
    parts = flat.div_(get_world_size()).split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_((part if tensor.is_floating_point() else part.round()).view(tensor.shape))


def average_gradients(model: nn.Module) -> None:
    """Average the gradients, and the buffers of each BatchNorm that is not synchronized."""
    if get_world_size() == 1:
        return
    tensors = []
    for parameter in model.parameters():
        if parameter.requires_grad:
            if parameter.grad is None:  # As in the mask head, if this rank's crops have no instance
                parameter.grad = torch.zeros_like(parameter)
            tensors.append(parameter.grad)
    for norm in model.modules():
        if _is_local_batch_norm(norm) and norm.training:
            tensors += norm.buffers()
    average(tensors)


def _is_local_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm)


def broadcast_state(model: nn.Module) -> None:
    """Broadcast the state dict from rank 0. One seed can give different values on other CPUs."""
    for tensor in model.state_dict().values() if get_world_size() > 1 else ():
        received = tensor.contiguous()
        with _translate_collective_errors():
            dist.broadcast(received, 0)
        tensor.copy_(received)


def convert_batch_norms(model: nn.Module, per_instance_modules: Sequence[nn.Module]) -> None:
    """Synchronize a segmenter's dense BatchNorm layers across GPUs, and make all others local.

    SyncBatchNorm runs a collective in each forward and backward pass, so all ranks must call it
    equally often. That is not guaranteed for a layer on RoIs, of which a rank may have none.
    Such a layer becomes local even if the config asks for SyncBN. State dict keys are unchanged.
    """
    can_synchronize = _can_synchronize(model)
    local_layers = set(nn.ModuleList(per_instance_modules).modules())
    for name, norm in list(model.named_modules(remove_duplicate=False)):
        if can_synchronize and norm not in local_layers:
            if _is_local_batch_norm(norm):
                # Unlike torch's conversion, timm's keeps the activation of its BatchNormAct2d.
                model.set_submodule(name, convert_sync_batchnorm(norm))
        elif type(norm) in (nn.SyncBatchNorm, NaiveSyncBatchNorm):
            model.set_submodule(name, _LocalBatchNorm(norm))


def _can_synchronize(model: nn.Module) -> bool:
    return get_world_size() > 1 and next(model.parameters()).device.type == "cuda"


class _LocalBatchNorm(nn.BatchNorm2d):
    """Shares the tensors of a synchronized BatchNorm, and runs no collective."""

    def __init__(self, norm: Any) -> None:
        super().__init__(
            norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats
        )
        for name, tensor in norm.state_dict(keep_vars=True).items():
            setattr(self, name, tensor)
        self.train(norm.training)

    def _check_input_dim(self, input: Tensor) -> None:
        """Accept any number of dimensions, as SyncBatchNorm does."""

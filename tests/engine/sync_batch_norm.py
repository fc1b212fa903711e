"""A CPU implementation of SyncBatchNorm, whose own forward pass accepts only GPU tensors."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from udaplugins import distributed


def sum_over_ranks(tensor, tag):
    """Fails if another rank is in a different collective, where NCCL would hang."""
    messages = distributed.gather_objects((tag, tensor.detach().numpy()))
    assert all(message[0] == tag for message in messages), f"Mismatched collectives: {messages}"
    return sum(torch.from_numpy(values) for _, values in messages)


class AllReduce(torch.autograd.Function):
    """Runs one collective in each direction, as SyncBatchNorm does."""

    @staticmethod
    def forward(ctx, tensor, layer_state):
        ctx.layer_state = layer_state
        return sum_over_ranks(tensor, ("forward", layer_state))

    @staticmethod
    def backward(ctx, gradient):
        return sum_over_ranks(gradient, ("backward", ctx.layer_state)), None


def forward_synchronized(norm, maps):
    if not (norm.training and dist.is_initialized()):
        statistics = norm.running_mean, norm.running_var
        return F.batch_norm(maps, *statistics, norm.weight, norm.bias, norm.training, eps=norm.eps)
    values = maps.transpose(0, 1).flatten(1)
    moments = torch.stack([torch.ones_like(values), values, values.square()]).sum(dim=2)
    layer_state = norm.num_features, int(norm.num_batches_tracked.add_(1))
    count, total, square_total = AllReduce.apply(moments, layer_state)
    mean = total / count
    variance = (square_total / count - mean.square()).clamp(min=0)
    norm.running_mean.lerp_(mean.detach(), norm.momentum)
    norm.running_var.lerp_(variance.detach(), norm.momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return maps * scale[:, None, None] + (norm.bias - mean * scale)[:, None, None]


@contextmanager
def simulate_gpu_batch_norms():
    """Within this context, `convert_batch_norms` acts as on several GPUs."""
    with (
        mock.patch.object(distributed, "_can_synchronize", return_value=True),
        mock.patch.object(nn.SyncBatchNorm, "forward", forward_synchronized),
    ):
        yield

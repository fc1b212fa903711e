"""Layers that are rearranged where PyTorch's CPU kernels are slow. Results are unchanged."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.layers import ROIAlign
from torch import Tensor, nn

from udaplugins.modeling.layers import cast_for_autocast

_MAX_SCORE_COUNT = 2**22  # Attention scores per chunk, so that they fit in the CPU cache


def is_eager_cpu(x: Tensor) -> bool:
    """False during export, since the graph will run on another runtime's kernels."""
    return x.is_cpu and not torch.compiler.is_exporting()


class PixelLinear(nn.Linear):
    """In fp32 on a CPU, it runs as a 1x1 convolution of its (N, H, W, C) input.

    That uses oneDNN, which on AMD processors is twice as fast as MKL's matrix product.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not is_eager_cpu(x) or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        weight = self.weight[:, None, None].permute(0, 3, 1, 2)
        return F.conv2d(x.permute(0, 3, 1, 2), weight, self.bias).permute(0, 2, 3, 1)


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend over (N, tokens, heads, width) tensors, to a result of the query's shape.

    Without AMX, the fused CPU kernel does not use bf16 instructions. Plain matrix products do,
    which makes them three times as fast.
    """
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if not query.is_cpu or query.dtype != torch.bfloat16 or torch.cpu._is_amx_tile_supported():
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
    batch, heads, keys, width = key.shape
    key, value = (key * width**-0.5).mT.contiguous(), value.contiguous()
    chunks = query.split(max(_MAX_SCORE_COUNT // (batch * heads * keys), 64), dim=2)
    return torch.cat([((q @ key).softmax(dim=-1) @ value).transpose(1, 2) for q in chunks], dim=1)


class DilatedDepthwiseConv(nn.Conv2d):
    """A 3x3 depthwise convolution with dilation d, no bias, that keeps the size.

    CPU kernels for it can be a hundred times slower than undilated ones. There it runs as an
    undilated convolution over the d x d interleaved sub-grids, which is the same sum.
    """

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__(
            channels, channels, 3, padding=dilation, dilation=dilation, groups=channels, bias=False
        )

    def forward(self, x: Tensor) -> Tensor:
        if not is_eager_cpu(x):
            return super().forward(x)
        x, weight = cast_for_autocast(x), cast_for_autocast(self.weight)
        return _DilatedConvFunction.apply(x, weight, self.dilation[0])


def _fold_rows(maps: Tensor, first_row: int, d: int) -> Tensor:
    """Take every d-th row of (N, C, H, W), with each d neighbors in it as one pixel of d * C."""
    rows = maps.permute(0, 2, 3, 1)[:, first_row::d]
    rows = F.pad(rows, (0, 0, 0, -rows.shape[2] % d)).contiguous()
    return rows.view(*rows.shape[:2], -1, d * rows.shape[3]).permute(0, 3, 1, 2)


def _unfold_rows(maps: Tensor, folded: Tensor, first_row: int, d: int) -> None:
    rows = folded.permute(0, 2, 3, 1).reshape(len(maps), folded.shape[2], -1, maps.shape[1])
    maps.permute(0, 2, 3, 1)[:, first_row::d] = rows[:, :, : maps.shape[3]]


class _DilatedConvFunction(torch.autograd.Function):
    """Processes every d-th row at a time, to fit in the CPU cache, and saves only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, d: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.d = d
        output = torch.empty_like(x, memory_format=torch.channels_last)
        weights = weight.repeat(d, 1, 1, 1)
        for row in range(min(d, x.shape[2])):
            folded = F.conv2d(_fold_rows(x, row, d), weights, padding=1, groups=len(weights))
            _unfold_rows(output, folded, row, d)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), d = ctx.saved_tensors, ctx.d
        grad_x = torch.empty_like(x, memory_format=torch.channels_last)
        weights, weight_grads = weight.repeat(d, 1, 1, 1), []
        geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], len(weights)  # Only a padding of 1
        for row in range(min(d, x.shape[2])):
            folded, weight_grad, _ = torch.ops.aten.convolution_backward(
                _fold_rows(grad, row, d),
                _fold_rows(x, row, d),
                weights,
                None,
                *geometry,
                [True, True, False],
            )
            _unfold_rows(grad_x, folded, row, d)
            weight_grads.append(weight_grad.unflatten(0, (d, -1)))
        return grad_x, torch.cat(weight_grads).sum(dim=0), None


class SeparableROIAlign(ROIAlign):
    """Aligned RoIAlign. On a CPU, one `embedding_bag` sums the weighted cells of all bins.

    torchvision's CPU kernel visits every sample once for each channel, on one thread.
    """

    def __init__(self, source: ROIAlign) -> None:
        super().__init__(source.output_size, source.spatial_scale, source.sampling_ratio, True)

    def forward(self, maps: Tensor, rois: Tensor) -> Tensor:
        """Pool fp32 (N, C, H, W) maps in (R, 5) boxes, with the image index first."""
        if not is_eager_cpu(maps) or len(rois) == 0:
            return super().forward(maps, rois)
        x0, y0, x1, y1 = (rois[:, 1:] * self.spatial_scale - 0.5).unbind(1)
        (bins_y, bins_x), (height, width) = self.output_size, maps.shape[2:]
        rows = _compute_bin_taps(y0, y1, bins_y, height, self.sampling_ratio)
        columns = _compute_bin_taps(x0, x1, bins_x, width, self.sampling_ratio)
        row_starts = (rois[:, 0].long()[:, None, None] * height + rows.cells) * width
        # Boxes are grouped by their tap counts, so that one long box does not enlarge all bags.
        keys, order = (rows.counts * (width + 2) + columns.counts).sort(stable=True)
        cells, weights = [], []
        for group in order.split(keys.unique_consecutive(return_counts=True)[1].tolist()):
            vertical = group, slice(None), None, slice(int(rows.counts[group[0]])), None
            horizontal = group, None, slice(None), None, slice(int(columns.counts[group[0]]))
            cells.append((row_starts[vertical] + columns.cells[horizontal]).flatten())
            weights.append((rows.weights[vertical] * columns.weights[horizontal]).flatten())
        bag_sizes = (rows.counts * columns.counts)[order].repeat_interleave(bins_y * bins_x)
        pooled = F.embedding_bag(
            torch.cat(cells),
            maps.permute(0, 2, 3, 1).contiguous().flatten(0, 2),
            bag_sizes.cumsum(0) - bag_sizes,
            mode="sum",
            per_sample_weights=torch.cat(weights),
        )
        pooled = pooled.view(len(rois), bins_y, bins_x, -1).index_select(0, order.argsort())
        return pooled.permute(0, 3, 1, 2)


class _BinTaps(NamedTuple):
    """Along one axis, the consecutive cells that each bin of R boxes averages."""

    cells: Tensor  # (R, bins, taps)
    weights: Tensor  # The same shape
    counts: Tensor  # (R,): the taps that a box needs. Later ones have the weight 0.


def _compute_bin_taps(
    start: Tensor, end: Tensor, bins: int, length: int, sampling_ratio: int
) -> _BinTaps:
    bin_size = ((end - start) / bins)[:, None, None]
    samples = bin_size.ceil() if sampling_ratio <= 0 else torch.full_like(bin_size, sampling_ratio)
    steps = torch.arange(max(int(samples.max()), 1))
    spacing = bin_size / samples.clamp(min=1)
    bin_starts = start[:, None, None] + torch.arange(bins)[:, None] * bin_size
    positions = bin_starts + (steps + 0.5) * spacing
    is_valid = (steps < samples) & (positions >= -1) & (positions <= length)
    sample_weight = is_valid / samples.clamp(min=1)

    positions = positions.clamp(0, length - 1)
    fraction, first = positions.frac(), positions[..., :1].long()
    taps = (positions.long() - first).clamp(min=0) * is_valid
    counts = taps.amax(dim=(1, 2)) + 2
    weights = sample_weight.new_zeros(len(start), bins, int(counts.max()))
    weights.scatter_add_(2, taps, sample_weight * (1 - fraction))
    weights.scatter_add_(2, taps + 1, sample_weight * fraction)
    cells = (first + torch.arange(weights.shape[2])).clamp(max=length - 1)
    return _BinTaps(cells, weights, counts)

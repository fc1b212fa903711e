"""Wide 3x3 convolutions in fp32 on a CPU, with a quarter of the multiplications.

This is F(4x4, 3x3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
Each 6x6 input tile and each kernel is transformed to 36 values, whose products give a 4x4 tile.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from udaplugins.modeling.kernels.cpu_layers import is_eager_cpu

_OUTPUT_SIDE, _INPUT_SIDE = 4, 6
_POINTS = (0, 1, -1, 0.5, -2)  # Interpolation points. The sixth is infinity.
# With fewer channels or pixels, the gain is small.
_MIN_CHANNELS = 128
_MIN_PIXEL_COUNT = 2048
_TILES_PER_CHUNK = 256


@cache
@torch.inference_mode(False)
def _get_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return the (36, 36) input, (36, 9) kernel and (16, 36) output transforms of flat tiles."""

    def evaluate_polynomials(length: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, length, increasing=True), np.eye(length)[-1]])

    inputs, kernels, outputs = map(evaluate_polynomials, (_INPUT_SIDE, 3, _OUTPUT_SIDE))
    matrices = np.linalg.inv(inputs).T, kernels, outputs.T
    first, second, third = (torch.tensor(np.kron(x, x), dtype=torch.float32) for x in matrices)
    return first, second, third


def _iterate_chunks(maps: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield the images and rows of (N, H, W, C) maps to process together, to bound the memory."""
    count, height, width = maps.shape[:3]
    row_count = _OUTPUT_SIDE * max(_TILES_PER_CHUNK * _OUTPUT_SIDE // width, 1)
    image_count = max(row_count // height, 1)
    for image in range(0, count, image_count):
        for row in range(0, height, row_count):
            yield slice(image, image + image_count), slice(row, min(row + row_count, height))


def _transform_tiles(maps: Tensor, rows: slice, margin: int, transform: Tensor) -> Tensor:
    """Return (36, tiles, C) for `rows` of (N, H, W, C) maps. Tiles overlap by `margin`."""
    top, bottom = rows.start - margin, rows.stop + -rows.stop % _OUTPUT_SIDE + margin
    columns = margin, -maps.shape[2] % _OUTPUT_SIDE + margin
    padding = 0, 0, *columns, max(-top, 0), max(bottom - maps.shape[1], 0)
    padded, side = F.pad(maps[:, max(top, 0) : bottom], padding), _OUTPUT_SIDE + 2 * margin
    tiles = padded.unfold(1, side, _OUTPUT_SIDE).unfold(2, side, _OUTPUT_SIDE)
    tiles = tiles.permute(4, 5, 0, 1, 2, 3).reshape(side * side, -1)
    return (transform @ tiles).unflatten(1, (-1, maps.shape[3]))


def _convolve_maps(maps: Tensor, weight: Tensor) -> Tensor:
    """(N, H, W, C) maps and (3, 3, C, O) kernels -> (N, H, W, O)."""
    to_input, to_kernel, to_output = _get_transforms()
    kernels = (to_kernel @ weight.reshape(9, -1)).unflatten(1, weight.shape[2:])
    output = maps.new_empty(*maps.shape[:3], weight.shape[3])
    for images, rows in _iterate_chunks(maps):
        products = _transform_tiles(maps[images], rows, 1, to_input) @ kernels
        count, height, width, channels = output[images, rows].shape
        shape = _OUTPUT_SIDE, _OUTPUT_SIDE, count, -(-height // _OUTPUT_SIDE), -1, channels
        tiles = (to_output @ products.flatten(1)).view(shape).permute(2, 3, 0, 4, 1, 5)
        output[images, rows] = tiles.flatten(3, 4).flatten(1, 2)[:, :height, :width]
    return output


def _compute_weight_gradient(maps: Tensor, gradient: Tensor) -> Tensor:
    """(N, H, W, C) inputs and their (N, H, W, O) output gradient -> (3, 3, C, O)."""
    to_input, to_kernel, to_output = _get_transforms()
    total = maps.new_zeros(len(to_input), maps.shape[3], gradient.shape[3])
    for images, rows in _iterate_chunks(maps):
        inputs = _transform_tiles(maps[images], rows, 1, to_input)
        total.baddbmm_(inputs.mT, _transform_tiles(gradient[images], rows, 0, to_output.T))
    return (to_kernel.T @ total.flatten(1)).view(3, 3, *total.shape[1:])


class _WinogradFunction(torch.autograd.Function):
    """Saves only its inputs. The transformed tiles are 2.25 times as large."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight)
        return _convolve_maps(maps, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (maps, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        needs_maps, needs_weight = ctx.needs_input_grad
        return (
            _convolve_maps(gradient, weight.flip(0, 1).mT) if needs_maps else None,
            _compute_weight_gradient(maps, gradient) if needs_weight else None,
        )


class _WinogradConv2d(Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if (
            not is_eager_cpu(x)
            or x.dtype != torch.float32  # In bf16, the transforms would amplify the rounding.
            or torch.is_autocast_enabled("cpu")
            or x.numel() < _MIN_PIXEL_COUNT * self.in_channels
        ):
            return super().forward(x)
        maps, weight = x.permute(0, 2, 3, 1).contiguous(), self.weight.permute(2, 3, 1, 0)
        x = _WinogradFunction.apply(maps, weight)
        x = (x if self.bias is None else x.add_(self.bias)).permute(0, 3, 1, 2)
        for layer in filter(None, (self.norm, self.activation)):
            x = layer(x)
        return x


def enable_winograd(module: nn.Module) -> None:
    """Change the class of each wide, plain 3x3 `Conv2d` of Detectron2. Its parameters stay."""
    for conv in module.modules():
        if type(conv) is Conv2d and min(conv.get_parameter("weight").shape[:2]) >= _MIN_CHANNELS:
            geometry = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups
            if geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1):
                conv.__class__ = _WinogradConv2d

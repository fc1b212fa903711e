"""Image sizes, which are symbolic during `torch.export`, and mapping outputs back to them.

The bounds given to `torch._check` serve shape inference only. The ONNX graph omits them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import padding as timm_padding
from torch import Tensor

from udaplugins.modeling.layers import resize_maps
from udaplugins.structures import Size


@dataclass(frozen=True)
class ImageSizes:
    """The (height, width) of one image at each stage."""

    image: Size  # As it enters the model
    padded: Size  # As its batch enters the encoder
    output: Size

    def restore(self, maps: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
        """Resize the image's part of (C, h, w) maps, which cover the padding too, to `size`."""
        if torch.compiler.is_exporting():
            maps = self._trace_unpadding(maps, align_corners)
        elif self.image != self.padded:
            maps = resize_maps(maps[None], self.padded, align_corners)[0]
            maps = maps[:, : self.image[0], : self.image[1]]
        return resize_maps(maps[None], size, align_corners)[0]

    def _trace_unpadding(self, maps: Tensor, align_corners: bool) -> Tensor:
        """Decide at run time. Without padding, the resize and the crop keep the maps' size."""
        sizes = torch.stack([to_float_tensor(size) for size in (self.padded, self.image)])
        is_padded = (sizes[0] - sizes[1]).sum() > 0
        sizes = torch.where(is_padded, sizes, to_float_tensor(maps.shape[1:])).long()
        maps = resize_maps(maps[None], to_symbolic_size(sizes[0]), align_corners)[0]
        height, width = to_symbolic_size(sizes[1])
        torch._check(height <= maps.shape[1])
        torch._check(width <= maps.shape[2])
        return maps[:, :height, :width]


def to_symbolic_size(size: Tensor) -> tuple[int, int]:
    """Convert a (2,) int64 tensor to a (height, width) that is read at run time."""
    height, width = size.tolist()
    torch._check(height > 1)  # Shape inference branches on this. ONNX also handles a side of 1.
    torch._check(width > 1)
    return height, width


def to_float_tensor(size: Sequence[int]) -> Tensor:
    """Convert a symbolic size without fixing it at the example input's values."""
    return torch.cat([torch.full((1,), side, dtype=torch.float32) for side in size])


def find_true_indices(mask: Tensor) -> Tensor:
    """Return the indices at which a 1-D `mask` is true. Use this instead of boolean indexing."""
    indices = mask.nonzero()[:, 0]
    torch._check(indices.shape[0] < 2**31)  # Sums of the default upper bound overflow int64.
    return indices


@contextmanager
def patch_same_padding() -> Iterator[None]:
    """Within this context, timm computes TensorFlow's "same" padding with integers only.

    Its own formula has a float division, which symbolic sizes cannot simplify. The expressions
    then grow with every strided layer, and the export of a `tf_*` model takes many minutes.
    """
    original = timm_padding.get_same_padding
    timm_padding.get_same_padding = _compute_same_padding
    try:
        yield
    finally:
        timm_padding.get_same_padding = original


def _compute_same_padding(x: int, kernel_size: int, stride: int, dilation: int) -> Any:
    last_window_start = ((x + stride - 1) // stride - 1) * stride
    return torch.sym_max(last_window_start + (kernel_size - 1) * dilation + 1 - x, 0)

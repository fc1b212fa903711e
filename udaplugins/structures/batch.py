"""Batches of samples, and functions that pad and copy their tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# One dict per image, as in Detectron2. `Segmenter.forward` lists the keys.
type Batch = list[dict[str, Any]]
type Size = tuple[int, int]  # (height, width)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue the copy. From pageable memory, it would wait for all queued kernels."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_static_size(maps: Tensor, size: Sequence[int]) -> bool:
    """Always False during export, since the graph also serves other sizes."""
    return not torch.compiler.is_exporting() and maps.shape[-2:] == tuple(size)


def pad_to(maps: Tensor, size: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last two dimensions at the bottom and right. A smaller `size` crops."""
    if has_static_size(maps, size):
        return maps
    return F.pad(maps, (0, size[1] - maps.shape[-1], 0, size[0] - maps.shape[-2]), value=value)


def get_image_sizes(batch: Batch) -> list[Size]:
    return [(sample["image"].shape[1], sample["image"].shape[2]) for sample in batch]


def stack_maps(
    batch: Batch, key: str, size: Size, padding: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Stack each sample's (h, w) map under `key` into (N, *size) on `device`."""
    maps = (copy_to_device(sample[key], device).to(dtype) for sample in batch)
    return torch.stack([pad_to(sample_map, size, padding) for sample_map in maps])

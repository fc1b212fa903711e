"""Converting the images that a `Predictor` is given in memory."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from udaplugins.data import select_channels
from udaplugins.utils import InputError

_CHANNEL_COUNTS = (1, 3, 4)  # Gray, RGB and RGBA


def is_batch(images: Any) -> bool:
    if isinstance(images, np.ndarray | Tensor):
        return images.ndim == 4
    return isinstance(images, Iterable) and not isinstance(images, str | bytes)


def convert_to_pixels(image: Any, channels: Sequence[int]) -> np.ndarray:
    """Return (H, W, 3) RGB in 8 or 16 bits, from a PIL image, a tensor or an array."""
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        image = image if image.mode.startswith(("I", "F")) else image.convert("RGB")
    elif isinstance(image, Tensor):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
        is_channels_first = image.ndim == 3 and (len(image) in _CHANNEL_COUNTS or channels)
        image = image.permute(1, 2, 0) if is_channels_first else image
    array = np.asarray(image)
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or not pixels.size or not (channels or pixels.shape[2] in _CHANNEL_COUNTS):
        raise InputError(
            f"An image array must be (height, width, 3) RGB, and a tensor (3, height, width), not "
            f"{array.shape}. Convert it, or give the file's path."
        )
    if max(channels, default=0) >= pixels.shape[2]:
        raise InputError(f"INPUT.CHANNELS is {channels}, but the image has {pixels.shape[2]}.")
    indices = [*channels] or [0, 1, 2][: pixels.shape[2]]
    return np.ascontiguousarray(_convert_to_integers(select_channels(pixels, indices)))


def _convert_to_integers(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return pixels.astype(f"u{pixels.itemsize}", copy=False)  # In native byte order
    if pixels.dtype.kind in "fiu" and pixels.min() >= 0:
        if pixels.dtype.kind == "f" and pixels.max() <= 1:
            return (pixels * 255).round().astype(np.uint8)
        if pixels.max() <= 255 and (pixels == pixels.round()).all():
            return pixels.astype(np.uint8)
    raise InputError(
        f"The range of an image array of {pixels.dtype} is unknown. Give uint8 or uint16, floats "
        "from 0 to 1 without normalization, or whole numbers from 0 to 255."
    )

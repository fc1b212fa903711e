"""Decoding a mask file, and sampling the masks of a dataset."""

import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

from udaplugins.data.dataset import Record
from udaplugins.data.images import open_with_pillow, read_id_map, read_pixels
from udaplugins.structures import count_ids, encode_runs
from udaplugins.utils import MAX_UINT16, InputError

GRAY = 0x010101  # A gray level times this is its packed color.
BLACK, WHITE = 0, 255 * GRAY
SAMPLE_SIZE = 16  # Masks with more than one value, which usually suffice for a decision
_MAX_SAMPLE_SIZE = 1_000
_MAX_SAMPLE_PIXELS = 100_000_000
_GRAY_RAMP = [level * GRAY for level in range(256)]


class Mask(NamedTuple):
    """`pixels` is (H, W): gray levels, palette indices or packed colors, as `storage` says."""

    path: str
    pixels: np.ndarray
    storage: str  # "gray", "palette" or "rgb"
    colors: dict[int, int]  # The packed color, or -1, in which each value that occurs is shown

    def format_values(self, values: Sequence[int]) -> list[object]:
        return [unpack_color(x) if self.storage == "rgb" else x for x in values]


def pack_color(color: Sequence[Any]) -> Any:
    """Take R, G and B as integers or as arrays."""
    return color[0] | color[1] << 8 | color[2] << 16


def unpack_color(color: int) -> tuple[int, int, int]:
    return color & 255, color >> 8 & 255, color >> 16


def read_mask(path: str) -> Mask:
    """Read any lossless file. One in RGB whose pixels are all gray is returned as gray."""
    pixels, palette = (read_id_map(path), None) if _is_gray_tiff(path) else _decode_mask(path)
    if pixels.ndim == 3:
        red, green, blue = pixels.transpose(2, 0, 1)
        if (red != green).any() or (red != blue).any():
            shift = 8 * (pixels.itemsize - 1)
            pixels = pack_color([(x >> shift).astype(np.uint32) for x in (red, green, blue)])
            return Mask(path, pixels, "rgb", {x: x for x in count_ids(pixels)})
        pixels = red
    values = count_ids(pixels)
    if palette is not None:
        return Mask(path, pixels, "palette", {x: palette.get(x, -1) for x in values})
    colors = {x: x * GRAY if 0 <= x < 256 else WHITE if x == MAX_UINT16 else -1 for x in values}
    return Mask(path, pixels, "gray", colors)


def _is_gray_tiff(path: str) -> bool:
    """Pillow cannot open the headers of all of them, such as those with 64 bits."""
    if path.lower().endswith((".tif", ".tiff")):
        with suppress(Exception), TiffFile(path) as tiff:  # `_decode_mask` reports damage.
            page = tiff.pages.first
            is_gray = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
            is_lossy = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
            return is_gray and page.samplesperpixel == 1 and not is_lossy
    return False


def _decode_mask(path: str) -> tuple[np.ndarray, dict[int, int] | None]:
    """Return (H, W) values or (H, W, 3) RGB, and the packed color of each palette index."""
    with open_with_pillow(path) as image:
        if "jpeg" in f"{image.format} {image.info.get('compression')}".lower().split():
            raise InputError(f"{path} is a JPEG, which blurs labels. Export them again as PNG.")
        if image.mode == "1":
            return np.asarray(image).astype(np.uint8), {0: BLACK, 1: WHITE}
        if image.mode == "P":
            palette = list(map(pack_color, batched(image.getpalette() or (), 3, strict=True)))
            # ImageJ shows a binary mask with an inverting LUT, but the foreground is still 255.
            is_gray = _GRAY_RAMP in (palette, palette[::-1])
            ids = read_id_map(path) if image.format == "TIFF" else np.asarray(image)
            return ids, None if is_gray else dict(enumerate(palette))
        if image.mode in ("LA", "RGBA"):
            pixels = np.asarray(image)
            *has_variation, has_alpha = (np.ptp(x) for x in pixels.transpose(2, 0, 1))
            if has_alpha and not any(has_variation):  # One color on a transparent layer
                return pixels[..., -1], None
        elif len(image.getbands()) == 1:
            return np.asarray(image), None
    return read_pixels(path, upright=False), None


def sample_masks(
    records: Sequence[Record], is_bounded: Callable[[], bool] = lambda: True
) -> Iterator[Mask]:
    """Yield masks in a fixed random order. Stop after a second or two, if `is_bounded()`."""
    paths, pixel_count = [record["label_file_name"] for record in records], 0
    random.Random(0).shuffle(paths)
    for count, path in enumerate(filter(os.path.isfile, paths)):
        if (count >= _MAX_SAMPLE_SIZE or pixel_count >= _MAX_SAMPLE_PIXELS) and is_bounded():
            return
        mask = read_mask(path)
        pixel_count += mask.pixels.size
        yield mask


def describe_blur(mask: Mask, values: Sequence[int]) -> str:
    """Return a sentence for an error if `values` occur only in short runs, or else ""."""
    run_values, _, lengths = encode_runs(mask.pixels)
    lengths = lengths[np.isin(run_values, values)]
    if np.median(lengths) > 2 or 2 * lengths.sum() > mask.pixels.size:
        return ""
    return (
        "They occur only in specks and thin lines, so the mask seems anti-aliased, resized with "
        "interpolation, or once saved as JPEG. Export it again without smoothing."
    )

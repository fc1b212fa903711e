"""What a decoder knows of a file from its header, and the conversions that decoders share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from udaplugins.utils import InputError

_BLOCK_PIXELS = 2**20


@dataclass(frozen=True)
class StoredImage:
    size: tuple[int, int]  # (height, width), before `orientation` is applied
    orientation: int  # As in EXIF
    # Takes `INPUT.CHANNELS`, and returns (H, W, bands) with the bands to read.
    decode: Callable[[Sequence[int]], tuple[np.ndarray, Sequence[int]]]


def get_default_channels(band_count: int, has_alpha: bool, path: str) -> range:
    """Return the bands that are gray or RGB. `has_alpha` says that the last band is alpha."""
    color_count = band_count - has_alpha
    if color_count not in (1, 3, 4):
        raise InputError(
            f"{path} has {band_count} bands or channels, and does not say which are red, green "
            "and blue. Select one to three with INPUT.CHANNELS, counted from 0, or with "
            "INPUT.SOURCE_CHANNELS for the source."
        )
    return range(min(color_count, 3))


def create_stack_error(path: str, content: str, hint: str = "") -> InputError:
    return InputError(
        f"{path} is a stack of {content}, not one image. Save each as a file of its own{hint}."
    )


def iterate_row_blocks(pixels: np.ndarray) -> Iterator[slice]:
    """Yield slices of rows, so that a conversion's temporary arrays stay small."""
    step = _BLOCK_PIXELS // pixels.shape[1] + 1
    return (slice(start, start + step) for start in range(0, len(pixels), step))


def convert_colors(pixels: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Overwrite the first three bands with `convert` of all bands, and return those three."""
    for rows in iterate_row_blocks(pixels):
        pixels[rows, :, :3] = convert(pixels[rows])
    return pixels[..., :3]


def convert_inverted_cmyk(pixels: np.ndarray) -> np.ndarray:
    """Return RGB from CMYK in which 0 is full ink."""
    return (pixels[..., :3] * (pixels[..., 3:4] / np.iinfo(pixels.dtype).max)).round()

"""Scaling 16-bit images to 8 bits, and detecting a white level that does not fit them."""

import math
from pathlib import Path

import cv2
import numpy as np

from udaplugins.data.images.stored_image import iterate_row_blocks
from udaplugins.utils import MAX_UINT16, ImageMemoryError, InputError

_SAMPLED_PIXELS = 2**16
_OUTLIER_FRACTION = 0.002
_MIN_OUTLIER_VALUES = 12  # Four RGB pixels


def _sample_values(pixels: np.ndarray) -> np.ndarray:
    step = math.isqrt(pixels.shape[0] * pixels.shape[1] // _SAMPLED_PIXELS) or 1
    return pixels[::step, ::step].ravel()


def measure_peak(pixels: np.ndarray) -> int:
    """Return the largest value of a 16-bit image, without hot pixels. 0 if it is blank."""
    values = _sample_values(pixels)
    # Both extremes also stand for missing data, and tell nothing about the bit depth.
    values = values[(values > 0) & (values < MAX_UINT16)]
    if not values.size:
        return 0
    outlier_count = max(int(_OUTLIER_FRACTION * values.size), _MIN_OUTLIER_VALUES)
    rank = max(values.size - 1 - outlier_count, values.size // 2)
    return int(np.partition(values, rank)[rank])


def is_nearly_black(peak: int) -> bool:
    """Return whether 16-bit data with this peak leaves the top two bits unused."""
    return 0 < peak < 2**14


def check_dynamic_range(peak: int, origin: str | Path) -> None:
    if is_nearly_black(peak):
        bits = max(peak.bit_length() + peak.bit_length() % 2, 8)
        raise InputError(
            f"The 16-bit values of {origin} reach only {peak} of {MAX_UINT16}, which is nearly "
            f"black. Set INPUT.WHITE_LEVEL to the camera's largest value: {2**bits - 1} for "
            f"{bits} bits, or {MAX_UINT16} to confirm that the data is this dark."
        )


def _check_clipping(pixels: np.ndarray, white_level: int, origin: str | Path) -> None:
    values, peak = _sample_values(pixels), measure_peak(pixels)
    hint = "Raise INPUT.WHITE_LEVEL, or INPUT.SOURCE_WHITE_LEVEL for the source."
    if peak > white_level and (values > white_level).mean() > 0.5:
        raise InputError(
            f"{origin} has values up to {peak}, and would be mostly white at a white level of "
            f"{white_level}. {hint}"
        )
    # A level such as 4095 states a bit depth. Any other level is a choice of contrast.
    if (white_level + 1).bit_count() == 1 and peak > 2 * white_level:
        raise InputError(
            f"{origin} has values up to {peak}, more than the {white_level.bit_length()} bits of "
            f"the white level {white_level}. {hint} To clip them instead, set {white_level + 1}."
        )


def to_8_bits(pixels: np.ndarray, white_level: int, origin: str | Path) -> np.ndarray:
    """Return contiguous uint8. In 16 bits, `white_level` (see `INPUT.WHITE_LEVEL`) becomes 255."""
    is_16_bit = pixels.dtype != np.uint8
    if not is_16_bit and pixels.flags.c_contiguous:
        return pixels
    if is_16_bit and not white_level:
        check_dynamic_range(measure_peak(pixels), origin)
    elif is_16_bit and white_level < MAX_UINT16:
        _check_clipping(pixels, white_level, origin)
    scale = 255 / (white_level or MAX_UINT16)
    try:
        result = np.empty(pixels.shape, np.uint8)
    except MemoryError as error:
        raise ImageMemoryError.from_path(origin) from error
    for rows in iterate_row_blocks(pixels):
        for band in range(pixels.shape[2]):  # NumPy is slow on an inner axis of length 3.
            plane = pixels[rows, :, band]
            result[rows, :, band] = cv2.convertScaleAbs(plane, alpha=scale) if is_16_bit else plane
    return result

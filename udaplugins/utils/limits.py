"""Limits on input sizes, checked before the input is decoded."""

from pathlib import Path
from typing import Self

from udaplugins.utils.errors import InputError

MAX_PIXELS = 500_000_000  # In one image or label
MAX_SAMPLES = 4 * MAX_PIXELS  # In all bands of one TIFF
MAX_PNG_SIDE = 1_000_000  # libpng's
MAX_SEGMENTS = 100_000  # In one label
MAX_CLASSES = 2_000
MAX_SCANNED_RECORDS = 10_000  # A run starts without reading all files of a larger dataset.
MAX_UINT16 = 65535  # The highest white level


class ImageMemoryError(InputError, MemoryError):
    """An image is within the limits, but does not fit into the available memory."""

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        return cls(
            f"Out of memory while reading {path}. Close other programs, raise this process's "
            "memory limit, or split the image into tiles."
        )


def check_pixel_limit(width: int, height: int, origin: str | Path) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{origin} ({width}x{height}) has more than {MAX_PIXELS // 10**6} megapixels. "
            "Split it into tiles, or downscale it."
        )


def check_segment_limit(count: int, origin: str) -> None:
    if count > MAX_SEGMENTS:
        raise InputError(f"{origin} has more than {MAX_SEGMENTS:,} segments. Split it into tiles.")


def check_class_limit(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"Found {count:,} classes, but the limit is {MAX_CLASSES:,}. Merge some.")

"""Writing PNG and JPEG files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from imagecodecs import PNG, jpeg8_encode, png_encode

from udaplugins.utils import MAX_PNG_SIDE, InputError, check_choice, write_atomically

_encode_png = partial(png_encode, level=1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.SUB)
# Each suffix's encoder and longest side. Unlike OpenCV's, these need no BGR copy.
_ENCODERS: dict[str, tuple[Callable[[np.ndarray], bytes | bytearray], int]] = {
    ".png": (_encode_png, MAX_PNG_SIDE),
    **dict.fromkeys((".jpg", ".jpeg"), (partial(jpeg8_encode, level=95), 65_500)),
}


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write (H, W, 3) RGB or (H, W) gray atomically. The suffix is .png, or .jpg for 8 bits."""
    check_choice(f"The suffix of {path}", path.suffix.lower(), _ENCODERS)
    encode, max_side = _ENCODERS[path.suffix.lower()]
    if max(pixels.shape[:2]) > max_side:
        raise InputError(
            f"Cannot write {path}: the image is {pixels.shape[1]}x{pixels.shape[0]}, but a side "
            f"of a {path.suffix} file has at most {max_side:,} pixels. Split it into tiles."
        )
    with write_atomically(path, sync=False) as temporary_path:
        temporary_path.write_bytes(encode(np.ascontiguousarray(pixels)))

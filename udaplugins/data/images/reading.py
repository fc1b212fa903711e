"""Reading images and label maps, with errors that name the file and the cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from udaplugins.data.images import decoders
from udaplugins.data.images.stored_image import StoredImage
from udaplugins.data.images.tiff import TiffImage
from udaplugins.data.images.value_range import to_8_bits
from udaplugins.utils import ImageMemoryError, InputError, ReportedError, check_pixel_limit

# The axes to flip for each EXIF orientation. Orientations from 5 on are transposed first.
_EXIF_FLIP_AXES = {2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (1,), 7: (0, 1), 8: (0,)}
_TRANSPOSED_ORIENTATIONS = range(5, 9)
_DECODER_BYTES_PER_PIXEL = 16  # An upper bound, which JPEG 2000 reaches
_WEBP_MAX_SIZE = 2**14, 2**14


@contextmanager
def _open_file(path: str | Path) -> Iterator[BinaryIO]:
    """Translate the errors of all decoders to an `InputError` that names `path`."""
    try:
        with Path(path).open("rb") as file:
            yield file
    except ReportedError:
        raise
    except MemoryError as error:
        raise ImageMemoryError.from_path(path) from error
    except (NotImplementedError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} uses an unsupported feature: {error}. Save it as PNG or as a plain TIFF."
        ) from error
    except Exception as error:  # Parsers raise all kinds of exceptions on invalid data.
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {reason}.") from error
        raise InputError(
            f"{path} is damaged or is not an image ({error}). Replace or remove it."
        ) from error


@contextmanager
def _detect_memory_errors(size: tuple[int, int]) -> Iterator[None]:
    """C decoders report a failed allocation as invalid data, so repeat the allocation."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ReportedError):
            np.empty((*size, _DECODER_BYTES_PER_PIXEL), np.uint8)
        raise


@contextmanager
def _guard_decoding(size: tuple[int, int], path: str | Path) -> Iterator[None]:
    check_pixel_limit(size[1], size[0], path)
    with _detect_memory_errors(size):
        yield


@contextmanager
def _open_image(path: str | Path) -> Iterator[StoredImage]:
    with _open_file(path) as file:
        name = decoders.detect_format(file)
        # libwebp allocates its canvas before the size is known.
        with _detect_memory_errors(_WEBP_MAX_SIZE if name == "WEBP" else (0, 0)):
            image = decoders.DECODERS[name](file)
        with _guard_decoding(image.size, path):
            yield image


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation in _TRANSPOSED_ORIENTATIONS else pixels
    return np.flip(pixels, _EXIF_FLIP_AXES.get(orientation, ()))


def select_channels(
    pixels: np.ndarray, channels: Sequence[int], origin: str | Path = "The image"
) -> np.ndarray:
    """Return (H, W, 3) from (H, W, bands), as a view if possible. See `INPUT.CHANNELS`."""
    indices, band_count = list(channels) or [0, 1, 2], pixels.shape[2]
    if not all(0 <= index < band_count for index in indices):
        raise InputError(
            f"{origin} has {band_count} bands or channels, counted from 0, so it lacks one of "
            f"{indices}. Change INPUT.CHANNELS, or INPUT.SOURCE_CHANNELS for the source."
        )
    if len(indices) == 1:
        return np.broadcast_to(pixels[..., indices[0], None], (*pixels.shape[:2], 3))
    if indices == [0, 1, 2]:
        return pixels[..., :3]
    selected = np.zeros((*pixels.shape[:2], 3), pixels.dtype)
    for position, index in enumerate(indices):
        selected[..., position] = pixels[..., index]
    return selected


def read_pixels(
    path: str | Path, channels: Sequence[int] = (), *, upright: bool = True
) -> np.ndarray:
    """Return (H, W, 3) RGB in 8 or 16 bits, possibly as a read-only view.

    `upright` applies the EXIF or TIFF orientation.
    """
    with _open_image(path) as image:
        pixels, channels = image.decode(channels)
        if pixels.shape[:2] != image.size:
            raise ValueError("the size differs from the header's")
        if pixels.dtype not in (np.uint8, np.uint16):
            raise InputError(
                f"{path} has {pixels.dtype} pixels, whose range is unknown. "
                "Save it with 8 or 16 unsigned bits."
            )
        pixels = select_channels(pixels, channels, path)
        return _apply_orientation(pixels, image.orientation) if upright else pixels


def read_image(path: str | Path, white_level: int = 0, channels: Sequence[int] = ()) -> np.ndarray:
    """Return upright (H, W, 3) uint8 RGB. See `INPUT.WHITE_LEVEL` and `INPUT.CHANNELS`."""
    return to_8_bits(read_pixels(path, channels), white_level, path)


def read_image_size(path: str | Path) -> tuple[int, int]:
    """Return the upright (height, width), from the header."""
    with _open_image(path) as image:
        return image.size[::-1] if image.orientation in _TRANSPOSED_ORIENTATIONS else image.size


def read_png(path: str | Path) -> np.ndarray:
    """Return a PNG's pixels as stored: gray, RGB or RGBA, in 8 or 16 bits."""
    with _open_file(path) as file, _guard_decoding(decoders.read_png_size(file)[::-1], path):
        return decoders.decode_png(file)


@contextmanager
def open_with_pillow(path: str | Path) -> Iterator[Image.Image]:
    """Open a file for its mode or its palette indices."""
    with _open_file(path) as file:
        image = decoders.read_pillow_header(file)
        with _guard_decoding(image.size[::-1], path):
            yield image


def read_id_map(path: str | Path) -> np.ndarray:
    """Return the (H, W) integer ids of a gray or palette image, as stored."""
    with _open_file(path) as file:
        if decoders.detect_format(file) == "TIFF":
            tiff = TiffImage(file)
            with _guard_decoding(tiff.size, path):
                ids = _apply_orientation(tiff.decode_bands(), tiff.orientation)
        else:
            with open_with_pillow(path) as image:
                ids = np.atleast_3d(np.array(image))
        with np.errstate(invalid="ignore"):  # NaN and overflow fail the comparison below.
            integers = ids if ids.dtype.kind in "iu" else ids.astype(np.int32)
        if ids.shape[2] != 1 or not (integers is ids or np.array_equal(integers, ids)):
            raise InputError(f"{path} is not an id map. Save it as one channel of integers.")
        return np.ascontiguousarray(integers[..., 0])

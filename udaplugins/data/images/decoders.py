"""One decoder for each format, chosen by the file's signature."""

import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

import cv2
import imagecodecs
import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from udaplugins.data.images.stored_image import (
    StoredImage,
    convert_colors,
    convert_inverted_cmyk,
    create_stack_error,
    get_default_channels,
)
from udaplugins.data.images.tiff import open_tiff
from udaplugins.utils import MAX_PNG_SIDE, InputError

_PILLOW_LIMIT_LOCK = threading.Lock()


def detect_format(file: BinaryIO) -> str:
    """Return the key in `DECODERS` that the file's signature matches, whatever its suffix."""
    Image.init()
    signature = file.read(32)
    file.seek(0)
    if signature[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1") and b"avif" not in signature:
        return "HEIF"
    for name in DECODERS:
        accept = Image.OPEN[name][1] if name in Image.OPEN else None
        if isinstance(result := accept and accept(signature), str):  # Its library did not load.
            raise NotImplementedError(result)
        if result:
            return name
    if file.name.lower().endswith(".tga"):  # It has no signature.
        return "TGA"
    raise ValueError("unknown signature")


@contextmanager
def _disable_pillow_limit() -> Iterator[None]:
    """Pillow warns from 89 megapixels on, which is below our limit. Its setting is global."""
    with _PILLOW_LIMIT_LOCK:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def read_pillow_header(file: BinaryIO) -> Image.Image:
    """The caller must check the pixel limit."""
    if (name := detect_format(file)) == "HEIF":
        from pillow_heif import HeifImageFile
    with _disable_pillow_limit():
        # `Image.open` would hide the cause of an error, and open an MPO as an animation.
        if name == "JPEG":
            return JpegImageFile(file)
        return HeifImageFile(file) if name == "HEIF" else Image.OPEN[name][0](file, "")


def _parse_orientation(exif_bytes: bytes) -> int:
    with suppress(SyntaxError, struct.error):  # Invalid metadata leaves the pixels usable.
        (exif := Image.Exif()).load(exif_bytes)
        return exif.get(ExifTags.Base.Orientation, 1)
    return 1


def _create_image(
    file: BinaryIO, size: tuple[int, int], exif_bytes: bytes, decode: Callable[[], np.ndarray]
) -> StoredImage:
    """`size` is (width, height). `decode` returns gray or RGB, with or without alpha."""

    def decode_bands(channels: Sequence[int]) -> tuple[np.ndarray, Sequence[int]]:
        band_count = (pixels := np.atleast_3d(decode())).shape[2]
        return pixels, channels or get_default_channels(band_count, band_count == 2, file.name)

    return StoredImage(size[::-1], _parse_orientation(exif_bytes), decode_bands)


def _read_bytes(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def read_png_size(file: BinaryIO) -> tuple[int, int]:
    """Return (width, height) from IHDR, since Pillow refuses files with large metadata chunks."""
    chunk_type, width, height = struct.unpack(">12x4sII", file.read(24))
    if chunk_type != b"IHDR":
        raise ValueError("no PNG header")
    if max(width, height) > MAX_PNG_SIDE:
        raise InputError(
            f"{file.name} is {width}x{height}, but a side of a PNG has at most "
            f"{MAX_PNG_SIDE:,} pixels. Split it into tiles."
        )
    return width, height


def decode_png(file: BinaryIO) -> np.ndarray:
    return imagecodecs.png_decode(_read_bytes(file))


def _open_png(file: BinaryIO) -> StoredImage:
    size, exif_bytes, offset = read_png_size(file), b"", 8
    while file.seek(offset) and len(header := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            break
        if chunk_type == b"acTL" and int.from_bytes(file.read(4)) > 1:
            raise create_stack_error(file.name, "animation frames")
        if chunk_type == b"eXIf":
            exif_bytes = file.read(length)
        offset += length + 12
    return _create_image(file, size, exif_bytes, lambda: decode_png(file))


def _open_jpeg(file: BinaryIO) -> StoredImage:
    header, scan_offset = read_pillow_header(file), file.tell()

    def decode() -> np.ndarray:
        encoded = _read_bytes(file)
        if encoded.find(b"\xff\xd9", scan_offset) < 0:  # libjpeg would fill the rest with gray.
            raise ValueError("no end marker")
        pixels = imagecodecs.jpeg8_decode(encoded)
        return convert_colors(pixels, convert_inverted_cmyk) if header.mode == "CMYK" else pixels

    return _create_image(file, header.size, header.info.get("exif", b""), decode)


def _open_jpeg_2000(file: BinaryIO) -> StoredImage:
    size = read_pillow_header(file).size
    return _create_image(file, size, b"", lambda: imagecodecs.jpeg2k_decode(_read_bytes(file)))


def _open_netpbm(file: BinaryIO) -> StoredImage:
    def decode() -> np.ndarray:
        encoded = np.frombuffer(_read_bytes(file), np.uint8)
        if (pixels := cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)) is None:
            raise ValueError("truncated pixel data")
        return np.atleast_3d(pixels)[..., ::-1]

    return _create_image(file, read_pillow_header(file).size, b"", decode)


def _open_with_pillow(file: BinaryIO) -> StoredImage:
    image = read_pillow_header(file)
    # The other images of a HEIF file are alternatives to its primary image.
    if image.format != "HEIF" and getattr(image, "is_animated", False):
        raise create_stack_error(file.name, "animation frames")

    def decode() -> np.ndarray:
        is_direct = image.mode in ("L", "LA", "RGB", "RGBA", "I;16")
        return np.array(image if is_direct else image.convert("RGBA"))

    return _create_image(file, image.size, image.info.get("exif") or b"", decode)


# By Pillow's format name. Not all of its formats are safe: for EPS, it would run Ghostscript.
# It also truncates 16-bit color, and copies the pixels twice, so it decodes only the last group.
DECODERS: dict[str, Callable[[BinaryIO], StoredImage]] = {
    "PNG": _open_png,
    "JPEG": _open_jpeg,
    "TIFF": open_tiff,
    "JPEG2000": _open_jpeg_2000,
    "PPM": _open_netpbm,
    **dict.fromkeys(("WEBP", "BMP", "GIF", "AVIF", "HEIF", "QOI", "PCX", "TGA"), _open_with_pillow),
}

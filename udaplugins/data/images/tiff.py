"""Finding the image, its bands and their meaning in a TIFF file."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import cv2
import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPageSeries

from udaplugins.data.images.stored_image import (
    StoredImage,
    convert_colors,
    convert_inverted_cmyk,
    create_stack_error,
    get_default_channels,
    iterate_row_blocks,
)
from udaplugins.utils import MAX_SAMPLES, InputError

_BAND_AXES = "CSE"  # tifffile's codes for channel, sample and wavelength
_PAGE_AXES = "IQ"  # Pages whose meaning the file does not state
_STACK_CONTENTS = {"Z": "slices (Z)", "T": "time points (T)"}
_GRAY = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE
_JPEG = COMPRESSION.JPEG, COMPRESSION.OJPEG  # tifffile decodes these to RGB.
_READ_BUFFER_BYTES = 2**24
_COLOR_CONVERSIONS: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    PHOTOMETRIC.SEPARATED: lambda x: convert_inverted_cmyk(~x),
    PHOTOMETRIC.YCBCR: lambda x: cv2.cvtColor(x[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB),
    PHOTOMETRIC.CIELAB: lambda x: cv2.cvtColor(x[..., :3] ^ _LAB_SIGN_BITS, cv2.COLOR_Lab2RGB),
}
_LAB_SIGN_BITS = np.array([0, 128, 128], np.uint8)


class TiffImage:
    """The main image of a file, without its thumbnails, pyramid levels and masks."""

    def __init__(self, file: BinaryIO) -> None:
        self.path = file.name
        # A file of an OME set is read alone: the others are images of their own.
        self.series = _find_main_series(TiffFile(file, _multifile=False), self.path)
        self.page: Any = self.series.keyframe
        self.axes, shape = self.series.axes, self.series.shape
        if self.axes == "QYX" and shape[2] < min(*shape[:2], 32):
            self.axes = "YXS"  # tifffile writes an (H, W, bands) array as H pages.
        self.lengths = dict(zip(self.axes, shape, strict=True))
        self.size = self.lengths["Y"], self.lengths["X"]
        self.band_count = math.prod(shape) // math.prod(self.size)
        self.orientation = self.page.tags.valueof("Orientation", 1)

    def decode_bands(self, allow_pages: bool = False) -> np.ndarray:
        """Return (H, W, bands) as stored. With `allow_pages`, unlabeled pages are bands."""
        self._check_single_image(_BAND_AXES + _PAGE_AXES * allow_pages)
        if self.band_count * math.prod(self.size) > MAX_SAMPLES:
            raise InputError(
                f"{self.path} has more than {MAX_SAMPLES:,} values in its {self.band_count} "
                "bands. Split it into tiles, or save fewer bands."
            )
        if self.page.compression not in TIFF.DECOMPRESSORS:
            raise NotImplementedError(f"the TIFF compression {self.page.compression!r}")
        _check_complete(self.series)
        # Images are decoded in threads already.
        pixels = self.series.asarray(maxworkers=1, buffersize=_READ_BUFFER_BYTES)
        pixels = np.moveaxis(pixels, [self.axes.index(axis) for axis in "YX"], [0, 1])
        return pixels.reshape(*self.size, self.band_count)

    def _check_single_image(self, band_axes: str) -> None:
        for axis, length in zip(self.axes, self.series.shape, strict=True):
            if length > 1 and axis not in "YX" + band_axes:
                content = f"{length} {_STACK_CONTENTS.get(axis, 'pages')}"
                hint = ", or set INPUT.CHANNELS if the pages are bands or channels"
                raise create_stack_error(self.path, content, hint * (axis in _PAGE_AXES))

    def decode(self, channels: Sequence[int]) -> tuple[np.ndarray, Sequence[int]]:
        """As `StoredImage.decode`."""
        page, pixels = self.page, self.decode_bands(allow_pages=bool(channels))
        if pixels.dtype.kind not in "bu" or pixels.itemsize > 2:
            return pixels, [0]  # The caller refuses it.
        if page.photometric == PHOTOMETRIC.PALETTE and self.band_count == page.samplesperpixel:
            return _apply_palette(pixels[..., 0], page.colormap), channels or range(3)
        pixels = self._convert_to_gray_or_rgb(_expand_bit_depth(pixels, page.bitspersample))
        if page.photometric not in _GRAY and self.band_count == page.samplesperpixel:
            return pixels, channels or range(3)
        has_alpha = any(page.extrasamples[-1:])
        return pixels, channels or get_default_channels(self.band_count, has_alpha, self.path)

    def _convert_to_gray_or_rgb(self, pixels: np.ndarray) -> np.ndarray:
        photometric = self.page.photometric
        if photometric == PHOTOMETRIC.YCBCR and self.page.compression in _JPEG:
            return pixels
        if photometric == PHOTOMETRIC.MINISWHITE:
            return np.invert(pixels, out=pixels)
        if photometric == PHOTOMETRIC.RGB and self.page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
            convert_colors(pixels, _divide_by_alpha)
        if photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
            return pixels
        is_deep_lab = photometric == PHOTOMETRIC.CIELAB and pixels.itemsize > 1
        if photometric not in _COLOR_CONVERSIONS or is_deep_lab:
            raise NotImplementedError(f"the TIFF color space {photometric!r}")
        return convert_colors(pixels, _COLOR_CONVERSIONS[photometric])


def open_tiff(file: BinaryIO) -> StoredImage:
    image = TiffImage(file)
    return StoredImage(image.size, image.orientation, image.decode)


def _find_main_series(tiff: TiffFile, path: str) -> TiffPageSeries:
    candidates = [x for x in tiff.series if not (x.keyframe.is_reduced or x.keyframe.is_mask)]
    largest = max(candidates or tiff.series, key=lambda x: x.keyframe.imagewidth)
    if (count := sum(not _is_thumbnail(x, largest) for x in candidates)) > 1:
        raise create_stack_error(path, f"{count} pages or series")
    return largest


def _is_thumbnail(series: TiffPageSeries, largest: TiffPageSeries) -> bool:
    """Detect a thumbnail or pyramid level that is not flagged as one."""
    page, main_page = series.keyframe, largest.keyframe
    scale = page.imagewidth / main_page.imagewidth
    is_similar = math.isclose(page.imagelength, scale * main_page.imagelength, rel_tol=0.1)
    return scale < 0.6 and is_similar and not page.is_multipage and len(series) <= len(largest)


def _check_complete(series: TiffPageSeries) -> None:
    """tifffile skips missing pages or fills them with zeros, and codecs accept a short strip."""
    tiff = series.keyframe.parent
    file, file_size = tiff.filehandle, tiff.filehandle.size
    file.seek(tiff.pages.next_page_offset)
    next_offset = file.read(tiff.tiff.offsetsize)
    if int.from_bytes(next_offset, "little" if tiff.byteorder == "<" else "big") >= file_size:
        raise ValueError("missing pages")
    for page in series:
        if page is None:
            raise NotImplementedError("planes that are stored in other files")
        ends = map(operator.add, page.dataoffsets, page.databytecounts, strict=False)
        if not page.is_contiguous and max(ends) > file_size:
            raise ValueError("truncated pixel data")


def _expand_bit_depth(pixels: np.ndarray, bit_count: int | tuple[int, ...]) -> np.ndarray:
    """A depth other than 8 or 16 states the range, so no white level applies: return 8 bits."""
    if isinstance(bit_count, tuple) or bit_count in (8, 16):  # tifffile expands RGB565.
        return pixels
    table = np.linspace(0, 255, 2**bit_count).round().astype(np.uint8)
    return _look_up_values(pixels, table)


def _apply_palette(indices: np.ndarray, colormap: np.ndarray) -> np.ndarray:
    """The standard's colormap has 16 bits, but some writers store 8."""
    table = colormap >> 8 if colormap.max() > 255 else colormap
    return _look_up_values(indices, table.T.astype(np.uint8))


def _look_up_values(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    values = np.empty(indices.shape + table.shape[1:], table.dtype)
    for rows in iterate_row_blocks(indices):
        values[rows] = table.take(indices[rows], axis=0)
    return values


def _divide_by_alpha(pixels: np.ndarray) -> np.ndarray:
    white = np.iinfo(pixels.dtype).max
    return np.minimum(pixels[..., :3] * (white / np.maximum(pixels[..., 3:4], 1)), white).round()

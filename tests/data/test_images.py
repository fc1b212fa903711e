"""Every supported encoding of an image gives the same pixels."""

import errno
import multiprocessing
import re
import resource
import struct
import warnings
import zlib
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from udaplugins.data import read_id_map, read_image, read_image_size, write_image
from udaplugins.data.catalog import open_images
from udaplugins.data.images import open_with_pillow, read_pixels
from udaplugins.utils import InputError

COLORS = np.array([[[200, 30, 60], [20, 180, 90], [0, 0, 0]], [[40, 60, 220], [250] * 3, [99] * 3]])
RGB = COLORS.repeat(16, axis=0).repeat(16, axis=1).astype(np.uint8)
REFERENCE_IMAGE = Image.fromarray(RGB)
GRAY = np.asarray(REFERENCE_IMAGE.convert("L").convert("RGB"))
OPTIONS = {"quality": 100, "subsampling": 0, "lossless": True}


def assert_reads_as(path, expected, white_level=0):
    lossy = path.suffix.lower() in (".jpg", ".jpeg")
    np.testing.assert_allclose(read_image(path, white_level), expected, atol=3 * lossy)


@pytest.mark.parametrize(
    ("mode", "suffixes"),
    [
        ("RGB", "jpg JPEG png PNG tif TIFF webp bmp"),
        ("L", "jpg png tif bmp"),
        ("LA", "png tif"),
        ("P", "png tif bmp"),
        ("RGBA", "png tif webp bmp"),
        ("CMYK", "jpg tif"),
    ],
)
def test_read_image_converts_color_modes(tmp_path, mode, suffixes):
    image = REFERENCE_IMAGE.quantize(8) if mode == "P" else REFERENCE_IMAGE.convert(mode)
    for suffix in suffixes.split():
        image.save(tmp_path / f"a.{suffix}", **OPTIONS)
        assert_reads_as(tmp_path / f"a.{suffix}", GRAY if mode.startswith("L") else RGB)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_read_image_drops_alpha(tmp_path, suffix):
    Image.fromarray(np.dstack([RGB, np.full((32, 48), 128, np.uint8)])).save(
        tmp_path / f"a.{suffix}", **OPTIONS
    )
    assert_reads_as(tmp_path / f"a.{suffix}", RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_read_image_applies_exif_rotation(tmp_path, suffix, orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(RGB, quarter_turns)).save(
        tmp_path / f"a.{suffix}", exif=exif, **OPTIONS
    )
    assert_reads_as(tmp_path / f"a.{suffix}", RGB)
    assert read_image_size(tmp_path / f"a.{suffix}") == RGB.shape[:2]


def test_read_image_applies_exif_rotation_to_rgba_tiff(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).convert("RGBA").save(tmp_path / "a.tif", exif=exif)
    assert_reads_as(tmp_path / "a.tif", RGB)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("image", [RGB, GRAY[..., 0]], ids=["color", "gray"])
def test_read_image_scales_16_bits_by_white_level(tmp_path, suffix, image):
    path, expected = tmp_path / f"a.{suffix}", RGB if image.ndim == 3 else GRAY
    bgr = image[..., ::-1] if image.ndim == 3 else image
    cv2.imwrite(str(path), bgr // 2 * np.uint16(257))
    assert_reads_as(path, expected // 2)

    cv2.imwrite(str(path), (bgr * (4095 / 255)).round().astype(np.uint16))
    assert_reads_as(path, expected, white_level=4095)
    with pytest.raises(InputError, match=r"INPUT\.WHITE_LEVEL .* 4095 for 12 bits"):
        read_image(path)
    with pytest.raises(InputError, match="mostly white"):
        read_image(path, white_level=255)


def test_read_image_rejects_floating_point_pixels(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((4, 4), np.float32))
    with pytest.raises(InputError, match=r"a\.tif has .* pixels"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
@pytest.mark.parametrize("fraction", [0, 0.7])
def test_read_image_names_truncated_file(tmp_path, suffix, fraction):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"a\.{suffix} is damaged"):
        read_image(path)


def test_open_images_reads_unusual_names_and_skips_hidden_files(tmp_path):
    names = ["a/x.JPG", "b/x.JPG", "b/é 猫.v1.2.Png"]
    for name in [*names, ".DS_Store", "a/._x.JPG", "Thumbs.db", "__MACOSX/b/._x.JPG"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        REFERENCE_IMAGE.save(tmp_path / name, "PNG")
    dataset = open_images(str(tmp_path))
    assert [record["name"] for record in dataset.records] == names
    assert all(np.array_equal(dataset.read_image(record), RGB) for record in dataset.records)


@pytest.mark.parametrize("orientation", range(10))
def test_read_pixels_orients_png_as_pillow_does(tmp_path, orientation):
    path, exif = tmp_path / "a.png", Image.Exif()
    exif[0x0112] = orientation
    REFERENCE_IMAGE.save(path, exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(read_pixels(path), ImageOps.exif_transpose(image))
    assert np.array_equal(read_pixels(path, upright=False), RGB)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("1", {}),
        ("P", {"bits": 4}),
        ("P", {"transparency": 1}),
        ("L", {"transparency": 99}),
        ("RGB", {"transparency": (0, 0, 0)}),
        ("I;16", {}),
    ],
)
def test_read_pixels_decodes_png_as_opencv_does(tmp_path, mode, options):
    path = tmp_path / "a.png"
    image = REFERENCE_IMAGE.quantize(8) if mode == "P" else REFERENCE_IMAGE.convert(mode)
    image.save(path, **options)
    expected = cv2.imread(str(path), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)[..., ::-1]
    np.testing.assert_array_equal(read_pixels(path), expected, strict=True)


def test_read_image_accepts_png_with_large_metadata(tmp_path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("history", "x" * 2 * PngImagePlugin.MAX_TEXT_CHUNK, zip=True)
    REFERENCE_IMAGE.save(tmp_path / "a.png", pnginfo=metadata)
    assert_reads_as(tmp_path / "a.png", RGB)


@pytest.mark.parametrize(
    "actual_format", ["PNG", "TIFF", "WEBP", "BMP", "PPM", "JPEG2000", "GIF", "QOI", "PCX"]
)
def test_read_image_detects_format_from_content(tmp_path, actual_format):
    REFERENCE_IMAGE.save(tmp_path / "a.jpg", actual_format, **OPTIONS)
    assert np.array_equal(read_image(tmp_path / "a.jpg"), RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
def test_read_image_names_file_with_truncated_header(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    REFERENCE_IMAGE.save(path)
    encoded = path.read_bytes()
    for length in range(1, 40):
        path.write_bytes(encoded[:length])
        with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match="damaged"):
            read_image(path)


def test_read_image_reports_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*a\.png: No such file"):
        read_image(tmp_path / "a.png")


def write_oversized_header(path, side):
    """Write a small image whose header claims `side` x `side` pixels."""
    REFERENCE_IMAGE.save(path)
    encoded = bytearray(path.read_bytes())
    if path.suffix == ".png":
        struct.pack_into(">II", encoded, 16, side, side)
        struct.pack_into(">I", encoded, 29, zlib.crc32(encoded[12:29]))
    else:
        struct.pack_into(">HH", encoded, encoded.index(b"\xff\xc0") + 5, side, side)
    path.write_bytes(encoded)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_pixel_limit_applies_to_header_without_warning(tmp_path, suffix):
    path, pillow_limit = tmp_path / f"a.{suffix}", Image.MAX_IMAGE_PIXELS
    write_oversized_header(path, 20_000)
    with open_with_pillow(path) as image:
        assert image.size == read_image_size(path) == (20_000, 20_000)
    for side in (22_500, 60_000):
        write_oversized_header(path, side)
        with pytest.raises(InputError, match="more than 500 megapixels"):
            read_image(path)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("suffix", ["jfif", "gif", "jp2", "ppm", "tga", "avif", "heic"])
def test_open_images_reads_other_formats(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    if suffix == "heic":
        pillow_heif.from_pillow(REFERENCE_IMAGE).save(path, quality=-1, chroma=444)
    else:
        REFERENCE_IMAGE.save(path, quality=100, subsampling="4:4:4")
    dataset = open_images(str(tmp_path))
    np.testing.assert_allclose(dataset.read_image(dataset.records[0]), RGB, atol=3)


@pytest.mark.parametrize("suffix", ["jp2", "ppm"])
def test_read_pixels_keeps_16_bit_color(tmp_path, suffix):
    pixels = RGB * np.uint16(16)
    cv2.imwrite(
        tmp_path / f"a.{suffix}",
        pixels[..., ::-1],
        [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] * (suffix == "jp2"),
    )
    np.testing.assert_array_equal(read_pixels(tmp_path / f"a.{suffix}"), pixels, strict=True)


def test_read_image_never_runs_ghostscript(tmp_path):
    REFERENCE_IMAGE.save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(InputError, match="unknown signature"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_read_image_rejects_animation(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    REFERENCE_IMAGE.save(path, save_all=True, append_images=[REFERENCE_IMAGE.rotate(180)])
    with pytest.raises(InputError, match="stack of animation frames"):
        read_image(path)


def test_read_image_takes_primary_image_of_mpo(tmp_path):
    options = {"save_all": True, "append_images": [REFERENCE_IMAGE.rotate(180)], **OPTIONS}
    REFERENCE_IMAGE.save(tmp_path / "a.jpg", "MPO", **options)
    assert_reads_as(tmp_path / "a.jpg", RGB)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_read_image_ignores_invalid_exif(tmp_path, suffix, exif):
    REFERENCE_IMAGE.save(tmp_path / f"a.{suffix}", exif=exif, **OPTIONS)
    assert_reads_as(tmp_path / f"a.{suffix}", RGB)


def test_read_image_selects_channels(tmp_path):
    path, rgba = tmp_path / "a.png", np.dstack([RGB, GRAY[..., 0]])
    Image.fromarray(rgba).save(path)
    assert np.array_equal(read_image(path, channels=[2, 1, 0]), RGB[..., ::-1])
    assert np.array_equal(read_image(path, channels=[3]), GRAY)
    assert np.array_equal(read_image(path, channels=[0, 1]), RGB * [1, 1, 0])
    with pytest.raises(InputError, match=r"a\.png has 4 bands .* INPUT\.CHANNELS"):
        read_image(path, channels=[4])


@contextmanager
def limit_resource(kind, value):
    previous = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, previous)


def read_with_memory_limit(path):
    used = int(re.findall(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    with limit_resource(resource.RLIMIT_AS, used + 2**27):
        read_image(path)


def test_read_image_reports_memory_limit(tmp_path):
    # In a new process, since this one's allocator may have kept enough freed memory
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for suffix in ("png", "jpg"):
            write_oversized_header(path := tmp_path / f"a.{suffix}", 22_000)
            with pytest.raises(MemoryError, match=rf"Out of memory while reading .*a\.{suffix}"):
                pool.apply(read_with_memory_limit, [path])


@pytest.mark.parametrize("pixels", [RGB, GRAY[..., 0], GRAY[..., 0] * np.uint16(200)])
def test_write_image_is_read_by_pillow(tmp_path, pixels):
    write_image(tmp_path / "new/a.png", pixels)
    with Image.open(tmp_path / "new/a.png") as image:
        np.testing.assert_array_equal(image, pixels, strict=True)


def test_write_image_keeps_old_file_on_full_disk(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"old")
    with limit_resource(resource.RLIMIT_FSIZE, 50), pytest.raises(OSError) as raised:
        write_image(path, RGB)
    assert raised.value.errno == errno.EFBIG
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(("name", "width"), [("a.jpg", 65_501), ("a.png", 1_000_001)])
def test_write_image_rejects_side_over_format_limit(tmp_path, name, width):
    with pytest.raises(InputError, match=f"at most {width - 1:,} pixels"):
        write_image(tmp_path / name, np.zeros((1, width), np.uint8))


@pytest.mark.parametrize("dtype", ["u2", ">u2", "i4", "u4", "i8", "f4"])
def test_read_id_map_returns_stored_ids(tmp_path, dtype):
    ids = np.array([[0, 1, 300], [7, 7, 60_000 if "2" in dtype else 100_000]])
    tifffile.imwrite(tmp_path / "a.tif", ids.astype(dtype))
    actual = read_id_map(tmp_path / "a.tif")
    assert actual.dtype.kind in "iu" and np.array_equal(actual, ids)


@pytest.mark.parametrize("pixels", [RGB, np.float32([[0.5, 1]]), np.float32([[np.nan, 1]])])
def test_read_id_map_rejects_colors_and_fractions(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    with pytest.raises(InputError, match="not an id map"):
        read_id_map(tmp_path / "a.tif")

"""Every layout of a TIFF gives the same pixels, and an ambiguous one is refused."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from udaplugins.data import read_image, read_image_size
from udaplugins.utils import InputError

BANDS = np.random.default_rng(0).integers(0, 256, (7, 40, 48), np.uint8)
PLANES, RGB = BANDS[:3], np.dstack(BANDS[:3])
GRAY = np.dstack([BANDS[0]] * 3)
WIDEN = np.uint16(257)
PLANAR = {"photometric": "rgb", "planarconfig": "separate"}
MULTIBAND = {"photometric": "minisblack", "planarconfig": "contig"}
IMAGEJ = {"imagej": True, "metadata": {"axes": "CYX"}}
OME = {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}
PAGES = {"photometric": "minisblack", "metadata": None}

LAYOUTS = {
    "planar": (PLANES * WIDEN, {**PLANAR, "compression": "lzw"}, RGB),
    "big-endian": (RGB * WIDEN, {"byteorder": ">"}, RGB),
    "tiled-bigtiff": (RGB, {"bigtiff": True, "tile": (32, 32), "compression": "zstd"}, RGB),
    "white-is-zero": (~(BANDS[0] * WIDEN), {"photometric": "miniswhite"}, GRAY),
    "1-bit": (BANDS[0] < 128, {"photometric": "miniswhite"}, (GRAY >= 128) * 255),
    "12-bit": ((BANDS[0] * (4095 / 255)).round().astype("u2"), {"bitspersample": 12}, GRAY),
    "gray-alpha": (np.dstack(BANDS[:2]), {**MULTIBAND, "extrasamples": ["unassalpha"]}, GRAY),
    "3-bands": (RGB * WIDEN, MULTIBAND, RGB),
    "4-bands": (np.dstack(BANDS[:4]), MULTIBAND, RGB),
    "rgb-and-4-bands": (np.dstack(BANDS), {"photometric": "rgb", "planarconfig": "contig"}, RGB),
    "imagej-channels": (PLANES * WIDEN, IMAGEJ, RGB),
    "ome-channels": (PLANES * WIDEN, OME, RGB),
    "16-bit-cmyk": (
        ~np.dstack([RGB, np.full_like(BANDS[0], 255)]) * WIDEN,
        {"photometric": "separated"},
        RGB,
    ),
}


@pytest.mark.parametrize(("stored", "options", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_read_image_reads_tiff_layout(tmp_path, stored, options, expected):
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **options)
    assert np.array_equal(read_image(path), expected)
    assert read_image_size(path) == (40, 48)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("P", "packbits"), ("YCbCr", "raw"), ("YCbCr", "jpeg"), ("RGB", "jpeg")],
)
def test_read_image_reads_tiff_that_pillow_wrote(tmp_path, mode, compression):
    colors = Image.fromarray(RGB[:3, :3].repeat(16, 0).repeat(16, 1)).convert(mode)
    colors.save(tmp_path / "a.tif", compression=compression)
    difference = read_image(tmp_path / "a.tif") - np.array(colors.convert("RGB"), int)
    assert np.abs(difference).mean() < (3 if "jpeg" in compression else 1)


def test_read_image_divides_by_associated_alpha(tmp_path):
    stored = np.dstack([RGB // 3, np.full_like(BANDS[0], 85)])
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extrasamples=["assocalpha"])
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB // 3 * 3)


@pytest.mark.parametrize("subfiletype", [0, 1])
@pytest.mark.parametrize("steps", [(1, 2, 4), (8, 1)], ids=["pyramid", "thumbnail-first"])
def test_read_image_skips_reduced_pages(tmp_path, steps, subfiletype):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for step in steps:
            writer.write(RGB[::step, ::step], subfiletype=subfiletype * (step > 1), metadata=None)
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        (np.dstack(BANDS), MULTIBAND, "7 bands"),
        (np.dstack(BANDS), {"photometric": "minisblack"}, "7 bands"),
        (BANDS[:2], IMAGEJ, "2 bands"),
        (BANDS, OME, "7 bands"),
        (PLANES, PAGES, "stack of 3 pages"),
    ],
)
def test_read_image_needs_channels_for_ambiguous_bands(tmp_path, stored, options, cause):
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **options)
    with pytest.raises(InputError, match=rf"a\.tif .*{cause}.* INPUT\.CHANNELS"):
        read_image(path)
    assert np.array_equal(read_image(path, channels=[1, 0, 1]), np.dstack(BANDS[[1, 0, 1]]))


@pytest.mark.parametrize("options", [IMAGEJ, OME])
@pytest.mark.parametrize(("axes", "cause"), [("ZYX", "3 slices"), ("TYX", "3 time points")])
def test_read_image_rejects_stack(tmp_path, options, axes, cause):
    tifffile.imwrite(tmp_path / "a.tif", PLANES, **options | {"metadata": {"axes": axes}})
    with pytest.raises(InputError, match=f"stack of {cause}"):
        read_image(tmp_path / "a.tif", channels=[0])


def test_read_image_rejects_pages_of_different_sizes(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB)
        writer.write(RGB[:30])
    with pytest.raises(InputError, match="stack of 2 pages"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [IMAGEJ, OME, {**PLANAR, "compression": "lzw"}])
def test_read_image_rejects_truncated_planes(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES, **options)
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(InputError, match="damaged"):
        read_image(path)


def test_read_image_does_not_call_unsupported_tiff_damaged(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", RGB)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(tifffile.COMPRESSION.JBIG)
    with pytest.raises(InputError, match=r"unsupported .*JBIG"):
        read_image(path)

"""16-bit images are scaled by the right white level, or refused."""

import cv2
import numpy as np
import pytest

from udaplugins.data import open_images, read_image
from udaplugins.utils import InputError

VALUES = np.random.default_rng(0).integers(0, 4096, (64, 96), np.uint16)  # 12 bits
REFUSAL = r"INPUT\.WHITE_LEVEL .* 4095 for 12 bits"


@pytest.mark.parametrize(
    ("region", "value"),
    [(np.s_[5, 5], 65535), (np.s_[5, 5:8], 50_000), (np.s_[:, :60], 65535)],
    ids=["hot-pixel", "hot-cluster", "missing-data"],
)
def test_read_image_detects_12_bits_despite_outliers(tmp_path, region, value):
    pixels, path = VALUES.copy(), tmp_path / "a.png"
    pixels[region] = value
    cv2.imwrite(path, pixels)
    with pytest.raises(InputError, match=REFUSAL):
        read_image(path)
    for level in (4095, 65535):
        expected = np.minimum(pixels / level, 1) * 255
        np.testing.assert_allclose(read_image(path, level)[..., 0], expected, atol=0.501)


def test_read_image_detects_16_bits_on_dark_background(tmp_path):
    pixels, path = VALUES // 8, tmp_path / "a.png"
    pixels[:10, :10] = 40_000
    cv2.imwrite(path, pixels)
    with pytest.raises(InputError, match=r"more than the 12 bits .* INPUT\.WHITE_LEVEL.* set 4096"):
        read_image(path, 4095)
    assert read_image(path, 4096).max() == 255


def test_read_image_accepts_blank_16_bit_tile(tmp_path):
    cv2.imwrite(tmp_path / "a.png", VALUES * 0)
    assert not read_image(tmp_path / "a.png").any()


def open_frames(directory, factors):
    for index, factor in enumerate(factors):
        cv2.imwrite(directory / f"{index}.png", VALUES * factor)
    return open_images(str(directory))


def test_dataset_accepts_one_dark_frame(tmp_path):
    dataset = open_frames(tmp_path, [1, 16, 16])
    assert dataset.read_image(dataset.records[0]).max() == 16


def test_dataset_rejects_12_bits_despite_one_bright_frame(tmp_path):
    dataset = open_frames(tmp_path, [1, 1, 16])
    with pytest.raises(InputError, match=REFUSAL):
        dataset.read_image(dataset.records[0])

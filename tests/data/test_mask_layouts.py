"""Finding and pairing images and masks."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest

from tests.support import save_png, write_coco_directory
from udaplugins.data import get_label_formats, open_dataset
from udaplugins.utils import InputError


def write_files(directory, names):
    for name in names.split():
        if name.lower().endswith((".png", ".jpg", ".tif")):
            save_png(directory / name, np.array([[0, 255]], np.uint8))
        else:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text("{}")
    return directory


def list_pairs(root, path="", **options):
    records = open_dataset(str(root / path), **options).records
    return {x["name"]: Path(x["label_file_name"]).relative_to(root).as_posix() for x in records}


@pytest.mark.parametrize(
    ("image", "mask", "others", "path"),
    [
        ("Images/a.jpg", "Masks/A.PNG", "Masks/._a.png Masks/.DS_Store info.json", ""),
        ("image/a.jpg", "label/a_label.png", "label/b.png", ""),
        ("img/a.jpg", "annotations/a.jpg.png", "labels/a.txt", ""),
        ("images/a_sat.jpg", "masks/a_mask.png", "", ""),
        ("images/é.jpg", unicodedata.normalize("NFD", "masks/é.png"), "", ""),
        (
            "img_dir/val/a.jpg",
            "ann_dir/val/a.png",
            "img_dir/train/a.jpg ann_dir/train/a.png",
            "img_dir/val",
        ),
        ("a.jpg", "a_mask.png", "a_overlay.png b_mask.png", ""),
        ("train/a.jpg", "train/a_mask.png", "README.txt", ""),
        ("face_mask.jpg", "face_mask_mask.png", "", ""),
        ("a_img.tif", "a_masks.tif", "a_img_flows.tif a_img_seg.npy", ""),
        ("a.tif", "masks/a_cp_masks.png", "flows/a_flows_cp_masks.tif", ""),
        ("a.tif", "a_cp_masks.png", "a_cp_output_cp_masks.png a_outlines_cp_masks.png", ""),
    ],
)
def test_masks_format_pairs_image_with_mask(tmp_path, image, mask, others, path):
    write_files(tmp_path, f"{image} {mask} {others}")
    assert list_pairs(tmp_path, path) == {Path(image).name: mask}


def test_masks_format_prefers_exact_stem(tmp_path):
    write_files(tmp_path, "images/a.png images/a_mask.png masks/a.png masks/a_mask.png")
    assert list_pairs(tmp_path) == {"a.png": "masks/a.png", "a_mask.png": "masks/a_mask.png"}


def test_masks_format_needs_no_images_for_scoring(tmp_path):
    write_files(tmp_path, "masks/a_mask.png")
    assert list_pairs(tmp_path, need_images=False) == {"a.png": "masks/a_mask.png"}
    with pytest.raises(InputError, match=r"lacks 1 files: .*images/a\.png"):
        list_pairs(tmp_path)


def test_masks_format_names_mask_without_image(tmp_path, caplog):
    assert list(list_pairs(write_files(tmp_path, "images/a.jpg masks/a.png masks/b.png"))) == [
        "a.jpg"
    ]
    assert "masks without an image: b.png" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images/a.jpg images/day2/a.jpg masks/a.png", r"lacks 1 files: .*masks/day2/a\.png"),
        ("a.jpg a_mask.png a1.jpg", r"lacks 1 files: .*a1_mask\.png"),
        ("images/a.jpg masks/a.png masks/a.tif", r"a\.jpg has two masks"),
        ("a.jpg a_mask.png a_label.png", r"a\.jpg has two masks"),
        ("images/a.jpg images/a.png masks/a.png", r"mask of a\.jpg or of a\.png"),
        ("images/a.jpg masks/a.png gt/a.png", "gt, .*masks all hold masks"),
        ("images/img_1.jpg masks/mask_1.png", "No file in .* is named after an image"),
        ("a.tif a_seg.npy", "_seg.npy files are pickles"),
        ("train/a.jpg train/a_mask.png valid/b.jpg valid/b_mask.png", "2 splits.*train, .*valid"),
        ("train/images/a.jpg train/masks/a.png test/images/a.jpg test/masks/a.png", "2 splits"),
        ("img_dir/train/a.jpg img_dir/val/a.jpg ann_dir/train/a.png", "2 splits.*img_dir/train"),
    ],
)
def test_masks_format_rejects_ambiguous_layout(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        list_pairs(write_files(tmp_path, names))


@pytest.mark.parametrize(
    "names",
    [
        "images/a.jpg labels/a.txt data.yaml",
        "train/images/a.jpg train/labels/a.txt",
        "a.png a.json",
        "images/a.jpg annotations.xml",
        "JPEGImages/a.jpg Annotations/a.xml",
        "images/a.jpg labels/a.png panoptic/a.png classes.json",
        "a.jpg face_mask.jpg",
    ],
)
def test_mask_formats_do_not_match_other_layouts(tmp_path, names):
    formats = [get_label_formats()[x] for x in ("masks", "voc", "kitti", "kitti-mots")]
    write_files(tmp_path, names)
    assert [x.name for x in formats if x.matches(tmp_path)] == []


def test_masks_format_yields_to_coco_panoptic(tmp_path):
    categories = [{"id": 1, "name": "cell", "isthing": 1}]
    frames = [("a.png", np.ones((1, 2), int), [{"id": 1, "category_id": 1}])]
    write_files(write_coco_directory(tmp_path, categories, frames), "labels/a.png")
    assert open_dataset(str(tmp_path)).classes.names == ["cell"]

"""A directory's photos are all found, and everything else in it is accounted for."""

import json
import os
from pathlib import Path

import pytest
from PIL import Image

from udaplugins.data import open_image_directory, open_images
from udaplugins.data.images import list_images
from udaplugins.utils import JOURNAL_NAME, InputError

# The photos, and the other files
LAYOUTS = {
    "suffixes": ("a.jpg b.v1.JPG", "a_mask.png a-label.png a_cp_masks.tif b.v1_MASK_2.png"),
    "cellpose": ("a_img.tif", "a_masks.tif a_img_flows.tif a_img_cp_output.png"),
    "prefixes": ("img_1.tif img_2.tif", "mask_1.tif mask_2.tif"),
    "voc": ("JPEGImages/a.jpg", "SegmentationClass/a.png SegmentationObjectVisualization/a.jpg"),
    "cityscapes": (
        "leftImg8bit/val/ulm/ulm_0_19_leftImg8bit.png",
        "gtFine/val/ulm/ulm_0_19_gtFine_color.png gtFine/train/bonn/bonn_0_1_gtFine_labelIds.png",
    ),
    "coco": ("val2017/1.jpg", "annotations/panoptic_val2017/1.png"),
    "mapillary": ("training/images/a.jpg", "training/v2.0/instances/a.png"),
    "mask-per-object": ("a/images/a.png", "a/masks/x.png a/masks/y.png"),
    "named-directories": ("PNGImages/p1.png train/q.jpg", "PedMasks/p1_mask.png train_gt/q.png"),
    "masks-below-photos": ("a.jpg b.jpg", "masks/a.png"),
    "old-predictions": ("a.jpg", "out/panoptic.json out/panoptic/x.png out/overlays/x.jpg"),
    "run": ("a.jpg", "run/config.yaml run/metrics.json run/check.png run/inference/t/x.png"),
    "check": ("a.jpg", "output/check.png"),
    "mask-photos": ("face_mask.jpg label.jpg bank/check.png bank/b.png b_mask.jpg", ""),
    "mask-classes": ("with_mask/1.jpg without_mask/1.jpg", ""),
    "repeated-names": ("day1/1.jpg day2/1.jpg ir/1.png vis/1.png", ""),
    "label-photos": ("bottles/a.jpg bottles/b.jpg labels/c.jpg labels/d.jpg", ""),
    "task-directory": ("classification/1.jpg segmentation/images/1.jpg", ""),
}


def create_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_paths(dataset, directory):
    return {Path(x["file_name"]).relative_to(directory).as_posix() for x in dataset.records}


def list_skipped(dataset):
    return {name for names in dataset.skipped.values() for name in names}


@pytest.mark.parametrize(("photos", "others"), LAYOUTS.values(), ids=LAYOUTS)
def test_open_images_separates_photos_from_derived_files(tmp_path, photos, others):
    create_files(tmp_path, f"{photos} {others}")
    dataset = open_images(str(tmp_path))
    assert list_paths(dataset, tmp_path) == set(photos.split())
    assert list_skipped(dataset) == {x for x in others.split() if not x.endswith(("json", "yaml"))}


def test_open_image_directory_names_labeled_photos_as_their_dataset(tmp_path):
    create_files(tmp_path, "images/a.jpg images/b.jpg day2/a.jpg vis/a.jpg panoptic/a.png")
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "file_name": "a.png", "segments_info": []}],
        "categories": [{"id": 1, "name": "cell", "isthing": 1}],
    }
    (tmp_path / "panoptic.json").write_text(json.dumps(content))
    for name in (str(tmp_path), f"coco-panoptic:{tmp_path}"):
        assert [x["name"] for x in open_images(name).records] == ["day2/a.jpg", "a.jpg", "b.jpg"]


def test_open_image_directory_uses_journal_images_only_if_nothing_else_remains(tmp_path):
    create_files(tmp_path, "out/images/a.jpg out/x/1.png")
    lines = '{"files": ["x/1.png"]}\n{"images": ["images/a.jpg"]}\n{"fi'
    (tmp_path / "out" / JOURNAL_NAME).write_text(lines)
    assert list_paths(open_image_directory(tmp_path / "out"), tmp_path) == {"out/images/a.jpg"}
    with pytest.raises(InputError, match="no images, only 2 labels or outputs"):
        open_image_directory(tmp_path)
    create_files(tmp_path, "out/a.jpg")
    assert list_paths(open_image_directory(tmp_path / "out"), tmp_path) == {"out/a.jpg"}


def test_open_image_directory_logs_one_warning_for_skipped_files(tmp_path, caplog):
    create_files(tmp_path, "a.jpg a_mask.png b.CR2 c.mp4 a.txt notes.md Thumbs.db @eaDir/t.jpg")
    assert list_skipped(open_image_directory(tmp_path)) == {"a_mask.png", "b.CR2", "c.mp4"}
    (message,) = caplog.messages
    assert all(name in message for name in ("a_mask.png", "b.CR2", "1 videos (c.mp4)"))


def test_open_images_rejects_dead_links_and_unreadable_directories(tmp_path, monkeypatch):
    create_files(tmp_path, "a.jpg private/b.jpg")
    for name in ("c.jpg", "day2", "notes.txt"):
        (tmp_path / name).symlink_to("missing")
    scan_directory = os.scandir

    def deny_private_directory(path):  # Permissions do not bind root.
        if str(path).rstrip("/").endswith("private"):
            raise PermissionError(path)
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", deny_private_directory)
    assert list_skipped(open_image_directory(tmp_path)) == {"c.jpg", "day2", "private/"}
    for read in (lambda: open_images(str(tmp_path)), lambda: list_images(tmp_path)):
        with pytest.raises(InputError, match=r"3 dead links .*: c\.jpg, day2, private/"):
            read()


def test_list_images_visits_each_linked_directory_once(tmp_path):
    create_files(tmp_path, "data/z/a.jpg data/z.jpg data/z-1/a.jpg other/b.jpg unrelated/c.jpg")
    for name, target in {"alias": "z", "z/loop": "..", "up": "..", "other": "../other"}.items():
        (tmp_path / "data" / name).symlink_to(target)
    expected = sorted(
        tmp_path / "data" / x for x in ("z/a.jpg", "z.jpg", "z-1/a.jpg", "other/b.jpg")
    )
    assert list_images(tmp_path / "data") == expected


def test_open_images_keeps_photos_without_labelme_file(tmp_path, caplog):
    (tmp_path / "empty").mkdir()
    for name in "abc":
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.jpg")
    shape = {"label": "cell", "points": [[0, 0], [6, 0], [6, 6]], "shape_type": "polygon"}
    (tmp_path / "a.json").write_text(json.dumps({"shapes": [shape], "imagePath": "a.jpg"}))
    assert [x["name"] for x in open_images(str(tmp_path)).records] == ["a.jpg", "b.jpg", "c.jpg"]
    assert not caplog.messages


def test_open_images_ignores_invalid_yolo_labels(tmp_path):
    create_files(tmp_path, "images/train/a.jpg images/val/b.jpg labels/train/a.txt")
    (tmp_path / "labels/train/a.txt").write_text("7 not a polygon")
    (tmp_path / "data.yaml").write_text("names: [cell]\ntrain: images/train\nval: images/val\n")
    assert [x["name"] for x in open_images(str(tmp_path / "data.yaml")).records] == ["a.jpg"]
    assert len(open_images(f"yolo:{tmp_path}").records) == 2

import json
import shutil

import cv2
import numpy as np
import pytest
from panopticapi.utils import rgb2id
from PIL import Image

from tests.support import (
    build_tiny_config,
    get_shared_path,
    rewrite_json,
    save_png,
    write_cityscapes,
    write_coco_directory,
    write_synthia,
)
from udaplugins.data import open_dataset, read_image
from udaplugins.data.catalog import open_images, register_builtin_datasets
from udaplugins.data.streams import TargetStream
from udaplugins.utils import InputError

register_builtin_datasets()


def describe_segments(dataset, index=0):
    _, label = dataset.read(dataset.records[index])
    rows = zip(label.segments, label.compute_areas(), strict=True)
    return sorted((dataset.classes[s.class_id].name, s.is_crowd, area) for s, area in rows)


@pytest.mark.parametrize("nested", [False, True])
def test_synthia_reads_instances_and_merges_stuff(datasets_root, nested):
    directory = write_synthia(datasets_root)
    if nested:
        directory.rename(datasets_root / "RAND_CITYSCAPES")
        directory.mkdir()
        shutil.move(datasets_root / "RAND_CITYSCAPES", directory)
    box = 64 * 80
    assert describe_segments(open_dataset("synthia")) == [
        ("car", False, box),  # Instance value 0 is an instance too.
        ("car", False, box),
        ("person", False, box),  # It shares its instance value with a car.
        ("road", False, 130 * 320 - 3 * box - 8 * 80),
        ("sky", False, 66 * 320 - 56 * 80),
        ("traffic sign", False, box),
    ]


def test_synthia_maps_every_id_to_train_id(datasets_root):
    directory = write_synthia(datasets_root, 1)
    bgr = np.zeros((1, 23, 3), np.uint16)
    bgr[..., 2] = np.arange(23)
    save_png(directory / "GT/LABELS/0000000.png", bgr)
    dataset = open_dataset("synthia")
    train_ids = dataset.read_label(dataset.records[0]).to_semantic_map(255, ignore_crowds=True)
    assert train_ids[0].tolist() == [
        *(255, 10, 2, 0, 1, 4, 8, 5, 13, 7, 11, 18, 17, 255, 255, 6, 9, 12, 14, 15, 16, 3, 255)
    ]


def test_synthia_rejects_8_bit_label(datasets_root):
    path = write_synthia(datasets_root) / "GT/LABELS/0000000.png"
    Image.open(path).save(path)
    with pytest.raises(InputError, match=r"0000000\.png is not a 16-bit"):
        describe_segments(open_dataset("synthia"))


def test_cityscapes_reads_instances_and_crowds(datasets_root):
    write_cityscapes(datasets_root, "val")
    box = 40 * 30
    assert describe_segments(open_dataset("cityscapes_val")) == [
        ("car", False, box),
        ("car", False, box),
        ("person", False, box),
        ("person", True, box),
        ("road", False, 82 * 256 - 6 * box),
        ("sky", False, 40 * 256),
        ("terrain", False, box),
    ]


def test_cityscapes_colors_and_label_ids_match_kitti_files(datasets_root):
    kitti = get_shared_path("formats/kitti_semantics/training")
    directory = write_cityscapes(datasets_root, "val", 1)
    label_ids = np.array(Image.open(kitti / "semantic/000002_10.png")).astype(np.uint16)
    save_png(next(directory.glob("gtFine/val/*/*.png")), label_ids)
    dataset = open_dataset("cityscapes_val")
    semantic = dataset.read_label(dataset.records[0]).to_semantic_map(255, ignore_crowds=False)
    colors = np.array([category.color for category in dataset.classes])
    expected = read_image(kitti / "semantic_rgb/000002_10.png")
    assert (semantic != 255).mean() > 0.8
    assert np.array_equal(colors[semantic[semantic != 255]], expected[semantic != 255])


def test_target_stream_needs_no_labels_unlike_open_dataset(datasets_root):
    write_cityscapes(datasets_root, "train", labeled=False)
    stream = TargetStream(build_tiny_config({"DATASETS.TARGET": "cityscapes_train"}))
    assert stream[0].keys() == {"file_name", "image"}
    with pytest.raises(InputError, match=r"lacks 2 files.*gtFine_instanceIds"):
        open_dataset("cityscapes_train")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("synthia", "DETECTRON2_DATASETS"),
        ("cityscapes_val", "DETECTRON2_DATASETS"),
        ("cityscape_val", "Did you mean 'cityscapes_val'"),
        ("no/such/directory", "neither a directory nor registered"),
    ],
)
def test_open_dataset_gives_hint_for_missing_dataset(datasets_root, name, message):
    with pytest.raises(InputError, match=message):
        open_dataset(name)


def test_coco_panoptic_matches_panopticapi_on_coco_examples(coco_examples):
    dataset = open_dataset(str(coco_examples))
    content = json.loads((coco_examples / "panoptic.json").read_text())
    names = {category["id"]: category["name"] for category in content["categories"]}
    assert len(dataset.records) == 2
    for record, annotation in zip(dataset.records, content["annotations"], strict=True):
        _, label = dataset.read(record)
        ids = rgb2id(np.array(Image.open(record["label_file_name"])))
        listed = zip(annotation["segments_info"], label.segments, strict=True)
        for segment_id, (info, segment) in enumerate(listed, 1):
            assert np.array_equal(label.segment_map == segment_id, ids == info["id"])
            assert dataset.classes[segment.class_id].name == names[info["category_id"]]
            assert segment.is_crowd == info["iscrowd"]


@pytest.fixture
def directory(tmp_path):
    ids = np.array([[0, 70000, 70000, 3]])
    categories = [{"id": 9, "name": "cat", "isthing": 1}, {"id": 0, "name": "sky", "isthing": 0}]
    segments = [{"id": 70000, "category_id": 9}, {"id": 3, "category_id": 0}]
    return write_coco_directory(tmp_path, categories, [("sub/a.b c.png", ids, segments)])


def test_coco_panoptic_accepts_bom_backslashes_and_string_ids(directory):
    def add_json_quirks(content):
        annotation = content["annotations"][0]
        annotation["image_id"] = "0"
        annotation["file_name"] = content["images"][0]["file_name"] = "sub\\a.b c.png"
        annotation["segments_info"][0] = {"id": 70000, "category_id": "9", "area": 12345}

    rewrite_json(directory, add_json_quirks)
    index = directory / "panoptic.json"
    index.write_text(index.read_text(), encoding="utf-8-sig")
    assert describe_segments(open_dataset(str(directory))) == [("cat", False, 2), ("sky", False, 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["categories"][0].pop("isthing"), "lacks the field 'isthing'"),
        (lambda c: c["categories"].pop(0), "category id 9"),
        (lambda c: c["categories"][0].update(id=0), "category id 0 occurs twice"),
        (lambda c: c["annotations"].clear(), "has no annotations"),
        (lambda c: c["annotations"][0]["segments_info"].pop(), "segment ids 3,"),
        (lambda c: c["images"][0].update(file_name="gone.png"), r"lacks 1 files.*gone\.png"),
        (lambda c: c.update(images=7), "not COCO JSON"),
    ],
)
def test_coco_panoptic_reports_invalid_json(directory, change, message):
    rewrite_json(directory, change)
    with pytest.raises(InputError, match=message):
        describe_segments(open_dataset(str(directory)))


def test_dataset_read_reports_size_mismatch_and_damaged_image(directory):
    image = directory / "images/sub/a.b c.png"
    save_png(image, np.zeros((2, 4, 3), np.uint8))
    with pytest.raises(InputError, match=r"is 4x2, but its label .* is 4x1"):
        describe_segments(open_dataset(str(directory)))
    image.write_bytes(b"")
    with pytest.raises(InputError, match=r"a\.b c\.png is damaged"):
        describe_segments(open_dataset(str(directory)))


def test_open_images_recurses_and_skips_label_directories(tmp_path):
    expected = ["a.JPG", "deep/er/a.png", "set/images/é.png"]
    for name in [*expected, "._a.png", ".cache/b.png", "set/panoptic/c.png", "set/labels/c.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "notes.txt").touch()
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert [record["name"] for record in open_images(str(tmp_path)).records] == expected


def test_read_image_returns_upright_8_bit_rgb(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4), (255, 0, 0)).save(tmp_path / "turned.jpg", exif=exif)
    rotated = read_image(tmp_path / "turned.jpg")
    assert rotated.shape == (8, 4, 3) and rotated[0, 0].argmax() == 0
    cv2.imwrite(str(tmp_path / "deep.png"), np.full((1, 1), 100 * 257, np.uint16))
    assert read_image(tmp_path / "deep.png").tolist() == [[[100, 100, 100]]]

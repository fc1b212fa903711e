"""The writers of the YOLO, LabelMe and CVAT formats."""

import json
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import supervision
import yaml
from PIL import Image, ImageDraw

from udaplugins.data import ImageNamer, get_label_formats, open_dataset
from udaplugins.structures import Category, ClassTable, Label, Segment
from udaplugins.utils import InputError

FORMATS = ("yolo", "labelme", "cvat")
THING_NAMES = ["no", "007", "a: b", '<&> "é" 猫 #1']
SEGMENTS = [
    *(Segment(0), Segment(1)),
    *(Segment(2, score=0.5), Segment(3, score=0.25), Segment(4), Segment(5, is_crowd=True)),
]


def create_classes(first_name="background"):
    stuff = [Category(name, (90, 90, 90), is_thing=False) for name in (first_name, "road")]
    return ClassTable((*stuff, *(Category(x, (1, 2, 3), is_thing=True) for x in THING_NAMES)))


def create_label():
    """Split stuff, a ring, a split object, a disk in the stuff, a crowd and void."""
    ids = np.ones((120, 200), np.int32)
    ids[80:, :90] = ids[80:, 110:] = 2
    cv2.circle(ids, (35, 35), 25, 3, thickness=12)
    ids[5:30, 80:100] = ids[5:30, 110:130] = 4
    cv2.circle(ids, (40, 100), 12, 5, thickness=-1)
    ids[40:60, 150:200] = 6
    ids[:10, 190:] = 0
    return Label(ids, SEGMENTS)


def write_dataset(directory, format_name, classes=None, label=None, name="a.png"):
    label, image = label or create_label(), ImageNamer().assign_name(name)
    writer = get_label_formats()[format_name].create_writer(directory, classes or create_classes())
    writer.write_index([writer.write_label(image, label)])
    (path := directory / writer.get_image_file(image)).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", label.segment_map.shape[::-1]).save(path)
    return writer


def compute_iou(first, second):
    return np.logical_and(first, second).sum() / np.logical_or(first, second).sum()


@pytest.mark.parametrize("first_name", ["background", "sky"])
@pytest.mark.parametrize("format_name", FORMATS)
def test_writer_keeps_classes_holes_and_split_objects(tmp_path, format_name, first_name):
    classes, expected, name = create_classes(first_name), create_label(), "x/images/<é & 1>.png"
    writer = write_dataset(tmp_path, format_name, classes, name=name)
    dataset = open_dataset(str(tmp_path))
    assert [record["name"] for record in dataset.records] == [name]
    assert (dataset.classes.names, dataset.classes.things) == (classes.names, classes.things)
    label = dataset.read(dataset.records[0])[1]
    is_yolo = format_name == "yolo"
    assert sorted(label.segments) == [Segment(x.class_id) if is_yolo else x for x in SEGMENTS]
    maps = [x.to_semantic_map(255, ignore_crowds=False) for x in (label, expected)]
    assert min(compute_iou(maps[0] == i, maps[1] == i) for i in range(6)) >= 0.95
    changes = writer.changed_pixels
    void_area = changes["void becomes background"]
    assert void_area == (100 if is_yolo and first_name == "background" else 0)
    assert changes["crowds become single objects"] == (1000 if is_yolo else 0)
    error_count = (maps[0] != maps[1]).sum() - void_area
    assert error_count <= changes["outline simplification"] <= 2 * error_count


def test_cvat_writer_is_exact(tmp_path):
    assert not write_dataset(tmp_path, "cvat").changed_pixels
    dataset = open_dataset(str(tmp_path))
    assert dataset.classes == create_classes()
    label, expected = dataset.read_label(dataset.records[0]), create_label()
    maps = [x.to_semantic_map(255, ignore_crowds=False) for x in (label, expected)]
    assert np.array_equal(*maps)
    mask = ElementTree.parse(tmp_path / "annotations.xml").find("image/mask[@label='007']")
    assert mask.get("rle").startswith("0, 20, 10, 40, 10, ")
    assert [mask.get(x) for x in ("left", "top", "width", "height")] == ["80", "5", "50", "25"]


def test_yolo_writer_suits_ultralytics_rasterization(tmp_path):
    write_dataset(tmp_path, "yolo")
    names = yaml.safe_load((tmp_path / "data.yaml").read_bytes())["names"]
    assert names == dict(enumerate(["road", *THING_NAMES]))
    rows = [
        np.array(x.split(), float) for x in (tmp_path / "labels/a.txt").read_text().splitlines()
    ]
    assert [row[0] for row in rows] == [0, 0, 1, 2, 3, 4]
    vertex_counts = [len(row) // 2 for row in rows]
    assert vertex_counts[4] <= 16  # The disk
    assert vertex_counts[5] == 4  # The rectangle
    for row in rows[2:]:
        points = (row[1:].reshape(-1, 2) * (200, 120)).astype(np.int32)
        mask = cv2.fillPoly(np.zeros((120, 200), np.uint8), [points], 1)
        assert compute_iou(mask, create_label().segment_map == row[0] + 2) >= 0.95


def test_labelme_writer_suits_pillow_rasterization(tmp_path):
    write_dataset(tmp_path, "labelme")
    content = json.loads((tmp_path / "images/a.json").read_bytes())
    assert (content["imagePath"], content["imageData"]) == ("a.png", None)
    for segment_id, name in enumerate(THING_NAMES, 3):
        mask = Image.new("1", (content["imageWidth"], content["imageHeight"]))
        for shape in (x for x in content["shapes"] if x["label"] == name):
            ImageDraw.Draw(mask).polygon(list(map(tuple, shape["points"])), fill=1, outline=1)
        assert compute_iou(np.array(mask), create_label().segment_map == segment_id) >= 0.95


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("density", [0, 0.002, 0.5])
def test_writer_keeps_empty_and_noisy_labels(tmp_path, format_name, density):
    mask = np.random.default_rng(0).random((40, 50)) < density
    write_dataset(tmp_path, format_name, label=Label(mask.astype(np.int32) + 1, SEGMENTS[:3:2]))
    dataset = open_dataset(str(tmp_path))
    actual = dataset.read_label(dataset.records[0]).segment_map > 1
    assert (actual != mask).sum() <= 0.03 * mask.sum()


@pytest.mark.parametrize("format_name", FORMATS)
def test_writer_refuses_control_character_in_class_name(tmp_path, format_name):
    with pytest.raises(InputError, match="control character"):
        write_dataset(tmp_path, format_name, create_classes("a\x01"))


def test_cvat_writer_refuses_file_name_that_xml_cannot_hold(tmp_path):
    with pytest.raises(InputError, match="XML cannot hold"):
        write_dataset(tmp_path, "cvat", name="a\x01.png")


def test_yolo_writer_output_opens_in_supervision(tmp_path):
    write_dataset(tmp_path, "yolo")
    paths = (str(tmp_path / name) for name in ("images", "labels", "data.yaml"))
    dataset = supervision.DetectionDataset.from_yolo(*paths)
    detections = dataset[0][2]
    assert [dataset.classes[i] for i in detections.class_id] == ["road", "road", *THING_NAMES]
    # It rounds vertices and includes the outline, which adds pixels at the right and the bottom.
    for mask, box in zip(detections.mask[2:], create_label().compute_boxes()[2:], strict=True):
        assert mask[box[1] : box[3] + 1, box[0] : box[2] + 1].sum() == mask.sum()
    for segment_id, mask in enumerate(detections.mask[2:], 3):
        assert mask[create_label().segment_map == segment_id].mean() >= 0.9

"""Finding a COCO export's index and files, its quirks, and results files."""

import json

import numpy as np
import pytest

from tests.data.test_coco_layouts import get_matching_formats
from tests.support import rewrite_json, save_png, write_coco_directory
from udaplugins.data import open_dataset, open_predictions
from udaplugins.data.formats.coco.coco_detection import find_json_files
from udaplugins.utils import InputError

SQUARE = [[2, 2, 6, 2, 6, 6, 2, 6]]
OTHER_SQUARE = [[7, 0, 9, 0, 9, 2, 7, 2]]
SKY_AND_CAR = [{"id": 5, "name": "sky", "isthing": 0}, {"id": 9, "name": "car", "isthing": 1}]


def write_export(root, names=("a.png",), files=None, index="a.json", annotations=None, **fields):
    """By default, each image is 10x8 and has one square of the class car."""
    for file in [f"images/{name}" for name in names] if files is None else files:
        save_png(root / file, np.zeros((8, 10, 3), np.uint8))
    if annotations is None:
        annotations = [{"image_id": i} for i in range(len(names))]
    defaults = {"image_id": 0, "category_id": 1, "segmentation": SQUARE}
    content = {
        "images": [
            {"id": i, "file_name": x, "width": 10, "height": 8} for i, x in enumerate(names)
        ],
        "annotations": [defaults | annotation for annotation in annotations],
        "categories": [{"id": 1, "name": "car"}],
    }
    (root / index).parent.mkdir(parents=True, exist_ok=True)
    (root / index).write_text(json.dumps(content | fields))
    return str(root / index)


def list_segments(dataset, index=0):
    label = dataset.read_label(dataset.records[index])
    rows = zip(label.segments, label.compute_areas().tolist(), strict=True)
    return sorted((dataset.classes[segment.class_id].name, area) for segment, area in rows)


def write_panoptic(root, names):
    segments = [{"id": 1, "category_id": 5}, {"id": 2, "category_id": 9}]
    frames = [(x, np.array([[1, 2, *[2] * i]]), segments) for i, x in enumerate(names)]
    return write_coco_directory(root, SKY_AND_CAR, frames)


def test_find_json_files_ignores_other_json(tmp_path):
    write_export(tmp_path)
    others = {
        "metrics.json": '{"iteration": 1, "images": 4}\n{"iteration": 2}',
        "notes.json": '{"categories": [{"id": 0, "name": "car"}], "info": {}}',
        "b.json": '{"shapes": [{"label": "annotations"}], "imagePath": "b.png"}',
        "tasks.json": '[{"id": 1, "annotations": [{"id": 1, "result": []}]}]',
        "results.json": '[{"image_id": 0, "category_id": 1, "score": 0.5}]',
        "captions.json": '{"images": [{"file_name": ""}], "annotations": [{"image_id": 0, '
        '"caption": "a"}]}',
        "empty.json": "",
    }
    for name, text in others.items():
        (tmp_path / name).write_text(text)
    assert find_json_files(tmp_path) == [tmp_path / "a.json"]


@pytest.mark.parametrize("length", [50, 100, 150, -1])
def test_open_dataset_reports_truncated_index_beside_other_json(tmp_path, length):
    write_export(tmp_path)
    (tmp_path / "notes.json").write_text("{}")
    (tmp_path / "a.json").write_text((tmp_path / "a.json").read_text()[:length])
    assert get_matching_formats(tmp_path) == ["coco-instances"]
    with pytest.raises(InputError, match=r"a\.json is not COCO JSON \("):
        open_dataset(str(tmp_path))


def test_open_dataset_lists_formats_if_none_matches(tmp_path):
    with pytest.raises(InputError, match=r"no labels in a known format.*coco-instances, coco-pan"):
        open_dataset(str(tmp_path))


CITY = "bonn_000001_000019"
# The index, the names in it, their files, and other files of the same names
LAYOUTS = {
    "FiftyOne": ("labels.json", ["a.png"], ["data/a.png"], ["masks/a.png"]),
    "split": ("annotations/val.json", ["a.png"], ["images/val/a.png"], ["images/train/a.png"]),
    "split suffix": ("annotations/x_y_val.json", ["a.png"], ["val/a.png"], ["train/a.png"]),
    "nested split": ("val.json", ["a.png"], ["rgb/val/a.png"], ["rgb/train/a.png"]),
    "full name": ("a.json", ["val/a.png"], ["val/a.png"], ["images/a.png"]),
    "escapes": ("a.json", ["a%20%C3%A9.png"], ["images/a \u00e9.png"], []),
    "literal escape": ("a.json", ["a%20b.png"], ["images/a%20b.png"], ["images/a b.png"]),
    "letter case": ("a.json", ["Day\\A.PNG"], ["images/day/a.png"], []),
    "URL": ("a.json", ["https://example.com/x/a.png?size=1"], ["images/a.png"], []),
    "drive": ("a.json", ["C:\\x\\a.png", "C:\\x\\d\\a.png"], ["a.png", "d/a.png"], []),
    "two machines": ("a.json", ["C:\\x\\a.png", "/u/v/w/b.png"], ["a.png", "b.png"], []),
    "sibling": ("x/a.json", ["../photos/a.png"], ["photos/a.png"], []),
    "Cityscapes": (
        "gtFine/cityscapes_panoptic_val_trainId.json",
        [f"{CITY}_gtFine_leftImg8bit.png"],
        [f"leftImg8bit/val/bonn/{CITY}_leftImg8bit.png"],
        [],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_open_dataset_finds_listed_images(tmp_path, layout):
    index, names, files, others = LAYOUTS[layout]
    dataset = open_dataset(write_export(tmp_path, names, files + others, index))
    assert [x["file_name"] for x in dataset.records] == [str(tmp_path / x) for x in files]


def test_open_dataset_prefers_own_copy_to_absolute_path(tmp_path):
    original = tmp_path / "original/a.png"
    index = write_export(tmp_path, [str(original)], ["original/a.png"], "copy/a.json")
    (record,) = open_dataset(index).records
    assert (record["name"], record["file_name"]) == ("a.png", str(original))
    save_png(tmp_path / "copy/images/a.png", np.zeros((8, 10), np.uint8))
    assert open_dataset(index).records[0]["file_name"] == str(tmp_path / "copy/images/a.png")


@pytest.mark.parametrize(
    ("names", "files"),
    [
        (["a.png", "day2/a.png"], ["a.png"]),
        (["a.png", "day2/b.png"], ["a.png", "b.png"]),
        (["day1/a.png", "day2/b.png"], ["day1/a.png", "b.png"]),
        (["day1/a.png", "day2/a.png"], ["a.png"]),
        (["day2/a.png"], ["a.png", "day2/b.png"]),
        (["/x/day2/a.png"], ["a.png", "day2/b.png"]),
        (["/x/a.png", "/x/day2/b.png"], ["a.png", "b.png"]),
        (["a.png", "A.png"], ["a.png"]),
        (["a.png"], ["../masks/a.png", "../overlays/a.png"]),
    ],
)
def test_open_dataset_never_replaces_missing_image(tmp_path, names, files):
    with pytest.raises(InputError, match=r"lacks \d files"):
        open_dataset(write_export(tmp_path, names, [f"images/{x}" for x in files]))


@pytest.mark.parametrize("names", [["a.png", "day2/a.png"], ["day2/a.png"]])
def test_open_dataset_never_replaces_missing_label(tmp_path, names):
    write_panoptic(tmp_path, names)
    (tmp_path / "panoptic/day2/a.png").replace(tmp_path / "panoptic/a.png")
    (tmp_path / "panoptic/day2").rmdir()
    with pytest.raises(InputError, match=r"lacks 1 files.*panoptic/day2/a\.png"):
        open_dataset(str(tmp_path))


def test_open_dataset_rejects_image_in_two_directories(tmp_path):
    with pytest.raises(InputError, match=r"may be .*left/a\.png or .*right/a\.png"):
        open_dataset(write_export(tmp_path, files=["left/a.png", "right/a.png"]))


@pytest.mark.parametrize(
    ("categories", "expected"),
    [
        ([(1, "__background__"), (2, "b")], [("b", 4), ("background", 76)]),
        ([(1, "__ignore__"), (2, "b")], [("b", 4), ("background", 60)]),
        ([(1, "a"), (2, " A")], [("a", 4), ("a", 16), ("background", 60)]),
        ([(1, "a", 0), (2, "a", 0)], [("a", 20), ("background", 60)]),
        ([(1, "a.001"), (1, "a.002"), (2, "b.003")], [("a", 16), ("b.003", 4), ("background", 60)]),
        (
            [(1, "a.001"), (1, "a.003"), (2, "a.002"), (2, "a")],
            [("a", 4), ("a.001", 16), ("background", 60)],
        ),
    ],
)
def test_coco_instances_builds_classes_by_name(tmp_path, categories, expected):
    categories = [dict(zip(("id", "name", "isthing"), x, strict=False)) for x in categories]
    annotations = [{}, {"category_id": 2, "segmentation": OTHER_SQUARE}]
    index = write_export(tmp_path, annotations=annotations, categories=categories)
    assert list_segments(open_dataset(index)) == expected


def test_coco_panoptic_merges_categories_of_one_name(tmp_path):
    rewrite_json(
        write_panoptic(tmp_path, ["a.png"]), lambda x: x["categories"][0].update(name="car")
    )
    with pytest.raises(InputError, match="both a thing and stuff"):
        open_dataset(str(tmp_path))
    rewrite_json(tmp_path, lambda x: x["categories"][0].update(isthing=1))
    assert list_segments(open_dataset(str(tmp_path))) == [("car", 1), ("car", 1)]


@pytest.mark.parametrize("image_ids", [[0, 1], [0], [1]])
def test_coco_instances_reads_repeated_image_once(tmp_path, image_ids):
    annotations = [{"id": i, "image_id": i} for i in image_ids]
    dataset = open_dataset(write_export(tmp_path, ["a.png"] * 2, annotations=annotations))
    assert len(dataset.records) == 1
    assert list_segments(dataset) == [("background", 64), ("car", 16)]


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ([], "has no annotations"),
        ([{}, {"image_id": 2, "segmentation": OTHER_SQUARE}], r"a\.png has different labels"),
        ([{}, {}, {"segmentation": [[0.1, 0.1, 0.9, 0.1, 0.9, 0.9]]}], "from 0 to 1"),
        ([{"segmentation": [[20, 20, 30, 20, 30, 30]]}], "1 of 1 objects cover no pixel"),
        ([{"segmentation": {"size": [8, 10], "counts": "`2"}}], "cover no pixel"),
        ([{"segmentation": [[]], "bbox": [1, 1, 2, 2]}], "boxes but no masks"),
        ([{"image_id": 1, "segmentation": [[*SQUARE[0], 5]]}], r"b\.png has 9 values"),
        ([{"image_id": 1, "segmentation": [[*SQUARE[0], 5, None]]}], r"polygon of b\.png"),
    ],
)
def test_coco_instances_rejects_unusable_labels(tmp_path, annotations, message):
    with pytest.raises(InputError, match=rf"a\.json.*{message}"):
        open_dataset(write_export(tmp_path, ["a.png", "b.png", "a.png"], annotations=annotations))


@pytest.mark.parametrize(
    "polygon", [SQUARE[0], [[2, 2], [6, 2], [6, 6], [2, 6]], [*SQUARE, [1, 1]]]
)
def test_coco_instances_reads_polygon_notations(tmp_path, polygon):
    dataset = open_dataset(write_export(tmp_path, annotations=[{"segmentation": polygon}]))
    assert list_segments(dataset) == [("background", 64), ("car", 16)]


def test_coco_instances_reads_datumaro_masks_as_objects(tmp_path):
    annotations = [{}, {"segmentation": {"size": [8, 10], "counts": [0, 3, 77]}, "iscrowd": 1}]
    licenses = [{"name": "", "id": 0, "url": ""}]
    dataset = open_dataset(write_export(tmp_path, annotations=annotations, licenses=licenses))
    assert [x.is_crowd for x in dataset.read_label(dataset.records[0]).segments] == [False] * 3


def test_open_dataset_warns_of_images_without_annotation(tmp_path, caplog):
    index = write_export(tmp_path / "a", ["a.png", "b.png", "c.png"], annotations=[{}])
    assert len(open_dataset(index).records) == 3
    panoptic = write_panoptic(tmp_path / "b", ["a.png", "b.png"])
    rewrite_json(panoptic, lambda content: content["annotations"].pop())
    assert len(open_dataset(str(panoptic)).records) == 1
    assert (
        "2 of 3 images have no annotation and count as all background: b.png, c.png" in caplog.text
    )
    assert "1 images have no annotation and are skipped: b.png" in caplog.text


@pytest.mark.parametrize("removed", [["images"], ["categories"], ["images", "categories"], []])
def test_open_predictions_takes_missing_ids_from_truth(tmp_path, removed):
    truth = open_dataset(str(write_panoptic(tmp_path / "truth", ["a.png", "x/a.png"])))
    directory = write_panoptic(tmp_path / "results", ["a.png", "x/a.png"])
    write_export(directory, index="instances.json")
    rewrite_json(directory, lambda x: (x["annotations"].reverse(), *map(x.pop, removed)))
    predictions = open_predictions(str(directory), truth)
    assert [record["name"] for record in predictions.records] == ["a.png", "x/a.png"]
    assert list_segments(predictions, 1) == [("car", 2), ("sky", 1)]


def test_open_predictions_rejects_unknown_image_ids(tmp_path):
    truth = open_dataset(str(write_panoptic(tmp_path, ["a.png"])))
    annotation = {"image_id": 7, "file_name": "a.png", "segments_info": []}
    (tmp_path / "results.json").write_text(json.dumps({"annotations": [annotation]}))
    with pytest.raises(InputError, match=r"results\.json: none of its image ids .* such as 0"):
        open_predictions(str(tmp_path / "results.json"), truth)

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.data.shape_datasets import HEIGHT, WIDTH, get_refusal_message, read_areas, write_files
from udaplugins.data import open_dataset

CAR = [("car", 50)]


def create_shape(points=((0, 0), (10, 0), (10, 5), (0, 5)), kind="polygon", **fields):
    return {"label": "car", "points": points, "shape_type": kind, "group_id": None} | fields


def format_json(*shapes, **fields):
    content = {"shapes": shapes or [create_shape()], "imagePath": "a.png", "imageData": None}
    return json.dumps(content | {"imageHeight": HEIGHT, "imageWidth": WIDTH} | fields)


def encode_png(pixels):
    Image.fromarray(np.array(pixels, np.uint8)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("shape", "area"),
    [
        (create_shape(kind=None), 50),
        (create_shape([[12, 7], [2, 3]], "rectangle"), 40),
        (create_shape(kind="rectangle"), 50),
        (create_shape(kind="oriented_rectangle"), 50),
        (create_shape(kind="rotation", direction=0, score=None, flags=None), 50),
        (create_shape([[20, 10], [26, 18]], "circle"), pytest.approx(np.pi * 100, rel=0.02)),
        (
            create_shape([[0, 0], [40, 0], [40, 20], [0, 20]], "ellipse"),
            pytest.approx(np.pi * 200, rel=0.02),
        ),
        (create_shape([[38, 3], [40, 4]], "mask", mask=encode_png([[1, 0, 1], [1, 1, 1]])), 3),
    ],
)
def test_labelme_reads_shape(tmp_path, shape, area):
    write_files(tmp_path, {"a.png": None, "a.json": format_json(shape)})
    assert read_areas(tmp_path) == {"a.png": [("car", area)]}


def test_labelme_joins_groups_and_counts_lines(tmp_path, caplog):
    shapes = [
        create_shape(group_id=0),
        create_shape([[20, 0], [21, 0]], "mask", mask=encode_png([[1, 1]]), group_id=0),
        create_shape([[0, 10], [3, 11]], "rectangle", label="dog", group_id=0),
        create_shape([[0, 15], [4, 16]], "rectangle", label="__ignore__"),
        create_shape([[1, 1], [2, 2]], "rectangle", label="_background_"),
        create_shape([[0, 0], [9, 9]], "line", label="axis"),
    ]
    write_files(tmp_path, {"a.png": None, "a.json": format_json(*shapes)})
    assert read_areas(tmp_path) == {"a.png": [("car", 51), ("dog", 3), ("void", 4)]}
    assert open_dataset(str(tmp_path)).classes.names == ["background", "car", "dog"]
    assert "1 line" in caplog.text


def test_labelme_orders_classes_by_labels_file_then_name(tmp_path):
    shapes = [create_shape(label=name) for name in ("yak", "car", "Dog ", 7)]
    files = {"data/a.png": None, "data/a.json": format_json(*shapes)}
    write_files(tmp_path, files | {"labels.txt": "__ignore__\n_background_\nzebra\ndog\n"})
    names = open_dataset(str(tmp_path / "data")).classes.names
    assert names == ["background", "zebra", "dog", "7", "car", "yak"]


@pytest.mark.parametrize("image_path", ["..\\images\\a.png", "D:\\old\\a.png", "old_name.png"])
@pytest.mark.parametrize("directory", ["", "json", "images"])
def test_labelme_finds_image_in_sibling_directory(tmp_path, image_path, directory):
    write_files(tmp_path, {"images/a.png": None, "json/a.json": format_json(imagePath=image_path)})
    assert read_areas(tmp_path / directory) == {"a.png": CAR}


def test_labelme_prefers_own_stem_and_omits_images_without_json(tmp_path, caplog):
    files = {"a.png": None, "b.png": None, "b.json": format_json(), "settings.json": "{}"}
    files["out/.udaplugins.jsonl"] = '{"images": ["c.png"]}'
    files |= {"out/c.png": None, "out/c.json": format_json()}
    assert read_areas(write_files(tmp_path, files)) == {"b.png": CAR}
    assert "1 images have no JSON and are omitted: a.png" in caplog.text


def test_labelme_reads_embedded_image_without_keeping_it(tmp_path):
    encoded = encode_png(np.full((HEIGHT, WIDTH), 77))
    dataset = open_dataset(str(write_files(tmp_path, {"a.json": format_json(imageData=encoded)})))
    assert (dataset.read(dataset.records[0])[0] == 77).all()
    assert encoded not in repr(dataset.records)


@pytest.mark.parametrize("json_path", ["images/{split}/{stem}.json", "json/{stem}.json"])
def test_labelme_keeps_splits_apart(tmp_path, json_path):
    for split, stem in ("train", "a"), ("val", "b"):
        files = {json_path.format(split=split, stem=stem): format_json(imagePath=f"{stem}.png")}
        write_files(tmp_path, files | {f"images/{split}/{stem}.png": None})
    assert read_areas(tmp_path) == {"train/a.png": CAR}
    assert [name[-5:] for name in read_areas(tmp_path / "images/val")] == ["b.png"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "b.json is not LabelMe JSON"),
        (format_json()[:60], "b.json is not LabelMe JSON"),
        (format_json(create_shape(label="")), "b.json: a shape has no label"),
        (format_json(create_shape([[0, 0], [1, 1]], "mask", mask="AAAA")), "b.json: a mask"),
        (format_json(imageWidth=10**9), "megapixels"),
        (format_json(imageWidth=50), "b.json is 50x20"),
    ],
)
def test_labelme_refuses_invalid_file(tmp_path, content, expected):
    files = {"a.png": None, "a.json": format_json(), "b.png": None, "b.json": content}
    assert expected in get_refusal_message(write_files(tmp_path, files))

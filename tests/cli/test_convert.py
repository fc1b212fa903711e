import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.cli.errors import get_error_message
from udaplugins.cli import main
from udaplugins.data import open_dataset

INDEX_FILES = {
    "coco-panoptic": "panoptic.json",
    "coco-instances": "instances.json",
    "cvat": "annotations.xml",
    "yolo": "data.yaml",
    "labelme": "images/0000.json",
    "masks": "classes.json",
}


@pytest.fixture
def source(scene_data, tmp_path):
    return shutil.copytree(scene_data["DATASETS.TEST"], tmp_path / "source")


def run_convert(source, output, *format_names):
    main(["convert", str(source), "--output", str(output), "--format", *format_names])


def read_class_names(name):
    """Return each image's pixels, and the name of each pixel's class."""
    dataset = open_dataset(str(name))
    names = np.array([*dataset.classes.names, "void"])
    samples = map(dataset.read, dataset.records)
    return [(x, names[y.to_semantic_map(len(names) - 1, ignore_crowds=False)]) for x, y in samples]


def test_convert_writes_all_formats_into_one_directory(source, tmp_path, capsys):
    run_convert(source, tmp_path / "out", *INDEX_FILES)
    assert "outline simplification" in capsys.readouterr().out
    for format_name, index_file in INDEX_FILES.items():
        assert (tmp_path / "out" / index_file).is_file()
        converted = read_class_names(f"{format_name}:{tmp_path / 'out'}")
        for actual, expected in zip(converted, read_class_names(source), strict=True):
            assert np.array_equal(actual[0], expected[0])
            min_agreement = 0.98 if format_name in ("yolo", "labelme") else 1
            assert (actual[1] == expected[1]).mean() >= min_agreement


def test_convert_refuses_its_input_as_output(source):
    expected = (source / "panoptic.json").read_bytes()
    arguments = "convert", source, "--output", source, "--format", "coco-panoptic", "--overwrite"
    assert "holds the labels to convert" in get_error_message(*arguments)
    assert (source / "panoptic.json").read_bytes() == expected


def test_convert_reports_broken_label_and_continues(source, tmp_path):
    (source / "panoptic/0000.png").write_bytes(b"")
    arguments = "convert", source, "--output", tmp_path / "out", "--format", "coco-instances"
    assert "1 of the images failed: 0000.png" in get_error_message(*arguments)
    images = json.loads((tmp_path / "out/instances.json").read_bytes())["images"]
    assert [image["file_name"] for image in images] == ["0001.png"]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_convert_aligns_image_with_label_that_ignores_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    mask = np.zeros((32, 48), np.uint8)
    mask[:16, :16] = 255
    (tmp_path / "data").mkdir()
    Image.fromarray(mask).convert("RGB").save(tmp_path / f"data/a{suffix}", exif=exif)
    Image.fromarray(mask).save(tmp_path / "data/a_mask.png")
    run_convert(tmp_path / "data", tmp_path / "out", "coco-panoptic")
    ((image, names),) = read_class_names(tmp_path / "out")
    assert np.array_equal(image[..., 0] > 127, names == "foreground")

"""Corrupt, malicious and oversized files, through the commands."""

import json
import os
import pickle
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from tests.cli.errors import get_error_message
from tests.support import TINY_RESNET_OVERRIDES, build_tiny_arguments, rewrite_json, save_png
from udaplugins.cli import main
from udaplugins.data import open_dataset
from udaplugins.data.images import read_pixels, read_png
from udaplugins.utils import MAX_CLASSES, MAX_SEGMENTS, InputError


@pytest.fixture(autouse=True)
def no_logged_traceback(capfd):
    yield
    assert "Traceback" not in "".join(capfd.readouterr())


@pytest.fixture
def data(scene_data, tmp_path):
    copies = {key: shutil.copytree(path, tmp_path / path.name) for key, path in scene_data.items()}
    return {**copies, **TINY_RESNET_OVERRIDES, "OUTPUT_DIR": tmp_path / "out"}


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def clear_file(path):
    os.truncate(path, 0)


def write_invalid_content(path):
    if path.suffix == ".png":
        Image.open(path).crop((0, 0, 250, 120)).save(path)
    elif path.suffix == ".pth":
        torch.save({"format_version": 1, "config": [], "model": {}}, path)
    else:
        path.write_text('{"images": 3, "annotations": [], "categories": []}')


@pytest.mark.parametrize("corrupt_file", [truncate_file, clear_file, write_invalid_content])
@pytest.mark.parametrize("role", ["TRAIN", "TEST"])
@pytest.mark.parametrize("files", ["images/*", "panoptic/*", "panoptic.json"])
def test_train_names_corrupt_data_file(data, files, role, corrupt_file):
    paths = list(data[f"DATASETS.{role}"].glob(files))
    for path in paths:
        corrupt_file(path)
    message = get_error_message("train", *build_tiny_arguments(data))
    assert any(str(path) in message for path in paths)


@pytest.mark.parametrize("corrupt_file", [truncate_file, clear_file, write_invalid_content])
def test_commands_name_corrupt_checkpoint(data, finished_run, corrupt_file):
    data["OUTPUT_DIR"].mkdir()
    path = shutil.copyfile(finished_run / "model_final.pth", data["OUTPUT_DIR"] / "model_final.pth")
    corrupt_file(path)
    images = data["DATASETS.TEST"] / "images"
    assert str(path) in get_error_message("train", "--resume", *build_tiny_arguments(data))
    assert str(path) in get_error_message("train", "--eval-only", *build_tiny_arguments(data))
    assert str(path) in get_error_message(
        "predict", path, images, "--output", images.parent / "predicted"
    )


def test_resume_names_empty_checkpoint_pointer(data):
    data["OUTPUT_DIR"].mkdir()
    (data["OUTPUT_DIR"] / "last_checkpoint").touch()
    assert "last_checkpoint does not name" in get_error_message(
        "train", "--resume", *build_tiny_arguments(data)
    )


class Payload:
    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return os.mkdir, (str(self.marker_path),)


@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "MODEL.BACKBONE.WEIGHTS"])
@pytest.mark.parametrize("name", ["model.pth", "model.pkl"])
def test_train_runs_no_code_from_weights(data, tmp_path, key, name):
    content = {"format_version": 1, "config": {}, "model": Payload(tmp_path / "ran")}
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(content, protocol=2))
    torch.save(content, tmp_path / "model.pth")
    assert name in get_error_message("train", *build_tiny_arguments({**data, key: tmp_path / name}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "value",
    [
        '!!python/object/apply:os.mkdir ["{}"]',
        """!!python/object/apply:eval ["__import__('os').mkdir('{}')"]""",
        "__import__('os').mkdir('{}')",
    ],
)
def test_train_runs_no_code_from_config(tmp_path, value):
    config = tmp_path / "mine.yaml"
    config.write_text(f"_BASE_: demo.yaml\nSEED: {value.format(tmp_path / 'ran')}\n")
    assert str(config) in get_error_message("train", "--config-file", config)
    assert not (tmp_path / "ran").exists()


def test_train_confines_and_escapes_names_from_json(data, tmp_path):
    test, markup = data["DATASETS.TEST"], "<script>alert(1)<&>"
    (test / "images/0000.png").rename(tmp_path / f"{markup}.png")
    (test / "images/0001.png").rename(tmp_path / "absolute.png")

    def rename_files(content):
        content["images"][0]["file_name"] = f"../../{markup}.png"
        content["images"][1]["file_name"] = str(tmp_path / "absolute.png")

    rewrite_json(test, rename_files)
    for directory in (test, data["DATASETS.TRAIN"]):
        rewrite_json(directory, lambda content: content["categories"][-1].update(name=markup))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    saving = {"TEST.SAVE_PREDICTIONS": True, "TEST.NUM_PICTURES": 2}
    main(["train", *build_tiny_arguments({**data, **saving})])

    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {p: p.read_bytes() for p in files if data["OUTPUT_DIR"] not in p.parents} == before
    assert len(list(data["OUTPUT_DIR"].glob("inference/TEST/panoptic/**/*.png"))) == 2
    report = (data["OUTPUT_DIR"] / "report.html").read_text()
    assert "<script" not in report and "&lt;script&gt;" in report


def write_png_header(path, width, height):
    """Write a PNG with a valid header and no pixel data."""

    def encode_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + encode_chunk(header) + encode_chunk(b"IDAT") + encode_chunk(b"IEND")
    )


@pytest.mark.parametrize("read", [read_pixels, read_png])
@pytest.mark.parametrize("side", [22_500, 60_000])
def test_image_readers_check_pixel_limit_in_header(tmp_path, read, side):
    write_png_header(tmp_path / "huge.png", side, side)
    with pytest.raises(InputError, match=r"huge\.png.* more than 500 megapixels"):
        read(tmp_path / "huge.png")


def test_read_png_accepts_100_megapixels(tmp_path):
    save_png(tmp_path / "large.png", np.zeros((10_000, 10_000), np.uint8))
    assert read_png(tmp_path / "large.png").shape == (10_000, 10_000)


def add_excess_classes(content):
    content["categories"] += [
        {"id": 100 + i, "name": f"class {i}", "isthing": 0} for i in range(MAX_CLASSES)
    ]


def add_excess_segments(content):
    content["annotations"][0]["segments_info"] = [{}] * (MAX_SEGMENTS + 1)


def add_excess_objects(content):
    entry = {"image_id": 0, "category_id": 1, "segmentation": {"counts": "0"}}
    content["annotations"] = [entry] * (MAX_SEGMENTS + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_excess_classes, "the limit is 2,000"),
        (add_excess_segments, "0000.png has more than 100,000 segments"),
        (add_excess_objects, "0000.png has more than 100,000 segments"),
        (lambda c: c["images"][0].update(width=10**6, height=10**6), "500 megapixels"),
        (lambda c: c["images"][0].update(width=float("inf")), "is not COCO JSON"),
    ],
)
def test_open_dataset_rejects_json_beyond_limits(data, change, message):
    rewrite_json(data["DATASETS.TRAIN"], change)
    with pytest.raises(InputError, match=f"panoptic.json.*{message}"):
        open_dataset(str(data["DATASETS.TRAIN"]))


def test_open_dataset_rejects_deeply_nested_json(data):
    (data["DATASETS.TRAIN"] / "panoptic.json").write_text("[" * 10**5 + json.dumps(0))
    with pytest.raises(InputError, match="is not COCO JSON"):
        open_dataset(str(data["DATASETS.TRAIN"]))

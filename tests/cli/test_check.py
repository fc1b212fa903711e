import shutil

import numpy as np
import pytest
from PIL import Image

from tests.cli.errors import get_error_message
from tests.support import build_tiny_arguments, save_png, write_coco_directory
from udaplugins.cli import main


def test_check_reports_each_class_and_draws_samples(tmp_path, capsys):
    ids = np.ones((64, 100), int)
    ids[:32, :20], ids[32:, :20] = 2, 3
    categories = [{"id": 1, "name": "007", "isthing": 0}, {"id": 2, "name": "cat", "isthing": 1}]
    segments = [{"id": i, "category_id": min(i, 2)} for i in (1, 2, 3)]
    data = write_coco_directory(tmp_path / "data", categories, [("a.png", ids, segments)])
    settings = {"UDA.FEATURE_DISTANCE.CLASSES": [], "DATALOADER.RARE_CLASS_SAMPLING.TEMPERATURE": 1}
    settings |= {"DATASETS.TRAIN": data, "DATASETS.TARGET": data, "OUTPUT_DIR": tmp_path}
    main(["check", *build_tiny_arguments(settings)])
    printed = capsys.readouterr()
    assert printed.err.count("udaplugins: warning: MODEL.BACKBONE.WEIGHTS is empty") == 1
    rows = [line.split() for line in printed.out.splitlines()]
    probability = 100 / (1 + np.exp(-0.6))
    assert ["cat", "thing", "20.00", "2", f"{probability:.2f}"] in rows
    assert ["007", "stuff", "80.00", f"{100 - probability:.2f}"] in rows
    assert ["precision", "float32"] in rows
    assert np.ptp(np.asarray(Image.open(tmp_path / "check.png"))) > 100


def test_check_lists_every_corrupt_file(scene_data, tmp_path, capsys):
    data = {key: shutil.copytree(path, tmp_path / path.name) for key, path in scene_data.items()}
    bad = ["TRAIN/images/0001.png", "TRAIN/panoptic/0001.png", "TARGET/images/0004.png"]
    for name in bad:
        (tmp_path / name).write_bytes(b"")
    (tmp_path / "TRAIN/panoptic/0003.png").unlink()
    save_png(tmp_path / "TEST/images/0000.png", np.zeros((9, 9), np.uint8))
    arguments = build_tiny_arguments({**data, "OUTPUT_DIR": tmp_path})
    assert "Found 5 problems" in get_error_message("check", *arguments)
    printed = capsys.readouterr().out
    assert all(n in printed for n in [*bad, "TRAIN/panoptic/0003.png", "TEST/images/0000.png"])


@pytest.mark.parametrize("key", ["TEST.UNSCORED_CLASSES", "UDA.FEATURE_DISTANCE.CLASSES"])
def test_check_suggests_nearest_class_name(scene_data, tmp_path, key):
    arguments = build_tiny_arguments({**scene_data, "OUTPUT_DIR": tmp_path, key: ["persn"]})
    assert "Did you mean 'person'" in get_error_message("check", *arguments)


def test_check_and_tsne_select_channels(
    semantic_run, build_train_command, scene_data, tmp_path, capsys
):
    get_error_message("check", *build_train_command(settings={"INPUT.SOURCE_CHANNELS": [7]})[1:])
    printed = capsys.readouterr().out
    assert "TRAIN/images/0005.png" in printed and "TEST/images" not in printed
    arguments = semantic_run / "model_final.pth", scene_data["DATASETS.TEST"]
    options = "--output", tmp_path / "a.png", "--set", "INPUT.CHANNELS", "[7]"
    assert "CHANNELS" in get_error_message("tsne", *arguments, *options)

"""The tutorial's commands, as they are typed: predict, correct, convert, train and count."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT
from udaplugins import Predictor
from udaplugins.cli import main
from udaplugins.data import open_dataset

ADDED_SHAPE = {"label": "car", "points": [[2, 2], [22, 2], [22, 12], [2, 12]]}


def read_shell_blocks():
    """Return the blocks after the installation's."""
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S)[1:]


def shorten_training(config_file, demo_run):
    """Fine-tune the demo's model for two steps, so that it finds objects."""
    config = yaml.safe_load(config_file.read_bytes())
    config["_BASE_"] = "demo.yaml"
    config["MODEL"] = {"WEIGHTS": str(demo_run / "model_final.pth")}
    config["SOLVER"] = {"MAX_ITER": 2, "BASE_LR": 1e-6}
    config["DATALOADER"] = {"NUM_WORKERS": 0}
    config_file.write_text(yaml.safe_dump(config))


def correct_first_prediction(directory):
    first = min(directory.glob("*.json"))
    content = json.loads(first.read_bytes())
    lower_shapes = [x for x in content["shapes"] if min(y for _, y in x["points"]) > 12]
    content["shapes"] = [*lower_shapes, ADDED_SHAPE]
    first.write_text(json.dumps(content))


@pytest.fixture
def tutorial_directory(scene_data, tmp_path, monkeypatch):
    for key, name in (("TRAIN", "source"), ("TARGET", "target_train"), ("TEST", "target_val")):
        directory = scene_data[f"DATASETS.{key}"] / ("images" if key == "TARGET" else "")
        shutil.copytree(directory, tmp_path / "data" / name)
    monkeypatch.chdir(tmp_path)


def test_tutorial_runs_whole_loop(tutorial_directory, demo_run):
    config_block, *command_blocks = read_shell_blocks()
    subprocess.run(["sh", "-c", config_block], check=True)
    shorten_training(Path("my_config.yaml"), demo_run)
    for line in "".join(command_blocks).splitlines():
        _, *arguments = shlex.split(line)
        if arguments[0] == "convert":
            correct_first_prediction(Path("output/selected/images"))
        if not line.endswith(".onnx"):  # It is slow, and tests/inference/test_export.py covers it.
            main(arguments)

    corrected = open_dataset("data/corrected")
    assert len(corrected.records) == 3
    label = corrected.read_label(corrected.records[0])
    segment_id = label.segment_map[5, 5]
    assert corrected.classes[label.segments[segment_id - 1].class_id].name == "car"
    assert (label.segment_map == segment_id).sum() == 200
    second_config = yaml.safe_load(Path("output/second_run/config.yaml").read_bytes())
    assert [Path(x).name for x in second_config["DATASETS"]["TARGET_LABELED"]] == ["corrected"]

    with Path("output/counts/objects.csv").open(encoding="utf-8-sig") as file:
        counts = Counter((row["image"], row["class"]) for row in csv.DictReader(file))
    predictor = Predictor("output/student.pth")
    expected = Counter(
        (path.name, predictor.classes[segment.class_id].name)
        for path in Path("data/target_train").iterdir()
        for segment in predictor.label(path).segments
        if predictor.classes[segment.class_id].is_thing
    )
    assert counts == expected and counts.total() >= 5

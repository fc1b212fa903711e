import shutil
import zipfile

import pytest
import torch

from tests.support import read_metrics
from udaplugins import Predictor
from udaplugins.checkpoint import export_student
from udaplugins.engine import evaluate, load_config
from udaplugins.utils import InputError


def test_export_student_keeps_scores_and_drops_paths(finished_run, tmp_path):
    content = torch.load(finished_run / "model_final.pth")
    content["config"]["PLUGINS"] = ["/home/acme/plugin.py"]
    content["config"]["MODEL"]["BACKBONE"]["WEIGHTS"] = "acme/encoder"
    content["config"]["EXAMPLE"] = {"TABLE": r"C:\acme\table.csv"}
    torch.save(content, tmp_path / "acme.pth")
    output = tmp_path / "acme_student.pth"
    for _ in range(2):  # It may replace its own result.
        export_student(tmp_path / "acme.pth", output, ["MODEL.FUSION.STUFF_THRESHOLD", 0.25])

    assert torch.load(output).keys() == {"format_version", "config", "model"}
    with zipfile.ZipFile(output) as archive:
        text = str(archive.namelist()) + str(archive.read("archive/data.pkl"))
    assert "acme" not in text and str(finished_run.parent) not in text and "TARGET/" not in text
    assert Predictor(output).cfg.MODEL.FUSION.STUFF_THRESHOLD == 0.25
    overrides = ["MODEL.WEIGHTS", output, "OUTPUT_DIR", tmp_path / "scored"]
    scores = evaluate(load_config(finished_run / "config.yaml", overrides))
    assert scores["sem_seg"]["mIoU"] == read_metrics(finished_run)[-1]["sem_seg/mIoU"]


def test_export_student_replaces_no_other_file(finished_run, tmp_path):
    checkpoint, student = finished_run / "model_final.pth", tmp_path / "student.pth"
    export_student(checkpoint, student)
    for source, output in [
        (student, student),
        (student, shutil.copyfile(checkpoint, tmp_path / "copy.pth")),
        (finished_run / "model_0000001.pth", student),
    ]:
        with pytest.raises(InputError, match="exists already"):
            export_student(source, output)

"""No command destroys a file that it did not just create."""

import shutil

import pytest
import torch

from tests.cli.errors import get_error_message
from tests.support import read_metrics
from udaplugins.cli import main


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("[!.]*")
        if path.is_file() and path.name not in ("log.txt", "last_checkpoint")
    }


def test_resume_with_higher_max_iter_keeps_finished_model(copied_run, build_train_command):
    before = read_files(copied_run)
    main(build_train_command("--resume", settings={"SOLVER.MAX_ITER": 3}))
    after = read_files(copied_run)
    assert set(before.values()) <= set(after.values())
    assert after["model_0000001.pth"] == before["model_final.pth"]
    assert torch.load(copied_run / "model_final.pth")["trainer"]["iteration"] == 2
    assert b"MAX_ITER: 3" in after["report.html"] and "inference/TEST/panoptic.json" in after

    assert "more than SOLVER.MAX_ITER (2)" in get_error_message(*build_train_command("--resume"))
    assert read_files(copied_run) == after


def test_resume_from_older_checkpoint_keeps_later_ones(copied_run, build_train_command):
    before = read_files(copied_run)
    (copied_run / "last_checkpoint").write_text("model_0000000.pth")
    main(build_train_command("--resume", settings={"SOLVER.BASE_LR": 0.1}))
    after = read_files(copied_run)
    assert set(before.values()) <= set(after.values())
    assert after["superseded/1/model_final.pth"] == before["model_final.pth"]


def test_eval_only_adds_named_results(copied_run, build_train_command, scene_data, tmp_path):
    before = read_files(copied_run)
    other_set = shutil.copytree(scene_data["DATASETS.TARGET"], tmp_path / "TEST")
    main(build_train_command("--eval-only", settings={"DATASETS.TEST": other_set}))
    after = read_files(copied_run)
    assert after["metrics.json"].startswith(before.pop("metrics.json"))
    assert before.items() <= after.items()
    assert {"report.1.html", "inference/TEST.1/panoptic/0004.png"} <= after.keys()
    assert b"5 of the 5 images of TEST are also in the unlabeled" in after["report.1.html"]
    line = read_metrics(copied_run)[-1]
    assert (line["dataset"], line["model"]) == ("TEST", "model_final.pth")


def test_check_and_train_keep_users_files(build_train_command, tmp_path):
    directory = tmp_path / "run"
    names = "config.yaml", "report.html", "log.txt", "check.png", "inference/TEST/panoptic.json"
    (directory / "inference/TEST").mkdir(parents=True)
    text = "_BASE_: small/edaps.yaml  # Mine\n"
    for name in names:
        (directory / name).write_text(text)
    arguments = ["--config-file", str(directory / "config.yaml"), *build_train_command()[3:]]
    for _ in range(2):
        main(["check", *arguments])
    main(["train", *arguments, "TEST.EVAL_PERIOD", "1"])
    assert all((directory / name).read_text() == text for name in names)
    numbered = {path.name for path in directory.glob("**/*.[0-9]*") if "tfevents" not in path.name}
    assert numbered == {"config.1.yaml", "report.1.html", "log.1.txt", "check.1.png", "TEST.1"}


def test_resume_keeps_edited_config(copied_run, build_train_command):
    path = copied_run / "config.yaml"
    path.write_text(text := path.read_text().replace("MAX_ITER: 2", "MAX_ITER: 3  # Longer"))
    main(["train", "--resume", "--config-file", str(path), "OUTPUT_DIR", str(copied_run)])
    assert path.read_text() == text and read_metrics(copied_run)[-1]["iteration"] == 2


@pytest.mark.parametrize("text", ['{"accuracy": 0.9}', '[\n  {"a": 1},\n  2\n]\n'])
def test_train_refuses_foreign_metrics_file(build_train_command, tmp_path, text):
    (tmp_path / "metrics.json").write_text(text)
    command = build_train_command("--resume", settings={"OUTPUT_DIR": tmp_path})
    assert "not a run's metrics file" in get_error_message(*command)
    assert (tmp_path / "metrics.json").read_text() == text


def test_evaluate_and_tsne_do_not_replace_their_inputs(semantic_run, scene_data, tmp_path):
    data = shutil.copytree(scene_data["DATASETS.TEST"], tmp_path / "data")
    before = read_files(data)
    for command in [
        ("evaluate", data, semantic_run / "inference/TEST", "--json", data / "panoptic.json"),
        ("tsne", semantic_run / "model_final.pth", data, "--output", data / "images/0000.png"),
    ]:
        assert "exists, and is no" in get_error_message(*command)
    assert read_files(data) == before

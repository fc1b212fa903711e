"""A command scores or resumes the model and the data that the user means, or refuses."""

import shutil

import cv2
import pytest
import timm
import torch

from tests.cli.errors import get_error_message
from tests.support import read_metrics, rewrite_json, save_png
from udaplugins.cli import main


@pytest.fixture
def copy_dataset(scene_data, tmp_path):
    return lambda role: shutil.copytree(scene_data[f"DATASETS.{role}"], tmp_path / "copy" / role)


def test_eval_only_scores_fine_tuned_model(semantic_run, build_train_command, tmp_path):
    start, directory = semantic_run / "model_final.pth", tmp_path / "run"
    main(build_train_command(settings={"MODEL.WEIGHTS": start, "SOLVER.MAX_ITER": 1}))
    command = ["train", "--eval-only", "--config-file", str(directory / "config.yaml")]
    main(command)
    main([*command, "MODEL.WEIGHTS", str(start)])
    trained, default, explicit = (x["sem_seg/mIoU"] for x in read_metrics(directory)[-3:])
    assert trained == default != explicit == read_metrics(semantic_run)[-1]["sem_seg/mIoU"]
    message = get_error_message(*command, "OUTPUT_DIR", tmp_path / "elsewhere")
    assert f"MODEL.WEIGHTS {directory}/model_final.pth" in message


@pytest.mark.parametrize("command", ["check", "train", "train --resume", "train --eval-only"])
def test_commands_refuse_config_of_copied_run(copied_run, command):
    message = get_error_message(*command.split(), "--config-file", copied_run / "config.yaml")
    assert f"add: OUTPUT_DIR {copied_run}" in message


def test_resume_of_finished_run_accepts_only_moved_data(
    copied_run, build_train_command, copy_dataset
):
    message = get_error_message(*build_train_command("--resume", settings={"SOLVER.BASE_LR": 1}))
    assert "no steps left" in message and "SOLVER.BASE_LR" in message
    source = copy_dataset("TRAIN")
    command = build_train_command("--resume", settings={"DATASETS.TRAIN": source})
    main(command)
    rewrite_json(source, lambda x: x["annotations"][0]["segments_info"][0].update(category_id=6))
    assert "1 of its 6 samples are missing or changed" in get_error_message(*command)


def test_resume_of_unfinished_run_accepts_only_repaired_data(
    copied_run, build_train_command, copy_dataset, scene_data
):
    (copied_run / "last_checkpoint").write_text("model_0000000.pth")
    command = build_train_command(
        "--resume", settings={"DATASETS.TARGET": scene_data["DATASETS.TEST"]}
    )
    assert "other data than DATASETS.TARGET" in get_error_message(*command)
    images = copy_dataset("TARGET") / "images"
    (images / "0001.png").unlink()
    main(build_train_command("--resume", settings={"DATASETS.TARGET": images}))
    assert "1 of its 5 samples are missing" in (copied_run / "log.txt").read_text()


def test_commands_refuse_test_class_with_other_spelling(
    semantic_run, build_train_command, copy_dataset, tmp_path
):
    test_set = copy_dataset("TEST")
    rewrite_json(test_set, lambda content: content["categories"][0].update(name="street"))
    arguments = build_train_command(settings={"DATASETS.TEST": test_set})[1:]
    for command in [
        ("train", *arguments),
        ("check", *arguments),
        ("evaluate", test_set, semantic_run / "inference/TEST"),
    ]:
        assert "never predicted: street. If they are other names for road" in get_error_message(
            *command
        )
    assert not list(tmp_path.glob("run/*.pth"))
    main(["check", *arguments, "TEST.UNSCORED_CLASSES", "[street]"])


def test_commands_refuse_renamed_training_image_in_test_set(
    copied_run, build_train_command, copy_dataset, scene_data, tmp_path
):
    test_set = copy_dataset("TEST")
    shutil.copyfile(scene_data["DATASETS.TRAIN"] / "images/0005.png", test_set / "images/0001.png")
    for command in [
        build_train_command("--eval-only", settings={"DATASETS.TEST": test_set}),
        build_train_command(settings={"DATASETS.TEST": test_set, "OUTPUT_DIR": tmp_path / "new"}),
    ]:
        message = get_error_message(*command)
        assert "1 of the 2 test images" in message and "TEST/images/0001.png" in message


def test_check_accepts_blank_image_in_both_sets(build_train_command, copy_dataset, capsys):
    settings = {f"DATASETS.{role}": copy_dataset(role) for role in ("TRAIN", "TEST")}
    for path in (directory / "images/0000.png" for directory in settings.values()):
        save_png(path, 0 * cv2.imread(str(path)))
    main(["check", *build_train_command(settings=settings)[1:]])
    assert "No problems" in capsys.readouterr().out


def test_report_states_scores_on_training_set_and_has_no_paths(
    copied_run, build_train_command, copy_dataset, scene_data, capsys
):
    source = copy_dataset("TRAIN")
    rewrite_json(
        source,
        lambda content: [
            image.update(file_name=str(source / "images" / image["file_name"]))
            for image in content["images"]
        ],
    )
    main(build_train_command("--eval-only", settings={"DATASETS.TEST": source}))
    note, report = "All 6 images of TRAIN are also in", (copied_run / "report.1.html").read_text()
    assert note in report and note in capsys.readouterr().out
    for directory in (copied_run.parent, scene_data["DATASETS.TRAIN"].parent):
        assert f"{directory.name}/" not in report


@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "MODEL.BACKBONE.WEIGHTS"])
def test_check_refuses_missing_and_non_finite_weights(
    semantic_run, build_train_command, tmp_path, key
):
    path = tmp_path / "weights.pth"
    arguments = build_train_command(settings={key: path})[1:]
    assert str(path) in get_error_message("check", *arguments)
    content = torch.load(semantic_run / "model_final.pth")
    name = next(iter(content["model"]))
    content["model"][name][0] = torch.nan
    if "BACKBONE" in key:
        content = timm.create_model("test_resnet").state_dict()
        content["conv1.0.weight"][0] = torch.inf
    torch.save(content, path)
    assert "NaN or infinite values" in get_error_message("check", *arguments)

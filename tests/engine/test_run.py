import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.utils.visualizer import Visualizer

from tests.support import (
    assert_same_checkpoint,
    build_tiny_config,
    read_metrics,
    to_overrides,
)
from udaplugins import Predictor, add_uda_config
from udaplugins.cli import main
from udaplugins.data import read_image
from udaplugins.engine import evaluate, load_config, train
from udaplugins.utils import DivergenceError, InputError


def load_run_config(run, settings):
    return load_config(run / "config.yaml", to_overrides(settings))


def test_train_writes_output_files(finished_run):
    names = {path.name for path in finished_run.iterdir()}
    assert names >= {"config.yaml", "log.txt", "model_0000001.pth", "model_final.pth"}
    assert (finished_run / "last_checkpoint").read_text() == "model_final.pth"
    assert (finished_run / "inference/TEST/pictures/0000.png").is_file()
    *steps, scores = read_metrics(finished_run)
    assert [step["iteration"] for step in steps] == [0, 1, 2, 3]
    assert all(step.keys() >= {"time", "lr", "loss_feature_distance"} for step in steps)
    losses = sum(value for name, value in steps[0].items() if name.startswith("loss_"))
    assert steps[0]["total_loss"] == pytest.approx(losses)
    assert scores.keys() >= {"panoptic_seg/PQ", "sem_seg/mIoU", "segm/AP50"}
    log = (finished_run / "log.txt").read_text()
    assert "random weights" in log and "7-class mean" in log


def test_resumed_run_equals_uninterrupted_run(finished_run, tmp_path):
    shutil.copy(finished_run / "model_0000001.pth", tmp_path)
    (tmp_path / "last_checkpoint").write_text("model_0000001.pth")
    settings = {"OUTPUT_DIR": tmp_path, "SEED": -1, "DATALOADER.NUM_WORKERS": 1}
    train(load_run_config(finished_run, settings), resume=True)
    assert read_metrics(tmp_path)[0]["iteration"] == 2
    assert "teacher" in torch.load(tmp_path / "model_final.pth")["trainer"]["hooks"]["UDAHook"]
    assert_same_checkpoint(tmp_path, finished_run)


def test_train_does_not_overwrite_earlier_run(finished_run):
    with pytest.raises(InputError, match="--resume"):
        train(load_run_config(finished_run, {}))


def test_resume_rejects_model_without_trainer_state(finished_run, tmp_path):
    content = torch.load(finished_run / "model_final.pth")
    del content["trainer"]
    torch.save(content, tmp_path / "model_final.pth")
    with pytest.raises(InputError, match="no training state"):
        train(load_run_config(finished_run, {"OUTPUT_DIR": tmp_path}), resume=True)


def test_eval_only_and_saved_predictions_reproduce_scores(finished_run, scene_data, tmp_path):
    expected = read_metrics(finished_run)[-1]
    weights = {"MODEL.WEIGHTS": finished_run / "model_final.pth", "DATASETS.TRAIN": "gone"}
    evaluate(load_run_config(finished_run, {**weights, "OUTPUT_DIR": tmp_path}))
    assert read_metrics(tmp_path) == [expected]

    directories = scene_data["DATASETS.TEST"], finished_run / "inference/TEST"
    main(["evaluate", *map(str, directories), "--json", str(tmp_path / "scores.json")])
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores == {name: expected[f"panoptic_seg/{name}"] for name in scores}


def test_run_rejects_weights_of_other_architecture(finished_run, tmp_path):
    settings = {"MODEL.WEIGHTS": finished_run / "model_final.pth", "OUTPUT_DIR": tmp_path}
    with pytest.raises(InputError, match=r"FPN\.OUT_CHANNELS 8, not 16"):
        evaluate(load_run_config(finished_run, {**settings, "MODEL.FPN.OUT_CHANNELS": 16}))
    with pytest.raises(InputError, match="of another shape"):
        train(load_run_config(finished_run, {**settings, "MODEL.FPN.OUT_CHANNELS": 16}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"DATASETS.TEST": "no/such"}, "no/such"),
        ({"DATASETS.TARGET": "no/such"}, "no/such"),
        ({"TEST.UNSCORED_CLASSES": ["rood"]}, "Did you mean 'road'"),
        ({"UDA.FEATURE_DISTANCE.CLASSES": ["cars"]}, "Did you mean 'car'"),
        ({"UDA.OBJECTIVES": ["Selftraining"]}, "Did you mean 'SelfTraining'"),
        ({"SOLVER.BASE_LR": 1e30, "SOLVER.MAX_ITER": 5}, r"diverged at step 1.*\.png"),
    ],
)
def test_train_fails_without_traceback_or_checkpoint(
    scene_data, tmp_path, capsys, settings, message
):
    with pytest.raises(DivergenceError if "diverged" in message else InputError, match=message):
        train(build_tiny_config({**scene_data, "OUTPUT_DIR": tmp_path, **settings}))
    assert "Traceback" not in "".join(capsys.readouterr())
    assert not list(tmp_path.glob("*.pth"))


def test_periodic_evaluation_does_not_change_training(finished_run, scene_data, tmp_path):
    test_sets = [scene_data["DATASETS.TEST"], scene_data["DATASETS.TARGET"]]
    settings = {"OUTPUT_DIR": tmp_path, "TEST.EVAL_PERIOD": 2, "DATASETS.TEST": test_sets}
    train(load_run_config(finished_run, settings))
    scored = [m["iteration"] for m in read_metrics(tmp_path) if "TARGET/sem_seg/mIoU" in m]
    assert scored == [1, 3]
    weights = [torch.load(run / "model_final.pth")["model"] for run in (tmp_path, finished_run)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "fp16"),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("fp32", "bf16", "fp16")),
    ],
)
def test_reduced_precision_losses_match_fp32(finished_run, tmp_path, device, precision):
    settings = {"MODEL.DEVICE": device, "MODEL.PRECISION": precision, "SOLVER.MAX_ITER": 1}
    train(load_run_config(finished_run, {**settings, "OUTPUT_DIR": tmp_path}))
    actual, expected = (read_metrics(run)[0] for run in (tmp_path, finished_run))
    for loss in ("loss_sem_seg", "loss_sem_seg_target"):
        assert actual[loss] == pytest.approx(expected[loss], rel=0.02)


def test_predictor_equals_default_predictor(finished_run, scene_data):
    path = scene_data["DATASETS.TEST"] / "images/0000.png"
    image = read_image(path)
    predictor = Predictor(finished_run / "model_final.pth", ["MODEL.DEVICE", "cpu"])
    actual = predictor(path)
    assert torch.equal(predictor(image)["sem_seg"], actual["sem_seg"])

    cfg = get_cfg()
    add_uda_config(cfg)
    cfg.merge_from_file(str(finished_run / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(finished_run / "model_final.pth")
    default_predictor = DefaultPredictor(cfg)
    expected = default_predictor(image[:, :, ::-1])
    assert torch.equal(expected["panoptic_seg"][0], actual["panoptic_seg"][0])
    for metadata in (default_predictor.metadata, predictor.metadata):
        drawn = Visualizer(image, metadata).draw_panoptic_seg(*expected["panoptic_seg"]).get_image()
        assert not np.array_equal(drawn, image)


def test_predictor_returns_input_size(finished_run):
    predictor = Predictor(finished_run / "model_final.pth", ["INPUT.MIN_SIZE_TEST", 64])
    assert predictor(np.zeros((150, 91, 3), np.uint8))["panoptic_seg"][0].shape == (150, 91)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"state_dict": {}}, "import-edaps"),
        ({"format_version": 99, "config": {}, "model": {}}, "Upgrade"),
    ],
)
def test_predictor_rejects_unknown_file_format(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pth")
    with pytest.raises(InputError, match=message):
        Predictor(tmp_path / "model.pth")

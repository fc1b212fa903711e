"""Runs with labeled target images, without a source, and from a model with other classes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from detectron2.modeling import build_model

from tests.support import (
    TINY_RESNET_OVERRIDES,
    TOY_CLASSES,
    assert_same_checkpoint,
    build_tiny_arguments,
    build_tiny_config,
    read_metrics,
)
from udaplugins import Predictor
from udaplugins.checkpoint import ModelFile, transfer_weights, write_model_file
from udaplugins.cli import main
from udaplugins.data import LabeledStream, RunDatasets, resolve_classes
from udaplugins.engine import load_config, train
from udaplugins.structures import Category, ClassTable
from udaplugins.utils import InputError


@pytest.fixture
def labeled_target(scene_data, tmp_path):
    return shutil.copytree(scene_data["DATASETS.TEST"], tmp_path / "labeled")


def edit_last_class(directory, **fields):
    content = json.loads((directory / "panoptic.json").read_bytes())
    content["categories"][-1].update(fields)
    (directory / "panoptic.json").write_text(json.dumps(content))


def build_stream(scene_data, labeled_target, **settings):
    cfg = build_tiny_config(scene_data | {"DATASETS.TARGET_LABELED": labeled_target, **settings})
    resolve_classes(cfg)
    return LabeledStream(cfg, RunDatasets.from_config(cfg))


def test_labeled_stream_has_target_crops_at_target_scale(scene_data, labeled_target):
    settings = {"INPUT.MIN_SIZE_TARGET": [32], "DATALOADER.TARGET_LABELED_SHARE": 0.25}
    stream = build_stream(scene_data, labeled_target, **settings)
    for position in range(12):
        sample, is_target = stream[position], position % 4 == 3
        assert Path(sample["file_name"]).is_relative_to(labeled_target) == is_target
        assert sample["image"].shape[1] == len(sample["sem_seg"]) == (32 if is_target else 64)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"name": "cars"}, "'cars', which the model lacks.*car"), ({"isthing": 0}, "no instances")],
)
def test_labeled_stream_refuses_other_class(scene_data, labeled_target, fields, message):
    edit_last_class(labeled_target, **fields)
    with pytest.raises(InputError, match=message):
        build_stream(scene_data, labeled_target)


def test_labeled_stream_makes_unknown_background_void(scene_data, labeled_target):
    edit_last_class(labeled_target, name="background", isthing=0)
    settings = {"DATALOADER.TARGET_LABELED_SHARE": 1.0, "INPUT.CROP.ENABLED": False}
    stream = build_stream(scene_data, labeled_target, **settings)
    values = torch.cat([stream[i]["sem_seg"].unique() for i in range(4)]).tolist()
    car_id = len(json.loads((labeled_target / "panoptic.json").read_bytes())["categories"]) - 1
    assert 255 in values and car_id not in values


def test_train_refuses_test_images_that_are_labeled_targets(scene_data, labeled_target, tmp_path):
    content = json.loads((labeled_target / "panoptic.json").read_bytes())
    del content["images"][0], content["annotations"][0]
    (labeled_target / "panoptic.json").write_text(json.dumps(content))
    settings = {"DATASETS.TARGET_LABELED": labeled_target, "OUTPUT_DIR": tmp_path / "run"}
    with pytest.raises(InputError, match="1 of the 2 test images"):
        train(build_tiny_config(scene_data | settings))


@pytest.mark.parametrize("objective", ["SelfTraining", "InstanceMix"])
def test_train_adapts_exported_model_without_source(finished_run, scene_data, tmp_path, objective):
    main(["export", str(finished_run / "model_final.pth"), str(tmp_path / "student.pth")])
    settings = scene_data | {"DATASETS.TRAIN": [], "MODEL.WEIGHTS": tmp_path / "student.pth"}
    settings |= {"UDA.OBJECTIVES": ["ColorMatching", objective], "UDA.SOURCE_ONLY_SHARE": 0.5}
    settings |= {"SOLVER.CHECKPOINT_PERIOD": 1, "UDA.SIGNS.PERIOD": 1, "OUTPUT_DIR": tmp_path / "a"}
    main(["check", *build_tiny_arguments(settings)])
    train(build_tiny_config(settings))

    losses = {k: x for k, x in read_metrics(tmp_path / "a")[0].items() if k.startswith("loss_")}
    assert losses["loss_sem_seg_target"] > 0 and all(key.endswith("_target") for key in losses)
    before, after = Predictor(tmp_path / "student.pth"), Predictor(tmp_path / "a/model_final.pth")
    assert after.classes == before.classes and after.pipeline.options == before.pipeline.options
    weights = (x.model.sem_seg_head.predictor.weight for x in (before, after))
    assert not torch.equal(*weights)
    assert "starting from student.pth" in (tmp_path / "a/report.html").read_text()

    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/model_0000000.pth", tmp_path / "b")
    train(build_tiny_config(settings | {"OUTPUT_DIR": tmp_path / "b"}), resume=True)
    assert_same_checkpoint(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"UDA.OBJECTIVES": []}, "nothing would be trained"),
        ({"MODEL.SEM_SEG_HEAD.DILATIONS": [1, 2, 3]}, "DILATIONS.*another architecture"),
        ({"MODEL.WEIGHTS": ""}, "DATASETS.TRAIN is empty"),
    ],
)
def test_train_without_source_refuses(finished_run, scene_data, tmp_path, settings, message):
    source_free = {"DATASETS.TRAIN": [], "MODEL.WEIGHTS": finished_run / "model_final.pth"}
    with pytest.raises(InputError, match=message):
        train(build_tiny_config(scene_data | source_free | {"OUTPUT_DIR": tmp_path} | settings))


def test_load_config_freezes_teacher_only_without_labels():
    def load_values(*overrides):
        start = "MODEL.WEIGHTS", "model.pth", "DATASETS.TARGET", "photos"
        cfg = load_config("small/best.yaml", [*start, *overrides])
        return cfg.UDA.TEACHER.MOMENTUM, cfg.UDA.SELF_TRAINING.MASKED_SHARE, cfg.SOLVER.BASE_LR

    assert load_values() == (1, 0, 5e-6)
    assert load_values("SOLVER.BASE_LR", 1e-4) == (1, 0, 1e-4)
    assert load_values("DATASETS.TRAIN", "source") == (0.99, 0.6, 2e-5)
    assert load_values("DATASETS.TARGET_LABELED", "labeled") == (0.99, 0.6, 2e-5)


def test_load_config_applies_source_free_values_to_run_config_once(finished_run, tmp_path):
    overrides = "DATASETS.TRAIN", [], "MODEL.WEIGHTS", "model.pth"
    cfg = load_config(finished_run / "config.yaml", overrides)
    (tmp_path / "config.yaml").write_text(cfg.dump())
    for config in (cfg, load_config(tmp_path / "config.yaml")):
        assert (config.UDA.TEACHER.MOMENTUM, config.SOLVER.BASE_LR) == (1, 0.00015 / 4)


def test_train_fine_tunes_on_labeled_target_alone(finished_run, labeled_target, tmp_path):
    settings = {"DATASETS.TRAIN": [], "DATASETS.TARGET": [], "DATASETS.TEST": []}
    settings |= {"DATASETS.TARGET_LABELED": labeled_target, "OUTPUT_DIR": tmp_path / "run"}
    train(build_tiny_config(settings | {"MODEL.WEIGHTS": finished_run / "model_final.pth"}))
    assert read_metrics(tmp_path / "run")[0]["loss_sem_seg"] > 0
    log = (tmp_path / "run/log.txt").read_text()
    assert f"without adaptation, on the labels of {labeled_target}." in log


def test_train_fine_tunes_on_other_classes(finished_run, labeled_target, tmp_path, caplog):
    edit_last_class(labeled_target, name="truck")
    settings = {"DATASETS.TRAIN": labeled_target, "MODEL.WEIGHTS": finished_run / "model_final.pth"}
    train(build_tiny_config(settings | {"OUTPUT_DIR": tmp_path / "run"}))
    assert Predictor(tmp_path / "run/model_final.pth").classes.names[-1] == "truck"
    assert "Initialized: truck. Dropped: car." in (tmp_path / "run/log.txt").read_text()


def transfer_to_classes(tmp_path, old_classes, classes, settings):
    """Return the old state, and the new model's before and after the transfer."""
    old_cfg, cfg = (build_tiny_config(settings, x) for x in (old_classes, classes))
    old_model, model = build_model(old_cfg), build_model(cfg)
    write_model_file(tmp_path / "old.pth", old_cfg, old_model)
    initial = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    transfer_weights(ModelFile.read(tmp_path / "old.pth"), model, cfg)
    return old_model.state_dict(), initial, model.state_dict()


@pytest.mark.parametrize("has_edge_head", [False, True])
def test_transfer_weights_keeps_rows_of_classes_with_same_name(tmp_path, has_edge_head):
    grass, _, _, dog = TOY_CLASSES
    classes = ClassTable((dog, Category("bird", (0, 0, 0), True), grass))
    settings = TINY_RESNET_OVERRIDES | {"MODEL.EDGE_HEAD.ENABLED": has_edge_head}
    old, initial, new = transfer_to_classes(tmp_path, TOY_CLASSES, classes, settings)
    old_rows = {  # Each new row's old one
        "box_predictor.cls_score.weight": [1, None, 2],
        "box_predictor.bbox_pred.weight": [4, 5, 6, 7, None, None, None, None],
        "mask_head.predictor.weight": [1, None],
    }
    for key, tensor in new.items():
        rows = next((x for suffix, x in old_rows.items() if key.endswith(suffix)), None)
        if key.startswith("sem_seg_head") and tensor.shape != old[key].shape:
            rows = [3, None, 0]
        if rows:
            expected = [initial[key][i] if x is None else old[key][x] for i, x in enumerate(rows)]
            assert torch.equal(tensor, torch.stack(expected)), key
        elif "predictor" not in key:
            assert torch.equal(tensor, old[key]), key


@pytest.mark.parametrize("gains_things", [False, True])
def test_transfer_weights_adds_or_drops_instance_head(tmp_path, gains_things):
    tables = (TOY_CLASSES.as_stuff(), TOY_CLASSES)[:: 1 if gains_things else -1]
    old, initial, new = transfer_to_classes(tmp_path, *tables, TINY_RESNET_OVERRIDES)
    torch.testing.assert_close(new, {k: old.get(k, x) for k, x in initial.items()}, atol=0, rtol=0)

from pathlib import Path

import pytest
import torch
from detectron2.engine import SimpleTrainer
from detectron2.modeling import build_model

from tests.support import TINY_RESNET_OVERRIDES, build_tiny_config, read_metrics
from udaplugins import UDAHook
from udaplugins.config import get_first_target_only_iter
from udaplugins.data import LabeledStream, RunDatasets, build_train_loader, resolve_classes
from udaplugins.engine import build_optimizer, train
from udaplugins.uda import DomainAdapter


@pytest.fixture
def build_config(scene_data, tmp_path):
    """Steps 2 and 3 of four are target-only."""

    def build_config(settings=None):
        defaults = {
            "SOLVER.MAX_ITER": 4,
            "UDA.TARGET_ONLY_SHARE": 0.5,
            "UDA.OBJECTIVES": ["SelfTraining"],
            "MODEL.INSTANCE_HEAD.NAME": "",
            "DATASETS.TEST": [],
            "OUTPUT_DIR": tmp_path,
        }
        cfg = build_tiny_config(scene_data | TINY_RESNET_OVERRIDES | defaults | (settings or {}))
        resolve_classes(cfg)
        return cfg

    return build_config


def create_step(cfg, iteration):
    adapter = DomainAdapter(cfg, build_model(cfg))
    source = next(iter(build_train_loader(cfg, iteration)))
    target = next(adapter.iterate_target_batches(iteration))
    return adapter, adapter.create_step(iteration, iteration, source, target)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 2),
        ({"UDA.SOURCE_ONLY_SHARE": 0.75}, 3),
        ({"DATASETS.TARGET": []}, 4),
        ({"DATASETS.ORACLE": True}, 4),
    ],
)
def test_first_target_only_iter(build_config, settings, expected):
    assert get_first_target_only_iter(build_config(settings)) == expected


def test_train_drops_source_losses_and_freezes_teacher(build_config, tmp_path):
    train(build_config({"SOLVER.CHECKPOINT_PERIOD": 1}))
    steps = read_metrics(tmp_path)
    assert ["loss_sem_seg" in step for step in steps] == [True, True, False, False]
    assert all(step["loss_sem_seg_target"] > 0 for step in steps)
    assert (tmp_path / "log.txt").read_text().count("loss_sem_seg: ") == 2
    before, last = (torch.load(tmp_path / f"model_{x}.pth") for x in ("0000001", "final"))
    old, new = (x["trainer"]["hooks"]["UDAHook"]["teacher"] for x in (before, last))
    assert all(torch.equal(x, new[key]) for key, x in old.items() if x.is_floating_point())
    assert not torch.equal(*(x["model"]["sem_seg_head.predictor.weight"] for x in (before, last)))


@pytest.mark.parametrize(("iteration", "is_unchanged"), [(1, False), (2, True)])
@pytest.mark.parametrize("stage", [{"CLASS_MIX": True}, {"MASKED_SHARE": 1.0}], ids=str)
def test_student_sees_unmixed_unmasked_target(build_config, stage, iteration, is_unchanged):
    options = {"CLASS_MIX": False, "JITTER_PROBABILITY": 0, "BLUR_PROBABILITY": 0} | stage
    cfg = build_config({f"UDA.SELF_TRAINING.{key}": value for key, value in options.items()})
    adapter, step = create_step(cfg, iteration)
    list(adapter.iterate_own_losses(step))
    assert (step.visualizations["mix"][0] == step.target_images).all() == is_unchanged


def test_source_pass_stays_without_self_training(build_config):
    adapter, step = create_step(build_config({"UDA.OBJECTIVES": ["ColorMatching"]}), 3)
    assert adapter.compute_source_losses(step)["loss_sem_seg"] > 0


def test_labeled_target_replaces_source(build_config, scene_data):
    labeled_directory = scene_data["DATASETS.TEST"]
    cfg = build_config({"DATASETS.TARGET_LABELED": labeled_directory})
    stream = LabeledStream(cfg, RunDatasets.from_config(cfg))
    is_target = [Path(stream[i]["file_name"]).is_relative_to(labeled_directory) for i in range(8)]
    assert is_target == [False, False, True, False, True, True, True, True]
    adapter, step = create_step(cfg, 3)
    assert adapter.compute_source_losses(step)["loss_sem_seg"] > 0


def test_hook_trains_on_target_alone(build_config):
    cfg = build_config({"SOLVER.WEIGHT_DECAY": 0})
    model = build_model(cfg)
    initial_weight = model.sem_seg_head.predictor.weight.detach().clone()
    trainer = SimpleTrainer(model, build_train_loader(cfg), build_optimizer(cfg, model))
    trainer.register_hooks([UDAHook(cfg)])
    trainer.train(3, 4)
    assert "loss_sem_seg" not in trainer.storage.latest()
    assert not torch.equal(model.sem_seg_head.predictor.weight, initial_weight)

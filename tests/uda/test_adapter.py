import runpy
import shutil

import pytest
import torch
from detectron2.engine import SimpleTrainer
from detectron2.modeling import build_model
from torch import nn

from tests.support import ROOT, TINY_RESNET_OVERRIDES, TOY_CLASSES, build_tiny_config, read_metrics
from udaplugins import UDAHook
from udaplugins.data import build_train_loader, resolve_classes
from udaplugins.data.run_datasets import RunDatasets
from udaplugins.engine import build_optimizer, train
from udaplugins.engine.trainer import Trainer
from udaplugins.uda import OBJECTIVE_REGISTRY, Objective
from udaplugins.uda.teacher import Teacher

DefaultTrainerExample = runpy.run_path(str(ROOT / "tools/train_with_default_trainer.py"))["Trainer"]
SUPERVISED = {
    "loss_sem_seg",
    "loss_rpn_cls",
    "loss_rpn_loc",
    "loss_cls",
    "loss_box_reg",
    "loss_mask",
}


@pytest.fixture(scope="module")
def run_training(scene_data, tmp_path_factory):
    """Train for two steps. Return the last step's metrics, and the checkpoint."""

    def run_training(settings):
        output = tmp_path_factory.mktemp("switch")
        train(
            build_tiny_config({**scene_data, "DATASETS.TEST": [], "OUTPUT_DIR": output, **settings})
        )
        result = read_metrics(output)[-1], torch.load(output / "model_final.pth")
        shutil.rmtree(output)
        return result

    return run_training


@pytest.fixture(scope="module")
def default_weights(run_training):
    return run_training({})[1]["model"]


def has_same_weights(first, second):
    return all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize(
    ("settings", "added"),
    [
        ({}, {"loss_feature_distance", "loss_sem_seg_target"}),
        ({"UDA.OBJECTIVES": ["SelfTraining"]}, {"loss_sem_seg_target"}),
        ({"DATASETS.TARGET": []}, {"loss_feature_distance"}),
        ({"UDA.OBJECTIVES": []}, set()),
    ],
)
def test_objectives_add_their_losses(run_training, settings, added):
    metrics, _ = run_training(settings)
    assert {name for name in metrics if name.startswith("loss_")} == SUPERVISED | added
    assert all(metrics[name] > 0 for name in added)


@pytest.mark.parametrize(
    "settings",
    [
        {"UDA.TEACHER.MOMENTUM": 0},
        {"UDA.TEACHER.HEAD_STATISTICS": "running"},
        {"UDA.PSEUDO_LABELS.CONFIDENCE_THRESHOLD": 1},
        {"UDA.PSEUDO_LABELS.IGNORE_TOP": 9},
        {"UDA.SELF_TRAINING.CLASS_MIX": False},
        {"UDA.SELF_TRAINING.JITTER_PROBABILITY": 0},
        {"UDA.SELF_TRAINING.BLUR_PROBABILITY": 1},
        {"UDA.FEATURE_DISTANCE.LOSS_WEIGHT": 0},
        {"UDA.PSEUDO_LABELS.WEIGHT_BY": "pixel"},
        {"UDA.SELF_TRAINING.MASKED_SHARE": 0.5},
        {"UDA.OBJECTIVES": ["FeatureDistance", "SelfTraining", "ColorMatching"]},
        {"MODEL.SEM_SEG_HEAD.DICE_WEIGHT": 1},
        {"INPUT.MAX_ZOOM": 2},
        {"DATALOADER.RARE_CLASS_SAMPLING.ENABLED": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_setting_changes_trained_weights(run_training, default_weights, settings):
    assert not has_same_weights(run_training(settings)[1]["model"], default_weights)


def test_self_training_starts_after_source_only_steps(scene_data, tmp_path):
    settings = {"SOLVER.MAX_ITER": 4, "UDA.SOURCE_ONLY_SHARE": 0.5, "DATASETS.TEST": []}
    train(build_tiny_config({**scene_data, **settings, "OUTPUT_DIR": tmp_path}))
    steps = read_metrics(tmp_path)
    assert ["loss_sem_seg_target" in step for step in steps] == [False, False, True, True]
    assert all("loss_feature_distance" in step for step in steps)


def test_training_ignores_target_labels(run_training, default_weights, scene_data, tmp_path):
    shutil.copytree(scene_data["DATASETS.TARGET"] / "images", tmp_path / "images")
    assert has_same_weights(
        run_training({"DATASETS.TARGET": tmp_path})[1]["model"], default_weights
    )


def test_self_training_leaves_instance_head_unchanged(run_training):
    full, none = (
        run_training({"SOLVER.MAX_ITER": 1, "UDA.SELF_TRAINING.LOSS_WEIGHT": weight})[1]["model"]
        for weight in (1, 0)
    )
    changed = {key.split(".")[0] for key in full if not torch.equal(full[key], none[key])}
    assert changed == {"backbone", "sem_seg_head"}


def test_teacher_averages_student_and_reference_encoder_stays_frozen(run_training):
    (_, first), (_, second) = run_training({"SOLVER.MAX_ITER": 1}), run_training({})
    before, after = (checkpoint["trainer"]["hooks"]["UDAHook"] for checkpoint in (first, second))
    assert has_same_weights(before["FeatureDistance"], after["FeatureDistance"])
    key = "backbone.stages.0.embed.weight"
    mean = (before["teacher"][f"model.{key}"] + first["model"][key]) / 2
    torch.testing.assert_close(after["teacher"][f"model.{key}"], mean, atol=1e-7, rtol=0)


def test_teacher_keeps_batch_statistics_without_dropout_in_any_mode():
    teacher = Teacher(build_model(build_tiny_config(classes=TOY_CLASSES)), 0.999).eval().train()
    images = torch.rand(3, 3, 64, 64) * 255
    assert torch.equal(teacher(images), teacher(images))
    assert not torch.allclose(teacher(images)[0], teacher(images[:2])[0], atol=1e-5)
    assert teacher.model.instance_head is None


def test_teacher_with_running_statistics_matches_student_in_eval_mode():
    student = build_model(build_tiny_config(classes=TOY_CLASSES))
    teacher = Teacher(student, 0, head_statistics="running")
    images = torch.rand(3, 3, 64, 64) * 255
    student.semantic_logits(images / 2)  # Moves the running statistics.
    expected = student.eval().semantic_logits(images)
    assert not torch.allclose(teacher(images), expected, atol=1e-4)
    teacher.update_weights(5)
    torch.testing.assert_close(teacher(images), expected)


def test_teacher_encoder_always_uses_batch_statistics():
    student = build_model(build_tiny_config(TINY_RESNET_OVERRIDES, TOY_CLASSES))
    teacher = Teacher(student, 0, head_statistics="running")
    images = torch.rand(3, 3, 64, 64) * 255
    assert not torch.allclose(teacher(images)[0], teacher(images[:2])[0], atol=1e-5)


@OBJECTIVE_REGISTRY.register()
class Brightness(Objective):
    needs_target = True

    def __init__(self, cfg, student):
        super().__init__()

    def own_losses(self, step):
        return {"loss_brightness": step.student.semantic_logits(step.target_images).square().mean()}


def test_plugin_objective_adds_its_loss(run_training):
    assert run_training({"UDA.OBJECTIVES": ["Brightness"]})[0]["loss_brightness"] > 0


def test_hook_in_default_trainer_matches_our_trainer(scene_data, tmp_path):
    # Without random layers, and with every anchor and RoI sampled, the two can be compared.
    settings = {
        "MODEL.MIT.DROP_PATH_RATE": 0,
        "MODEL.SEM_SEG_HEAD.DROPOUT": 0,
        "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 9999,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 9999,
        "SOLVER.MAX_ITER": 1,
    }
    cfg = build_tiny_config({**scene_data, **settings, "DATASETS.TEST": [], "OUTPUT_DIR": tmp_path})
    resolve_classes(cfg)
    default_trainer = DefaultTrainerExample(cfg)
    model = build_model(cfg)
    model.load_state_dict(default_trainer.model.state_dict())
    trainer = Trainer(cfg, model, RunDatasets.from_config(cfg))
    trainer.train(0, 1)
    default_trainer.train()
    assert default_trainer.storage.latest().keys() >= {
        "loss_feature_distance",
        "loss_sem_seg_target",
    }
    gradients = [
        {n: p.grad for n, p in t.model.named_parameters()} for t in (trainer, default_trainer)
    ]
    torch.testing.assert_close(*gradients)

    resumed = DefaultTrainerExample(cfg)
    resumed.resume_or_load(resume=True)
    assert resumed.scheduler.last_epoch == 1
    hook = resumed._hooks[0]
    hook.before_train()
    assert has_same_weights(
        hook.adapter.teacher.state_dict(), default_trainer._hooks[0].adapter.teacher.state_dict()
    )


class DiscardingTrainer(SimpleTrainer):
    """Calls `after_backward` and discards the result, as Detectron2's git main does."""

    def _write_metrics(self, *args, **kwargs):
        for hook in self._hooks:
            getattr(hook, "after_backward", dict)()
        super()._write_metrics(*args, **kwargs)


def test_hook_logs_and_checks_target_losses_in_a_foreign_trainer(scene_data):
    def train_one_step(loss_weight):
        cfg = build_tiny_config({**scene_data, "UDA.SELF_TRAINING.LOSS_WEIGHT": loss_weight})
        resolve_classes(cfg)
        model = build_model(cfg)
        trainer = DiscardingTrainer(model, build_train_loader(cfg), build_optimizer(cfg, model))
        trainer.register_hooks([UDAHook(cfg)])
        trainer.train(0, 1)
        return trainer.storage.latest()

    assert train_one_step(1).keys() >= {"loss_sem_seg_target", "pseudo_labels/confident_share"}
    with pytest.raises(FloatingPointError, match="loss_sem_seg_target"):
        train_one_step(torch.inf)


def run_first_step(scene_data, settings):
    """Return the gradients and buffers after one step."""
    cfg = build_tiny_config({**scene_data, "SOLVER.MAX_ITER": 1, **settings})
    resolve_classes(cfg)
    torch.manual_seed(0)
    trainer = Trainer(cfg, build_model(cfg), RunDatasets.from_config(cfg))
    trainer.save_checkpoint = lambda steps: None
    trainer.train(0, 1)
    model = trainer.model
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return gradients, dict(model.named_buffers())


@pytest.mark.parametrize(
    "encoder",
    [{}, {"MODEL.BACKBONE.NAME": "TimmBackbone", "MODEL.TIMM.FREEZE_BN": False}],
    ids=["MiT", "ResNet"],
)
def test_activation_checkpointing_changes_only_memory(scene_data, encoder):
    def run_step(enabled):
        saved_sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved_sizes.append(x.nbytes) or x.detach(), lambda x: x
        ):
            result = run_first_step(
                scene_data, {**encoder, "MODEL.ACTIVATION_CHECKPOINTING": enabled}
            )
        return result, sum(saved_sizes)

    (plain, plain_bytes), (checkpointed, checkpointed_bytes) = run_step(False), run_step(True)
    torch.testing.assert_close(checkpointed, plain)
    assert checkpointed_bytes < 0.6 * plain_bytes


def test_accumulation_matches_whole_batch_gradient(scene_data):
    # Without what is random, or is taken over a batch, the parts add up exactly.
    settings = {
        "MODEL.MIT.DROP_PATH_RATE": 0,
        "MODEL.SEM_SEG_HEAD.DROPOUT": 0,
        "MODEL.SEM_SEG_HEAD.NORM": "",
        "MODEL.INSTANCE_HEAD.NAME": "",
        "UDA.OBJECTIVES": ["SelfTraining"],
        "UDA.PSEUDO_LABELS.CONFIDENCE_THRESHOLD": 0,
        "UDA.SELF_TRAINING.CLASS_MIX": False,
        "UDA.SELF_TRAINING.JITTER_PROBABILITY": 0,
        "UDA.SELF_TRAINING.BLUR_PROBABILITY": 0,
        "SOLVER.IMS_PER_BATCH": 4,
    }
    whole, parts = (
        run_first_step(scene_data, {**settings, "SOLVER.ACCUMULATION_STEPS": count})[0]
        for count in (1, 2)
    )
    torch.testing.assert_close(parts, whole)


def test_accumulation_works_with_every_objective(run_training):
    metrics, _ = run_training({"SOLVER.ACCUMULATION_STEPS": 2})
    assert metrics["loss_feature_distance"] > 0 and metrics["loss_sem_seg_target"] > 0


@OBJECTIVE_REGISTRY.register()
class LearnedOffset(Objective):
    """Its two parameters get the gradient 2 (value - 1). It also holds the student."""

    def __init__(self, cfg, student):
        super().__init__()
        self.student = student
        self.in_source, self.in_own, self.unused = (
            nn.Parameter(torch.tensor(3.0)) for _ in range(3)
        )

    def source_losses(self, step, features):
        return {"loss_sem_seg": 1000 + (self.in_source - 1) ** 2}

    def own_losses(self, step):
        return {"loss_sem_seg": 10_000 + (self.in_own - 1) ** 2}


def build_offset_config(scene_data, directory, settings=None):
    defaults = {"UDA.OBJECTIVES": ["LearnedOffset"], "DATASETS.TEST": [], "OUTPUT_DIR": directory}
    defaults |= {
        "SOLVER.MAX_ITER": 3,
        "SOLVER.CHECKPOINT_PERIOD": 1,
        "MODEL.INSTANCE_HEAD.NAME": "",
    }
    return build_tiny_config(scene_data | TINY_RESNET_OVERRIDES | defaults | (settings or {}))


def compute_expected_offset(cfg):
    """Run plain AdamW at the heads' rate, with the linear decay."""
    value = nn.Parameter(torch.tensor(3.0))
    optimizer = torch.optim.AdamW([value], weight_decay=0)
    for iteration in range(cfg.SOLVER.MAX_ITER):
        factor = cfg.SOLVER.HEAD_LR_FACTOR * (1 - iteration / cfg.SOLVER.MAX_ITER)
        optimizer.param_groups[0]["lr"] = cfg.SOLVER.BASE_LR * factor
        value.grad = 2 * (value.detach() - 1)
        optimizer.step()
    return pytest.approx(value.item(), abs=1e-6)


def test_trainer_trains_and_resumes_objective_parameters(scene_data, tmp_path):
    cfg = build_offset_config(scene_data, tmp_path)
    train(cfg)
    assert 11_008 < read_metrics(tmp_path)[0]["loss_sem_seg"] < 11_018  # The sum of all three
    expected = torch.load(tmp_path / "model_final.pth")["trainer"]
    state = expected["hooks"]["UDAHook"]["LearnedOffset"]
    assert state["in_source"] == state["in_own"] and state["unused"] == 3
    assert state["in_own"].item() == compute_expected_offset(cfg)

    (tmp_path / "last_checkpoint").write_text("model_0000000.pth")
    train(cfg, resume=True)
    actual = torch.load(tmp_path / "model_final.pth")["trainer"]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("is_clipped", [False, True])
def test_hook_trains_and_resumes_objective_parameters(scene_data, tmp_path, is_clipped):
    clipping = {"SOLVER.CLIP_GRADIENTS.ENABLED": True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 99}
    cfg = build_offset_config(scene_data, tmp_path, clipping if is_clipped else {})
    resolve_classes(cfg)
    trainer = DefaultTrainerExample(cfg)
    trainer.train()
    objective = trainer._hooks[0].adapter.objectives["LearnedOffset"]
    assert objective.in_source == objective.in_own and objective.unused == 3
    assert objective.in_own.item() == compute_expected_offset(cfg)
    assert 11_007 < trainer.storage.history("loss_sem_seg").latest() < 11_018

    (tmp_path / "last_checkpoint").write_text("model_0000000.pth")
    resumed = DefaultTrainerExample(cfg)
    resumed.resume_or_load(resume=True)
    resumed.train()
    state = resumed._hooks[0].state_dict()
    assert resumed.start_iter == 1
    assert state["objective_optimizer"]["LearnedOffset.in_own"]["step"] == 3
    assert state["LearnedOffset"]["in_own"] < objective.in_own + 1e-6

"""Whole runs on the GPU if there is one, and otherwise on the fake CUDA device."""

import shutil

import numpy as np
import pytest
import torch
from detectron2.engine import SimpleTrainer, hooks
from detectron2.modeling import build_model

from tests.fake_cuda import enable_fake_cuda
from tests.golden import cases
from tests.support import (
    ROOT,
    TOY_CLASSES,
    build_tiny_config,
    get_shrunken_settings,
    read_metrics,
    to_overrides,
)
from udaplugins import Predictor, UDAHook
from udaplugins.data import build_train_loader, resolve_classes
from udaplugins.data.run_datasets import RunDatasets
from udaplugins.engine import build_optimizer, load_config, train
from udaplugins.engine.output_directory import find_last_checkpoint
from udaplugins.engine.trainer import Trainer
from udaplugins.uda import OBJECTIVE_REGISTRY, Objective
from udaplugins.utils import DivergenceError

# Together they have every encoder, head, topology, fusion and objective.
RECIPES = [
    "configs/edaps.yaml",
    "configs/elda.yaml",
    "configs/small/best.yaml",
    "configs/small/edaps_edge.yaml",
    "configs/small/m_dec_bu.yaml",
    "configs/mc_panda.yaml",
    "configs/base/panoptic_fpn.yaml",
    "projects/EDAPS/s_net.yaml",
    "projects/EDAPS/m_net.yaml",
]


def load_recipe(name, scene_data, settings):
    defaults = {**get_shrunken_settings(ROOT / name), **scene_data, "MODEL.DEVICE": "cuda"}
    return load_config(ROOT / name, to_overrides({**defaults, **settings}))


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_trains_scores_resumes_and_predicts(cuda_device, scene_data, tmp_path, recipe):
    settings = {
        "OUTPUT_DIR": tmp_path,
        "SOLVER.CHECKPOINT_PERIOD": 1,
        "UDA.SIGNS.PERIOD": 2,
        "UDA.SIGNS.NUM_IMAGES": 1,
        "MODEL.FUSION.SCORE_THRESHOLD": 0.1,
        "TEST.SAVE_PREDICTIONS": True,
        "TEST.NUM_PICTURES": 1,
        "DATASETS.TARGET": tmp_path / "target",  # The report predicts each image.
    }
    (tmp_path / "target").mkdir()
    shutil.copy(scene_data["DATASETS.TARGET"] / "images/0000.png", tmp_path / "target")
    if "mc_panda" in recipe:
        settings |= {
            "UDA.TEACHER.SCORE_THRESHOLD": 0,
            "MODEL.MASK_TRANSFORMER.MIN_VISIBLE_SHARE": 0,
        }
    else:
        settings["MODEL.FUSION.STUFF_THRESHOLD"] = 0
    if "best" in recipe:
        settings |= {"UDA.STORE.NUM_IMAGES": 1, "UDA.STORE.DELAY": 0, "UDA.STORE.MIN_SCORE": 0}
    cfg = load_recipe(recipe, scene_data, settings)
    scores = train(cfg)
    assert 0 <= scores["sem_seg"]["mIoU"] <= 100
    expected = read_metrics(tmp_path)[1]
    assert expected["loss_dice_target" if "mc_panda" in recipe else "loss_sem_seg_target"] > 0

    (tmp_path / "last_checkpoint").write_text("model_0000000.pth")
    cfg.DATASETS.TEST = ()
    train(cfg, resume=True)
    actual = read_metrics(tmp_path)[1]
    # The first run logged the median of both steps' losses.
    first = read_metrics(tmp_path)[0]
    for name in (name for name in expected if name.startswith("loss_")):
        assert (first[name] + actual[name]) / 2 == pytest.approx(expected[name], rel=1e-3, abs=1e-5)

    predictor = Predictor(tmp_path / "model_final.pth", ["MODEL.DEVICE", "cuda"])
    path = scene_data["DATASETS.TEST"] / "images/0000.png"
    segment_map, segments = predictor(path)["panoptic_seg"]
    assert segment_map.is_cuda and segments
    assert (predictor.label(path).segment_map == segment_map.cpu().numpy()).mean() > 0.99
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("recipe", "max_count"), [("edaps.yaml", 3), ("small/best.yaml", 25), ("mc_panda.yaml", 25)]
)
def test_step_synchronizes_few_times(scene_data, recipe, max_count):
    totals = []
    with enable_fake_cuda() as mode:
        settings = {"SOLVER.MAX_ITER": 3, "SOLVER.LOG_PERIOD": 99, "MODEL.CUDA_GRAPHS": False}
        settings |= {"UDA.TEACHER.SCORE_THRESHOLD": 0}  # So that there are pseudo-labels
        settings["SOLVER.IMS_PER_BATCH"] = load_config(recipe).SOLVER.IMS_PER_BATCH
        cfg = load_recipe(f"configs/{recipe}", scene_data, settings)
        resolve_classes(cfg)
        trainer = Trainer(cfg, build_model(cfg), RunDatasets.from_config(cfg))
        trainer.save_checkpoint = lambda steps: None
        counter = hooks.CallbackHook(after_step=lambda _: totals.append(mode.sync_counts.copy()))
        trainer.register_hooks([counter])
        trainer.train(0, 3)
    counts = totals[1] - totals[0]
    assert 0 < counts.total() <= max_count, counts.most_common()


@OBJECTIVE_REGISTRY.register()
class NanInThirdStep(Objective):
    def __init__(self, cfg, student):
        super().__init__()
        self.factors = iter([1, 1, torch.nan, 1, 1])

    def own_losses(self, step):
        return {"loss_nan": step.student.sem_seg_head.predictor.bias.sum() * next(self.factors)}


def test_trainer_reads_losses_before_each_checkpoint(cuda_device, scene_data, tmp_path):
    settings = {
        "UDA.OBJECTIVES": ["NanInThirdStep"],
        "SOLVER.MAX_ITER": 5,
        "SOLVER.LOG_PERIOD": 99,
        "SOLVER.CHECKPOINT_PERIOD": 2,
        "OUTPUT_DIR": tmp_path,
    }
    with pytest.raises(DivergenceError, match="step 2: loss_nan became"):
        train(load_recipe("configs/small/edaps.yaml", scene_data, settings))
    assert find_last_checkpoint(tmp_path).name == "model_0000001.pth"


def test_color_matching_accepts_images_on_the_gpu(cuda_device, scene_data):
    settings = {"UDA.OBJECTIVES": ["ColorMatching"], "UDA.COLOR_MATCHING.PROBABILITY": 1}
    cfg = load_recipe("configs/small/edaps.yaml", scene_data, settings)
    resolve_classes(cfg)
    model = build_model(cfg)
    # As DistributedDataParallel passes them on
    batch = [{**x, "image": x["image"].cuda()} for x in next(iter(build_train_loader(cfg)))]
    trainer = SimpleTrainer(model, [batch], build_optimizer(cfg, model))
    trainer.register_hooks([UDAHook(cfg)])
    trainer.train(0, 1)
    assert trainer.storage.history("loss_sem_seg").latest() > 0


def test_convolutions_run_without_tf32_in_both_passes(scene_data):
    cfg = build_tiny_config({**scene_data, "UDA.OBJECTIVES": []})
    resolve_classes(cfg)
    model, precisions = build_model(cfg), []
    convolutions = torch.backends.cudnn.conv

    def record_precision(*_):
        precisions.append(convolutions.fp32_precision)

    model.sem_seg_head.predictor.register_forward_hook(record_precision)
    model.sem_seg_head.predictor.weight.register_hook(record_precision)
    model.semantic_logits(torch.zeros(2, 3, 64, 64))
    trainer = Trainer(cfg, model, RunDatasets.from_config(cfg))
    trainer.save_checkpoint = lambda steps: None
    trainer.train(0, 1)
    assert precisions == ["ieee"] * 3 and convolutions.fp32_precision == "tf32"


def test_context_decoder_concatenates_in_the_autocast_dtype(monkeypatch):
    interpolate, dtypes = torch.nn.functional.interpolate, []
    # As CUDA's autocast does
    monkeypatch.setattr(
        "torch.nn.functional.interpolate", lambda x, *a, **k: interpolate(x.float(), *a, **k)
    )
    model = build_model(build_tiny_config({"MODEL.PRECISION": "bf16"}, TOY_CLASSES))
    branch = model.sem_seg_head.decoder.branches[0]
    branch.register_forward_pre_hook(lambda _, inputs: dtypes.append(inputs[0].dtype))
    model.semantic_logits(torch.zeros(2, 3, 32, 32))
    assert dtypes == [torch.bfloat16]


@pytest.mark.parametrize("name", ["top_down_agreement", "bottom_up", "mask_transformer"])
def test_predictor_on_gpu_equals_cpu(cuda_device, tmp_path, name):
    model_name, settings = cases.INFERENCE_CASES[name]
    path, image = (
        cases.write_model_file(model_name, tmp_path),
        cases.FIXTURES / "source/images/0000.png",
    )
    predictors = [
        Predictor(path, [*to_overrides(settings), "MODEL.DEVICE", x]) for x in ("cpu", "cuda")
    ]
    expected, actual = (x.label(image) for x in predictors)
    assert sum(x.class_id >= 5 for x in expected.segments) >= 2
    assert (actual.segment_map == expected.segment_map).mean() > 0.999
    assert np.array(actual.segments) == pytest.approx(np.array(expected.segments), abs=1e-3)

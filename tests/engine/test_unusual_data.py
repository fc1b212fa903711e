"""Training and evaluation on valid but extreme datasets."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support import (
    TINY_RESNET_OVERRIDES,
    build_tiny_config,
    read_metrics,
    write_coco_directory,
)
from udaplugins import Predictor
from udaplugins.data import build_train_loader, open_dataset, resolve_classes
from udaplugins.engine import evaluate, load_config, train
from udaplugins.evaluation import ScoredClasses, compute_panoptic_scores, count_saved_predictions
from udaplugins.inference import InferenceOptions

SIZE = 64, 96


def make_grid_ids(side, size=SIZE):
    """Number the squares of a grid from 1."""
    rows, columns = np.indices(size) // side
    return rows * (size[1] // side) + columns + 1


def write_grid_dataset(directory, is_thing, ids, get_class_id):
    categories = [{"id": i, "name": f"c{i}", "isthing": t} for i, t in enumerate(is_thing)]
    segments = [{"id": i, "category_id": get_class_id(i)} for i in np.unique(ids).tolist() if i]
    return write_coco_directory(
        directory, categories, [(f"{i}.png", ids, segments) for i in range(2)]
    )


def build_dataset_config(directory, settings=None):
    data = {f"DATASETS.{role}": directory for role in ("TRAIN", "TARGET", "TEST")}
    fixed = {"UDA.FEATURE_DISTANCE.CLASSES": [], "VIS_PERIOD": 1, "OUTPUT_DIR": directory / ".out"}
    return build_tiny_config({**TINY_RESNET_OVERRIDES, **data, **fixed, **(settings or {})})


CASES = {
    "all void": ([0, 1], np.zeros(SIZE, int), None),
    "one stuff class": ([0], np.ones(SIZE, int), lambda i: 0),
    "one thing class": ([1], make_grid_ids(16), lambda i: 0),
    "things only": ([1, 1], make_grid_ids(16) * (make_grid_ids(32) % 2), lambda i: i % 2),
    "stuff only": ([0, 0], make_grid_ids(32) % 2 + 1, lambda i: i - 1),
    "384 instances in a crop": ([0, 1], make_grid_ids(4), lambda i: 1),
    "1000 classes": ([0] * 500 + [1] * 500, make_grid_ids(8), lambda i: (245 + 10 * i) % 1000),
}


@pytest.mark.parametrize("head", ["TopDownInstanceHead", "BottomUpInstanceHead"])
@pytest.mark.parametrize("case", CASES)
def test_train_scores_unusual_dataset(tmp_path, case, head):
    settings = {"MODEL.INSTANCE_HEAD.NAME": head, "MODEL.EDGE_HEAD.ENABLED": "Bottom" in head}
    scores = train(build_dataset_config(write_grid_dataset(tmp_path, *CASES[case]), settings))
    for score in (scores["panoptic_seg"]["PQ"], scores["sem_seg"]["mIoU"]):
        assert math.isnan(score) if case == "all void" else 0 <= score <= 100
    if case == "one stuff class":
        assert scores["panoptic_seg"]["PQ"] == 100
    assert math.isfinite(read_metrics(tmp_path / ".out")[1]["total_loss"])
    assert (tmp_path / ".out/report.html").is_file()


def test_empty_prediction_scores_zero(tmp_path):
    thresholds = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1, "MODEL.FUSION.MIN_STUFF_AREA": 10**6}
    directory = write_grid_dataset(tmp_path, [0, 1], make_grid_ids(32), lambda i: int(i > 1))
    scores = train(build_dataset_config(directory, {**thresholds, "TEST.SAVE_PREDICTIONS": True}))
    assert scores["panoptic_seg"]["PQ"] == scores["segm"]["AP"] == 0
    assert (
        not Predictor(directory / ".out/model_final.pth").label(directory / "images/0.png").segments
    )


def test_train_loader_keeps_class_ids_above_255(tmp_path):
    directory = write_grid_dataset(
        tmp_path, [0] * 1000, make_grid_ids(32), [None, 0, 254, 255, 256, 511, 999].__getitem__
    )
    cfg = build_dataset_config(directory)
    assert resolve_classes(cfg).ignore_value == 1000
    sample = next(iter(build_train_loader(cfg)))[0]
    assert sample["sem_seg"].unique().tolist() == [0, 254, 255, 256, 511, 999]


def test_evaluation_distinguishes_5000_instances(tmp_path):
    truth = open_dataset(
        str(write_grid_dataset(tmp_path, [1], make_grid_ids(4, (284, 284)), lambda i: 0))
    )
    assert len(truth.read_label(truth.records[0]).segments) == 71 * 71
    classes = ScoredClasses.from_tables(truth.classes, truth.classes)
    counts = count_saved_predictions(truth, truth, classes).sum(axis=0)
    assert compute_panoptic_scores(counts, classes)["PQ"] == 100


def test_evaluate_scores_images_above_output_memory_limit(demo_run, tmp_path, monkeypatch):
    cfg = load_config(demo_run / "config.yaml", ["OUTPUT_DIR", tmp_path])
    cfg.MODEL.WEIGHTS = str(demo_run / "model_final.pth")
    expected = read_metrics(demo_run)[-1]
    options = replace(InferenceOptions.from_config(cfg), max_output_bytes=1)
    monkeypatch.setattr(InferenceOptions, "from_config", lambda _: options)
    scores = evaluate(cfg)
    assert scores["panoptic_seg"]["PQ"] == pytest.approx(expected["panoptic_seg/PQ"], abs=0.1)
    assert scores["sem_seg"]["mIoU"] > 0.9 * expected["sem_seg/mIoU"]
    assert scores["segm"]["AP"] == pytest.approx(expected["segm/AP"], abs=0.1)

"""What runs beside the network: loading, fusion, grouping, scoring and class statistics."""

import itertools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import cv2
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluators

from benchmarks.timing import Options, Seconds, Stopwatch, measure_median_time
from udaplugins.config.values import get_class_table
from udaplugins.data import open_dataset
from udaplugins.data.sampling import count_class_pixels
from udaplugins.data.streams import SourceStream, TargetStream
from udaplugins.engine import load_config
from udaplugins.evaluation.mask_ap import CityscapesAPEvaluator, MaskAPEvaluator
from udaplugins.evaluation.mean_iou import MeanIoUEvaluator
from udaplugins.evaluation.panoptic_quality import PanopticQualityEvaluator
from udaplugins.evaluation.scoring import ScoredClasses
from udaplugins.modeling import MajorityVoteFusion
from udaplugins.modeling.heads.bottom_up import compute_center_targets
from udaplugins.modeling.postprocess.grouping import CenterGrouping
from udaplugins.structures import Label, Prediction, convert_label_to_sample, convert_to_detections

_MORE_REPEATS = 10  # These take milliseconds.


def _time_samples(stream: Any, options: Options) -> Seconds:
    torch.set_num_threads(1)  # As in a loader's worker
    cv2.setNumThreads(1)
    positions = itertools.count()
    return measure_median_time(lambda: stream[next(positions)], _MORE_REPEATS * options.repeats)


def time_source_sample(all_redraws: bool, options: Options) -> Seconds:
    """With `all_redraws`, no crop ever satisfies rare class sampling or the limit on one class."""
    never = ["DATALOADER.RARE_CLASS_SAMPLING.MIN_CROP_RATIO", 1e6]
    never += ["INPUT.CROP.SINGLE_CATEGORY_MAX_AREA", 0.0]
    cfg = load_config("configs/edaps.yaml", [*options.overrides, "SEED", 0, *never * all_redraws])
    return _time_samples(SourceStream(cfg), options)


def time_target_sample(name: str, short_side: int, options: Options) -> Seconds:
    settings = ["DATASETS.TARGET", name, "INPUT.MIN_SIZE_TARGET", short_side]
    cfg = load_config("configs/edaps.yaml", [*options.overrides, *settings])
    return _time_samples(TargetStream(cfg), options)


def _build_perfect_output(options: Options) -> tuple[CfgNode, Label, dict[str, Any]]:
    """Return a 2048x1024 label with 30 instances, and what a flawless model would make of it."""
    cfg = load_config("configs/edaps.yaml", options.overrides)
    dataset, device = open_dataset("cityscapes_val"), cfg.MODEL.DEVICE
    label = dataset.read_label(dataset.records[0])
    targets = convert_label_to_sample(label, dataset.classes)
    semantic, truth = targets["sem_seg"].long().to(device), targets["instances"].to(device)
    instances = type(truth)(
        truth.image_size,
        pred_boxes=truth.gt_boxes,
        pred_classes=truth.gt_classes,
        pred_masks=truth.gt_masks.tensor,
        scores=torch.ones(len(truth), device=device),
    )
    logits = torch.zeros(len(dataset.classes), *semantic.shape, device=device)
    output = {"sem_seg": logits.scatter_(0, semantic[None], 9), "instances": instances}
    return cfg, label, {**output, "semantic": semantic, "masks": truth.gt_masks}


def _build_fusion_call(cfg: CfgNode, output: dict[str, Any]) -> Callable[[], Prediction]:
    fusion = MajorityVoteFusion.from_config(cfg)
    return lambda: fusion.fuse_detections(
        output["sem_seg"],
        output["semantic"],
        convert_to_detections(output["instances"], fusion.classes),
    )


def time_fusion(options: Options) -> Seconds:
    cfg, _, output = _build_perfect_output(options)
    return measure_median_time(_build_fusion_call(cfg, output), _MORE_REPEATS * options.repeats)


def time_grouping(options: Options) -> Seconds:
    cfg, _, output = _build_perfect_output(options)
    group, targets = CenterGrouping.from_config(cfg), compute_center_targets(output["masks"], 8)
    inputs = targets.center, targets.offset, output["sem_seg"], output["semantic"]
    return measure_median_time(lambda: group(*inputs), _MORE_REPEATS * options.repeats)


def time_evaluators(options: Options) -> Seconds:
    cfg, label, output = _build_perfect_output(options)
    prediction, table = _build_fusion_call(cfg, output)(), get_class_table(cfg)
    classes, stopwatch = ScoredClasses.from_tables(table, table), Stopwatch()
    evaluators = [
        evaluator_class(classes)
        for evaluator_class in (
            PanopticQualityEvaluator,
            MeanIoUEvaluator,
            MaskAPEvaluator,
            CityscapesAPEvaluator,
        )
    ]
    for evaluator in evaluators:
        stopwatch.time_calls(type(evaluator).__name__, evaluator, "add_prediction")
    return stopwatch.time_repeats(
        lambda: DatasetEvaluators(evaluators).process([{"label": label}], [prediction]),
        _MORE_REPEATS * options.repeats,
    )


def time_class_statistics(options: Options) -> Seconds:
    load_config("configs/edaps.yaml", options.overrides)
    dataset = open_dataset("synthia")

    def count_pixels() -> None:
        with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
            count_class_pixels(dataset)

    return {
        "total": measure_median_time(count_pixels, options.repeats)["total"] / len(dataset.records)
    }

"""From an image file to its panoptic map, through `Predictor.label`, and from boxes to masks."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from detectron2.modeling import build_model

from benchmarks.timing import Options, Seconds, Stopwatch, measure_median_time
from udaplugins import Predictor
from udaplugins.checkpoint.model_file import write_model_file
from udaplugins.config.values import get_class_table, update_config
from udaplugins.data import read_image
from udaplugins.engine import load_config
from udaplugins.modeling import PanopticSegmenter, TopDownInstanceHead
from udaplugins.uda.sam import BoxPromptedSam
from udaplugins.utils import get_datasets_root


def _build_random_predictor(config: str, overrides: list[str]) -> Predictor:
    cfg = load_config(config, overrides)
    update_config(cfg, get_class_table(cfg).to_settings())
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.pth"
        write_model_file(path, cfg, build_model(cfg))
        return Predictor(path, [*overrides, "INPUT.MIN_SIZE_TEST", 0])


def time_prediction(size: str, instance_count: int, options: Options) -> Seconds:
    """Random weights give 100 detections. The fusion's threshold keeps `instance_count` of them."""
    predictor = _build_random_predictor("configs/edaps.yaml", options.overrides)
    file = get_datasets_root() / f"frames/{size}.png"
    model, stopwatch = cast(PanopticSegmenter, predictor.model), Stopwatch()
    head = cast(TopDownInstanceHead, model.instance_head)
    scores = predictor(file)["instances"].scores.sort(descending=True).values
    model.fusion = replace(model.fusion, score_threshold=scores[instance_count - 1].item())
    stopwatch.time_calls("reading", predictor, "read")
    stopwatch.time_calls("upsampling, pasting and fusion", model, "predict")
    stopwatch.time_calls("encoder", model.backbone)
    stopwatch.time_calls("semantic head", model.sem_seg_head, "layers")
    stopwatch.time_calls("FPN", head)
    stopwatch.time_calls("RPN", head.proposal_generator)
    stopwatch.time_calls("RoI heads", head.roi_heads, "detect_instances")

    return stopwatch.time_repeats(lambda: predictor.label(file), options.repeats)


def time_mask_transformer(options: Options) -> Seconds:
    predictor = _build_random_predictor("configs/mc_panda.yaml", options.overrides)
    file, stopwatch = get_datasets_root() / "frames/1024x512.png", Stopwatch()
    stopwatch.time_calls("encoder", predictor.model.encoders[""])
    return stopwatch.time_repeats(lambda: predictor.label(file), options.repeats)


def time_sam(options: Options) -> Seconds:
    """Time SAM 2.1 tiny on 50 boxes of 40 x 40 pixels, in an image of 1024 x 512."""
    device = torch.device(load_config("configs/edaps.yaml", options.overrides).MODEL.DEVICE)
    sam = BoxPromptedSam("facebook/sam2.1-hiera-tiny", device)
    image = read_image(get_datasets_root() / "frames/1024x512.png")
    corners = np.random.default_rng(0).integers(0, (984, 472), (50, 2))
    boxes = np.hstack([corners, corners + 40])
    return measure_median_time(lambda: list(sam.segment_boxes(image, boxes)), options.repeats)

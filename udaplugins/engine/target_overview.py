"""What a model predicts on unlabeled target images, before and after adaptation."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.modeling import build_model

from udaplugins.checkpoint import ModelFile
from udaplugins.config import ResizeRule
from udaplugins.data import Dataset, sample_records_evenly
from udaplugins.engine.output_directory import BASELINE_NAME
from udaplugins.inference import InferenceOptions, InferencePipeline
from udaplugins.modeling import Segmenter
from udaplugins.utils import InputError
from udaplugins.viz import downscale_to_max_side, draw_overlay, join_panels

logger = logging.getLogger(__name__)

_VISUALIZATION_COUNT = 4
_MAX_IMAGE_COUNT = 48  # In the search for classes that the drawn images lack
MAX_VISUALIZATION_SIDE = 512


class TargetOverview(NamedTuple):
    image_count: int
    unpredicted_classes: list[str]  # On all of those images
    visualizations: list[tuple[str, np.ndarray]]  # With their captions


def build_target_overview(
    cfg: CfgNode, model: Segmenter, datasets: Sequence[Dataset]
) -> TargetOverview:
    options = replace(InferenceOptions.from_config(cfg), known_sides=None)
    crop_probe = InferencePipeline(model, options).crop_probe
    options = replace(options, resize_rule=ResizeRule())
    pipelines = {"prediction": InferencePipeline(model, options)}
    if (path := Path(cfg.OUTPUT_DIR, BASELINE_NAME)).is_file():
        ModelFile.read(path).load_into(baseline := build_model(cfg).eval())
        before, after = InferencePipeline(baseline, options), pipelines["prediction"]
        pipelines = {"before adaptation": before, "after adaptation": after}
    drawn, searched = (
        {
            (index, record["name"]): (dataset, record)
            for index, dataset in enumerate(datasets)
            for record in sample_records_evenly(dataset, -(-count // len(datasets)))
        }
        for count in (_VISUALIZATION_COUNT, _MAX_IMAGE_COUNT)
    )
    unseen_ids, visualizations, image_count = set(range(len(model.classes))), [], 0
    with inference_context(model):
        for key, (dataset, record) in (drawn | searched).items():
            if key not in drawn and not unseen_ids:
                break
            try:
                image, image_count = crop_probe(dataset.read_image(record)), image_count + 1
            except InputError as error:  # Training may not have sampled it.
                logger.warning("The report omits an image: %s", error)
                continue
            selected = [*pipelines.values()][0 if key in drawn else -1 :]
            labels = [pipeline(image).label for pipeline in selected]
            unseen_ids -= {segment.class_id for segment in labels[-1].segments}
            if key in drawn:
                image, labels = downscale_to_max_side(image, labels, MAX_VISUALIZATION_SIDE)
                overlays = (draw_overlay(image, label, model.classes) for label in labels)
                panels = {"image": image, **dict(zip(pipelines, overlays, strict=True))}
                visualizations.append((PureWindowsPath(record["name"]).name, join_panels(panels)))
    names = [model.classes[class_id].name for class_id in sorted(unseen_ids)]
    return TargetOverview(image_count, names, visualizations)

"""Scoring one argument of `udaplugins evaluate`: saved predictions, or a model file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from udaplugins.checkpoint import ModelFile
from udaplugins.data import LabeledDataset, open_predictions
from udaplugins.engine.data_digests import check_test_overlap, get_stored_digests
from udaplugins.engine.run_summary import get_dataset_title
from udaplugins.evaluation import (
    ScoredClasses,
    check_class_names,
    count_image,
    count_saved_predictions,
)
from udaplugins.inference import Predictor
from udaplugins.structures import ClassTable
from udaplugins.utils import InputError, create_progress_bar

logger = logging.getLogger(__name__)


def is_model_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() in (".pth", ".pt") and not path.is_dir()


def count_matches(
    truth: LabeledDataset, name: str, unscored: Sequence[str], overrides: Sequence[Any] = ()
) -> tuple[np.ndarray, ScoredClasses]:
    """Return `count_image` of each image of `truth`, for the predictions or model at `name`."""

    def match_classes(predicted: ClassTable) -> ScoredClasses:
        classes = ScoredClasses.from_tables(truth.classes, predicted, unscored, "--unscored")
        check_class_names(truth.classes, predicted, unscored, "--unscored", truth.name)
        return classes

    if not is_model_file(name):
        predictions = open_predictions(name, truth)
        classes = match_classes(predictions.classes)
        return count_saved_predictions(truth, predictions, classes), classes
    predictor = Predictor(name, overrides)
    classes, node = match_classes(predictor.classes), predictor.cfg.INPUT
    if classes.things and classes.has_instances_on_one_side:
        raise InputError(
            f"{name} predicts no instances, so it has no PQ. Use --eval-only for mIoU."
        )
    truth = replace(truth, white_level=node.WHITE_LEVEL, channels=node.CHANNELS)
    truth.check_files("file_name")
    digests = get_stored_digests(ModelFile.read(name))
    for note in check_test_overlap(truth, get_dataset_title(truth.name), digests):
        logger.warning("%s: %s", name, note)
    counts = []
    for record in create_progress_bar(len(truth.records), truth.records):
        image, label = truth.read(record)
        predictor.pipeline.options.check_scale(image.shape, record["file_name"])
        counts.append(count_image(label, predictor.pipeline(image).label, classes))
    return np.stack(counts), classes

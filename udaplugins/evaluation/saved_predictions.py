"""Scoring saved predictions against the ground truth, and writing the scores."""

import json
import logging
import re
import unicodedata
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
from tqdm import tqdm

from udaplugins.data import LabeledDataset, Record
from udaplugins.evaluation.panoptic_quality import count_image
from udaplugins.evaluation.scoring import ScoredClasses
from udaplugins.structures import Label
from udaplugins.utils import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_SWAP_HINT = "The arguments look swapped: the ground truth comes first."


def count_saved_predictions(
    truth: LabeledDataset, predictions: LabeledDataset, classes: ScoredClasses
) -> np.ndarray:
    """Return `count_image` of each image of `truth`. Each needs a prediction of its size."""
    counts, pairs = [], _pair_records(truth, predictions)
    has_true_scores = has_predicted_scores = False
    for true_record, record in tqdm(pairs, leave=False, disable=None):
        label, prediction = truth.read_label(true_record), predictions.read_label(record)
        if label.segment_map.shape != prediction.segment_map.shape:
            raise InputError(
                f"{record['label_file_name']} and {true_record['label_file_name']} differ in "
                "size. Save predictions at the size of the ground truth."
            )
        has_true_scores |= _has_scores(label)
        has_predicted_scores |= _has_scores(prediction)
        counts.append(count_image(label, prediction, classes))
    if all(Path(x["label_file_name"]).samefile(y["label_file_name"]) for x, y in pairs):
        logger.warning("Both arguments name the same labels, so these scores measure nothing.")
    # Either indicator alone is also true of corrected predictions, or of labels without images.
    has_true_images, has_predicted_images = (Path(x["file_name"]).is_file() for x in pairs[0])
    indicators = {
        f"only {truth.name} has confidence scores": has_true_scores > has_predicted_scores,
        f"only {predictions.name} has images": has_predicted_images > has_true_images,
    }
    message = f"{_SWAP_HINT} But {' and '.join(text for text in indicators if indicators[text])}."
    if all(indicators.values()):
        raise InputError(message)
    if any(indicators.values()) and not has_predicted_scores:
        logger.warning("%s", message)
    return np.stack(counts)


def _has_scores(label: Label) -> bool:
    return any(segment.score < 1 for segment in label.segments)


def _pair_records(
    truth: LabeledDataset, predictions: LabeledDataset
) -> list[tuple[Record, Record]]:
    """Pair by file stem. Where stems repeat, include the directory, and then the extension."""
    paths = [
        [PurePosixPath(unicodedata.normalize("NFC", x["name"])) for x in dataset.records]
        for dataset in (truth, predictions)
    ]
    for get_key in (
        lambda x: x.stem.casefold(),
        lambda x: x.stem,
        lambda x: x.with_suffix(""),
        lambda x: x,
    ):
        true_keys, keys = ([get_key(path) for path in side] for side in paths)
        if len(set(true_keys)) == len(true_keys) and len(set(keys)) == len(keys):
            break
    else:
        message = f"{truth.name} or {predictions.name} lists a file name twice."
        raise InputError(f"{message} Remove the duplicate.")
    predicted = dict(zip(keys, predictions.records, strict=True))
    pairs = list(zip(truth.records, true_keys, strict=True))
    if missing := [record["name"] for record, key in pairs if key not in predicted]:
        raise InputError(
            f"{predictions.name} has no prediction for {format_truncated_list(missing)}. "
            f"Predict every image of {truth.name}."
        )
    paired = [(record, predicted.pop(key)) for record, key in pairs]
    if extra := [record["name"] for record in predicted.values()]:
        message = "%d predictions have no ground truth in %s, and are not scored: %s."
        logger.warning(message, len(extra), truth.name, format_truncated_list(extra))
    names = ((x["name"], y["name"]) for x, y in paired)
    if moved := [f"{y} with {x}" for x, y in names if _have_other_directories(x, y)]:
        message = "%d predictions are paired by file name across directories: %s."
        logger.warning(message, len(moved), format_truncated_list(moved, 3))
    return paired


def _have_other_directories(first: str, second: str) -> bool:
    """Return whether neither name's directories are the other's last ones."""
    parts = (reversed(PurePosixPath(name).parent.parts) for name in (first, second))
    return any(x != y for x, y in zip(*parts, strict=False))


def is_scores_file(path: Path) -> bool:
    """Return whether `path` holds nothing but what `udaplugins evaluate --json` writes."""
    with suppress(OSError, ValueError, RecursionError):
        content = json.loads(path.read_bytes() or "{}")
        is_score_name = re.compile(r"[PSR]Q(_th|_st|-.*)?", re.DOTALL).fullmatch
        return isinstance(content, dict) and (
            all(map(is_score_name, content)) or [*content] == ["scores", "differences_from_first"]
        )
    return False

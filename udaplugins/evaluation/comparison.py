"""Comparing models on the same images, with a paired bootstrap."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit
from tabulate import tabulate

from udaplugins.evaluation.scoring import ScoredClasses, Scores, compute_ratio, to_json_scores

_RESAMPLE_COUNT = 4000
_CONFIDENCE = 0.95
_TITLES = {"PQ": "PQ", "PQ_th": "PQ things", "PQ_st": "PQ stuff"}


class Difference(NamedTuple):
    """A score minus the first model's, with its 95% interval. That is NaN for one image."""

    value: float
    low: float
    high: float


type Differences = Mapping[str, Mapping[str, Difference]]  # By model and metric


def compute_differences(
    baseline_counts: np.ndarray, counts: np.ndarray, classes: ScoredClasses
) -> dict[str, Difference]:
    """Resample the images of two (images, 3, classes) `count_image` arrays in the same way."""
    image_count = len(counts)
    probabilities = np.full(image_count, 1 / image_count)
    resamples = np.random.default_rng(0).multinomial(image_count, probabilities, _RESAMPLE_COUNT)
    weights = np.vstack([np.ones(image_count), resamples])  # The first row is the data itself.
    qualities = []
    for model_counts in (baseline_counts, counts):
        matches, errors, iou_sums = np.tensordot(weights, model_counts, 1).swapaxes(0, 1)
        qualities.append(100 * compute_ratio(iou_sums, matches + errors / 2))
    differences = {}
    for name, ids in zip(_TITLES, (classes.ids, classes.things, classes.stuff), strict=True):
        baseline, other = (_average_defined(x[:, list(ids)]) for x in qualities)
        value, *values = other - baseline
        if not math.isnan(value):
            differences[name] = Difference(float(value), *_compute_interval(values, image_count))
    return differences


def _average_defined(values: np.ndarray) -> np.ndarray:
    return compute_ratio(np.nansum(values, axis=1), np.isfinite(values).sum(axis=1))


def _compute_interval(values: list[float], image_count: int) -> list[float]:
    """The plain percentile interval is too narrow for few images. This is Hesterberg's (2015)."""
    if image_count < 2:
        return [math.nan, math.nan]
    quantile = stdtrit(image_count - 1, (1 - _CONFIDENCE) / 2)
    tail = ndtr(quantile * math.sqrt(image_count / (image_count - 1)))
    return np.nanquantile(values, [tail, 1 - tail]).tolist()


def format_comparison(
    scores: Mapping[str, Scores], differences: Differences, image_count: int
) -> str:
    """Return a table of each model's scores, and one of their differences from the first."""
    baseline_name = next(iter(scores))
    keys = [key for key in _TITLES if any(not math.isnan(x[key]) for x in scores.values())]
    rows = [[name, *(f"{x[key]:.1f}" for key in keys)] for name, x in scores.items()]
    header = [f"On {image_count} images", *(_TITLES[key] for key in keys)]
    difference_rows = [
        [name, _TITLES[key], f"{x.value:+.1f}", *_describe_interval(x)]
        for name, by_key in differences.items()
        for key, x in by_key.items()
    ]
    difference_header = [f"Compared with {baseline_name}", "", "Difference", "95% interval", ""]
    tables = (rows, header), (difference_rows, difference_header)
    note = "The intervals cover the choice of images, but not the variation between training runs."
    return "\n\n".join([*(tabulate(*table, disable_numparse=True) for table in tables), note])


def _describe_interval(difference: Difference) -> list[str]:
    _, low, high = difference
    if math.isnan(low):
        return ["n/a", "needs more images"]
    verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    return [f"{low:+.1f} to {high:+.1f}", verdict]


def convert_comparison_to_json(
    scores: Mapping[str, Scores], differences: Differences
) -> dict[str, Any]:
    return {
        "scores": {name: to_json_scores(x) for name, x in scores.items()},
        "differences_from_first": {
            name: {key: to_json_scores(x._asdict()) for key, x in by_key.items()}
            for name, by_key in differences.items()
        },
    }

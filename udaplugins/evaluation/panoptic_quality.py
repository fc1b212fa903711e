"""Panoptic quality (Kirillov et al., 2019), equal to panopticapi's."""

from collections import Counter

import numpy as np

from udaplugins.distributed import gather_objects
from udaplugins.evaluation.scoring import (
    ScoredClasses,
    Scores,
    ScoringEvaluator,
    compute_mean_percent,
    compute_ratio,
)
from udaplugins.structures import Label, Prediction, count_ids

_VOID = 0


class PanopticQualityEvaluator(ScoringEvaluator):
    """Reports `panoptic_seg`: PQ, SQ and RQ, each also with `_th`, `_st` and `-<class>`."""

    def reset(self) -> None:
        self._counts = np.zeros((3, len(self._classes.truth)))

    def add_prediction(self, truth: Label, prediction: Prediction) -> None:
        self.add_image(truth, prediction.label)

    def add_image(self, truth: Label, prediction: Label) -> None:
        self._counts += count_image(truth, prediction, self._classes)

    def evaluate(self) -> dict[str, Scores]:
        counts = np.sum(gather_objects(self._counts), axis=0)
        return {"panoptic_seg": compute_panoptic_scores(counts, self._classes)}

    def compute_local_scores(self) -> dict[str, Scores]:
        """As `evaluate`, without the other processes' images."""
        return {"panoptic_seg": compute_panoptic_scores(self._counts, self._classes)}


def count_image(truth: Label, prediction: Label, classes: ScoredClasses) -> np.ndarray:
    """Return (3, true classes) matches, errors and IoU sums. Each label has its own class ids.

    False positives and false negatives have the same weight, so one count holds both.
    """
    match_counts, error_counts, iou_sums = counts = np.zeros((3, len(classes.truth)))
    prediction = classes.to_truth_ids(prediction)
    id_count = len(prediction.segments) + 1
    pairs = count_ids(truth.segment_map.astype(np.int64) * id_count + prediction.segment_map)
    overlaps = Counter({divmod(pair, id_count): area for pair, area in pairs.items()})
    true_areas: Counter[int] = Counter()
    predicted_areas: Counter[int] = Counter()
    for (t, p), area in overlaps.items():  # True and predicted segment ids
        true_areas[t] += area
        predicted_areas[p] += area

    missed = {t for t in true_areas if t != _VOID and not truth.segments[t - 1].is_crowd}
    unmatched = predicted_areas.keys() - {_VOID}
    for (t, p), area in overlaps.items():
        if t not in missed or p not in unmatched:
            continue
        class_id = truth.segments[t - 1].class_id
        iou = area / (true_areas[t] + predicted_areas[p] - area - overlaps[_VOID, p])
        if iou > 0.5 and class_id == prediction.segments[p - 1].class_id:
            match_counts[class_id] += 1
            iou_sums[class_id] += iou
            missed.remove(t)
            unmatched.remove(p)

    for t in missed:
        error_counts[truth.segments[t - 1].class_id] += 1
    # Like panopticapi, this uses only the last crowd of each class.
    crowds = {s.class_id: t for t, s in enumerate(truth.segments, 1) if s.is_crowd}
    for p in unmatched:
        class_id = prediction.segments[p - 1].class_id
        ignored_area = overlaps[_VOID, p] + overlaps[crowds.get(class_id, -1), p]
        error_counts[class_id] += 2 * ignored_area <= predicted_areas[p]
    return counts


def compute_panoptic_scores(counts: np.ndarray, classes: ScoredClasses) -> Scores:
    """`counts` is a sum of `count_image`'s results."""
    match_counts, error_counts, iou_sums = counts
    totals = match_counts + error_counts / 2
    metrics = {
        "PQ": compute_ratio(iou_sums, totals),
        "SQ": compute_ratio(iou_sums, np.maximum(match_counts, totals > 0)),
        "RQ": compute_ratio(match_counts, totals),
    }
    scores: Scores = {}
    for suffix, ids in {"": classes.ids, "_th": classes.things, "_st": classes.stuff}.items():
        scores |= {k + suffix: compute_mean_percent(x[list(ids)]) for k, x in metrics.items()}
    for name, values in metrics.items():
        scores |= classes.label_scores(name, values, classes.ids)
    return scores

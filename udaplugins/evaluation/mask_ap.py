"""Average precision of instance masks, as COCO and as Cityscapes define it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from udaplugins.distributed import gather_objects
from udaplugins.evaluation.scoring import Scores, ScoringEvaluator, compute_mean_percent
from udaplugins.structures import Label, Prediction

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_CITYSCAPES_THRESHOLDS = np.arange(0.5, 1, 0.05)  # They differ from COCO's by rounding.
_RECALL_LEVELS = np.linspace(0, 1, 101)
_FALSE, _TRUE, _IGNORED = range(3)

type _Outcomes = tuple[np.ndarray, np.ndarray]  # (detections,) scores, (detections, thresholds)


class Overlaps(NamedTuple):
    """Pixel counts for one class in one image: its detections, best first, and its segments."""

    intersections: np.ndarray  # (detections, segments)
    void_areas: np.ndarray  # (detections,)
    detected_areas: np.ndarray  # (detections,)
    true_areas: np.ndarray  # (segments,)
    is_crowd: np.ndarray  # (segments,) bool

    @property
    def ious(self) -> np.ndarray:
        unions = self.detected_areas[:, None] + self.true_areas - self.intersections
        return self.intersections / unions.clip(min=1)


class MaskAPEvaluator(ScoringEvaluator):
    """Reports `segm`: `AP` and `AP50` of all raw detections, each also with `-<class>`."""

    min_object_area = 0

    def reset(self) -> None:
        self._object_counts = np.zeros(len(self._classes.truth), dtype=np.int64)
        self._outcomes: dict[int, list[_Outcomes]] = defaultdict(list)

    def add_prediction(self, truth: Label, prediction: Prediction) -> None:
        true_ids = np.array([segment.class_id for segment in truth.segments], dtype=int)
        is_crowd = np.array([segment.is_crowd for segment in truth.segments], dtype=bool)
        areas = truth.compute_areas()
        np.add.at(self._object_counts, true_ids[~is_crowd & (areas >= self.min_object_area)], 1)
        by_class = defaultdict(list)
        for detection in sorted(prediction.detections, key=lambda detection: -detection.score):
            if (class_id := self._classes.truth_ids[detection.class_id]) is not None:
                by_class[class_id].append(detection)
        for class_id, detections in by_class.items():
            covered_ids = (truth.segment_map[x.window][x.mask.cpu().numpy()] for x in detections)
            counts = np.stack([np.bincount(ids, minlength=len(areas) + 1) for ids in covered_ids])
            columns = true_ids == class_id
            detected = counts[:, 1:][:, columns], counts[:, 0], counts.sum(axis=1)
            outcomes = self.match_detections(Overlaps(*detected, areas[columns], is_crowd[columns]))
            self._outcomes[class_id].append((np.array([x.score for x in detections]), outcomes))

    def evaluate(self) -> dict[str, Scores]:
        counts, outcomes = zip(*gather_objects((self._object_counts, self._outcomes)), strict=True)
        things, object_counts = self._classes.things, np.sum(counts, axis=0)
        precision = np.full((len(object_counts), len(_IOU_THRESHOLDS)), np.nan)
        for class_id in filter(object_counts.take, things):
            images = [image for rank_outcomes in outcomes for image in rank_outcomes[class_id]]
            precision[class_id] = self._score_class(images, object_counts[class_id])
        scores = {}
        for name, values in {"AP": precision.mean(axis=1), "AP50": precision[:, 0]}.items():
            scores[name] = compute_mean_percent(values[things])
            scores |= self._classes.label_scores(name, values, things)
        return {"segm": scores}

    def _score_class(self, images: list[_Outcomes], object_count: int) -> list[float]:
        """Return the AP at each IoU threshold."""
        if not images:
            return [0.0] * len(_IOU_THRESHOLDS)
        scores, outcomes = map(np.concatenate, zip(*images, strict=True))
        order = np.argsort(-scores, kind="stable")
        counted = (order[column[order] != _IGNORED] for column in outcomes.T)
        return [
            self.compute_ap(np.cumsum(column[rows] == _TRUE), scores[rows], object_count)
            for column, rows in zip(outcomes.T, counted, strict=True)
        ]

    def match_detections(self, overlaps: Overlaps) -> np.ndarray:
        """Match detections, best first, to objects. Return (detections, thresholds) outcomes."""
        crowd_areas = overlaps.intersections[:, overlaps.is_crowd].max(axis=1, initial=0)
        on_crowd = (crowd_areas / overlaps.detected_areas.clip(min=1))[:, None] >= _IOU_THRESHOLDS
        outcomes = np.where(on_crowd, _IGNORED, _FALSE).astype(np.int8)
        ious = overlaps.ious[:, ~overlaps.is_crowd]
        is_unmatched = np.ones((len(_IOU_THRESHOLDS), ious.shape[1]), dtype=bool)
        for row in np.flatnonzero(ious.max(axis=1, initial=0) >= _IOU_THRESHOLDS[0]):
            available_ious = is_unmatched * ious[row]
            is_match = available_ious.max(axis=1) >= _IOU_THRESHOLDS
            is_unmatched[is_match, available_ious.argmax(axis=1)[is_match]] = False
            outcomes[row, is_match] = _TRUE
        return outcomes

    def compute_ap(self, true_counts: np.ndarray, scores: np.ndarray, object_count: int) -> float:
        """`true_counts[i]` is the number of true positives among the best i + 1 detections."""
        precision = true_counts / np.arange(1, len(true_counts) + 1)
        envelope = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
        return float(envelope[np.searchsorted(true_counts / object_count, _RECALL_LEVELS)].mean())


class CityscapesAPEvaluator(MaskAPEvaluator):
    """Unlike COCO's, it ignores small objects and detections on void, and does not interpolate."""

    min_object_area = 100

    def match_detections(self, overlaps: Overlaps) -> np.ndarray:
        is_small, areas = overlaps.true_areas < self.min_object_area, overlaps.detected_areas
        is_object = ~overlaps.is_crowd & ~is_small
        # (detections, segments, thresholds). Above 0.5, a detection matches at most one segment.
        is_match = overlaps.ious[:, :, None] > _CITYSCAPES_THRESHOLDS
        is_best = is_match & (is_match.cumsum(axis=0) == 1)
        # A small crowd counts twice, as in the benchmark's script.
        ignored = overlaps.intersections @ (1.0 * overlaps.is_crowd + is_small)
        ignored += overlaps.void_areas
        is_ignored = (ignored / areas.clip(min=1))[:, None] > _CITYSCAPES_THRESHOLDS
        is_ignored |= is_match.any(axis=1) | (areas == 0)[:, None]
        cases = [is_best[:, is_object].any(axis=1), is_match[:, is_object].any(axis=1), is_ignored]
        return np.select(cases, [_TRUE, _FALSE, _IGNORED], default=_FALSE).astype(np.int8)

    def compute_ap(self, true_counts: np.ndarray, scores: np.ndarray, object_count: int) -> float:
        """Return the area under the curve through (0, 1) and a point for each distinct score."""
        last = np.flatnonzero(np.diff(scores, append=-np.inf))
        precision = np.append(1, true_counts[last] / (last + 1))
        recall_steps = np.diff(true_counts[last], prepend=0) / object_count
        return float(recall_steps @ (precision[1:] + precision[:-1]) / 2)

"""Mean intersection over union of the semantic head's classes, before fusion."""

from collections.abc import Collection, Sequence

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


class MeanIoUEvaluator(ScoringEvaluator):
    """Reports `sem_seg`: `mIoU` and `IoU-<class>`. Crowds count as their class; void does not."""

    def __init__(self, classes: ScoredClasses, without: Sequence[Collection[int]] = ()) -> None:
        """Each group of class ids in `without` adds a mean of the others, such as `mIoU13`."""
        self._subsets = [[i for i in classes.ids if i not in excluded] for excluded in without]
        self._other_id = len(classes.truth)  # For true void, and for predicted unscored classes
        self._truth_ids = np.array([self._other_id if i is None else i for i in classes.truth_ids])
        super().__init__(classes)

    def reset(self) -> None:
        self._counts = np.zeros((self._other_id + 1,) * 2, dtype=np.int64)
        self.confusion = self._counts[:-1]  # Pixels by true class id, and by predicted one

    def add_prediction(self, truth: Label, prediction: Prediction) -> None:
        true_map = truth.to_semantic_map(self._other_id, ignore_crowds=False).astype(np.int64)
        predicted_map = self._truth_ids.take(prediction.semantic_map.cpu().numpy())
        pairs = count_ids(true_map * len(self._counts) + predicted_map)
        self._counts.flat[list(pairs)] += np.array(list(pairs.values()))

    def evaluate(self) -> dict[str, Scores]:
        self.confusion = np.sum(gather_objects(self._counts[:-1]), axis=0)
        return self.compute_local_scores()

    def compute_local_scores(self) -> dict[str, Scores]:
        """Return the scores of `confusion`, without waiting for any other process."""
        intersections, ids = self.confusion.diagonal(), list(self._classes.ids)
        unions = self.confusion.sum(axis=1) + self.confusion.sum(axis=0)[:-1] - intersections
        ious = compute_ratio(intersections, unions)
        scores = {"mIoU": compute_mean_percent(ious[ids])}
        scores |= self._classes.label_scores("IoU", ious, ids)
        scores |= {f"mIoU{len(x)}": compute_mean_percent(ious[x]) for x in self._subsets}
        return {"sem_seg": scores}

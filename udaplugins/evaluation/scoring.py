"""Which classes are scored, and how a model's classes map to the ground truth's."""

import difflib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from detectron2.evaluation import DatasetEvaluator

from udaplugins.structures import Batch, ClassTable, Label, Prediction, Segment
from udaplugins.utils import InputError, format_truncated_list

type Scores = dict[str, float]


def compute_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with NaN where the denominator is 0."""
    undefined = np.full(denominator.shape, np.nan)
    return np.divide(numerator, denominator, out=undefined, where=denominator > 0)


def compute_mean_percent(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN, in percent, or NaN if there are none."""
    defined = values[~np.isnan(values)]
    return 100 * float(defined.mean()) if defined.size else float("nan")


def to_json_scores(scores: Scores) -> dict[str, float | None]:
    """JSON has no NaN, so an undefined score becomes null."""
    return {name: None if math.isnan(score) else score for name, score in scores.items()}


def check_class_names(
    truth: ClassTable, predicted: ClassTable, unscored: Iterable[str], setting: str, origin: str
) -> None:
    """Refuse a class of `truth` that may be a predicted class under another name.

    That is possible if each table has a name that the other lacks, or if two names are similar.
    """
    unscored_ids = {truth.find(str(name)) for name in unscored}
    unknown = [
        name
        for class_id, name in enumerate(truth.names)
        if predicted.find(name) is None and class_id not in unscored_ids
    ]
    candidates = [name for name in predicted.names if truth.find(name) is None]
    if not candidates:
        similar = {x: difflib.get_close_matches(x, predicted.names, 1, 0.75) for x in unknown}
        unknown = [name for name in unknown if similar[name]]
        candidates = [similar[name][0] for name in unknown]
    if unknown:
        raise InputError(
            f"{origin} has classes that are never predicted: {format_truncated_list(unknown, 20)}. "
            f"If they are other names for {format_truncated_list(candidates, 20)}, rename them. "
            f"To leave them out of the scores, list them in {setting}."
        )


@dataclass(frozen=True)
class ScoredClasses:
    """Scores are indexed by the ground truth's class ids. Classes are matched by name."""

    truth: ClassTable
    predicted: ClassTable
    ids: Sequence[int]  # The classes of `truth` that the means cover
    void_as: int | None = None  # The class of `truth` that PQ counts predicted void as

    @classmethod
    def from_tables(
        cls,
        truth: ClassTable,
        predicted: ClassTable,
        unscored: Iterable[str] = (),
        setting: str = "TEST.UNSCORED_CLASSES",
    ) -> ScoredClasses:
        """Score every class of `truth` except `unscored`. One that is never predicted scores 0."""
        if all(predicted.find(name) is None for name in truth.names):
            true_names, names = (format_truncated_list(table.names) for table in (truth, predicted))
            raise InputError(
                f"The ground truth's classes ({true_names}) share no name with the predicted "
                f"ones ({names}). Give corresponding classes the same name."
            )
        unscored_ids = truth.get_ids(unscored, setting)
        return cls(truth, predicted, [i for i in range(len(truth)) if i not in unscored_ids])

    @cached_property
    def truth_ids(self) -> list[int | None]:
        """Each predicted class's id in the ground truth. None makes its predictions void."""
        matches = (self.truth.find(name) for name in self.predicted.names)
        return [class_id if class_id in self.ids else None for class_id in matches]

    def to_truth_ids(self, prediction: Label) -> Label:
        if self.void_as is not None:  # Filled first, so that unscored classes stay void
            segments = [Segment(self.truth_ids.index(self.void_as)), *prediction.segments]
            filled = Label(prediction.segment_map + 1, segments)
            prediction = filled.with_merged_stuff(self.predicted)
        prediction = prediction.with_class_ids(self.truth_ids)
        return (
            prediction.with_merged_stuff(self.truth) if self._has_things_for_stuff else prediction
        )

    @cached_property
    def _has_things_for_stuff(self) -> bool:
        """Whether a predicted thing class is stuff in the ground truth, and so one segment."""
        return not {self.truth_ids[i] for i in self.predicted.things}.isdisjoint(self.stuff)

    @property
    def has_instances_on_one_side(self) -> bool:
        """Whether exactly one of the model and the ground truth is semantic only."""
        predicts_things = any(self.truth_ids[i] is not None for i in self.predicted.things)
        return predicts_things != bool(self.things)

    @property
    def things(self) -> list[int]:
        return [i for i in self.ids if self.truth[i].is_thing]

    @property
    def stuff(self) -> list[int]:
        return [i for i in self.ids if not self.truth[i].is_thing]

    def label_scores(self, metric: str, values: np.ndarray, ids: Iterable[int]) -> Scores:
        """Name per-class scores as Detectron2 does: `PQ-road`."""
        return {f"{metric}-{self.truth[i].name}": 100 * float(values[i]) for i in ids}


class ScoringEvaluator(DatasetEvaluator, ABC):
    """Accumulates counts image by image, and keeps no maps."""

    def __init__(self, classes: ScoredClasses) -> None:
        self._classes = classes
        self.reset()

    def process(self, inputs: Batch, outputs: list[Prediction]) -> None:
        for sample, prediction in zip(inputs, outputs, strict=True):
            self.add_prediction(sample["label"], prediction)

    @abstractmethod
    def add_prediction(self, truth: Label, prediction: Prediction) -> None: ...

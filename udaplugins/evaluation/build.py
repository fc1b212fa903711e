"""Combining the evaluators that a config asks for."""

import math
from dataclasses import replace
from pathlib import Path
from statistics import mode

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators

from udaplugins.config import get_class_table
from udaplugins.data import LabeledDataset
from udaplugins.distributed import gather_objects
from udaplugins.evaluation.coco_panoptic_adapter import COCOPanopticAdapter
from udaplugins.evaluation.mask_ap import CityscapesAPEvaluator, MaskAPEvaluator
from udaplugins.evaluation.mean_iou import MeanIoUEvaluator
from udaplugins.evaluation.panoptic_quality import PanopticQualityEvaluator
from udaplugins.evaluation.prediction_writers import PredictionWriter, VisualizationWriter
from udaplugins.evaluation.scoring import ScoredClasses, check_class_names
from udaplugins.structures import Batch, Prediction
from udaplugins.utils import InputError


class BestWorstImageTracker(DatasetEvaluator):
    """Ranks images by their PQ, or by their mIoU where there is no PQ. It reports no score."""

    def __init__(self, classes: ScoredClasses, count: int = 3) -> None:
        self._classes = classes
        self._count = count
        self.metric = "mIoU" if classes.has_instances_on_one_side else "PQ"
        self.reset()

    def reset(self) -> None:
        self._entries: list[tuple[float, int]] = []

    def process(self, inputs: Batch, outputs: list[Prediction]) -> None:
        evaluator_class = MeanIoUEvaluator if self.metric == "mIoU" else PanopticQualityEvaluator
        for sample, output in zip(inputs, outputs, strict=True):
            evaluator = evaluator_class(self._classes)
            evaluator.process([sample], [output])
            (scores,) = evaluator.compute_local_scores().values()
            if not math.isnan(scores[self.metric]):
                self._select_extremes({*self._entries, (scores[self.metric], sample["image_id"])})

    def evaluate(self) -> None:
        self._select_extremes(
            {entry for entries in gather_objects(self._entries) for entry in entries}
        )

    def _select_extremes(self, entries: set[tuple[float, int]]) -> None:
        self._entries = sorted(entries, reverse=True)
        del self._entries[self._count : -self._count]

    def get_groups(self) -> dict[str, list[tuple[float, int]]]:
        """Return the scores and image ids of the "best" and of the "worst"."""
        half = (len(self._entries) + 1) // 2
        return {"best": self._entries[:half], "worst": self._entries[half:][::-1]}


def get_scored_classes(cfg: CfgNode, dataset: LabeledDataset) -> ScoredClasses:
    """Score the classes that both the model and `dataset` have, except `TEST.UNSCORED_CLASSES`."""
    truth, predicted = dataset.classes, get_class_table(cfg)
    unknown = [name for name in truth.names if predicted.find(name) is None]
    # The other names may belong to another test set.
    unscored = [name for name in cfg.TEST.UNSCORED_CLASSES if truth.find(str(name)) is not None]
    classes = ScoredClasses.from_tables(truth, predicted, [*unscored, *unknown])
    origin = f"The test set {dataset.name}"
    check_class_names(truth, predicted, unscored, "TEST.UNSCORED_CLASSES", origin)
    if not cfg.TEST.VOID_AS:
        return classes
    (void_as,) = truth.get_ids([cfg.TEST.VOID_AS], "TEST.VOID_AS")
    if void_as not in classes.stuff:
        raise InputError(f"TEST.VOID_AS must be a scored stuff class, not {cfg.TEST.VOID_AS!r}.")
    return replace(classes, void_as=void_as)


class Evaluators(DatasetEvaluators):
    """The evaluators of one dataset: mIoU, PQ, AP, and those that write into the directories.

    There is no PQ or AP where only one of the model and the ground truth has instances.
    """

    def __init__(
        self,
        cfg: CfgNode,
        dataset: LabeledDataset,
        predictions_directory: Path | None = None,
        visualization_directory: Path | None = None,
    ) -> None:
        classes, node = get_scored_classes(cfg, dataset), cfg.TEST
        without = [classes.truth.get_ids(names, "TEST.MIOU_WITHOUT") for names in node.MIOU_WITHOUT]
        counts = [len(set(classes.ids) - set(ids)) for ids in without]
        if len(set(counts)) < len(counts):
            raise InputError(
                f"Two entries of TEST.MIOU_WITHOUT leave the same class count, {mode(counts)}, so "
                f"both would be reported as mIoU{mode(counts)}. Remove one."
            )
        # The report shows more of these two than their scores.
        self.mean_iou = MeanIoUEvaluator(classes, without)
        self.image_tracker = BestWorstImageTracker(classes)
        evaluators: list[DatasetEvaluator] = [self.mean_iou, self.image_tracker]
        if not classes.has_instances_on_one_side:
            if node.PANOPTIC_EVALUATOR == "COCOPanopticEvaluator":
                evaluators.append(COCOPanopticAdapter(dataset, classes))
            else:
                evaluators.append(PanopticQualityEvaluator(classes))
            is_coco = node.INSTANCE_EVALUATOR == "MaskAPEvaluator"
            evaluators.append((MaskAPEvaluator if is_coco else CityscapesAPEvaluator)(classes))
        if predictions_directory:
            evaluators.append(PredictionWriter(predictions_directory, classes.predicted, dataset))
        if visualization_directory:
            records = dataset.records[: node.NUM_PICTURES]
            evaluators.append(VisualizationWriter(visualization_directory, records, classes))
        super().__init__(evaluators)

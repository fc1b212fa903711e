"""Evaluators that write predictions instead of scoring them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluator

from udaplugins.data import CocoPanopticWriter, ImageNamer, LabeledDataset, Record, write_image
from udaplugins.distributed import gather_objects, run_on_main_process
from udaplugins.evaluation.scoring import ScoredClasses
from udaplugins.structures import Batch, ClassTable, Prediction
from udaplugins.viz import draw_comparison

logger = logging.getLogger(__name__)


class PredictionWriter(DatasetEvaluator):
    """Writes `panoptic/` and `panoptic.json`, which `udaplugins evaluate` can score."""

    def __init__(self, directory: Path, classes: ClassTable, dataset: LabeledDataset) -> None:
        self._writer, namer = CocoPanopticWriter(directory, classes), ImageNamer()
        self._names = [namer.assign_name(record["name"]) for record in dataset.records]
        self.reset()

    def reset(self) -> None:
        self._entries: list[Any] = []

    def process(self, inputs: Batch, outputs: list[Prediction]) -> None:
        for sample, prediction in zip(inputs, outputs, strict=True):
            name = self._names[sample["image_id"]]
            self._entries.append(self._writer.write_label(name, prediction.label))

    def evaluate(self) -> None:
        entries = [entry for shard in gather_objects(self._entries) for entry in shard]
        run_on_main_process(lambda: self._writer.write_index(entries))
        logger.info("Saved the predictions in %s", self._writer.directory)


class VisualizationWriter(DatasetEvaluator):
    """Draws a dataset's first `records` beside their prediction and their ground truth."""

    def __init__(self, directory: Path, records: Sequence[Record], classes: ScoredClasses) -> None:
        self.directory, self.classes, namer = directory, classes, ImageNamer()
        self._stems = [namer.assign_name(record["name"]).stem for record in records]

    def process(self, inputs: Batch, outputs: list[Prediction]) -> None:
        for sample, prediction in zip(inputs, outputs, strict=True):
            if sample["image_id"] < len(self._stems):
                predicted = prediction.label, self.classes.predicted
                truth = sample["label"], self.classes.truth
                path = self.directory / f"{self._stems[sample['image_id']]}.png"
                write_image(path, draw_comparison(sample["image"].numpy(), predicted, truth))

    def evaluate(self) -> None:
        logger.info("Saved visualizations of the predictions in %s", self.directory)

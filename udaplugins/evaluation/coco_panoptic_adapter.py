"""Detectron2's own `COCOPanopticEvaluator`, on any dataset that udaplugins can read."""

import importlib.util
import io
import json
import logging
import tempfile
from contextlib import redirect_stdout
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOPanopticEvaluator
from detectron2.utils.comm import is_main_process

from udaplugins.data import CocoPanopticWriter, LabeledDataset, set_worker_start_method
from udaplugins.distributed import gather_objects, run_on_main_process
from udaplugins.evaluation.scoring import ScoredClasses, Scores
from udaplugins.structures import Batch, Prediction
from udaplugins.utils import InputError, get_cached_path

logger = logging.getLogger(__name__)

_GROUP_SUFFIXES = {"All": "", "Things": "_th", "Stuff": "_st"}
_METRICS = ("PQ", "SQ", "RQ")


class COCOPanopticAdapter(COCOPanopticEvaluator):
    """Writes the ground truth that panopticapi needs into the cache, on first use."""

    def __init__(self, dataset: LabeledDataset, classes: ScoredClasses) -> None:
        if importlib.util.find_spec("panopticapi") is None:
            raise InputError(
                "TEST.PANOPTIC_EVALUATOR COCOPanopticEvaluator needs panopticapi. "
                'In the udaplugins directory, run: pip install ".[panopticapi]"'
            )
        self._classes = classes
        name = f"ground-truth/{dataset.compute_fingerprint()}-{hash(tuple(classes.ids)) % 2**64:x}"
        write_truth = partial(_write_ground_truth, dataset, classes)
        directory = run_on_main_process(lambda: get_cached_path(name, write_truth))
        MetadataCatalog.get(str(directory)).set(
            panoptic_json=str(directory / "panoptic.json"),
            panoptic_root=str(directory / "panoptic"),
            thing_dataset_id_to_contiguous_id={},
            stuff_dataset_id_to_contiguous_id={},
        )
        super().__init__(str(directory))

    def process(self, inputs: Batch, outputs: list[Prediction]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            label = self._classes.to_truth_ids(output.label)
            # Without `isthing`, the evaluator takes category ids to be the ground truth's.
            infos = [{"id": i, "category_id": x.class_id} for i, x in enumerate(label.segments, 1)]
            # It names its files after the base name, which nested directories may share.
            unique = {"image_id": sample["image_id"], "file_name": f"{sample['image_id']}.png"}
            panoptic = torch.from_numpy(label.segment_map), infos
            super().process([unique], [{"panoptic_seg": panoptic}])

    def evaluate(self) -> dict[str, Scores] | None:
        """Only the main process gets the scores."""
        # Not super().evaluate(): in Detectron2 0.6, comm.gather rejects "cpu:gloo,cuda:nccl".
        predictions = list(chain.from_iterable(gather_objects(self._predictions)))
        if not is_main_process():
            return None
        try:
            results = self._run_panopticapi(predictions)
        except ZeroDivisionError:
            logger.warning(
                "panopticapi gives no PQ without both things and stuff to score. "
                "TEST.PANOPTIC_EVALUATOR PanopticQualityEvaluator does."
            )
            results = None
        scores = {
            metric + suffix: 100 * results[group][metric.lower()] if results else float("nan")
            for group, suffix in _GROUP_SUFFIXES.items()
            for metric in _METRICS
        }
        return {"panoptic_seg": scores}

    def _run_panopticapi(self, predictions: list[dict[str, Any]]) -> dict[str, Any]:
        from panopticapi.evaluation import pq_compute

        with tempfile.TemporaryDirectory() as directory:
            for prediction in predictions:
                Path(directory, prediction["file_name"]).write_bytes(prediction.pop("png_string"))
            index_path = Path(directory, "predictions.json")
            index_path.write_text(json.dumps({"annotations": predictions}), encoding="utf-8")
            truth_json, truth_directory = self._metadata.panoptic_json, self._metadata.panoptic_root
            # pq_compute starts a process pool with the default start method.
            with set_worker_start_method(), redirect_stdout(io.StringIO()):
                return pq_compute(truth_json, str(index_path), truth_directory, directory)


def _write_ground_truth(dataset: LabeledDataset, classes: ScoredClasses, directory: Path) -> None:
    logger.info("Writing the ground truth of %s for panopticapi", dataset.name)
    labels = ((record["name"], dataset.read_label(record)) for record in dataset.records)
    CocoPanopticWriter(directory, dataset.classes).write_dataset(labels)
    # panopticapi averages over the listed categories, so the unscored ones are removed.
    index = directory / "panoptic.json"
    content = json.loads(index.read_bytes())
    content["categories"] = [content["categories"][class_id] for class_id in classes.ids]
    index.write_text(json.dumps(content), encoding="utf-8")

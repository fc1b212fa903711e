"""Scoring a model on `DATASETS.TEST`."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context, inference_on_dataset
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils.comm import is_main_process

from udaplugins.data import LabeledDataset, build_test_loader
from udaplugins.distributed import run_on_main_process
from udaplugins.engine.data_digests import DataDigests, check_test_overlap
from udaplugins.engine.output_directory import EXTRA_MODEL_KEY, append_metrics
from udaplugins.engine.output_files import (
    INTERMEDIATE_MARKER,
    claim_directory,
    iterate_numbered_paths,
)
from udaplugins.engine.report import Evaluation
from udaplugins.engine.run_summary import describe_scores, get_dataset_title
from udaplugins.engine.target_overview import MAX_VISUALIZATION_SIDE
from udaplugins.evaluation import (
    Evaluators,
    build_score_table,
    format_score_table,
    get_scored_classes,
    to_json_scores,
)
from udaplugins.inference import InferenceOptions, InferencePipeline
from udaplugins.modeling import Segmenter
from udaplugins.structures import Batch, Prediction
from udaplugins.utils import translate_memory_errors
from udaplugins.viz import downscale_to_max_side, draw_comparison

logger = logging.getLogger(__name__)

_MEMORY_HINT = (
    "The model is saved. Lower TEST.WINDOW.MAX_PIXELS, TEST.WINDOW.SIZE or DATALOADER.NUM_WORKERS, "
    "and continue with --resume or score with --eval-only."
)


def unwrap_single_dataset_results(results: dict[str, Any]) -> dict[str, Any]:
    """Omit the dataset's name, as Detectron2 does, if there is only one."""
    return next(iter(results.values())) if len(results) == 1 else results


class EvaluationRunner:
    """Built before training, so that invalid test data or settings raise early.

    Attributes:
        notes: by test set, statements on its images that are among the training `digests`.
    """

    def __init__(
        self, cfg: CfgNode, datasets: Sequence[LabeledDataset], digests: DataDigests
    ) -> None:
        self._cfg, self._options = cfg, InferenceOptions.from_config(cfg)
        self._datasets: dict[str, LabeledDataset] = {}
        for name, dataset in zip(cfg.DATASETS.TEST, datasets, strict=True):
            title = get_dataset_title(name)
            while title in self._datasets:
                title += "_"
            self._datasets[title] = dataset
        for name in map(str, cfg.TEST.UNSCORED_CLASSES):
            if datasets and all(dataset.classes.find(name) is None for dataset in datasets):
                datasets[0].classes.get_ids([name], "TEST.UNSCORED_CLASSES")  # Raises
        self._evaluators = {title: Evaluators(cfg, x) for title, x in self._datasets.items()}
        self.notes = run_on_main_process(
            lambda: {k: check_test_overlap(x, k, digests) for k, x in self._datasets.items()}
        )
        for note in chain.from_iterable(self.notes.values()):
            logger.warning("%s", note)

    def __call__(
        self,
        model: Segmenter,
        iteration: int,
        *,
        is_final: bool = True,
        extra_model: str | None = None,
    ) -> dict[str, Any]:
        """Log and append the scores. Rank 0 returns them by dataset and task, others get `{}`.

        Args:
            is_final: whether to keep the saved predictions from the run's next evaluation.
            extra_model: the model's file, if the scores are not part of the directory's run.
        """
        pipeline, results = InferencePipeline(model, self._options), {}

        def predict_batch(batch: Batch) -> list[Prediction]:
            return [pipeline(sample["image"].numpy(), with_all_detections=True) for sample in batch]

        for title, dataset in self._datasets.items():
            labels, visualizations = run_on_main_process(
                partial(self._claim_directories, title, not extra_model)
            )
            self._evaluators[title] = Evaluators(
                self._cfg, dataset, labels and labels.parent, visualizations
            )
            loader = build_test_loader(self._cfg, dataset)
            with (
                inference_context(model),
                translate_memory_errors(f"Scoring {title}", _MEMORY_HINT),
            ):
                scores = inference_on_dataset(predict_batch, loader, self._evaluators[title])
            if is_main_process():
                for path in filter(None, (labels, visualizations)) if is_final else ():
                    (path / INTERMEDIATE_MARKER).unlink(missing_ok=True)
                results[title] = scores
                table = format_score_table(scores, get_scored_classes(self._cfg, dataset))
                text = "\n".join([table, *self.notes[title]])
                logger.info("Scores on %s, in percent:\n%s", dataset.name, text)
        if results:
            scores = to_json_scores(flatten_results_dict(unwrap_single_dataset_results(results)))
            line = {"iteration": iteration, "dataset": ", ".join(results), **scores}
            line |= {EXTRA_MODEL_KEY: extra_model} if extra_model else {}
            append_metrics(Path(self._cfg.OUTPUT_DIR), line)
        return results

    def _claim_directories(
        self, title: str, is_intermediate: bool
    ) -> tuple[Path | None, Path | None]:
        """Return new or intermediate directories for `panoptic/` and `pictures/`, if enabled."""
        root, node = Path(self._cfg.OUTPUT_DIR, "inference", title), self._cfg.TEST
        claim = partial(claim_directory, is_intermediate=is_intermediate)
        labels = (
            path / "panoptic"
            for path in iterate_numbered_paths(root)
            if (path / "panoptic").exists() or not (path / "panoptic.json").exists()
        )
        return (
            claim(labels) if node.SAVE_PREDICTIONS else None,
            claim(iterate_numbered_paths(root / "pictures")) if node.NUM_PICTURES else None,
        )

    def summarize_results(self, model: Segmenter, results: dict[str, Any]) -> list[Evaluation]:
        """Return the report's data for the latest call, which returned `results`."""
        evaluations = []
        for title, scores in results.items():
            dataset, evaluators = self._datasets[title], self._evaluators[title]
            classes, tracker = get_scored_classes(self._cfg, dataset), evaluators.image_tracker
            visualizations = defaultdict(list)
            for group, cases in tracker.get_groups().items():
                for score, index in cases:
                    name = PureWindowsPath(dataset.records[index]["name"]).name  # Either separator
                    caption = f"{name}: {tracker.metric} {score:.1f}"
                    visualizations[group].append((caption, self._draw_image(model, dataset, index)))
            table, confusion = build_score_table(scores, classes), evaluators.mean_iou.confusion
            evaluations.append(
                Evaluation(
                    title,
                    describe_scores(title, scores),
                    self.notes[title],
                    classes,
                    table,
                    confusion,
                    visualizations,
                )
            )
        return evaluations

    def _draw_image(self, model: Segmenter, dataset: LabeledDataset, index: int) -> np.ndarray:
        """Predict an image again, so that the evaluators need not keep any maps."""
        image, truth = dataset.read(dataset.records[index])
        with inference_context(model):
            labels = [InferencePipeline(model, self._options)(image).label, truth]
        image, (prediction, truth) = downscale_to_max_side(image, labels, MAX_VISUALIZATION_SIDE)
        return draw_comparison(image, (prediction, model.classes), (truth, dataset.classes))

"""The hooks that report on a run: its log, progress bar and label-free diagnostics."""

import logging
import sys
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from tqdm import tqdm

from udaplugins.checkpoint import write_model_file
from udaplugins.config import get_first_target_iter
from udaplugins.data import RunDatasets
from udaplugins.engine.output_directory import BASELINE_NAME, append_metrics, read_training_metrics
from udaplugins.evaluation import (
    DIAGNOSTIC_PREFIX,
    compute_drifts,
    measure_diagnostics,
    measure_source_percentages,
    read_probe_images,
)
from udaplugins.inference import InferenceOptions, InferencePipeline
from udaplugins.modeling import Segmenter

logger = logging.getLogger(__name__)


class ProgressBar(HookBase):
    def before_train(self) -> None:
        self._bar = tqdm(
            desc="Training",
            initial=self.trainer.start_iter,
            total=self.trainer.max_iter,
            unit="step",
            file=sys.stdout,
            disable=None,
            dynamic_ncols=True,
            smoothing=0.05,
        )

    def after_step(self) -> None:
        if not self._bar.disable:
            loss = self.trainer.storage.history("total_loss").median(20)
            self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            self._bar.update()

    def after_train(self) -> None:
        self._bar.close()


class StaleLossRemover(HookBase):
    """Removes losses that steps no longer report, which Detectron2 would keep printing."""

    def __init__(self, log_period: int) -> None:
        self._log_period = log_period

    def after_step(self) -> None:
        storage, last_written_iter = self.trainer.storage, self.trainer.iter - self._log_period
        for name, (_, iteration) in list(storage.latest().items()):
            if name.startswith("loss") and iteration <= last_written_iter:
                del storage.latest()[name], storage.histories()[name]


class BaselineWriter(HookBase):
    """Saves the student just before adaptation starts, unless it is still untrained."""

    def __init__(self, cfg: CfgNode) -> None:
        self._cfg, self._path = cfg, Path(cfg.OUTPUT_DIR, BASELINE_NAME)

    def before_step(self) -> None:
        cfg, iteration = self._cfg, self.trainer.iter
        is_due = iteration == get_first_target_iter(cfg) and (iteration or cfg.MODEL.WEIGHTS)
        # An extended run reaches a later first step, after it has adapted.
        if is_due and self.trainer.adapter.teacher is not None and not self._path.exists():
            write_model_file(self._path, cfg, self.trainer.model)


class DiagnosticsHook(HookBase):
    """Appends to `metrics.json` periodically, just before adaptation starts, and at the end."""

    def __init__(self, cfg: CfgNode, model: Segmenter, datasets: RunDatasets) -> None:
        self._cfg, self._period = cfg, cfg.UDA.SIGNS.PERIOD
        self._pipeline = InferencePipeline(model, InferenceOptions.from_config(cfg))
        self._images: list[np.ndarray] = []
        if datasets.targets and 0 < self._period <= cfg.SOLVER.MAX_ITER:
            count = cfg.UDA.SIGNS.NUM_IMAGES
            self._images = read_probe_images(self._pipeline, datasets.targets, count)
            self._source_percentages = measure_source_percentages(datasets.sources, model.classes)

    def after_step(self) -> None:
        step_count, first_target_iter = self.trainer.iter + 1, get_first_target_iter(self._cfg)
        is_end_of_phase = step_count in (first_target_iter, self.trainer.max_iter)
        if not self._images or (step_count % self._period and not is_end_of_phase):
            return
        directory, iteration = Path(self._cfg.OUTPUT_DIR), self.trainer.iter
        values = measure_diagnostics(self._pipeline, self._images)
        append_metrics(directory, {"iteration": iteration, **values, **self._source_percentages})
        texts = [f"{k} {x:.1f}" for k, x in values.items() if k.startswith(DIAGNOSTIC_PREFIX)]
        logger.info("On %d target images: %s", len(self._images), ", ".join(texts))
        for drift in compute_drifts(read_training_metrics(directory), first_target_iter):
            if drift.drift_type:
                logger.warning("%s", drift)

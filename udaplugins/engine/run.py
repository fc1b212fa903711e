"""A whole run: from a config to an output directory with a model and its scores."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase, default_writers, hooks
from detectron2.utils.comm import get_world_size, is_main_process

from udaplugins.checkpoint import ModelFile, check_same_architecture
from udaplugins.config import check_batch_divisibility, resolve_config, to_settings, update_config
from udaplugins.data import Dataset, RunDatasets
from udaplugins.distributed import run_on_main_process
from udaplugins.engine.data_digests import get_stored_digests
from udaplugins.engine.evaluation_runner import EvaluationRunner, unwrap_single_dataset_results
from udaplugins.engine.hooks import BaselineWriter, DiagnosticsHook, ProgressBar, StaleLossRemover
from udaplugins.engine.launch import join_process_group
from udaplugins.engine.output_directory import (
    FINAL_NAME,
    REPORT_NAME,
    check_metrics_file,
    check_output_unused,
    find_last_checkpoint,
    has_run,
    lock_output_directory,
    preserve_results,
    read_training_metrics,
    truncate_metrics,
    write_config,
)
from udaplugins.engine.report import write_report
from udaplugins.engine.run_log import open_run_log, warn_if_gpu_unusable
from udaplugins.engine.run_selection import select_model_to_score
from udaplugins.engine.run_setup import build_run_model, prepare_run
from udaplugins.engine.target_overview import build_target_overview
from udaplugins.engine.trainer import Trainer
from udaplugins.modeling import Segmenter
from udaplugins.utils import (
    InputError,
    handle_stop_signals,
    raise_signal_exit,
    start_resource_tracker,
    translate_memory_errors,
)

logger = logging.getLogger(__name__)

_TRAINING_MEMORY_HINT = (
    "Set MODEL.ACTIVATION_CHECKPOINTING True, raise SOLVER.ACCUMULATION_STEPS, or lower "
    "INPUT.CROP.SIZE, SOLVER.IMS_PER_BATCH or DATALOADER.NUM_WORKERS. Add --resume to continue."
)


def train(cfg: CfgNode, *, resume: bool = False) -> dict[str, Any]:
    """Train into `OUTPUT_DIR`, and score the last checkpoint on `DATASETS.TEST`.

    Args:
        cfg: a config from `load_config`. It is not modified.
        resume: continue from the last checkpoint in `OUTPUT_DIR`, if there is one.

    Returns:
        The scores by task, and by dataset if there are several. Only the main process gets them.
    """
    cfg, directory = _initialize_run(cfg)
    check_batch_divisibility(to_settings(cfg), get_world_size())
    if not resume:
        run_on_main_process(lambda: check_output_unused(directory))
    with (
        open_run_log(directory),
        lock_output_directory(directory),
        translate_memory_errors("Training", _TRAINING_MEMORY_HINT),
    ):
        warn_if_gpu_unusable()
        checkpoint = run_on_main_process(lambda: find_last_checkpoint(directory))
        if resume and not checkpoint:
            logger.warning("%s has no checkpoint, so training starts at step 0.", directory)
        datasets, digests, _, model, runner, state, start_iter = prepare_run(cfg, checkpoint)
        if checkpoint and start_iter == cfg.SOLVER.MAX_ITER:
            logger.info("This run has finished: it has taken %d steps.", start_iter)
            is_extra = run_on_main_process((directory / REPORT_NAME).exists)
            return _evaluate_and_report(
                cfg, runner, model, checkpoint, start_iter - 1, is_extra, datasets.targets
            )

        trainer = Trainer(cfg, model, datasets, state, digests)
        del state
        if is_main_process():
            preserve_results(cfg, checkpoint, start_iter)
            write_config(cfg)
            truncate_metrics(directory, start_iter)
        # After truncate_metrics, which replaces the file that the JSON writer opens
        trainer.register_hooks(_build_hooks(cfg, model, datasets, runner))
        trainer.train(start_iter, cfg.SOLVER.MAX_ITER)
        del trainer  # Frees the optimizer, the teacher and the loaders for the evaluation.
        model.zero_grad()
        logger.info("Saved the model as %s", path := directory / FINAL_NAME)
        return _evaluate_and_report(
            cfg, runner, model, path, cfg.SOLVER.MAX_ITER - 1, targets=datasets.targets
        )


def evaluate(
    cfg: CfgNode, *, resume: bool = False, has_explicit_weights: bool = False
) -> dict[str, Any]:
    """Score `MODEL.WEIGHTS`, or else the last checkpoint in `OUTPUT_DIR`. No result is replaced.

    Args:
        resume: prefer the last checkpoint.
        has_explicit_weights: score `MODEL.WEIGHTS` even if the run in `OUTPUT_DIR` started from
            them. Otherwise that run's last checkpoint is scored.
    """
    cfg, directory = _initialize_run(cfg)
    options = {"resume": resume, "has_explicit_weights": has_explicit_weights}
    path = run_on_main_process(partial(select_model_to_score, cfg, **options))
    if not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty. Set it to a labeled directory or dataset name.")
    with open_run_log(directory):
        warn_if_gpu_unusable()
        stored = ModelFile.read(path)
        settings = resolve_config(to_settings(cfg), classes=stored.classes, stored=stored.settings)
        hint = "Set those values, or use the run's own config.yaml."
        check_same_architecture(stored, settings, hint)
        update_config(cfg, settings)
        cfg.freeze()
        tests = RunDatasets.from_config(cfg, ["tests"]).tests
        runner = EvaluationRunner(cfg, tests, get_stored_digests(stored))
        model = build_run_model(cfg, stored)
        if is_main_process() and not (directory / "config.yaml").exists():
            write_config(cfg)
        iteration = (stored.trainer_state or {}).get("iteration", 0)
        is_extra = run_on_main_process(lambda: has_run(directory))
        return _evaluate_and_report(cfg, runner, model, stored.path, iteration, is_extra)


def _initialize_run(cfg: CfgNode) -> tuple[CfgNode, Path]:
    start_resource_tracker()
    join_process_group(cfg)
    cfg = cfg.clone()
    cfg.defrost()
    directory = Path(cfg.OUTPUT_DIR).expanduser()
    cfg.OUTPUT_DIR = str(directory)
    run_on_main_process(lambda: check_metrics_file(directory))
    return cfg, directory


def _evaluate_and_report(
    cfg: CfgNode,
    runner: EvaluationRunner,
    model: Segmenter,
    model_path: Path,
    iteration: int,
    is_extra: bool = False,
    targets: Sequence[Dataset] = (),
) -> dict[str, Any]:
    """An evaluation that `is_extra` is added to a directory's results, but not to its curves."""
    directory = Path(cfg.OUTPUT_DIR)
    model_name = os.path.relpath(model_path, directory) if is_extra else None
    results = runner(model, iteration, extra_model=model_name)
    if is_main_process():
        # The directory's curves and alerts say nothing about a model from elsewhere.
        is_own_model = model_path.parent.samefile(directory)
        metrics = read_training_metrics(directory) if is_own_model else []
        overview = build_target_overview(cfg, model, targets) if targets else None
        evaluations = runner.summarize_results(model, results)
        write_report(cfg, ModelFile.read(model_path), evaluations, metrics, overview)
    return unwrap_single_dataset_results(results)


def _build_hooks(
    cfg: CfgNode, model: Segmenter, datasets: RunDatasets, runner: EvaluationRunner
) -> list[HookBase]:
    def evaluate_periodically(trainer: Trainer) -> None:
        if trainer.is_evaluation_due:
            with handle_stop_signals(raise_signal_exit):  # The step is saved, and scoring is slow.
                runner(trainer.model, trainer.iter, is_final=False)

    all_hooks: list[HookBase] = [hooks.IterationTimer(warmup_iter=0)]
    if is_main_process():
        writers = default_writers(cfg.OUTPUT_DIR, cfg.SOLVER.MAX_ITER)
        period = cfg.SOLVER.LOG_PERIOD
        all_hooks += [ProgressBar(), StaleLossRemover(period)]
        all_hooks += [hooks.PeriodicWriter(writers, period)]
        all_hooks += [BaselineWriter(cfg), DiagnosticsHook(cfg, model, datasets)]
    return [*all_hooks, hooks.CallbackHook(after_step=evaluate_periodically)]

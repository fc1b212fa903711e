"""What a run reads, checks and builds before its first step. `check` and `study` do the same."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from detectron2.utils.comm import get_world_size

from udaplugins import __version__
from udaplugins.checkpoint import (
    ModelFile,
    check_same_architecture,
    check_same_classes,
    get_trainer_state,
    transfer_weights,
)
from udaplugins.config import to_settings
from udaplugins.data import RunDatasets
from udaplugins.distributed import run_on_main_process
from udaplugins.engine.configuration import resolve_training_config
from udaplugins.engine.data_digests import (
    DataDigests,
    add_overlap_candidates,
    check_same_data,
    compute_training_digests,
)
from udaplugins.engine.evaluation_runner import EvaluationRunner
from udaplugins.engine.run_selection import check_finished_run
from udaplugins.modeling import Segmenter, load_pretrained_backbone
from udaplugins.utils import configure_allocator, resolve_seed

logger = logging.getLogger(__name__)


class RunSetup(NamedTuple):
    datasets: RunDatasets
    digests: DataDigests
    fitted: dict[str, Any]  # The keys that fitting changed
    model: Segmenter
    runner: EvaluationRunner
    state: dict[str, Any] | None  # The trainer's, to resume from
    start_iter: int


def prepare_run(cfg: CfgNode, checkpoint: Path | None = None) -> RunSetup:
    """Complete and freeze `cfg`, to resume from `checkpoint` or else to start a new run."""
    datasets, path = RunDatasets.from_config(cfg), checkpoint or cfg.MODEL.WEIGHTS
    stored = ModelFile.read(path) if path else None
    if stored and checkpoint:
        check_same_classes(stored, datasets.get_classes(cfg, stored.classes))
    fitted = resolve_training_config(cfg, datasets, stored, is_resuming=checkpoint is not None)
    if stored and not (checkpoint or datasets.sources):
        hint = "Without a source, a run cannot learn another architecture. Set those values."
        check_same_architecture(stored, to_settings(cfg), hint)
    cfg.SEED = run_on_main_process(lambda: resolve_seed(cfg.SEED))
    cfg.freeze()
    datasets = datasets.apply_config(cfg)
    digests = run_on_main_process(lambda: compute_training_digests(datasets, stored))
    state, start_iter = None, 0
    if stored and checkpoint:
        state = get_trainer_state(stored, to_settings(cfg))
        start_iter = state["iteration"] + 1
        check_same_data(stored, digests, allow_repairs=start_iter < cfg.SOLVER.MAX_ITER)
        if start_iter >= cfg.SOLVER.MAX_ITER:
            check_finished_run(stored, cfg, start_iter)
    seen = run_on_main_process(lambda: add_overlap_candidates(digests, datasets))
    runner, model = EvaluationRunner(cfg, datasets.tests, seen), build_run_model(cfg, stored)
    for dataset in datasets.tests:
        run_on_main_process(dataset.check_readable)
    return RunSetup(datasets, digests, fitted, model, runner, state, start_iter)


def build_run_model(cfg: CfgNode, stored: ModelFile | None) -> Segmenter:
    torch.manual_seed(resolve_seed(cfg.SEED))
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    model = build_model(cfg)
    if model.device.type == "cpu":
        configure_allocator()
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    precision = str(model.compute_dtype).removeprefix("torch.")
    processes = f" in {get_world_size()} processes" if get_world_size() > 1 else ""
    logger.info(
        f"udaplugins {__version__}, PyTorch {torch.__version__}: {parameter_count:,} parameters, "
        f"{len(model.classes)} classes, {precision} on {model.device}{processes}, seed {cfg.SEED}"
    )
    if stored is None:
        for encoder in model.encoders.values():
            load_pretrained_backbone(encoder, cfg.MODEL.BACKBONE.WEIGHTS)
    else:
        transfer_weights(stored, model, cfg)
        logger.info("Loaded %s", stored.path)
    return model

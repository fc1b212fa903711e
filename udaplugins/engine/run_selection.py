"""Deciding which run a command means: the one to resume, or the model to score."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from udaplugins.checkpoint import ModelFile, describe_changes
from udaplugins.config import parse_overrides, to_settings
from udaplugins.engine.configuration import load_config
from udaplugins.engine.data_digests import get_stored_digests
from udaplugins.engine.output_directory import find_last_checkpoint, list_checkpoints
from udaplugins.utils import InputError, format_truncated_list

_SCORING_PREFIXES = ("TEST.", "DATASETS.TEST", "MODEL.FUSION.")
TRAINING_DATA_KEYS = ("DATASETS.TRAIN", "DATASETS.TARGET", "DATASETS.TARGET_LABELED")


def _resolve_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def _find_checkpoint_with(directory: Path, key: str, path: str) -> Path | None:
    """Return the latest checkpoint in `directory` if its run's config had `path` under `key`."""
    checkpoints = list_checkpoints(directory)
    for checkpoint in checkpoints[-1:] + checkpoints[:1]:  # A resumed run may have another value.
        with suppress(InputError):
            value = ModelFile.read(checkpoint).settings[key]
            if value and _resolve_path(value) == _resolve_path(path):
                return checkpoints[-1]
    return None


def load_run_config(
    config_file: str, overrides: Sequence[Any], *, eval_only: bool = False
) -> CfgNode:
    """As `load_config`, but refuse a config that belongs to a run outside its `OUTPUT_DIR`.

    A file's location never changes its meaning, so the message gives the override to add.
    """
    cfg, values = load_config(config_file, overrides), parse_overrides(overrides)
    if eval_only and "MODEL.WEIGHTS" in values:
        return cfg
    output_directory, path = _resolve_path(cfg.OUTPUT_DIR), Path(config_file).expanduser()
    directories = [path.parent] if path.is_file() else []
    if values.pop("OUTPUT_DIR", None) is None:
        for directory in (x for x in directories if x.resolve() != output_directory):
            if _find_checkpoint_with(directory, "OUTPUT_DIR", cfg.OUTPUT_DIR):
                raise InputError(
                    f"{path} is in the directory of its run, but its OUTPUT_DIR is "
                    f"{output_directory}: the run was moved or copied, or started from another "
                    f"working directory. To use the run here, add: OUTPUT_DIR "
                    f"{shlex.quote(str(directory))}. For a new run, give another OUTPUT_DIR."
                )
    elif eval_only and cfg.MODEL.WEIGHTS and not list_checkpoints(output_directory):
        remaining = [item for pair in values.items() for item in pair]
        directories.append(_resolve_path(load_config(config_file, remaining).OUTPUT_DIR))
        for directory in directories:
            if checkpoint := _find_checkpoint_with(directory, "MODEL.WEIGHTS", cfg.MODEL.WEIGHTS):
                raise InputError(
                    f"MODEL.WEIGHTS in {path} is {cfg.MODEL.WEIGHTS}, from which the run in "
                    f"{directory} started. Name the model to score on the command line, as in: "
                    f"MODEL.WEIGHTS {shlex.quote(str(checkpoint))}"
                )
    return cfg


def select_model_to_score(cfg: CfgNode, *, resume: bool, has_explicit_weights: bool) -> Path:
    """Return `MODEL.WEIGHTS`, or the last checkpoint if those are only where its run started."""
    directory, weights = Path(cfg.OUTPUT_DIR), cfg.MODEL.WEIGHTS
    if weights and (resume and not has_explicit_weights):
        return find_last_checkpoint(directory) or Path(weights)
    if weights and (has_explicit_weights and not resume):
        return Path(weights)
    if weights and not _find_checkpoint_with(directory, "MODEL.WEIGHTS", weights):
        return Path(weights)
    if checkpoint := find_last_checkpoint(directory):
        return checkpoint
    raise InputError(f"{directory} has no checkpoint to evaluate. Set MODEL.WEIGHTS.")


def check_finished_run(checkpoint: ModelFile, cfg: CfgNode, step_count: int) -> None:
    """With no step left, other training settings would be reported but never applied."""
    if step_count > cfg.SOLVER.MAX_ITER:
        raise InputError(
            f"{checkpoint.path} has taken {step_count} steps, more than SOLVER.MAX_ITER "
            f"({cfg.SOLVER.MAX_ITER}). Raise it, or use --eval-only to score the model."
        )
    # Digests tell moved data from other data.
    ignored_keys = TRAINING_DATA_KEYS if get_stored_digests(checkpoint) else ()
    if changes := [
        text
        for key, text in describe_changes(checkpoint, to_settings(cfg)).items()
        if not (key.startswith(_SCORING_PREFIXES) or key.endswith("_TEST") or key in ignored_keys)
    ]:
        raise InputError(
            f"{checkpoint.path} has no steps left, and was trained with "
            f"{format_truncated_list(changes)}. For these settings, choose another OUTPUT_DIR or "
            "raise SOLVER.MAX_ITER. To score the model, use --eval-only."
        )

"""Running configs across seeds. Each run has its own directory, and a finished one is reused."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.evaluation.testing import flatten_results_dict
from torch import Tensor

from udaplugins.checkpoint import ModelFile
from udaplugins.config import KEYS, to_settings, update_config
from udaplugins.data import RunDatasets
from udaplugins.engine.check import validate_run_setup
from udaplugins.engine.configuration import load_config
from udaplugins.engine.data_digests import (
    add_overlap_candidates,
    check_test_overlap,
    compute_sample_digests,
    compute_training_digests,
)
from udaplugins.engine.output_directory import find_last_checkpoint
from udaplugins.engine.run import evaluate, train
from udaplugins.engine.run_selection import TRAINING_DATA_KEYS
from udaplugins.engine.run_summary import get_dataset_title
from udaplugins.evaluation import (
    StudyRow,
    describe_unscored_classes,
    get_scored_classes,
    to_json_scores,
)
from udaplugins.utils import InputError, format_truncated_list, write_json


class _StudyData(NamedTuple):
    """What the seeds of one config have in common."""

    digests: dict[str, str]  # Of the "training" data and of the "test" set
    test_title: str
    notes: list[str]


def run_study(
    config_files: Sequence[str], seeds: Sequence[int], output: Path, overrides: Sequence[Any] = ()
) -> list[StudyRow]:
    """Check all runs, then train or resume each one in `output/<config>/seed<N>`."""
    if len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise InputError(f"--seeds must be distinct non-negative integers, not {list(seeds)}.")
    configs: dict[str, list[CfgNode]] = {}
    for name, config_file in _assign_config_names(config_files).items():
        for seed in seeds:
            run_overrides = ["SEED", seed, "OUTPUT_DIR", output / name / f"seed{seed}"]
            cfg = load_config(config_file, [*overrides, *run_overrides])
            if len(cfg.DATASETS.TEST) != 1:
                raise InputError(f"{config_file}: a study needs one dataset in DATASETS.TEST.")
            configs.setdefault(name, []).append(cfg)
    data_by_name = {name: _inspect_data(group[0]) for name, group in configs.items()}
    for name, group in configs.items():
        for cfg in group:
            _check_run(cfg, data_by_name[name])
        if not any(map(_is_finished, group)):
            validate_run_setup(group[0].clone())
    rows, test_set_count = [], len({data.digests["test"] for data in data_by_name.values()})
    for name, group in configs.items():
        data = data_by_name[name]
        scores = [_train_or_read_scores(cfg, data) for cfg in group]
        notes = [f"Scored on {data.test_title}."] * (test_set_count > 1) + data.notes
        rows.append(StudyRow(name, data.digests["test"], group[0].DATASETS.ORACLE, scores, notes))
    return rows


def _assign_config_names(config_files: Sequence[str]) -> dict[str, str]:
    """Key each file by its stem, preceded by the directories that make it unique."""
    paths = [Path(file).resolve().with_suffix("") for file in config_files]
    if len(set(paths)) < len(paths):
        raise InputError("A config is listed twice. List each once.")
    names = {}
    for path, file in zip(paths, config_files, strict=True):
        common = os.path.commonpath([other.parent for other in paths if other.name == path.name])
        names[path.relative_to(common).as_posix()] = file
    return names


def _inspect_data(cfg: CfgNode) -> _StudyData:
    cfg = cfg.clone()
    datasets = RunDatasets.from_config(cfg)
    weights = not datasets.sources and cfg.MODEL.WEIGHTS
    model_classes = ModelFile.read(weights).classes if weights else None
    update_config(cfg, datasets.get_classes(cfg, model_classes).to_settings())
    (test_set,), title = datasets.tests, get_dataset_title(cfg.DATASETS.TEST[0])
    digests = compute_training_digests(datasets, None)
    notes = check_test_overlap(test_set, title, add_overlap_candidates(digests, datasets))
    notes += describe_unscored_classes(get_scored_classes(cfg, test_set))
    training_digest = _combine_digests(list(digests.values()))
    test_digest = _combine_digests([compute_sample_digests([test_set])])
    return _StudyData({"training": training_digest, "test": test_digest}, title, notes)


def _combine_digests(groups: Sequence[Tensor]) -> str:
    return hashlib.sha256(repr([sorted(x.tolist()) for x in groups if len(x)]).encode()).hexdigest()


def _check_run(cfg: CfgNode, data: _StudyData) -> None:
    """Raise if `OUTPUT_DIR` holds a run with other settings, or a finished one on other data."""
    directory = Path(cfg.OUTPUT_DIR)
    if not (_is_finished(cfg) or find_last_checkpoint(directory)):
        return
    stored, digests = _read_json(directory / "settings.json"), _read_digests(directory)
    changed = [key for key, x in _get_run_settings(cfg).items() if stored.get(key, x) != x]
    if digests:  # They tell moved data from other data.
        changed = [key for key in changed if key not in (*TRAINING_DATA_KEYS, "DATASETS.TEST")]
        if digests.get("training") != data.digests["training"]:
            changed.append("version of the data in DATASETS.TRAIN or DATASETS.TARGET")
    if changed:
        raise InputError(
            f"{directory} holds a run with another {format_truncated_list(changed)}. "
            "Choose another --output, or remove that directory."
        )


def _is_finished(cfg: CfgNode) -> bool:
    return Path(cfg.OUTPUT_DIR, "scores.json").exists()


def _read_digests(directory: Path) -> dict[str, str]:
    """Return the digests of the data behind `scores.json`, if they were recorded."""
    return _read_json(path) if (path := directory / "data.json").exists() else {}


def _train_or_read_scores(cfg: CfgNode, data: _StudyData) -> dict[str, float | None]:
    """A finished run is scored again if its test set has changed."""
    directory = Path(cfg.OUTPUT_DIR)
    if not _is_finished(cfg):
        write_json(directory / "settings.json", _get_run_settings(cfg))
        results = train(cfg, resume=True)
    elif _read_digests(directory) != data.digests:
        cfg.MODEL.WEIGHTS = ""  # Never the model that the run started from
        results = evaluate(cfg)
    else:
        return _read_json(directory / "scores.json")
    (directory / "data.json").unlink(missing_ok=True)  # A kill must not pair it with other scores.
    write_json(directory / "scores.json", scores := to_json_scores(flatten_results_dict(results)))
    write_json(directory / "data.json", data.digests)
    return scores


def _get_run_settings(cfg: CfgNode) -> dict[str, Any]:
    return {k: x for k, x in to_settings(cfg).items() if not (k in KEYS and KEYS[k].is_incidental)}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        message = f"{path} is missing or corrupt. Choose another --output, or remove {path.parent}."
        raise InputError(message) from error

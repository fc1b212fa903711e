"""The sentences that open a report."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from udaplugins.checkpoint import ModelFile
from udaplugins.config import get_first_target_iter, get_source_names
from udaplugins.engine.output_directory import BASELINE_NAME
from udaplugins.evaluation import DIAGNOSTIC_PREFIX

_SCORE_TITLES = {"PQ": "PQ", "PQ_th": "PQ on things", "PQ_st": "PQ on stuff", "mIoU": "mIoU"}


def get_dataset_title(name: str) -> str:
    """Return a name for output that may be shared, and so has no directories."""
    return Path(name).resolve().name


def has_adapted(stored: ModelFile) -> bool:
    """Without training state, the file's config must tell."""
    cfg, state = stored.cfg, stored.trainer_state
    if state is None:
        return (
            bool(cfg.DATASETS.TARGET and cfg.UDA.OBJECTIVES) and stored.path.name != BASELINE_NAME
        )
    has_teacher = "teacher" in state.get("hooks", {}).get("UDAHook", {})
    return has_teacher and state["iteration"] >= get_first_target_iter(cfg)


def describe_training(stored: ModelFile) -> str:
    cfg, state = stored.cfg, stored.trainer_state

    def list_titles(names: Sequence[str]) -> str:
        return ", ".join(map(get_dataset_title, names))

    labeled = {
        "the labels of": get_source_names(cfg),
        "the labeled target images of": cfg.DATASETS.TARGET_LABELED,
    }
    parts = [f"{text} {list_titles(names)}" for text, names in labeled.items() if names]
    if has_adapted(stored):
        start = f" from step {step}" if (step := get_first_target_iter(cfg)) else ""
        parts.append(f"the unlabeled images of {list_titles(cfg.DATASETS.TARGET)}{start}")
    if not parts:
        return "The model file does not say what it was trained on."
    steps = f" for {state['iteration'] + 1:,} steps" if state else ""
    origin = f", starting from {Path(cfg.MODEL.WEIGHTS).name}," if cfg.MODEL.WEIGHTS else ""
    ending = "" if has_adapted(stored) else ", without adaptation"
    return f"The model was trained{steps}{origin} on {', and on '.join(parts)}{ending}."


def describe_scores(title: str, results: Mapping[str, Mapping[str, float]]) -> str:
    scores = {name: value for task in results.values() for name, value in task.items()}
    values = {text: scores.get(key, math.nan) for key, text in _SCORE_TITLES.items()}
    listed = ", ".join(f"{text} {x:.1f}" for text, x in values.items() if not math.isnan(x))
    return f"On {title}: {listed or 'nothing to score'}."


def describe_diagnostics(metrics: Sequence[Mapping[str, Any]], first_target_iter: int) -> str:
    """Compare the last diagnostics with the last before adaptation, if there are any."""
    keys = {DIAGNOSTIC_PREFIX + x: x.replace("_", " ") for x in ("confidence", "flip_consistency")}
    *earlier, last = [line for line in metrics if keys.keys() <= line.keys()] or [{}]
    if not last:
        return "There are no scores, since DATASETS.TEST is empty."
    before = [line for line in earlier if line["iteration"] < first_target_iter][-1:]
    texts = (
        f"{title} {last[key]:.1f}%" + "".join(f" ({x[key]:.1f}% before adaptation)" for x in before)
        for key, title in keys.items()
    )
    return (
        f"There are no scores, since DATASETS.TEST is empty. On target images: {', '.join(texts)}. "
        "Self-training raises both even when it is wrong, so look at the images below."
    )

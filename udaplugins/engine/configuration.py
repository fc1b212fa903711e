"""The public functions that build a config. Importing this module fills all registries."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from udaplugins.checkpoint import ModelFile
from udaplugins.config import (
    add_config_keys,
    get_value,
    read_config,
    resolve_config,
    to_settings,
    update_config,
)
from udaplugins.data import RunDatasets, measure_datasets, open_images, register_builtin_datasets
from udaplugins.modeling import check_model_config

logger = logging.getLogger(__name__)


def add_uda_config(cfg: CfgNode) -> None:
    """Add the udaplugins keys to a Detectron2 config, and register components and datasets."""
    register_builtin_datasets()
    add_config_keys(cfg)


def load_config(config_file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Read a YAML config and apply `[KEY, VALUE, ...]`. Shipped configs are found by name."""
    register_builtin_datasets()
    cfg = read_config(config_file, overrides)
    check_model_config(cfg)
    return cfg


def fit_to_data(cfg: CfgNode) -> dict[str, Any]:
    """Fit the keys in `FIT_TO_DATA` in place, and return those that changed.

    It also checks the range of 16-bit images. No target label is read.
    """
    targets = [open_images(name) for name in cfg.DATASETS.TARGET or cfg.DATASETS.TEST]
    datasets = replace(RunDatasets.from_config(cfg, ["sources"]), targets=targets)
    return resolve_training_config(cfg, datasets.apply_config(cfg))


def resolve_training_config(
    cfg: CfgNode, datasets: RunDatasets, stored: ModelFile | None = None, is_resuming: bool = False
) -> dict[str, Any]:
    """Resolve `cfg` in place for training from `stored`. Return the keys that fitting changed."""
    classes = datasets.get_classes(cfg, stored.classes if stored else None)
    resolve = partial(resolve_config, to_settings(cfg), classes=classes)
    if stored is not None:
        has_same_data = is_resuming or not datasets.sources
        resolve = partial(resolve, stored=stored.settings, has_same_data=has_same_data)
    unfitted = resolve()
    update_config(cfg, unfitted)  # The measurement needs the inherited white levels.
    statistics = measure_datasets(cfg, datasets.apply_config(cfg), bool(cfg.FIT_TO_DATA))
    fitted = resolve(statistics=statistics)
    update_config(cfg, fitted)
    changed = {k: get_value(cfg, k) for k in unfitted["FIT_TO_DATA"] if fitted[k] != unfitted[k]}
    for key, value in changed.items():
        logger.info("Fitted to the data: %s %s", key, value)
    return changed

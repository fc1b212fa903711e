"""The one function that decides the value of every config key."""

from collections.abc import Mapping, Sequence
from typing import Any

from udaplugins.config.auto_config import DataStatistics, fit_settings
from udaplugins.config.declarations import (
    KEYS,
    check_settings,
    check_values,
    get_legacy_settings,
    is_architecture_key,
)
from udaplugins.config.files import ConfigFile
from udaplugins.config.unread_keys import check_keys_are_read
from udaplugins.config.values import Settings, parse_settings
from udaplugins.structures import ClassTable
from udaplugins.utils import InputError

_SOURCE_FREE_LR_FACTOR = 0.25
_PIXEL_KEYS = [f"INPUT.{x}{y}" for x in ("", "SOURCE_") for y in ("WHITE_LEVEL", "CHANNELS")]
_REFERENCE_KEYS = ["INPUT.REFERENCE_SIDES", "INPUT.TRAIN_REFERENCE_SIDES"]


def resolve_config(
    settings: Settings,
    *,
    files: Sequence[ConfigFile] = (),
    overrides: Mapping[str, Any] | None = None,
    classes: ClassTable | None = None,
    stored: Settings | None = None,
    has_same_data: bool = True,
    statistics: DataStatistics | None = None,
) -> Settings:
    """Apply each given source of values to `settings`, in this order, and validate the result.

    It reads no file and changes no argument. `load_config` calls it with `files` and `overrides`,
    and a run calls it again with the rest once the datasets are open.

    Args:
        files: a config's bases, followed by the config.
        overrides: values from the command line.
        classes: the class table of the source, or of the model to score.
        stored: the settings of the model that the run starts from, resumes or scores.
        has_same_data: False for a new run on a source, which inherits only architecture keys.
        statistics: measurements to fit the keys in `FIT_TO_DATA` to. That list is then emptied.
    """
    if files or overrides:
        settings = _merge_layers(settings, files, overrides or {})
    if classes is not None:
        settings = settings | classes.to_settings()
    if stored is not None:
        settings = settings | _get_inherited_settings(settings, stored, has_same_data)
    check_settings(settings)
    if statistics is not None:
        settings = fit_settings(settings, statistics)
    return settings


def _merge_layers(
    defaults: Settings, files: Sequence[ConfigFile], overrides: Mapping[str, Any]
) -> Settings:
    if files and "MODEL.CLASSES.NAMES" in files[0].values:  # A config.yaml that a run wrote
        defaults = defaults | get_legacy_settings(files[0].values)
    settings, recipe = dict(defaults), dict(defaults)
    user_keys, typed_keys = set(overrides), set(overrides)
    is_stored_with_source = False
    generic = defaults  # The recipe's values before it sets DATASETS.TRAIN
    for file in files:
        try:
            values = parse_settings(file.values, defaults)
        except InputError as error:
            raise InputError(f"{file.path}: {error}") from error
        original = {k: v for k, v in file.recipe_values.items() if k in defaults}
        original = parse_settings(original, defaults)
        own_keys = {key for key, value in values.items() if original.get(key, ...) != value}
        user_keys |= own_keys
        settings = apply_layer(settings, values)
        if "MODEL.CLASSES.NAMES" in values:  # A run's config.yaml lists every key, typed or not.
            is_stored_with_source = bool(values.get("DATASETS.TRAIN"))
        else:
            typed_keys |= own_keys
        recipe |= original
        if not recipe["DATASETS.TRAIN"]:
            generic = dict(recipe)
    settings = apply_layer(settings, parse_settings(overrides, defaults))

    fitted_roles = set()
    for role in ("TRAIN", "TARGET"):
        names, recipe_names = settings[f"DATASETS.{role}"], recipe[f"DATASETS.{role}"]
        if names and set(names).isdisjoint(recipe_names):
            fitted_roles.add(role)
            tied_keys = {name for name, key in KEYS.items() if recipe_names and key.tied_to == role}
            settings |= {name: generic[name] for name in tied_keys - user_keys}
    has_source = settings["DATASETS.TARGET" if settings["DATASETS.ORACLE"] else "DATASETS.TRAIN"]
    if not has_source and any(
        settings[f"DATASETS.{x}"] for x in ("TARGET", "TARGET_LABELED", "TEST")
    ):
        fitted_roles = {"TRAIN"}  # It scores or adapts a model, and takes its fitted values.
    if settings["DATASETS.TARGET"] and not (has_source or settings["DATASETS.TARGET_LABELED"]):
        source_free = _get_source_free_settings(settings) if settings["MODEL.WEIGHTS"] else {}
        kept_keys = typed_keys if is_stored_with_source else user_keys
        settings |= {key: value for key, value in source_free.items() if key not in kept_keys}
    if "FIT_TO_DATA" not in user_keys:
        fitted_keys = [name for name, key in KEYS.items() if fitted_roles & set(key.fitted_to)]
        if settings["INPUT.SCALE_BY"]:
            fitted_keys = fitted_keys or _REFERENCE_KEYS
        elif "INPUT.MIN_SIZE_TEST" in user_keys:
            user_keys.add("INPUT.REFERENCE_SIDES")
        settings["FIT_TO_DATA"] = [name for name in fitted_keys if name not in user_keys]
    check_keys_are_read(settings, (k for k in typed_keys if settings.get(k) != recipe.get(k)))
    return settings


def _get_source_free_settings(settings: Settings) -> Settings:
    """No label corrects errors, so masking erodes objects, and a moving teacher compounds that."""
    return {
        "UDA.TEACHER.MOMENTUM": 1.0,
        "UDA.SELF_TRAINING.MASKED_SHARE": 0.0,
        "SOLVER.BASE_LR": _SOURCE_FREE_LR_FACTOR * settings["SOLVER.BASE_LR"],
    }


def apply_layer(settings: Settings, values: Settings) -> Settings:
    """Return `settings` with `values`. A new short side for inference replaces a stored factor."""
    has_size = "INPUT.MIN_SIZE_TEST" in values or "INPUT.MAX_SIZE_TEST" in values
    if has_size and settings["INPUT.REFERENCE_SIDES"] and "INPUT.SCALE_BY" not in values:
        settings = settings | {"INPUT.REFERENCE_SIDES": [], "INPUT.SCALE_BY": ""}
    return settings | values


def parse_model_overrides(stored: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Return a model file's settings with the user's `overrides`, which are validated."""
    values = parse_settings(overrides, stored)
    check_values(values)
    settings = apply_layer(stored, values)
    check_keys_are_read(settings, (key for key, value in values.items() if value != stored[key]))
    return settings


def _get_inherited_settings(settings: Settings, stored: Settings, has_same_data: bool) -> Settings:
    """Return the values that were fitted or sampled for the stored model."""
    keys = [key for key in settings["FIT_TO_DATA"] if has_same_data or is_architecture_key(key)]
    remaining_keys = [key for key in settings["FIT_TO_DATA"] if key not in keys]
    if has_same_data:
        has_reference = "INPUT.REFERENCE_SIDES" in keys
        unset_keys = [*_PIXEL_KEYS, "INPUT.SCALE_BY"] if has_reference else _PIXEL_KEYS
        keys += [key for key in unset_keys if not settings[key]]
        keys += ["SEED"] if settings["SEED"] < 0 else []
    return {key: stored[key] for key in keys if key in stored} | {"FIT_TO_DATA": remaining_keys}

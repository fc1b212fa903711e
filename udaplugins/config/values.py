"""Converting between a `CfgNode` and plain settings, and parsing YAML and CLI values."""

import ast
import copy
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from udaplugins.structures import Category, ClassTable, create_distinct_color
from udaplugins.utils import InputError, suggest_name

# A config as plain values by dotted key name, with lists in place of tuples
type Settings = dict[str, Any]


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def to_settings(tree: Mapping[str, Any]) -> Settings:
    return {key: _to_lists(value) for key, value in flatten_settings(tree)}


def _to_lists(value: Any) -> Any:
    return [_to_lists(item) for item in value] if isinstance(value, list | tuple) else value


def get_value(cfg: CfgNode, key: str) -> Any:
    return reduce(getattr, key.split("."), cfg)


def update_config(cfg: CfgNode, settings: Mapping[str, Any]) -> None:
    """Write `settings` into `cfg`, and add the keys that it lacks. A tuple stays a tuple."""
    for key, value in settings.items():
        *groups, name = key.split(".")
        node = reduce(lambda parent, group: parent.setdefault(group, CfgNode()), groups, cfg)
        node[name] = tuple(value) if isinstance(node.get(name), tuple) else copy.deepcopy(value)


def parse_settings(raw_values: Mapping[str, Any], current: Settings) -> Settings:
    """Give each value in `raw_values` the type that its key has in `current`."""
    settings = {}
    for key, value in raw_values.items():
        if key in current:
            settings[key] = _convert_value(key, value, current[key])
        elif members := [x.removeprefix(f"{key}.") for x in current if x.startswith(f"{key}.")]:
            if value is not None:  # None is a YAML heading with nothing under it.
                names = ", ".join(dict.fromkeys(member.split(".")[0] for member in members))
                raise InputError(f"{key} is a group. Set one of its keys: {names}.")
        else:
            raise InputError(f"{key} is not a config key. {suggest_name(key, current)}")
    return settings


def _convert_value(key: str, value: Any, current: Any) -> Any:
    """Also convert where yacs would refuse: 1 to 1.0, and a to [a]."""
    if isinstance(value, Path):
        value = str(value)
    if isinstance(current, str) and not isinstance(value, list | tuple):
        return "" if value in (None, "''", '""') else str(value)
    if isinstance(current, list):
        return parse_list(value, holds_names=key.startswith(("DATASETS.", "PLUGINS")))
    if isinstance(value, str):
        value = _parse_literal(value)
    if isinstance(current, bool) and value in (0, 1):
        return bool(value)
    if isinstance(current, float) and type(value) is int:
        return float(value)
    if type(current) is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if current is not None and type(value) is not type(current):
        raise InputError(f"{key} takes a value like {current!r}, not {value!r}.")
    return value


def parse_list(value: Any, holds_names: bool) -> list[Any]:
    """If the list `holds_names`, its items stay strings, even the directory name 007."""
    if isinstance(value, str) and (not holds_names or value.startswith(("(", "[", "'", '"'))):
        value = _parse_literal(value)
    if not isinstance(value, list | tuple):
        value = [] if value in (None, "") else [value]
    return [str(item) for item in value] if holds_names else _to_lists(value)


def _parse_literal(text: str) -> Any:
    """Read a Python literal, as Detectron2 does, or else YAML: `true`, `[road, car]`."""
    try:
        return ast.literal_eval(text.strip())
    except ValueError, SyntaxError:
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            return text


def get_source_names(cfg: CfgNode) -> tuple[str, ...]:
    """Return the datasets whose labels training reads."""
    return cfg.DATASETS.TARGET if cfg.DATASETS.ORACLE else cfg.DATASETS.TRAIN


def has_training_labels(cfg: CfgNode) -> bool:
    return bool(get_source_names(cfg) or cfg.DATASETS.TARGET_LABELED)


def get_first_target_iter(cfg: CfgNode) -> int:
    """Return the first step in which objectives get target images."""
    return int(cfg.UDA.SOURCE_ONLY_SHARE * cfg.SOLVER.MAX_ITER) if has_training_labels(cfg) else 0


def get_first_target_only_iter(cfg: CfgNode) -> int:
    """Return the first step that does not train on the source, or `SOLVER.MAX_ITER`."""
    has_both_domains = cfg.DATASETS.TRAIN and cfg.DATASETS.TARGET and not cfg.DATASETS.ORACLE
    step_count = int(cfg.UDA.TARGET_ONLY_SHARE * cfg.SOLVER.MAX_ITER) if has_both_domains else 0
    return max(cfg.SOLVER.MAX_ITER - step_count, get_first_target_iter(cfg))


def get_class_table(cfg: CfgNode) -> ClassTable:
    """Return the table in `cfg`, or else that of its registered source. No data is read."""
    stored = cfg.MODEL.CLASSES
    if stored.NAMES:
        colors = stored.COLORS or map(create_distinct_color, range(len(stored.NAMES)))
        rows = zip(stored.NAMES, colors, strict=True)
        tables = {ClassTable(tuple(Category(n, tuple(c), n in stored.THINGS) for n, c in rows))}
    else:
        tables = {MetadataCatalog.get(name).get("class_table") for name in get_source_names(cfg)}
    if len(tables) != 1 or None in tables:
        raise InputError(
            "MODEL.CLASSES is empty. Use the config.yaml that a run wrote, or call "
            "udaplugins.data.resolve_classes(cfg) to read the classes from DATASETS.TRAIN."
        )
    return tables.pop().as_learned_by(cfg)

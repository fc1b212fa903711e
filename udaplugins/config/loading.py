"""Building a `CfgNode` with the keys of udaplugins and its plugins, and loading one from files."""

import importlib.util
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager

from udaplugins.config.declarations import INHERITED, KEYS
from udaplugins.config.files import parse_plugin_paths, read_config_files
from udaplugins.config.keys import DETECTRON2_MAIN_DEFAULTS
from udaplugins.config.resolution import resolve_config
from udaplugins.config.values import to_settings, update_config
from udaplugins.utils import InputError

ENTRY_POINT_GROUP = "udaplugins.plugins"
PLUGIN_HINT = "If a plugin registers it, install its package or set PLUGINS to its file."
_find_entry_points = cache(partial(entry_points, group=ENTRY_POINT_GROUP))


def get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_config_keys(cfg: CfgNode, plugin_paths: Sequence[str] = ()) -> None:
    """Add the keys of udaplugins and of its plugins to a Detectron2 config."""
    PathManager.set_logging(False)  # Its telemetry is broken, and prints a traceback.
    update_config(cfg, DETECTRON2_MAIN_DEFAULTS | to_settings(cfg))
    cfg.MODEL.DEVICE = get_default_device()
    _add_declared_keys(cfg)
    for entry in _find_entry_points():
        _load_plugin(cfg, f"{entry.name} ({entry.value})", entry.load)
    for path in map(Path, plugin_paths):
        if path.suffix != ".py" or not path.is_file():
            raise InputError(f"PLUGINS lists {path}, which is not a Python file. Check the path.")
        _load_plugin(cfg, str(path), partial(_import_file, path))


def _add_declared_keys(cfg: CfgNode) -> None:
    existing = to_settings(cfg)
    missing = (key for name, key in KEYS.items() if name not in existing)
    update_config(cfg, {key.name: key.default for key in missing if key.default is not INHERITED})


def build_default_config(plugin_paths: Sequence[str] = ()) -> CfgNode:
    cfg = get_cfg()
    add_config_keys(cfg, plugin_paths)
    return cfg


def parse_overrides(overrides: Sequence[Any]) -> dict[str, Any]:
    """Convert `[KEY, VALUE, ...]` to a dict."""
    if len(overrides) % 2:
        raise InputError(f"Overrides come as KEY VALUE pairs, but got: {list(overrides)}.")
    values = dict(zip(overrides[::2], overrides[1::2], strict=True))
    if "PLUGINS" in values:
        values["PLUGINS"] = parse_plugin_paths(values["PLUGINS"], Path())
    return values


def read_config(config_file: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """Read a YAML config with its bases, import its plugins, and apply `[KEY, VALUE, ...]`."""
    files, override_values = read_config_files(config_file), parse_overrides(overrides)
    layers = ChainMap(override_values, *(file.values for file in reversed(files)))
    cfg = build_default_config(layers.get("PLUGINS", ()))
    update_config(cfg, resolve_config(to_settings(cfg), files=files, overrides=override_values))
    return cfg


def _load_plugin(cfg: CfgNode, name: str, load: Callable[[], Any]) -> None:
    """`load` imports the plugin. It may return a function that adds config keys."""
    try:
        add_keys = load()
        _add_declared_keys(cfg)
        if callable(add_keys):
            add_keys(cfg)
    except Exception as error:  # A plugin can fail in any way.
        details = "".join(traceback.format_exception(error, limit=-2, chain=False)).strip()
        raise InputError(f"The plugin {name} failed to load.\n{details}") from error


@cache
def _import_file(path: Path) -> Any:
    """Return the file's `add_config_keys`, or None."""
    for module in list(sys.modules.values()):
        # Running a file that a script has imported already would register its classes twice.
        file_name = isinstance(module, ModuleType) and vars(module).get("__file__")
        if file_name and Path(file_name).name == path.name and Path(file_name).resolve() == path:
            return vars(module).get("add_config_keys")
    spec = importlib.util.spec_from_file_location(f"udaplugins_plugin_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception:
        del sys.modules[spec.name]
        raise
    return vars(module).get("add_config_keys")

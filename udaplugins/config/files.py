"""Finding and reading YAML configs. No YAML tag can build an object or run code."""

from pathlib import Path
from typing import Any, NamedTuple, override

import yaml

from udaplugins.config.values import flatten_settings, parse_list
from udaplugins.utils import InputError, suggest_name

_PACKAGE = Path(__file__).resolve().parents[1]
# Holds configs/ and projects/: the installed package, or the root of a checkout
_RECIPE_ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent


class ConfigFile(NamedTuple):
    """The values in one file, without those of its `_BASE_`."""

    path: Path
    values: dict[str, Any]
    recipe_values: dict[str, Any]  # Those of the shipped original that its `RECIPE` names


def find_config(name: str | Path, directory: Path = Path()) -> Path:
    """Look in `directory`, and then among the shipped configs.

    Shipped configs name their bases as `../../configs/small/edaps.yaml`. That is a valid relative
    path for Detectron2, and it names the same base for a copy in any other directory.
    """
    path = Path(name).expanduser()
    shipped_name = Path(*(part for part in path.parts if part != ".."))
    if shipped_name.parts[:1] not in (("configs",), ("projects",)):
        shipped_name = "configs" / path
    for candidate in (directory / path, _RECIPE_ROOT / shipped_name):
        if candidate.is_file():
            return candidate.resolve()
    configs = _RECIPE_ROOT / "configs"
    names = sorted(file.relative_to(configs).as_posix() for file in configs.rglob("*.yaml"))
    raise InputError(f"The config file {name} does not exist. {suggest_name(str(name), names)}")


def get_shipped_path(name: str) -> Path:
    """Return the path of a shipped config, such as `configs/edaps.yaml`."""
    return _RECIPE_ROOT / name


def read_config_files(name: str | Path) -> list[ConfigFile]:
    """Return a config's chain of bases, followed by the config itself."""
    path = find_config(name)
    files: list[ConfigFile] = []
    while all(file.path != path for file in files):
        values = _read_yaml(path)
        base, recipe = values.pop("_BASE_", None), values.pop("RECIPE", None)
        if "PLUGINS" in values:
            values["PLUGINS"] = parse_plugin_paths(values["PLUGINS"], path.parent)
        if recipe and not get_shipped_path(str(recipe)).is_file():
            raise InputError(f"RECIPE in {path} is {recipe}, which is not shipped. Remove the key.")
        recipe_values = _read_yaml(get_shipped_path(str(recipe))) if recipe else {}
        files.insert(0, ConfigFile(path, values, recipe_values))
        if base is None:
            return files
        try:
            path = find_config(str(base).strip(), path.parent)
        except InputError as error:
            raise InputError(f"_BASE_ in {path}: {error}") from error
    raise InputError(f"{path} is its own _BASE_, directly or through others. Remove the cycle.")


def parse_plugin_paths(value: Any, directory: Path) -> list[str]:
    """Make a `PLUGINS` value absolute, so that a run's config.yaml names the same files."""
    names = parse_list(value, holds_names=True)
    return [str((directory / Path(name).expanduser()).resolve()) for name in names]


class _UniqueKeyLoader(yaml.SafeLoader):
    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        # PyYAML would let a second `MODEL:` heading silently replace all of the first.
        names = [key.value for key, _ in node.value]
        for key, _ in reversed(node.value):
            if names.count(key.value) > 1:
                problem = f"{key.value} occurs twice. Merge the two."
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _UniqueKeyLoader)
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"{path} is not a valid YAML config: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a valid YAML config: it must hold `KEY: value` lines.")
    return dict(flatten_settings(content))

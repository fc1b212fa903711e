"""Plugin files that a config lists in `PLUGINS`."""

import importlib
import sys

import pytest
import torch

from udaplugins.checkpoint import ModelFile, write_model_file
from udaplugins.config import KEYS
from udaplugins.engine import load_config
from udaplugins.utils import InputError

PLUGIN_SOURCE = """
from pathlib import Path

from udaplugins.config import Key, register_keys, require_range

with Path(__file__).with_suffix(".log").open("a") as log:
    log.write("imported\\n")

register_keys(Key("UDA.MINE.WEIGHT", 0.5, "A loss weight.", require_range(0, 1)))


def add_config_keys(cfg):
    cfg.UDA.MY_WIDTH = 3
    cfg.UDA.MINE.DEPTH = 2  # In the group that `register_keys` created
"""


@pytest.fixture
def plugin_path(tmp_path):
    """The path of a plugin. Its keys and its module are unregistered after the test."""
    key_names, path = set(KEYS), tmp_path / "project/plugins/my_plugin.py"
    path.parent.mkdir(parents=True)
    path.write_text(PLUGIN_SOURCE)
    yield path
    for name in KEYS.keys() - key_names:
        del KEYS[name]
    for name in ("my_plugin", "udaplugins_plugin_my_plugin"):
        sys.modules.pop(name, None)


@pytest.fixture
def config_path(plugin_path):
    path = plugin_path.parents[1] / "mine.yaml"
    path.write_text("_BASE_: demo.yaml\nPLUGINS: [plugins/my_plugin.py]\nUDA: {MY_WIDTH: 4}")
    return path


def count_imports(plugin_path):
    log = plugin_path.with_suffix(".log")
    return len(log.read_text().splitlines()) if log.exists() else 0


def test_load_config_adds_plugin_keys(config_path):
    cfg = load_config(config_path)
    assert (cfg.UDA.MINE.WEIGHT, cfg.UDA.MINE.DEPTH, cfg.UDA.MY_WIDTH) == (0.5, 2, 4)
    assert load_config(config_path, ["UDA.MINE.WEIGHT", "1"]).UDA.MINE.WEIGHT == 1
    with pytest.raises(InputError, match=r"UDA\.MINE\.WEIGHT must be from 0 to 1"):
        load_config(config_path, ["UDA.MINE.WEIGHT", "2"])


def test_load_config_resolves_plugin_relative_to_listing_file(
    config_path, plugin_path, tmp_path, monkeypatch
):
    (tmp_path / "derived.yaml").write_text("_BASE_: project/mine.yaml")
    cfg = load_config(tmp_path / "derived.yaml")
    assert [str(plugin_path)] == cfg.PLUGINS
    (tmp_path / "config.yaml").write_text(cfg.dump())
    assert load_config(tmp_path / "config.yaml") == cfg
    monkeypatch.chdir(plugin_path.parent)
    assert [str(plugin_path)] == load_config("demo.yaml", ["PLUGINS", "my_plugin.py"]).PLUGINS


@pytest.mark.parametrize("is_imported_by_script", [False, True])
def test_load_config_imports_plugin_once(
    config_path, plugin_path, monkeypatch, is_imported_by_script
):
    if is_imported_by_script:
        monkeypatch.syspath_prepend(plugin_path.parent)
        importlib.import_module("my_plugin")
    assert [load_config(config_path).UDA.MY_WIDTH for _ in range(2)] == [4, 4]
    assert count_imports(plugin_path) == 1


def test_model_file_imports_only_plugins_of_caller(plugin_path, tmp_path):
    cfg, path = load_config("demo.yaml"), tmp_path / "model.pth"
    cfg.PLUGINS, cfg.UDA.MY_WIDTH = [str(plugin_path)], 4
    write_model_file(path, cfg, torch.nn.Identity())
    assert ModelFile.read(path).cfg.UDA.MY_WIDTH == 4
    assert count_imports(plugin_path) == 0
    assert ModelFile.read(path, [str(plugin_path)]).cfg.UDA.MY_WIDTH == 4
    assert count_imports(plugin_path) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "which is not a Python file"),
        ("import missing_package", "(?s)failed to load.*line 1.*No module named 'missing_package'"),
        ("\ndef broken(:", "(?s)failed to load.*line 2.*SyntaxError"),
        (PLUGIN_SOURCE.replace("UDA.MINE.WEIGHT", "SEED"), "SEED is declared twice"),
        ("def add_config_keys(cfg):\n    cfg.TYPO.X = 1", "(?s)line 2.*AttributeError: TYPO"),
    ],
    ids=["missing", "import error", "syntax error", "duplicate key", "error in add_config_keys"],
)
def test_load_config_reports_invalid_plugin(config_path, plugin_path, source, message):
    plugin_path.unlink() if source is None else plugin_path.write_text(source)
    with pytest.raises(InputError, match=message) as error:
        load_config(config_path)
    assert str(plugin_path) in str(error.value)

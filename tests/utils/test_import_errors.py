"""Entry points name the installer when Detectron2 is missing or broken."""

import subprocess
import sys

import pytest
from detectron2.structures import Instances

from tests.support import ROOT
from udaplugins.cli import COMMANDS
from udaplugins.utils import Detectron2ImportError, translate_detectron2_import_errors

HIDE_DETECTRON2 = """
import sys

class Finder:
    def find_spec(name, path=None, target=None):
        if name == "detectron2":
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Finder)
"""
EXPECTED_MESSAGE = "Detectron2 is not installed. Run `udaplugins install-detectron2`."


def run_without_detectron2(code):
    command = [sys.executable, "-c", HIDE_DETECTRON2 + code]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_cli_prints_help_without_detectron2():
    result = run_without_detectron2("""
import contextlib
from udaplugins.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
""")
    assert result.stdout.count("usage: udaplugins") == len(COMMANDS), result.stderr


def test_cli_names_installer_in_one_line_without_detectron2():
    code = "from udaplugins.cli import main; main(['train', '--config-file', 'demo.yaml'])"
    result = run_without_detectron2(code)
    assert (result.returncode, result.stderr) == (1, f"udaplugins: error: {EXPECTED_MESSAGE}\n")


def test_predictor_import_names_installer_without_detectron2():
    result = run_without_detectron2("from udaplugins import Predictor")
    assert result.stderr.rstrip().endswith(EXPECTED_MESSAGE)


def test_translate_import_errors_covers_unpatched_fvcore():
    with (
        pytest.raises(Detectron2ImportError, match=r"AttributeError.*script.*install-detectron2"),
        translate_detectron2_import_errors(),
    ):
        exec("object.script", {"__name__": "fvcore.nn.focal_loss"})


def test_translate_import_errors_keeps_unrelated_errors():
    with pytest.raises(AttributeError), translate_detectron2_import_errors():
        _ = Instances((1, 1)).missing_field  # Raised inside Detectron2, but not on import
    with pytest.raises(ModuleNotFoundError), translate_detectron2_import_errors():
        __import__("detectron2_plugin_that_does_not_exist")

"""tools/create_env.py selects the interpreter, and keeps or replaces the environment."""

import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from tools import create_env

VERSION = sysconfig.get_python_version()


@pytest.fixture
def working_interpreter(tmp_path, monkeypatch):
    """The third interpreter on PATH, after a failing shim and the one in .venv/."""
    shim, own, working = (tmp_path / d / f"python{VERSION}" for d in ("shims", ".venv/bin", "bin"))
    for path in (shim, own, working):
        path.parent.mkdir(parents=True)
    shim.write_text("#!/bin/sh\nexit 127\n")
    shim.chmod(0o755)
    own.symlink_to(Path(sys.executable).resolve())
    working.symlink_to(Path(sys.executable).resolve())
    monkeypatch.setenv("PATH", f"{shim.parent}:{own.parent}:{working.parent}")
    monkeypatch.setattr(sys, "executable", str(shim))
    return working


def test_find_interpreter_skips_failing_shim_and_environment(working_interpreter, tmp_path):
    assert create_env.find_interpreter(VERSION, tmp_path / ".venv") == working_interpreter


def test_find_interpreter_rejects_other_version(working_interpreter, tmp_path):
    working_interpreter.with_name("python3").symlink_to(working_interpreter)
    assert create_env.find_interpreter("3.99", tmp_path / ".venv") is None


def test_create_environment_keeps_matching_environment():
    with mock.patch("subprocess.check_call") as check_call:
        create_env.create_environment(Path(sys.prefix), VERSION)
    check_call.assert_not_called()


def test_create_environment_replaces_conda_environment_using_fetched_python(
    working_interpreter, tmp_path
):
    directory = tmp_path / ".venv"
    (directory / "bin/python").symlink_to(working_interpreter.resolve())
    working_interpreter.unlink()
    with (
        mock.patch.object(create_env, "fetch_interpreter", return_value="fetched"),
        mock.patch("subprocess.check_call") as check_call,
    ):
        create_env.create_environment(directory, VERSION)
    check_call.assert_called_once_with(["fetched", "-m", "venv", "--clear", directory])

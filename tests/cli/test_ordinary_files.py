"""Generated inputs that resemble real files, each with its expected result or refusal."""

import runpy

import pytest

from tests.support import ROOT, get_shared_path


@pytest.mark.parametrize("case_number", range(1, 39))
def test_commands_handle_ordinary_file(case_number, datasets_root, monkeypatch):
    directory = get_shared_path("ordinary_files")
    (case_directory,) = directory.glob(f"{case_number:02d}-*")
    monkeypatch.chdir(ROOT)
    assert runpy.run_path(str(directory / "run.py"))["run_case"](case_directory) is None

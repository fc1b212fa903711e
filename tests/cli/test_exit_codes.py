"""Exit codes tell a scheduler whether to retry: 1 for input, 3 for divergence, 75 to retry."""

import errno
import os
import subprocess
import sys
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

from tests.cli.errors import get_error_message
from tests.support import ROOT, TINY_RESNET_OVERRIDES, build_tiny_arguments
from udaplugins.engine.output_directory import lock_output_directory


@pytest.fixture
def train_command(scene_data, tmp_path):
    settings = {**scene_data, **TINY_RESNET_OVERRIDES, "OUTPUT_DIR": tmp_path}
    return ["train", *build_tiny_arguments(settings)]


def test_train_exits_with_1_for_bad_setting(train_command):
    assert "SOLVER.MAX_ITER" in get_error_message(*train_command, "SOLVER.MAX_ITER", "many")


def test_train_exits_with_3_on_divergence(train_command):
    settings = ["SOLVER.BASE_LR", 1e30, "SOLVER.MAX_ITER", 5]
    assert "diverged" in get_error_message(*train_command, *settings, exit_code=3)


def test_train_exits_with_75_if_output_directory_is_locked(train_command, tmp_path):
    with lock_output_directory(tmp_path):
        assert "Another run" in get_error_message(*train_command, exit_code=75)


@pytest.mark.parametrize(
    ("error_number", "exit_code"), [(errno.ENOSPC, 75), (errno.EDQUOT, 75), (errno.EACCES, 1)]
)
def test_commands_exit_with_75_only_for_disk_full_os_error(
    train_command, scene_data, tmp_path, error_number, exit_code
):
    error, test_set = OSError(error_number, os.strerror(error_number)), scene_data["DATASETS.TEST"]
    evaluate_command = ["evaluate", test_set, test_set, "--json", tmp_path / "scores.json"]
    for command, failing_call in [
        (evaluate_command, "os.fsync"),
        (train_command, "os.fsync"),
        (train_command, "pathlib.Path.mkdir"),
    ]:
        with mock.patch(failing_call, side_effect=error):
            assert error.strerror in get_error_message(*command, exit_code=exit_code)


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "udaplugins", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "udaplugins.utils" in modules and not modules & {"torch", "numpy"}


@pytest.mark.parametrize(
    "allocate",
    [
        lambda *_, **__: np.empty(2**58),
        lambda *_, **__: cv2.resize(np.zeros((1, 1, 4)), (2**26, 2**26)),
        lambda *_, **__: torch.empty(2**58),
    ],
)
def test_eval_only_reports_failed_allocation(copied_run, build_train_command, allocate):
    command = build_train_command("--eval-only")
    with mock.patch("udaplugins.inference.InferencePipeline.__call__", allocate):
        assert "Scoring TEST ran out of memory" in get_error_message(*command)
    with mock.patch("torch.load", allocate):  # The file is not corrupt.
        assert "Out of memory" in get_error_message(*command)

"""Diagnosing a GPU that torch cannot use, with a fake nvidia-smi and a mocked torch.cuda."""

import logging
from unittest import mock

import pytest
import torch

from udaplugins.cli import main
from udaplugins.engine.run_log import warn_if_gpu_unusable
from udaplugins.modeling import describe_gpu_problem


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    """A host with one GPU, whose driver is too old for torch."""
    path = tmp_path / "nvidia-smi"
    path.write_text("#!/bin/sh\necho 'Tesla T4, 550.54.15'\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    error = RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=error))
    return path


def test_describe_gpu_problem_reports_old_driver():
    assert "(Tesla T4): NVIDIA driver 550.54.15 is too old for CUDA 13.2" in describe_gpu_problem()


def test_describe_gpu_problem_reports_cpu_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in describe_gpu_problem()


def test_describe_gpu_problem_quotes_other_initialization_error():
    torch.cuda.init.side_effect = RuntimeError("Error 802:\nsystem not yet initialized")
    assert "(Error 802: system not yet initialized)" in describe_gpu_problem()


def test_describe_gpu_problem_reports_driver_library_mismatch(nvidia_smi):
    output = "Failed to initialize NVML: Driver/library version mismatch"
    nvidia_smi.write_text(f"#!/bin/sh\necho '{output}'\nexit 18\n")
    assert "Reboot" in describe_gpu_problem()


def test_describe_gpu_problem_ignores_host_without_gpu(nvidia_smi):
    nvidia_smi.write_text("#!/bin/sh\necho 'No devices were found'\nexit 6\n")
    assert describe_gpu_problem() is None
    nvidia_smi.unlink()
    assert describe_gpu_problem() is None


@pytest.mark.parametrize(
    ("value", "is_hidden"),
    [("", True), ("-1", True), ("1", True), ("0", False), ("0,1", False), ("GPU-8f6c", False)],
)
def test_describe_gpu_problem_ignores_hidden_gpus(value, is_hidden, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert (describe_gpu_problem() is None) == is_hidden


@pytest.mark.parametrize(
    ("capability", "architectures", "is_supported"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((8, 9), ["sm_75", "sm_86"], True),
        ((9, 0), ["sm_90a"], True),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
    ],
)
def test_describe_gpu_problem_reports_missing_kernels(capability, architectures, is_supported):
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        get_arch_list=lambda: architectures,
        get_device_capability=lambda _: capability,
        get_device_name=lambda _: "Tesla",
    ):
        message = describe_gpu_problem()
    if is_supported:
        assert message is None
    else:
        assert "no kernels for compute capability {}.{}".format(*capability) in message


def test_warn_if_gpu_unusable_logs_warning():
    with mock.patch.object(logging.Logger, "warning") as warning:
        warn_if_gpu_unusable()
    assert "too old" in warning.call_args.args[1]


def test_check_prints_gpu_problem_before_loading_config(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--config-file", "missing.yaml"])
    assert "too old for CUDA" in capsys.readouterr().out

import json
import subprocess

import pytest
import torch

from benchmarks import gpu_check


@pytest.mark.parametrize(("test_status", "things_pq"), [(0, 70), (1, 70), (0, 20)])
def test_gpu_check_summarizes_and_fails_with_any_check(monkeypatch, capsys, test_status, things_pq):
    def run_module(module, *arguments, thread_count=2):
        if module == "udaplugins":
            scores = {"iteration": 0, "panoptic_seg/PQ_th": things_pq, "panoptic_seg/PQ_st": 90}
            arguments[-1].mkdir()
            (arguments[-1] / "metrics.json").write_text(json.dumps(scores))
        elif module == "benchmarks":
            result = {"seconds": {"total": 0.12, "reading": 0.07}, "peak_gpu_gb": 3}
            arguments[-1].write_text(json.dumps({"predict": result}))
        status = test_status if module == "pytest" else 0
        return subprocess.CompletedProcess([], status, "details\n9 tests ran\n")

    monkeypatch.setattr(gpu_check, "run_module", run_module)
    monkeypatch.setattr(gpu_check, "load_config", lambda name: None)
    monkeypatch.setattr(gpu_check, "describe_environment", lambda cfg: {"device": "cuda (test)"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(SystemExit) as exit_info:
        gpu_check.main()
    output, has_failed = capsys.readouterr().out, test_status != 0 or things_pq < 60
    assert exit_info.value.code == ("FAILED" in output) == ("details" in output) == has_failed
    assert "cuda (test)" in output and "9 tests ran" in output and "50.0 ms, 3.0 GB" in output

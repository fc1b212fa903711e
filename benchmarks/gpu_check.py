"""Check udaplugins on this machine's GPU, and print a summary for a bug report."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate

from udaplugins.engine import load_config
from udaplugins.engine.output_directory import read_metrics
from udaplugins.engine.run_log import describe_environment

_ROOT = Path(__file__).resolve().parents[1]
_MIN_DEMO_THINGS_PQ = 60
_BENCHMARK_CASES = ("step-edaps", "predict-2048x1024-10-instances")
_ERROR_LINE_COUNT = 40


class CheckResult(NamedTuple):
    name: str
    has_passed: bool
    summary: str
    output: str


def run_module(*arguments: object, thread_count: int = 2) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=_ROOT,
        env={**os.environ, "OMP_NUM_THREADS": str(thread_count)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def check_tests() -> CheckResult:
    """Run the tests marked `gpu`: parity, bf16 and fp16 against fp32, CUDA graphs and resuming."""
    process = run_module("pytest", "-q", "--tb=line", "-m", "gpu", "-n", 3, "--dist", "worksteal")
    summary = process.stdout.strip().rpartition("\n")[2]
    return CheckResult("GPU tests", process.returncode == 0, summary, process.stdout)


def check_demo(output_directory: Path) -> CheckResult:
    arguments = "--config-file", "demo.yaml", "OUTPUT_DIR", output_directory
    process = run_module("udaplugins", "train", *arguments)
    if process.returncode:
        return CheckResult("demo", False, f"exit status {process.returncode}", process.stdout)
    scores = read_metrics(output_directory)[-1]
    things, stuff = scores["panoptic_seg/PQ_th"], scores["panoptic_seg/PQ_st"]
    summary = f"PQ {things:.1f} for things, {stuff:.1f} for stuff"
    return CheckResult("demo", things >= _MIN_DEMO_THINGS_PQ, summary, process.stdout)


def check_benchmarks(json_file: Path) -> list[CheckResult]:
    arguments = *_BENCHMARK_CASES, "--repeats", 20, "--json", json_file
    process = run_module("benchmarks", *arguments, thread_count=torch.get_num_threads())
    if process.returncode:
        return [CheckResult("benchmarks", False, "failed", process.stdout)]
    results = []
    for name, result in json.loads(json_file.read_bytes()).items():
        seconds = result["seconds"]["total"] - result["seconds"].get("reading", 0)
        summary = f"{1000 * seconds:.1f} ms, {result['peak_gpu_gb']:.1f} GB of GPU memory"
        if "without CUDA graphs" in process.stdout:
            summary += ", without CUDA graphs"
        results.append(CheckResult(name, True, summary, process.stdout))
    return results


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU. `udaplugins check` names the cause, if there is one.")
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        futures = pool.submit(check_tests), pool.submit(check_demo, Path(directory, "demo"))
        results = [future.result() for future in futures]
        # After the others, which would distort its timings
        results += check_benchmarks(Path(directory, "benchmarks.json"))
    for result in results:
        if not result.has_passed:
            print(f"{result.name}:", *result.output.splitlines()[-_ERROR_LINE_COUNT:], sep="\n")
    rows = [
        *describe_environment(load_config("demo.yaml")).items(),
        *((x.name, f"{'ok' if x.has_passed else 'FAILED'}: {x.summary}") for x in results),
        ("duration", f"{time.monotonic() - start_time:.0f} s"),
    ]
    print(tabulate(rows, ["make gpu-check", ""], "github", disable_numparse=True))
    sys.exit(not all(result.has_passed for result in results))


if __name__ == "__main__":
    main()

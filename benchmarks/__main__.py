"""Time udaplugins on generated files and random weights. Each case has a process of its own."""

import argparse
import json
import multiprocessing
import os
import shlex
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.cases import CASES, measure_case
from benchmarks.timing import Options
from udaplugins.engine import load_config
from udaplugins.modeling.layers import compute_dtype


def format_result(name: str, result: dict[str, Any]) -> str:
    def format_duration(seconds: float) -> str:
        return f"{seconds:8.2f} s " if seconds >= 1 else f"{1000 * seconds:8.1f} ms"

    seconds = dict(result["seconds"])
    memory = f"{result['peak_gb']:5.1f} GB"
    if "peak_gpu_gb" in result:
        memory += f", and {result['peak_gpu_gb']:.1f} GB on the GPU"
    total = seconds.pop("total")
    lines = [f"{name:36}{format_duration(total)}{memory}"]
    lines += [f"  {part:34}{format_duration(value)}" for part, value in seconds.items()]
    if baseline := result.get("baseline_seconds"):
        lines.append(f"{'baseline':36}{format_duration(baseline)}{baseline / total:5.2f} times")
    return "\n".join(lines)


def time_baseline(command: str, name: str, repeats: int) -> float:
    """Run `command CASE REPEATS`, whose output must end with its median time in seconds."""
    output = subprocess.check_output([*shlex.split(command), name, str(repeats)], text=True)
    return float(output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"starts of: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3, help="after the warm-up; default: 3")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY VALUE", help="config overrides"
    )
    baseline_help = "after each case, run `COMMAND CASE REPEATS`, which prints its seconds last"
    parser.add_argument("--baseline", metavar="COMMAND", help=baseline_help)
    args = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(args.cases) or "")]
    if not names or args.repeats < 1:
        parser.error("give at least one repeat of a known case")

    os.environ["DETECTRON2_DATASETS"] = str(workloads.get_datasets_root())
    model = load_config("configs/edaps.yaml", args.set).MODEL
    device = torch.device(model.DEVICE)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    dtype, threads = compute_dtype(model.PRECISION, device), torch.get_num_threads()
    print(f"{hardware}, {threads} threads, {dtype}, PyTorch {torch.__version__}")
    results = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(
                measure_case, name, Options(args.repeats, args.set)
            ).result()
        if args.baseline:
            results[name]["baseline_seconds"] = time_baseline(args.baseline, name, args.repeats)
        print(format_result(name, results[name]), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()

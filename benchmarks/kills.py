"""Kill a run at random moments, resume it each time, and compare it with uninterrupted ones."""

import argparse
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from udaplugins.cli import main as udaplugins

_STEPS = 120
# The demo with every part that has a state, and a checkpoint so often that kills can hit one
_SETTINGS = [
    *("UDA.OBJECTIVES", "[FeatureDistance, ColorMatching, InstanceMix]"),
    *("UDA.SOURCE_ONLY_SHARE", "0.1"),
    *("UDA.FEATURE_DISTANCE.MIN_CELL_SHARE", "0.3", "DATASETS.TEST", "[]"),
    *("SOLVER.MAX_ITER", str(_STEPS), "SOLVER.CHECKPOINT_PERIOD", "3"),
]


def _run_training(arguments: list[str]) -> None:
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    udaplugins(["train", "--resume", "--config-file", "demo.yaml", *_SETTINGS, *arguments])


def _start_process(directory: Path, workers: int, overrides: list[str]) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["udaplugins.engine"])  # Spares each start the imports.
    arguments = ["OUTPUT_DIR", str(directory), "DATALOADER.NUM_WORKERS", str(workers), *overrides]
    process = context.Process(target=_run_training, args=(arguments,))
    process.start()
    return process


def _wait_until(process: Any, is_done: Callable[[], object]) -> None:
    while not is_done():
        if not process.is_alive():
            sys.exit(f"The run ended by itself, with status {process.exitcode}.")
        time.sleep(0.001)


def _read_saved_step_count(directory: Path) -> int:
    pointer = directory / "last_checkpoint"
    numbers = re.findall(r"\d+", pointer.read_text()) if pointer.exists() else []
    return int(numbers[0]) + 1 if numbers else 0


def _find_temporary_files(directory: Path) -> set[Path]:
    return set(directory.glob(".partial-*/*.pth"))


def _kill_once(directory: Path, step: int, rng: random.Random, overrides: list[str]) -> bool:
    """Kill the run some time after it has saved `step`. Tell whether that cut a save short."""
    earlier = _find_temporary_files(directory)
    process = _start_process(directory, rng.randrange(3), overrides)
    _wait_until(process, lambda: _read_saved_step_count(directory) >= step)
    if rng.random() < 0.4:
        _wait_until(process, lambda: _find_temporary_files(directory) - earlier)
        time.sleep(rng.uniform(0, 0.01))
    else:
        time.sleep(rng.uniform(0, 0.6))
    process.kill()
    process.join()
    return bool(_find_temporary_files(directory) - earlier)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as temporary_directory:
        killed, *uninterrupted = (
            Path(temporary_directory, name) for name in ("killed", "first", "second")
        )
        steps = sorted(rng.randrange(_STEPS - 20) for _ in range(args.kills))
        in_saves = sum(_kill_once(killed, step, rng, args.set) for step in steps)
        for directory in (killed, *uninterrupted):
            _start_process(directory, 0, args.set).join()
        print(f"Killed {args.kills} times, {in_saves} of them during a save.")
        reference, *others = (torch.load(f / "model_final.pth") for f in (*uninterrupted, killed))
        for title, other in zip(("A second run", "The killed run"), others, strict=True):
            for part in ("model", "trainer"):
                torch.testing.assert_close(other[part], reference[part], atol=0, rtol=0)
            print(f"{title} equals the first, bit for bit: student, teacher and optimizer.")


if __name__ == "__main__":
    main()

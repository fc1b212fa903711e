"""How memory grows with steps and with scored images, and start-up with the dataset's size."""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.timing import Options, Seconds
from udaplugins.data import open_dataset, open_images
from udaplugins.data.builtin import synthetic_scenes

_DISTINCT = 50  # Images. Hard links to them make up the larger datasets.
_SMALL = ["INPUT.CROP.SIZE", "[64, 96]", "DATASETS.TEST", "[]"]


def _write_repeated_dataset(root: Path, count: int) -> Path:
    """Return a COCO panoptic directory of so many generated scenes."""
    originals, directory = root / "scenes", root / str(count)
    if not originals.exists():
        synthetic_scenes.write_scenes("growth", synthetic_scenes.DAY, _DISTINCT, originals)
    content = json.loads((originals / "panoptic.json").read_bytes())
    for key, part in (("images", "images"), ("annotations", "panoptic")):
        (directory / part).mkdir(parents=True)
        entries = []
        for i in range(count):
            entry, name = content[key][i % _DISTINCT], f"{i:06d}.png"
            (directory / part / name).hardlink_to(originals / part / entry["file_name"])
            entries.append({**entry, "id": i, "image_id": i, "file_name": name})
        content[key] = entries
    (directory / "panoptic.json").write_text(json.dumps(content))
    return directory


def time_opening(count: int, options: Options) -> Seconds:
    """Open `count` images as a plain directory, as a source, and as a labeled target."""
    with tempfile.TemporaryDirectory() as root:
        # In another process, whose memory does not count
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            directory = pool.apply(_write_repeated_dataset, [Path(root), count])
        calls = {
            "unlabeled": lambda: open_images(str(directory / "images")),
            "labeled, with fingerprint": lambda: open_dataset(str(directory)).compute_fingerprint(),
            "labeled, as a target": lambda: open_images(str(directory)),
        }
        seconds = {
            name: statistics.median(
                timeit.repeat(call, "gc.enable()", number=1, repeat=options.repeats)
            )
            for name, call in calls.items()
        }
    return {"total": sum(seconds.values()), **seconds}


def _iterate_log_lines(root: Path, *arguments: object) -> Iterator[tuple[str, float]]:
    """Run the demo's recipe. Yield each line of its log, with its resident megabytes then."""
    command = [sys.executable, "-m", "udaplugins", "train", "--config-file", "demo.yaml"]
    with subprocess.Popen(
        [*command, *map(str, arguments), "OUTPUT_DIR", tempfile.mkdtemp(dir=root)],
        env={**os.environ, "XDG_CACHE_HOME": str(root / "cache")},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            for line in process.stdout or ():
                pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                yield line, pages * os.sysconf("SC_PAGE_SIZE") / 1e6
        finally:
            process.kill()


def _print_memory(
    lines: Iterator[tuple[str, float]], pattern: str, unit: str, at: list[int]
) -> None:
    sizes = {int(found[1]): size for line, size in lines if (found := re.search(pattern, line))}
    for count in at:
        nearest = min(sizes, key=lambda logged: abs(logged - count))
        print(f"{unit} {nearest:7,}: {sizes[nearest]:6.0f} MB", flush=True)


def measure_memory(root: Path) -> None:
    training = _iterate_log_lines(root, "SOLVER.MAX_ITER", 2000, "VIS_PERIOD", 50, *_SMALL)
    _print_memory(training, r"iter: (\d+)", "Step", [200, 700, 1000, 1500, 2000])
    run = next(root.glob("*/model_final.pth"))
    data = [
        "DATASETS.TEST",
        _write_repeated_dataset(root, 5000),
        "MODEL.WEIGHTS",
        run,
        "INPUT.MIN_SIZE_TEST",
        64,
    ]
    _print_memory(
        _iterate_log_lines(root, "--eval-only", *data), r"done (\d+)/", "Image", [500, 2500, 5000]
    )


def measure_startup(root: Path) -> None:
    for count in (2_500, 25_000, 250_000):
        directory, seconds = _write_repeated_dataset(root, count), []
        data = ["DATASETS.TRAIN", directory, "DATASETS.TARGET", directory, "DATASETS.TEST", "[]"]
        for _ in range(2):
            start = time.perf_counter()
            lines: Any = _iterate_log_lines(root, *data, "SOLVER.LOG_PERIOD", 1)
            with closing(lines):
                size = next(size for line, size in lines if "iter: 0 " in line)
            seconds.append(time.perf_counter() - start)
        first, again = seconds
        print(f"{count:7,} images: {first:5.1f} s, then {again:5.1f} s, {size:.0f} MB", flush=True)
        shutil.rmtree(directory)


def main() -> None:
    cases = {"memory": measure_memory, "start-up": measure_startup}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("case", choices=cases)
    case = cases[parser.parse_args().case]
    with tempfile.TemporaryDirectory() as temporary_directory:
        case(Path(temporary_directory))


if __name__ == "__main__":
    main()

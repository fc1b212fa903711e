"""The commands that read many images, a huge image or a video.

The model is a tiny trained one, so these show what the commands add to the network.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks.timing import Options, Seconds, measure_median_time
from udaplugins import Predictor
from udaplugins.cli import main
from udaplugins.data import open_dataset, write_image, write_video
from udaplugins.data.builtin import synthetic_scenes
from udaplugins.utils import get_cached_path

_MODEL_FILE = Path(__file__).resolve().parents[1] / "tests/formats/format1.pth"
_HUGE_SIDE = 20_000
_IMAGE_COUNT = 1000


def _read_scenes() -> list[np.ndarray]:
    dataset = open_dataset("scenes_day")
    return [dataset.read_image(record) for record in dataset.records[:80]]


def _write_huge_image(path: Path) -> None:
    """Rows of scenes, with three times their height of sky between them"""
    row = np.hstack(_read_scenes())[:, :_HUGE_SIDE]
    band = np.pad(row, ((3 * len(row), 0), (0, 0), (0, 0)), "edge")
    write_image(path, np.resize(band, (_HUGE_SIDE, _HUGE_SIDE, 3)))


def _write_images(path: Path) -> None:
    synthetic_scenes.write_scenes("commands", synthetic_scenes.DAY, _IMAGE_COUNT, path)


def _write_video(path: Path) -> None:
    row = np.hstack(_read_scenes())
    write_video(path, (row[:, 4 * i : 4 * i + 256] for i in range(_IMAGE_COUNT)), Fraction(25))


_INPUTS: dict[str, Callable[[Path], None]] = {
    "huge.jpg": _write_huge_image,
    "images": _write_images,
    "video.mp4": _write_video,
}


def _get_input(name: str) -> Path:
    return get_cached_path(f"benchmark-commands-1/{name}", _INPUTS[name])


def time_command(input_name: str, template: str, options: Options) -> Seconds:
    """Time the arguments in `template`, with its `{model}`, `{input}` and `{output}` filled in.

    `{overrides}` stands for the config overrides, and `{set}` for those after a `--set`.
    """
    # In another process, whose memory does not count
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        path = pool.apply(_get_input, [input_name])
    with tempfile.TemporaryDirectory() as directory:
        paths = {"model": _MODEL_FILE, "input": path, "output": directory}
        overrides = list(options.overrides)
        lists = {"{overrides}": overrides, "{set}": overrides and ["--set", *overrides]}
        arguments = [
            argument
            for word in template.split()
            for argument in (lists[word] if word in lists else [word.format_map(paths)])
        ]
        start_time = time.perf_counter()
        with redirect_stdout(sys.stderr):
            main(arguments)
        return {"total": time.perf_counter() - start_time}


def time_predict(input_name: str, options: Options) -> Seconds:
    template = "predict {model} {input} --output {output} --set TEST.DETECTIONS_PER_IMAGE 100"
    return time_command(input_name, template + " {overrides}", options)


def time_single_image(options: Options) -> Seconds:
    """Time the whole process, beside one that only imports the libraries that it cannot avoid."""

    def time_process(*arguments: object) -> float:
        # An installation has cached bytecode for udaplugins, as it has for the libraries.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        run_process = partial(subprocess.run, check=True, capture_output=True, env=environment)
        command = [sys.executable, *map(str, arguments)]
        return measure_median_time(lambda: run_process(command), options.repeats)["total"]

    with tempfile.TemporaryDirectory() as directory:
        write_image(image := Path(directory, "scene.png"), _read_scenes()[0])
        arguments = _MODEL_FILE, image, "--overwrite", "--output", Path(directory, "output")
        return {
            "total": time_process("-m", "udaplugins", "predict", *arguments),
            "imports alone": time_process("-c", "import torch, torchvision, detectron2.modeling"),
        }


def time_onnx_model(options: Options) -> Seconds:
    """Time one scene in ONNX Runtime, beside `Predictor.label` with the same model."""
    image, predictor = _read_scenes()[0], Predictor(_MODEL_FILE)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        main(["export", str(_MODEL_FILE), path := f"{directory}/model.onnx"])
        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, session_options)
    calls = {
        "total": partial(session.run, None, {"image": image, "size": np.array(image.shape[:2])}),
        "Predictor.label": partial(predictor.label, image),
    }
    return {name: measure_median_time(x, options.repeats)["total"] for name, x in calls.items()}

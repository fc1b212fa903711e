"""The list of cases, and running one."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import commands, growth, inference, parts, training
from benchmarks.timing import Options, Seconds
from udaplugins.utils import configure_allocator

CASES: dict[str, Callable[[Options], Seconds]] = {
    "step-edaps": partial(training.time_step, "configs/edaps.yaml"),
    "step-m-dec-bu": partial(training.time_step, "projects/EDAPS/m_dec_bu.yaml"),
    "step-mc-panda": partial(training.time_step, "configs/mc_panda.yaml"),
    "step-elda": partial(training.time_step, "configs/elda.yaml"),
    **{
        f"predict-{size}-{instance_count}-instances": partial(
            inference.time_prediction, size, instance_count
        )
        for size in ("1024x512", "2048x1024")
        for instance_count in (10, 100)
    },
    "load-synthia": partial(parts.time_source_sample, False),
    "load-synthia-all-redraws": partial(parts.time_source_sample, True),
    "load-cityscapes": partial(parts.time_target_sample, "cityscapes_train", 512),
    "load-8-megapixel-jpeg": partial(parts.time_target_sample, "mapillary_train", 0),
    "fusion": parts.time_fusion,
    "grouping": parts.time_grouping,
    "evaluators": parts.time_evaluators,
    "class-statistics-per-label": parts.time_class_statistics,
    **{f"open-{count}-images": partial(growth.time_opening, count) for count in (10_000, 100_000)},
    "predict-command-1-image": commands.time_single_image,
    "predict-command-400-megapixels": partial(commands.time_predict, "huge.jpg"),
    "predict-command-1000-images": partial(commands.time_predict, "images"),
    "predict-command-1000-frames": partial(commands.time_predict, "video.mp4"),
    **{
        name: partial(commands.time_command, "images", template)
        for name, template in {
            "convert-to-coco": "convert {input} --output {output} --format coco-instances",
            "convert-to-yolo": "convert {input} --output {output} --format yolo",
            "evaluate-1000-images": "evaluate {input} {model} {set}",
            "select-from-1000-images": "select {model} {input} --output {output} {set}",
            "check-1000-images": "check --config-file demo.yaml DATASETS.TRAIN {input} "
            "DATASETS.TARGET {input} DATASETS.TEST [] OUTPUT_DIR {output} {overrides}",
        }.items()
    },
    "onnx-model": commands.time_onnx_model,
    "mask-transformer-1024x512": inference.time_mask_transformer,
    "sam-refiner-50-boxes": inference.time_sam,
    "command-to-first-step": training.time_first_step,
}


def measure_case(name: str, options: Options) -> dict[str, Any]:
    warnings.filterwarnings("ignore", message="torch.meshgrid: in an upcoming release")
    if not name.startswith("predict"):
        configure_allocator()  # As a run does. `Predictor` is left to do so itself.
    result: dict[str, Any] = {"seconds": CASES[name](options)}
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    result["peak_gb"] = int(peak) * 1024 / 1e9
    if torch.cuda.is_initialized():
        result["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return result

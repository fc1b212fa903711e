"""The training step through the real trainer and loaders, and the wait for the first one."""

import subprocess
import sys
import tempfile

from detectron2.modeling import build_model

from benchmarks.timing import WARM_UP, Options, Seconds, Stopwatch, measure_median_time
from udaplugins.data import resolve_classes
from udaplugins.data.run_datasets import RunDatasets
from udaplugins.engine import load_config
from udaplugins.engine.trainer import Trainer

_RANDOM_WEIGHTS = ["MODEL.BACKBONE.WEIGHTS", "", "SEED", "0"]


def time_step(config: str, options: Options) -> Seconds:
    cfg = load_config(config, [*_RANDOM_WEIGHTS, *options.overrides])
    resolve_classes(cfg)
    trainer, stopwatch = Trainer(cfg, build_model(cfg), RunDatasets.from_config(cfg)), Stopwatch()
    adapter = trainer.adapter
    stopwatch.time_calls("other", trainer, "run_step")
    stopwatch.time_calls("batches", trainer, "load_batches")
    stopwatch.time_calls("backward passes", adapter, "backpropagate_step")
    stopwatch.time_calls("teacher's average", adapter, "update_teacher")
    stopwatch.time_calls("source forward", adapter, "compute_source_losses")
    for name, objective in adapter.objectives.items():
        stopwatch.time_calls(
            name, objective, "own_losses" if objective.needs_target else "source_losses"
        )
    if adapter.teacher is not None:
        stopwatch.time_calls("teacher", adapter.teacher)
    stopwatch.time_calls("optimizer", trainer.grad_scaler, "step")
    trainer.__dict__["save_checkpoint"] = lambda step_count: None
    trainer.train(0, WARM_UP + options.repeats)
    return stopwatch.compute_medians()


def time_first_step(options: Options) -> Seconds:
    """Time `udaplugins train` until it starts stepping, with class statistics in the cache."""

    def start_run() -> None:
        with tempfile.TemporaryDirectory() as output:
            arguments = ["train", "--config-file", "configs/edaps.yaml", "OUTPUT_DIR", output]
            command = [sys.executable, "-um", "udaplugins", *arguments]
            command += [*_RANDOM_WEIGHTS, *options.overrides, "DATALOADER.NUM_WORKERS", "0"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                if not any("Training from step" in line for line in process.stdout or ()):
                    raise RuntimeError("The run ended before its first step.")
                process.kill()

    return measure_median_time(start_run, options.repeats)

"""Check the environment, a config and all of its data, without training."""

import argparse
import io
from pathlib import Path

from udaplugins.cli.arguments import add_config
from udaplugins.utils import InputError

add_arguments = add_config


def run_command(args: argparse.Namespace) -> None:
    from PIL import Image
    from tabulate import tabulate

    from udaplugins import engine
    from udaplugins.modeling import describe_gpu_problem

    # Before load_config, which rejects MODEL.DEVICE cuda without naming the cause.
    if gpu_problem := describe_gpu_problem():
        print(f"Warning: {gpu_problem}", end="\n\n", flush=True)
    cfg = engine.load_run_config(args.config_file, args.overrides)
    environment = engine.describe_environment(cfg)
    print(tabulate(environment.items(), tablefmt="plain", disable_numparse=True), end="\n\n")
    result = engine.validate_datasets(cfg)
    print(tabulate(result.datasets, ["Role", "Dataset", "Images"]), end="\n\n")
    if result.problems:
        print(*result.problems, sep="\n", flush=True)
        raise InputError(f"Found {len(result.problems)} problems, listed above.")

    datasets, fitted = engine.validate_run_setup(cfg)
    headers = ["Class", "Kind", "Pixels, %", "Instances", "Sampled, %"]
    rows = engine.build_class_rows(cfg, datasets, result)
    print(tabulate(rows, headers, floatfmt=".2f", disable_numparse=[0]), end="\n\n")
    for key, value in fitted.items():
        print(f"Fitted to the data: {key} {value}")
    directory, sheet = Path(cfg.OUTPUT_DIR).expanduser(), io.BytesIO()
    Image.fromarray(engine.draw_contact_sheet(cfg, datasets)).save(sheet, "PNG")
    sheet_path = engine.write_output(directory / "check.png", sheet.getvalue())
    if engine.has_run(directory):
        print(f"{directory} already holds a run, so `train` needs --resume or another OUTPUT_DIR.")
    print(f"No problems. See {sheet_path}: objects should look about as large in both domains.")

"""Write a model as ONNX, from the image to the panoptic map, or its student alone as .pth."""

import argparse
from pathlib import Path

from udaplugins.cli.arguments import add_overrides
from udaplugins.utils import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("output", type=Path, metavar="FILE", help="ending in .onnx or .pth")
    add_overrides(parser, "overrides of the model's config")


def run_command(args: argparse.Namespace) -> None:
    output, suffix, note = args.output.expanduser(), args.output.suffix.lower(), ""
    if suffix == ".pth":
        from udaplugins.checkpoint import export_student

        export_student(args.model, output, args.set)
    elif suffix == ".onnx":
        from udaplugins.inference import export_onnx

        if limit := export_onnx(args.model, output, args.set):
            note = f" It finds up to {limit} objects in an image."
    else:
        raise InputError(f"The output must end in .onnx or .pth, which {output} does not.")
    print(f"Wrote {output}.{note}")

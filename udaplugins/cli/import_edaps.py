"""Convert a checkpoint of the official EDAPS code to a model file."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="OFFICIAL.pth")
    parser.add_argument("output", type=Path, metavar="MODEL.pth")


def run_command(args: argparse.Namespace) -> None:
    from udaplugins.checkpoint import import_edaps

    cfg = import_edaps(args.checkpoint, args.output)
    variant, head = cfg.MODEL.MIT.VARIANT, cfg.MODEL.INSTANCE_HEAD.NAME
    print(f"Wrote {args.output}: MODEL.MIT.VARIANT {variant}, MODEL.INSTANCE_HEAD.NAME {head}.")

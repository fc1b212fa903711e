"""Install Detectron2 into this Python environment, without a compiler."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "a local copy of the pinned conda-forge archive, for hosts without network access"
    parser.add_argument("--archive", type=Path, metavar="FILE", help=help_text)


def run_command(args: argparse.Namespace) -> None:
    from udaplugins.installer import install_detectron2

    install_detectron2(args.archive)

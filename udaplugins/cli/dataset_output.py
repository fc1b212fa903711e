"""The options and the summary of the commands that write a labeled directory."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from udaplugins.utils import InputError, format_truncated_list

if TYPE_CHECKING:
    from udaplugins.data import WriteSummary


def add_output_arguments(parser: argparse.ArgumentParser, default_format: str = "") -> None:
    parser.add_argument(
        "--output",
        type=lambda text: Path(text).expanduser(),
        required=True,
        metavar="DIR",
        help="a new directory, or an earlier output to add to",
    )
    default_help = f"; default: {default_format}" if default_format else ""
    parser.add_argument(
        "--format",
        nargs="+",
        action="extend",
        required=not default_format,
        metavar="FORMAT",
        help=f"coco-panoptic, coco-instances, cvat, yolo, labelme or masks{default_help}",
    )
    overwrite_help = "first delete the earlier results in DIR, with any corrections to them"
    parser.add_argument("--overwrite", action="store_true", help=overwrite_help)


def report_summary(summary: WriteSummary, content: str, directory: Path) -> None:
    earlier = f" {summary.earlier_count} more were there already." if summary.earlier_count else ""
    print(f"Wrote {content} for {summary.written_count} images to {directory}.{earlier}")
    for sentence in summary.changes:
        print(sentence)
    if summary.failures:
        names = format_truncated_list(summary.failures)
        raise InputError(f"{len(summary.failures)} of the images failed: {names}.")

"""Finding and naming the files that `predict` is given."""

import os
from collections.abc import Sequence
from pathlib import Path

from udaplugins.data import UNREADABLE, open_image_directory
from udaplugins.utils import InputError


def find_inputs(inputs: Sequence[Path], include_videos: bool = True) -> dict[str, Path]:
    """Name each file by its path below its input, or below all inputs if names would repeat."""
    names: dict[Path, str] = {}
    for path in inputs:
        if path.is_dir():
            dataset = open_image_directory(path, include_videos=include_videos)
            found = {Path(record["file_name"]): record["name"] for record in dataset.records}
            # Each of these fails when it is read, which sets the exit status.
            found |= {path / x: x.rstrip("/") for x in dataset.skipped.get(UNREADABLE, ())}
        elif path.exists():
            found = {path: path.name}
        else:
            raise InputError(f"{path} does not exist. Check the path.")
        for file, name in found.items():
            names.setdefault(Path(os.path.abspath(file)), name)  # noqa: PTH100 (keeps links)
    if len(set(names.values())) < len(names):
        root = os.path.commonpath([file.parent for file in names])
        names = {file: file.relative_to(root).as_posix() for file in names}
    return {name: file for file, name in names.items()}

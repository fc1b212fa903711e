"""Data and cache directories, and atomic writes."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

JOURNAL_NAME = ".udaplugins.jsonl"  # Lists what `predict` and `convert` wrote to its directory
_TEMPORARY_PREFIX = ".partial-"


def get_datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


@contextmanager
def write_atomically(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a path to write a file or directory to. On success it is renamed to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_TEMPORARY_PREFIX) as directory:
        temporary_path = Path(directory) / path.name
        yield temporary_path
        if sync and temporary_path.is_file():
            # fsync protects against a power failure, but is too slow for thousands of files.
            with temporary_path.open("rb+") as file:
                os.fsync(file)
        if not (temporary_path.is_dir() and path.is_dir()):  # Else another process wrote it.
            temporary_path.replace(path)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 atomically. The undecodable bytes of a file name become question marks."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def compute_file_digest(path: str | Path) -> bytes:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_journal(directory: Path) -> list[dict[str, Any]]:
    """Return the entries of the journal in `directory`, if any, without truncated lines."""
    entries = []
    with suppress(FileNotFoundError), (directory / JOURNAL_NAME).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict)]


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files of killed processes. The caller must have locked `directory`."""
    for temporary_path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        shutil.rmtree(temporary_path, ignore_errors=True)


def get_cached_path(name: str, write: Callable[[Path], object]) -> Path:
    """Return the cache entry `name`, calling `write(path)` first if it is missing."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "udaplugins", name)
    if not path.exists():
        with write_atomically(path) as temporary_path:
            write(temporary_path)
    return path

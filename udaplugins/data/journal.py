"""The record of what `predict` or `convert` wrote into a directory, which lets them resume.

The journal is append-only JSON lines. A file is listed before it is written, so that a kill leaves
no file without an owner. It holds no absolute path.
"""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from udaplugins.utils import JOURNAL_NAME, compute_file_digest, read_journal


def compute_short_digest(path: Path) -> str:
    return compute_file_digest(path).hex()[:32]


class Journal:
    """The caller must hold the directory's lock.

    Attributes:
        header: the `origin` and `formats` of the labels. Empty in a new directory.
        owned_files: the relative paths that were written.
        rows: each finished image's line, by name, in order.
        index_digests: each index file's digest, or None while it is being replaced.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._reset()
        for line in read_journal(directory):
            self._apply_line(line)

    def _reset(self) -> None:
        self.header: dict[str, Any] = {}
        self.owned_files: set[str] = set()
        self.rows: dict[str, dict[str, Any]] = {}
        self.index_digests: dict[str, str | None] = {}

    def _apply_line(self, line: dict[str, Any]) -> None:
        self.owned_files.update(line.get("files", ()), line.get("images", ()))
        self.index_digests |= line.get("index_digests", {})
        if "origin" in line:
            self.header = line
        elif "entries" in line:
            self.rows[line["name"]] = line

    def append_line(self, **line: Any) -> None:
        with (self._directory / JOURNAL_NAME).open("a", encoding="ascii") as file:
            file.write(f"\n{json.dumps(line)}")  # Ends a line that a full disk truncated.
        self._apply_line(line)

    def find_foreign_files(self, names: Iterable[str]) -> list[str]:
        """Return the relative paths that exist, but that the journal does not list."""
        unowned_paths = ((x, self._directory / x) for x in names if x not in self.owned_files)
        return [name for name, path in unowned_paths if path.exists(follow_symlinks=False)]

    def find_edited_indices(self) -> list[str]:
        paths = ((name, self._directory / name, x) for name, x in self.index_digests.items())
        return [
            k for k, path, x in paths if x and path.is_file() and compute_short_digest(path) != x
        ]

    def delete_files(self, kept_paths: Collection[Path]) -> None:
        """Delete the listed files, except the resolved `kept_paths`, and then the journal."""
        root = self._directory.resolve()
        for path in ((root / name).resolve() for name in self.owned_files):
            if path.is_relative_to(root) and path not in kept_paths:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # It stops at the first directory that is not empty.
                    os.removedirs(path.parent)
        (root / JOURNAL_NAME).unlink(missing_ok=True)
        self._reset()

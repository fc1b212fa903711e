"""Finding the files that an index lists, under the names that exporters give them.

Exporters write Windows separators, URL escapes, another letter case or Unicode form than the file
system's, and directories of the machine that they ran on.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

type FoundFiles = dict[str, tuple[str, str]]  # By name: a directory, and a path that starts with it
type _Parts = tuple[str, ...]

_SAMPLE_SIZE = 50
FOREIGN_PATH = re.compile(r"[/\\~]|\.\.[/\\]|\w+:[/\\]")  # Also a drive or a URL


def fold_name(name: str) -> str:
    # cityscapesScripts lists `x_leftImg8bit.png` as `x_gtFine_leftImg8bit.png`.
    name = name.replace("_gtFine_leftImg8bit", "_leftImg8bit")
    return unicodedata.normalize("NFC", unquote(name)).strip().casefold()


def split_name(name: str) -> _Parts:
    name = re.sub(r"^(https?://[^?]*)\?.*", r"\1", name) if name.startswith("http") else name
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


class _DirectoryListings:
    """Looks up paths with one listing of each directory."""

    def __init__(self) -> None:
        self._listings: dict[str, set[str]] = {}
        self._folded: dict[str, dict[str, str | None]] = {}

    def find_path(self, path: str, parts: Sequence[str]) -> str | None:
        for part in parts:
            if (entry := part if part == ".." else self._find_entry(path, part)) is None:
                return None
            path = f"{path.rstrip('/')}/{entry}"
        return path

    def _find_entry(self, directory: str, name: str) -> str | None:
        if directory not in self._listings:
            self._listings[directory] = set()
            with suppress(OSError):  # `Dataset.check_files` reports the files as missing.
                self._listings[directory] = set(os.listdir(directory))  # noqa: PTH208
        if name in self._listings[directory]:
            return name
        if directory not in self._folded:
            folded = self._folded[directory] = {}
            for entry in self._listings[directory]:
                key = fold_name(entry)
                folded[key] = None if key in folded else entry
        return self._folded[directory].get(fold_name(name))


def resolve_files(
    names: Collection[str], directories: Sequence[Path], own_directories: Collection[str] = ()
) -> FoundFiles:
    """Find the names in one of `directories`, and omit the missing ones.

    All relative names lose the same number of leading directories and get the same new one, and
    so do all foreign ones. So a missing `day2/a.png` is never replaced by another `a.png`.
    `own_directories` are known to be part of the dataset, and are never removed.
    """
    listings, bases = _DirectoryListings(), [str(directory) for directory in directories]
    groups: dict[bool, dict[str, _Parts]] = {False: {}, True: {}}
    for name in names:
        is_literal = "\\" in name and listings.find_path(bases[0], name.split("/"))
        parts = tuple(name.split("/")) if is_literal else split_name(name)
        groups[bool(FOREIGN_PATH.match(name))][name] = parts or (name,)
    found: FoundFiles = {}
    for is_foreign, group in groups.items():
        if layout := _find_layout(listings, group.values(), bases, is_foreign, own_directories):
            base, start = layout
            paths = {name: listings.find_path(base, x[start:]) for name, x in group.items()}
            found |= {name: (base, path) for name, path in paths.items() if path}
    # Names of both kinds, such as `../a.png` and `/data/b.png`, share no layout.
    for name in groups[True].keys() - found.keys():
        if directory := next((x for x in directories if (x / name).is_file()), None):
            found[name] = "/" if name.startswith("/") else str(directory), str(directory / name)
    # Of several names that lead to one file, only those that spell its path keep it.
    parts_by_name = groups[False] | groups[True]
    owners = {(path, parts_by_name[name]) for name, (_, path) in found.items()}
    counts = Counter(path for path, _ in owners)
    return {
        name: (base, path)
        for name, (base, path) in found.items()
        if counts[path] == 1 or path.endswith("/".join(("", *parts_by_name[name])))
    }


def _find_layout(
    listings: _DirectoryListings,
    names: Collection[_Parts],
    bases: Sequence[str],
    is_foreign: bool,
    own_directories: Collection[str],
) -> tuple[str, int] | None:
    """Return the directory of the files, and the index of the first part of a name to keep."""
    sample = list(names)[:: len(names) // _SAMPLE_SIZE + 1]

    def count_files(base: str, start: int) -> int:
        removed = {x[start - 1] for x in sample if start and len(x) > 1} - {".."}
        if any(x in own_directories or os.path.isdir(f"{base}/{x}") for x in removed):  # noqa: PTH112
            return 0
        return sum(listings.find_path(base, parts[start:]) is not None for parts in sample)

    layouts = [(base, start) for start in range(min(map(len, names), default=0)) for base in bases]
    layouts += [("/", 0)] * is_foreign  # Last, so that a copy of a dataset reads its own files
    layout = next((x for x in layouts if count_files(*x)), None)
    if is_foreign and sample and not (layout and count_files(*layout) == len(sample)):
        # The files of unrelated directories, at any depth, may have been collected in one.
        parents = {parts[:-1] for parts in names}
        if not any(x[:depth] in parents for x in parents for depth in range(len(x))):
            return next(((x, -1) for x in bases if count_files(x, -1) == len(sample)), layout)
    return layout

"""Finding the images of a COCO JSON file, in the directories where tools put them."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import islice
from pathlib import Path

from udaplugins.data.formats.file_resolution import (
    FOREIGN_PATH,
    FoundFiles,
    fold_name,
    resolve_files,
    split_name,
)
from udaplugins.utils import InputError

_MAX_SEARCH_DEPTH = 3
_MAX_SEARCH_DIRECTORIES = 1000
_INDEX_DIRECTORY = re.compile(r"annotations?|labels?|jsons?|gt|gtFine|gtCoarse", re.IGNORECASE)
# These hold files with the images' names, which must never replace missing images.
_DERIVED_DIRECTORY = re.compile(
    r"^\.|^__macosx|^gt|annot|depth|label|mask|overlay|panoptic|pred|preview|seg|thumb|^vi[sz]",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"train|val|test")


def resolve_images(
    index: Path, names: Collection[str], own_directories: Collection[str] = ()
) -> dict[str, tuple[str, str]]:
    """Return the record's `name` and `file_name` for each image name in `index`."""
    parent = index.parent
    is_nested = _INDEX_DIRECTORY.fullmatch(parent.absolute().name)
    roots = [parent, parent.absolute().parent] if is_nested else [parent]
    words = re.split("[_-]", index.stem)  # As in instances_val2017, or train_annotations
    splits = [index.stem, *("_".join(words[start:]) for start in range(1, len(words))), *words]
    splits = [x for x in dict.fromkeys(splits) if x and not _DERIVED_DIRECTORY.search(x)]
    directories = [parent / "images", parent]
    for root in roots:
        directories += [root / prefix / split for split in splits for prefix in ("images", "")]
        directories += [root / "images", root]
    found = resolve_files(names, list(dict.fromkeys(directories)), own_directories)
    found = found or _search_images(roots[-1], index, names, own_directories)
    found |= _rebase_outside_files(found)
    for name in set(names) - found.keys():
        found[name] = str(directories[0]), "/".join((str(directories[0]), *split_name(name)))
    relative = {name: path[len(base) :].lstrip("/") for name, (base, path) in found.items()}
    # BlenderProc's and Label Studio's names start with images/, which writers add themselves.
    is_prefixed = all(found[name][0] == str(parent) for name in relative) and all(
        path.startswith("images/") for path in relative.values()
    )
    prefix = "images/" if is_prefixed else ""
    return {name: (relative[name].removeprefix(prefix), found[name][1]) for name in names}


def _rebase_outside_files(found: FoundFiles) -> FoundFiles:
    """Name the files outside the usual directories from their common one, without user names."""
    paths = {
        name: os.path.abspath(path)  # noqa: PTH100
        for name, (base, path) in found.items()
        if base == "/" or "/../" in path[len(base) :]
    }
    common = os.path.commonpath({x.rpartition("/")[0] or "/" for x in paths.values()} or ["/"])
    return {name: (common, path) for name, path in paths.items()}


def _search_images(
    root: Path, index: Path, names: Collection[str], own_directories: Collection[str]
) -> FoundFiles:
    """Find each name in the subdirectories of `root`, except those of labels and other splits."""
    splits = set(_SPLIT.findall(index.stem.lower()))
    paths, known_directories = defaultdict(list), set(own_directories)
    walk = os.walk(root.absolute(), followlinks=True)
    for parent, directories, files in islice(walk, _MAX_SEARCH_DIRECTORIES):
        is_deepest = len(Path(parent).parts) - len(root.absolute().parts) >= _MAX_SEARCH_DEPTH
        directories[:] = [
            name
            for name in sorted(directories)
            if not (is_deepest or _DERIVED_DIRECTORY.search(name))
            and (not splits or splits >= set(_SPLIT.findall(name.lower())))
        ]
        known_directories.update(directories)
        for file in files:
            paths[fold_name(file)].append(f"{parent}/{file}")
    found = {}
    for name in names:
        parts = split_name(name) or (name,)
        if FOREIGN_PATH.match(name):
            parts = parts[-2 if known_directories.intersection(parts[-2:-1]) else -1 :]
        tail = fold_name("/".join(("", *parts)))
        matches = [x for x in paths.get(fold_name(parts[-1]), ()) if fold_name(x).endswith(tail)]
        if len(matches) > 1:
            raise InputError(
                f"the image {name} may be {matches[0]} or {matches[1]}. Move the listed images "
                f"to {index.parent / 'images'}, or add their directory to each `file_name`."
            )
        if matches:
            found[name] = "/", matches[0]
    return found if len(set(found.values())) == len(found) else {}

"""Finding the class names, images and label files of a YOLO dataset."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import yaml

from udaplugins.data.formats.file_resolution import fold_name
from udaplugins.data.formats.text_files import (
    STUFF_FILE,
    read_head,
    read_lines,
    translate_content_errors,
)
from udaplugins.data.formats.vector.file_lookup import (
    is_split_name,
    list_dataset_images,
    select_training_files,
    select_training_splits,
    to_absolute_path,
)
from udaplugins.utils import InputError, format_truncated_list

CONFIG_SUFFIXES = (".yaml", ".yml")
NAME_FILES = ("classes.txt", "obj.names")
_OTHER_TEXT_FILES = (*NAME_FILES, STUFF_FILE, "labels.txt", "train.txt", "val.txt", "test.txt")
_NAMES_KEY = re.compile(r"""(^|[{,\r])\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_LABEL_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+\d.eE]+){4}")
_MAX_SAMPLED_FILES = 100


def find_config(directories: Iterable[Path]) -> list[Path]:
    """Return the dataset YAML files of the first directory that has any."""
    for directory in directories:
        files = islice(directory.glob("[!.]*.y*ml", case_sensitive=False), _MAX_SAMPLED_FILES)
        if configs := sorted(x for x in files if _NAMES_KEY.search(read_head(x, 2**20))):
            return [x for x in configs if x.stem.lower() == "data"] or configs
    return []


def read_config(path: Path) -> dict[str, Any]:
    """`BaseLoader` runs no code, and keeps names such as `no` and `007` as text."""
    with translate_content_errors(path, "a YOLO dataset's YAML"):
        try:
            config = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        return {key: x for key, x in config.items() if x not in ("", "null", "~", "None", [])}


def replace_images_directory[T: PurePath](directory: T) -> T:
    """Apply Ultralytics' rule: the last `images` in a path becomes `labels`."""
    parts = list(directory.parts)
    if indices := [i for i, part in enumerate(parts) if part.lower() == "images"]:
        parts[indices[-1]] = "labels"
    return directory.with_segments(*parts)


def _match_case(directory: Path) -> Path:
    """Return `directory` with `labels` spelled as it is on the disk."""
    for path in (directory, *directory.parents):
        if path.name == "labels" and not path.is_dir():
            spellings = (path.with_name(name) for name in ("Labels", "LABELS"))
            return next((x for x in spellings if x.is_dir()), path) / directory.relative_to(path)
    return directory


def is_auxiliary_file(name: str) -> bool:
    """Return whether a text file of this name is no label file, unless an image has its stem."""
    return name.lower() in _OTHER_TEXT_FILES or name.lower().startswith("readme")


def has_label_rows(directory: Path, pattern: str) -> bool:
    """Return whether one of the first files that match the glob `pattern` has a YOLO row."""
    files = islice(directory.glob(pattern, case_sensitive=False), _MAX_SAMPLED_FILES)
    return any(_LABEL_ROW.match(read_head(file)) for file in files)


def list_label_files(image_directory: Path) -> dict[str, Path]:
    """Return the label files for the images in one directory, by normalized stem."""
    mirrored = replace_images_directory(image_directory)
    candidates = [mirrored, image_directory, image_directory / "labels"]
    if mirrored == image_directory and not is_split_name(image_directory.name):
        candidates.append(image_directory.parent / "labels")
    for directory in map(_match_case, candidates):
        names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
        names = [x for x in names if x.lower().endswith(".txt") and not x.startswith(".")]
        if (names and directory != image_directory) or not all(map(is_auxiliary_file, names)):
            return {fold_name(name[:-4]): directory / name for name in names}
    return {}


def list_directory_images(directory: Path) -> tuple[Path, list[Path]]:
    """Return the directory that names are relative to, and its images."""
    root = next(directory.glob("images/", case_sensitive=False), directory)
    root = directory if directory.name.lower() == "images" else root
    images = list_dataset_images(root)
    # Below a Roboflow export, plots and predictions may lie beside the splits.
    nested = [x for x in images if "images" in x.parts[len(root.parts) :]]
    return root, nested if nested and root.name.lower() != "images" else images


def list_undeclared_images(directory: Path) -> tuple[Path, list[Path]]:
    root, images = list_directory_images(directory)
    return root, select_training_files(root, images)


def _resolve_path(base: Path, written: str) -> Path:
    """Return the path that `written` means for a dataset that is now in the directory `base`.

    Exports have prefixes that do not exist: Roboflow's `../`, CVAT's `data/`, or the location on
    another machine. Those are removed, but never a split's name.
    """
    path = PurePosixPath(written.replace("\\", "/"))
    literal, parts = to_absolute_path(base / path), path.parts
    if literal.exists() and literal.is_relative_to(base):
        return literal
    first = max((i + 1 for i, part in enumerate(parts) if part in ("/", "..")), default=0)
    last = len(parts) - (2 if any(map(is_split_name, parts[-2:-1])) else 1)
    candidates = (base.joinpath(*parts[i:]) for i in range(first, last + 1))
    local = next((x for x in candidates if x.exists()), literal)
    if literal.exists() and not literal.samefile(local):
        raise InputError(
            f"{written!r} may mean {literal} or {local}. Give the directory of the split instead."
        )
    return local


def list_entry_images(entry: Path, *bases: Path) -> tuple[Path | None, list[Path]]:
    """List a directory, a `.txt` file of paths relative to one of `bases`, or one image."""
    if entry.is_dir():
        return list_directory_images(entry)
    if entry.suffix.lower() != ".txt":
        return None, [entry]

    @cache
    def resolve_directory(written: str) -> Path:
        directories = [_resolve_path(base, written) for base in (entry.parent, *bases)]
        return next((x for x in directories if x.is_dir()), directories[0])

    with translate_content_errors(entry, "a list of images"):
        lines = (PurePosixPath(x.replace("\\", "/")) for x in read_lines(entry) if x)
        return None, [resolve_directory(str(line.parent)) / line.name for line in lines]


def _iterate_splits(path: Path, config: dict[str, Any]) -> Iterator[tuple[str, list[Path]]]:
    prefix = config.get("path", ".")
    for key, value in config.items():
        # CVAT names its subsets freely, and lists each in a file.
        if is_split_name(key) or (isinstance(value, str) and value.endswith(f"{key}.txt")):
            entries = [
                x.replace("\\", "/") for x in (value if isinstance(value, list) else [value])
            ]
            entries = [x if x[1:3] == ":/" else str(PurePosixPath(prefix, x)) for x in entries]
            yield key, list(map(partial(_resolve_path, path.parent), entries))


def list_declared_images(path: Path, config: dict[str, Any]) -> tuple[Path | None, list[Path]]:
    """Return the training images of the YAML file `path`, and their common directory, if any."""
    with translate_content_errors(path, "a YOLO dataset's YAML"):
        splits = dict(_iterate_splits(path, config))
    if not splits:
        return list_undeclared_images(path.parent)
    # `val` is mandatory for Ultralytics, so a dataset without one repeats `train`.
    training = splits.get("train")
    splits = {k: x for k, x in splits.items() if k == "train" or x != training}
    paths = {name: format_truncated_list(entries) for name, entries in splits.items()}
    selected = select_training_splits(path, paths)
    entries = [entry for name in selected for entry in splits.pop(name)]
    if missing := [entry for entry in entries if not entry.exists()]:
        raise InputError(f"{path} lists {missing[0]}, which does not exist. Correct the path.")
    listings = [list_entry_images(entry, path.parent) for entry in entries]
    images = list(dict.fromkeys(image for _, listed in listings for image in listed))
    held_out = _list_existing_images([x for others in splits.values() for x in others], path.parent)
    root = listings[0][0] if len(listings) == 1 else None
    return root, [image for image in images if image not in held_out] or images


def _list_existing_images(entries: Sequence[Path], base: Path) -> set[Path]:
    return {x for entry in entries if entry.exists() for x in list_entry_images(entry, base)[1]}

"""Finding the images and the splits of a labeling tool's export."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path

from udaplugins.data.formats.file_resolution import fold_name
from udaplugins.data.images import list_images
from udaplugins.utils import JOURNAL_NAME, InputError, format_truncated_list

logger = logging.getLogger(__name__)

_SPLIT_NAME = re.compile(r"(train(ing)?|(mini)?val|valid(ation)?|test(ing)?)[\d_-]*", re.IGNORECASE)
_MAX_NAME_DEPTH = 4


def to_absolute_path(path: Path) -> Path:
    """Remove `..`, but keep symbolic links: labels are beside the link, not beside its target."""
    return Path(os.path.normpath(path.absolute()))


def list_dataset_images(directory: Path) -> list[Path]:
    """List the images at any depth, without the output directories of earlier commands."""

    @cache
    def is_output(path: Path) -> bool:
        return path != directory and ((path / JOURNAL_NAME).exists() or is_output(path.parent))

    return [image for image in list_images(directory) if not is_output(image.parent)]


def is_split_name(name: str) -> bool:
    return bool(_SPLIT_NAME.fullmatch(name))


def select_training_splits(origin: Path, splits: Mapping[str, object]) -> list[str]:
    """Return the names to read, so that held-out images are never mixed with training images.

    `splits` maps each split's name to the path that selects it alone.
    """
    held_out = [x for x in splits if is_split_name(x) and not x.lower().startswith("train")]
    if len(splits) == 1 or not held_out:
        return list(splits)
    paths = format_truncated_list([splits[name] for name in held_out])
    if not (selected := [name for name in splits if name not in held_out]):
        raise InputError(f"{origin} has no training split. Give the path of one split: {paths}.")
    logger.warning("%s: only the training split is read. Give others by path: %s.", origin, paths)
    return selected


def select_training_files(directory: Path, files: Iterable[Path]) -> list[Path]:
    """Omit the `files` in held-out subdirectories of `directory`, such as `val/`."""
    splits, split_by_parent, files = {}, {}, list(files)
    for parent in dict.fromkeys(file.parent for file in files):
        parts = parent.relative_to(directory).parts
        depth = next((i for i, part in enumerate(parts, 1) if is_split_name(part)), 0)
        split_by_parent[parent] = name = parts[depth - 1] if depth else ""
        splits[name] = directory.joinpath(*parts[:depth])
    selected = select_training_splits(directory, splits)
    return [file for file in files if split_by_parent[file.parent] in selected]


class ImageIndex:
    """Finds the images below `directory` by the end of their path, with or without the suffix."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @cached_property
    def _images(self) -> dict[str, Path | None]:
        images: dict[str, Path | None] = {}
        # A directory of label files may have the images in a sibling.
        directories = [self._directory, *(x / "images" for x in self._directory.parents[:2])]
        for image in next(filter(None, map(list_dataset_images, directories)), []):
            parts = image.parts[-_MAX_NAME_DEPTH:]
            for start in range(len(parts)):
                name = "/".join(parts[start:])
                for key in map(fold_name, (name, name.removesuffix(image.suffix))):
                    images[key] = image if images.get(key, image) == image else None
        return images

    def find_image(self, name: str) -> Path | None:
        """Return None unless exactly one image matches."""
        return self._images.get(fold_name(name))

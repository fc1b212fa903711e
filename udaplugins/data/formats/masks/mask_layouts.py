"""Finding the directories of a dataset's images and masks, without listing all of their files."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from udaplugins.data.formats.masks.mask_pairing import has_suffixed_mask, is_image_name
from udaplugins.utils import InputError, format_truncated_list

IMAGE_DIRECTORIES = ("images", "image", "imgs", "img", "img_dir", "jpegimages", "pngimages")
MASK_DIRECTORIES = (
    *("labels", "label", "masks", "mask", "annotations", "annotation", "ann_dir"),
    *("gt", "gts", "ground_truth", "groundtruth", "segmentations", "pedmasks"),
)
INSTANCE_DIRECTORIES = ("instances", "instance")
SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing")
_MAX_VISITED_DIRECTORIES = 200


class MaskLayout(NamedTuple):
    """`root` has the class list. If `masks` is `images`, a name suffix marks the masks."""

    root: Path
    images: Path
    masks: list[Path]  # More than one is ambiguous.
    instances: list[Path]


def find_entries(directory: Path, names: Collection[str]) -> list[Path]:
    """Return the entries of `directory` that have one of the lower-case `names`, in any case."""
    with suppress(OSError), os.scandir(directory) as entries:
        return sorted(Path(entry) for entry in entries if entry.name.lower() in names)
    return []


def find_directories(directory: Path, names: Collection[str]) -> list[Path]:
    return [path for path in find_entries(directory, names) if path.is_dir()]


def _iter_file_names(directory: Path) -> Iterator[list[str]]:
    """Yield the visible files of each of the first directories at or below `directory`."""
    for _, names, files in islice(os.walk(directory, followlinks=True), _MAX_VISITED_DIRECTORIES):
        names[:] = sorted(name for name in names if name[0] not in "._")
        yield [name for name in files if name[0] != "."]


def _has_images(directory: Path) -> bool:
    return any(any(map(is_image_name, names)) for names in _iter_file_names(directory))


def find_layout(path: Path) -> MaskLayout | None:
    """Return the layout of a dataset's directory, or of a split's, such as `img_dir/val`."""
    parent = path.absolute().parent
    if layout := _find_directory_layout(path):
        return layout
    if parent.name.lower() in IMAGE_DIRECTORIES and (
        layout := _find_directory_layout(parent.parent, path.absolute().name)
    ):
        return layout._replace(images=path)
    names = next((x for x in _iter_file_names(path) if any(map(is_image_name, x))), [])
    return MaskLayout(path, path, [path], []) if has_suffixed_mask(names) else None


def _find_directory_layout(root: Path, split: str = "") -> MaskLayout | None:
    masks, instances = (
        [x / split for x in find_directories(root, names) if _has_images(x / split)]
        for names in (MASK_DIRECTORIES, INSTANCE_DIRECTORIES)
    )
    if not masks and not instances:
        return None
    if root / "labels" / split in masks and (root / "classes.json").is_file():
        masks = [root / "labels" / split]  # The others may be previews.
    if images := find_directories(root, IMAGE_DIRECTORIES):
        image_directory = root / "images" if root / "images" in images else images[0]
    else:
        # Cellpose writes masks/ into the directory of the images. Scoring needs no images.
        has_images = any(map(is_image_name, next(_iter_file_names(root))))
        image_directory = root if has_images else root / "images"
    return MaskLayout(root, image_directory, masks or instances, instances if masks else [])


def get_single_directory(directories: list[Path]) -> Path:
    if len(directories) > 1:
        names = format_truncated_list(directories)
        raise InputError(f"{names} all hold masks of the same images. Keep one of them there.")
    return directories[0]


def check_single_split(path: Path, splits: Collection[Path]) -> None:
    """Refuse to mix training and test images."""
    if len(splits) > 1:
        names = format_truncated_list(splits)
        raise InputError(f"{path} has {len(splits)} splits. Give the path of one: {names}.")

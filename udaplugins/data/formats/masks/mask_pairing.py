"""Pairing each image with the mask that has its relative path and stem."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path

from udaplugins.data.dataset import Record
from udaplugins.data.images import IMAGE_SUFFIXES, find_photos, list_images
from udaplugins.utils import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_MAX_PROBED_MASKS = 50
_MASK_SUFFIX = re.compile(r"[-_. ](cp_masks|masks?|labels?|gt|seg|segmentation)$")
_IMAGE_SUFFIX = re.compile(r"[-_](img|image|sat)$")
# Cellpose writes these beside its images and masks.
_DERIVED_STEM = re.compile(r"_(flows(_\d)?|cp_output|cellprob|outlines|dp)(_cp_masks|_masks)?$")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0]


def _normalize_path(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _get_key(name: str) -> str:
    return _normalize_path(_get_stem(name))


def list_image_names(directory: Path) -> list[str]:
    """Return relative POSIX paths. `Path.relative_to` takes seconds for 100,000 files."""
    start = len(str(directory / "x")) - 1
    return [str(path)[start:].replace(os.sep, "/") for path in list_images(directory)]


class ImageIndex:
    """Finds the images that a stem refers to. The closest spelling wins."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_key: dict[str, list[str]] = defaultdict(list)
        self._by_alias: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_stem[_get_stem(name)].append(name)
            self._by_key[key := _get_key(name)].append(name)
            self._by_alias[_normalize_path(name)].append(name)
            if suffix := _IMAGE_SUFFIX.search(key):
                self._by_alias[key[: suffix.start()]].append(name)

    def find_by_stem(self, stem: str) -> list[str]:
        key = _normalize_path(stem)
        return self._by_stem.get(stem) or self._by_key.get(key) or self._by_alias.get(key, [])

    def find_by_suffixed_mask(self, mask: str) -> list[str]:
        stem = _get_stem(mask)
        suffix = _MASK_SUFFIX.search(stem[-16:].lower())
        return self.find_by_stem(stem[: -len(suffix[0])]) if suffix else []


def has_suffixed_mask(names: Collection[str]) -> bool:
    """Return whether the files of a directory include an image and its mask."""
    suffixes = (_MASK_SUFFIX.search(_get_key(x)) for x in names if is_image_name(x))
    stems = tuple(x.string[: x.start()] for x in islice(filter(None, suffixes), _MAX_PROBED_MASKS))
    images = [x for x in names if _normalize_path(x).startswith(stems) and is_image_name(x)]
    has_pair = any(map(ImageIndex(images).find_by_suffixed_mask, images))
    return has_pair or any(name.endswith("_seg.npy") for name in names)


def match_masks(images: Sequence[str], directory: Path) -> tuple[dict[str, str], list[str]]:
    """Return the path of the mask in `directory` by image name, and the masks without an image."""
    return _match_names(images, list_image_names(directory), directory, needs_suffix=False)


def _match_names(
    images: Sequence[str], masks: Sequence[str], directory: Path, needs_suffix: bool
) -> tuple[dict[str, str], list[str]]:
    index, unpaired_masks = ImageIndex(images), []
    mask_by_image: dict[str, str] = {}
    for mask in masks:
        matches = [] if needs_suffix else index.find_by_stem(_get_stem(mask))
        matches = matches or index.find_by_suffixed_mask(mask)
        path = os.path.join(directory, mask)  # noqa: PTH118
        if not matches:
            unpaired_masks.append(mask)
        elif len(matches) > 1:
            raise InputError(
                f"{path} may be the mask of {' or of '.join(matches)}. Rename one image."
            )
        elif (other := mask_by_image.setdefault(matches[0], path)) != path:
            raise InputError(f"{matches[0]} has two masks, {other} and {path}. Remove one.")
    return mask_by_image, unpaired_masks


def pair_files(image_directory: Path, mask_directory: Path) -> list[Record]:
    """Return a record for each image. That of an image without a mask names a missing file."""
    images = list_image_names(image_directory)
    if mask_directory == image_directory:
        images, masks = _separate_masks(images)
        mask_by_image, unpaired_masks = _match_names(images, masks, mask_directory, True)
    else:
        if mask_directory.parent == image_directory:
            images = [name for name in images if "/" not in name]
        # Scoring needs no images, so the masks can stand in for their names.
        images = images or [_to_image_name(name) for name in list_image_names(mask_directory)]
        mask_by_image, unpaired_masks = match_masks(images, mask_directory)
    if not mask_by_image:
        raise InputError(
            f"No file in {mask_directory} is named after an image in {image_directory}. Name the "
            "mask of a.jpg a.png or a_mask.png. Cellpose's _seg.npy files are pickles, which are "
            "never loaded: save their masks as PNG or TIFF."
        )
    if unpaired_masks := [x for x in unpaired_masks if not _DERIVED_STEM.search(_get_key(x))]:
        names = format_truncated_list(unpaired_masks, 3)
        logger.warning("%s: skipping the masks without an image: %s", mask_directory, names)
    unlabeled = {
        x for x in images if x not in mask_by_image and not _DERIVED_STEM.search(_get_key(x))
    }
    if unlabeled and mask_directory.is_relative_to(image_directory):  # Previews need no mask.
        unlabeled &= set(find_photos(image_directory, is_labeled=True)[0])
    suffix = "_mask.png" if mask_directory == image_directory else ".png"
    return [
        create_record(image_directory, name, mask_by_image, mask_directory, suffix)
        for name in images
        if name in mask_by_image or name in unlabeled
    ]


def _to_image_name(mask: str) -> str:
    return _MASK_SUFFIX.sub("", _get_stem(mask)) + ".png"


def _separate_masks(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return images and masks. `face_mask.jpg` is an image if there is `face_mask_mask.png`."""
    suffixed = [name for name in names if _MASK_SUFFIX.search(_get_key(name))]
    index = ImageIndex(suffixed)
    masks = set(suffixed).difference(*map(index.find_by_suffixed_mask, suffixed))
    return [name for name in names if name not in masks], [x for x in suffixed if x in masks]


def create_record(
    image_directory: Path,
    name: str,
    mask_by_image: dict[str, str],
    mask_directory: Path,
    suffix: str = ".png",
) -> Record:
    mask = mask_by_image.get(name) or str(mask_directory / (_get_stem(name) + suffix))
    image = os.path.join(image_directory, name)  # noqa: PTH118
    return {"file_name": image, "name": name, "label_file_name": mask}


def add_instance_files(records: Sequence[Record], directory: Path) -> None:
    """Add each record's `instance_file_name`, and a version that invalidates cached statistics."""
    paths, _ = match_masks([record["name"] for record in records], directory)
    labeled_records = [
        x for x in records if x["name"] in paths or Path(x["label_file_name"]).exists()
    ]
    for record in labeled_records:
        if (path := paths.get(record["name"])) is None or not Path(path).is_file():
            raise InputError(f"{directory} lacks the instances of {record['name']}. Restore them.")
        record.update(instance_file_name=path, instance_file_version=Path(path).stat().st_ctime_ns)

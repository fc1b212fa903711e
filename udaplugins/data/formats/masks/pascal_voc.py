"""Pascal VOC's segmentation layout, as the challenge, CVAT and LabelMe write it."""

import logging
from pathlib import Path

from udaplugins.data.dataset import LabeledDataset
from udaplugins.data.formats.label_format import LABEL_FORMAT_REGISTRY, LabelFormat
from udaplugins.data.formats.masks.class_lists import (
    ClassEntry,
    ClassList,
    find_class_list,
    read_class_list,
)
from udaplugins.data.formats.masks.class_masks import open_class_masks
from udaplugins.data.formats.masks.mask_layouts import check_single_split, find_directories
from udaplugins.data.formats.masks.mask_pairing import (
    ImageIndex,
    create_record,
    list_image_names,
    match_masks,
)
from udaplugins.data.formats.text_files import read_lines
from udaplugins.utils import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_CLASS_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)


@LABEL_FORMAT_REGISTRY.register()
class PascalVocFormat(LabelFormat):
    """The path is the directory of `SegmentationClass/`, or a split's list in `ImageSets/`."""

    name = "voc"

    def matches(self, path: Path) -> bool:
        is_split = path.suffix.lower() == ".txt"
        return (is_split or path.is_dir()) and bool(_find_directory(_get_root(path), "Class"))

    def read(self, path: Path) -> LabeledDataset:
        root = _get_root(path)
        if (mask_directory := _find_directory(root, "Class")) is None:
            raise InputError(f"{root / 'SegmentationClass'} is missing. Export the masks there.")
        image_directory = (find_directories(root, ["jpegimages"]) or [root / "JPEGImages"])[0]
        # CVAT exports no images by default, and scoring needs none.
        images = list_image_names(image_directory) or list_image_names(mask_directory)
        masks, unpaired_masks = match_masks(images, mask_directory)
        pattern = "ImageSets/Segmentation/[!.]*.txt"
        splits = [path] if path.is_file() else sorted(root.glob(pattern, case_sensitive=False))
        check_single_split(path, splits)
        index = find_class_list(root)
        # CVAT's splits also list the images that nobody has labeled, and these have no mask.
        is_cvat = index is not None and index.name == "labelmap.txt"
        if splits:
            names, skipped = _read_split(splits[0], images, image_directory, is_cvat)
        else:
            names, skipped = images, unpaired_masks
        if is_cvat or not splits:
            skipped += [name for name in names if name not in masks]
            names = [name for name in names if name in masks]
        if skipped:
            listed = format_truncated_list(skipped, 3)
            logger.warning("%s: skipping files without an image or a mask: %s", path, listed)
        records = [create_record(image_directory, x, masks, mask_directory) for x in names]
        class_list = read_class_list(index) if index else _create_standard_class_list(root)
        if not any(entry.is_thing for entry in class_list.entries):
            class_list = class_list.with_foreground_things()
        instances = _find_directory(root, "Object")
        return open_class_masks(str(path), records, class_list, instances, allow_stuff_ids=True)


def _get_root(path: Path) -> Path:
    parents = path.absolute().parents if path.is_file() else ()
    return next((x.parent for x in parents[:2] if x.name.lower() == "imagesets"), path)


def _find_directory(root: Path, kind: str) -> Path | None:
    """Older LabelMe scripts wrote NumPy files to SegmentationClass/, and PNGs beside it."""
    name = f"segmentation{kind.lower()}"
    directories = find_directories(root, [name, f"{name}png"])
    return next((x for x in reversed(directories) if any(x.glob("[!.]*"))), None)


def _read_split(
    path: Path, images: list[str], image_directory: Path, allow_missing: bool
) -> tuple[list[str], list[str]]:
    """Return the image name for each line, which is a stem, and the lines without an image."""
    index, stems = ImageIndex(images), filter(None, read_lines(path))
    matches = {stem: index.find_by_stem(stem.replace("\\", "/")) for stem in stems}
    for stem, names in matches.items():
        if len(names) > 1 or not (names or allow_missing):
            raise InputError(
                f"{path}: {stem!r} names {len(names)} images in {image_directory}. Make it name "
                "one, or remove the line."
            )
    found = dict.fromkeys(names[0] for names in matches.values() if names)
    return list(found), [stem for stem, names in matches.items() if not names]


def _create_standard_class_list(root: Path) -> ClassList:
    entries = [ClassEntry(i, name, _compute_color(i)) for i, name in enumerate(_CLASS_NAMES)]
    return ClassList(f"Pascal VOC's class list (the default without {root}/labelmap.txt)", entries)


def _compute_color(value: int) -> tuple[int, ...]:
    """VOC's palette deals the bits of `value` to red, green and blue, highest bit first."""
    return tuple(sum((value >> 3 * i + c & 1) << 7 - i for i in range(3)) for c in range(3))

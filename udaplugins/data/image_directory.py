"""Opening a directory or an index file for its images alone, whether or not it has labels."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from udaplugins.data.dataset import Dataset, Record, make_record
from udaplugins.data.formats.coco import coco_json
from udaplugins.data.formats.label_format import has_labels, open_labeled_path
from udaplugins.data.formats.vector import yolo_layout
from udaplugins.data.formats.vector.file_lookup import to_absolute_path
from udaplugins.data.images import DERIVED, VIDEOS, describe_skipped, find_photos
from udaplugins.utils import InputError

logger = logging.getLogger(__name__)


@contextmanager
def _silence_label_warnings() -> Iterator[None]:
    """They would say that unlabeled images are left out, which is false here."""
    formats_logger = logging.getLogger("udaplugins.data.formats")
    previous_level = formats_logger.level
    formats_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        formats_logger.setLevel(previous_level)


def open_image_index(index: Path, format_name: str = "") -> Dataset:
    """List the images that an index file names."""
    if index.suffix.lower() == ".json" and format_name in ("", "coco-panoptic", "coco-instances"):
        return Dataset(str(index), coco_json.read_image_records(index))
    with _silence_label_warnings():
        if index.suffix.lower() in yolo_layout.CONFIG_SUFFIXES:  # It needs no label files.
            config = yolo_layout.read_config(index)
            root, images = yolo_layout.list_declared_images(to_absolute_path(index), config)
            root = root or Path(os.path.commonpath([x.parent for x in images] or [index]))
            return Dataset(str(index), [make_record(image, root) for image in images])
        records = open_labeled_path(index, format_name).records
    return Dataset(str(index), [{"file_name": x["file_name"], "name": x["name"]} for x in records])


def open_image_directory(
    directory: Path, format_name: str = "", include_videos: bool = False
) -> Dataset:
    """List the photos at any depth, labeled or not. A labeled one is named as in its dataset."""
    is_labeled, labeled_records = False, list[Record]()
    # Labels only supply names here, so an error in them is not an error of the images.
    with suppress(InputError, OSError), _silence_label_warnings(), os.scandir(directory) as entries:
        is_flat = not any(entry.is_dir() for entry in entries)  # Then names are file names.
        if is_labeled := not is_flat and (bool(format_name) or has_labels(directory)):
            labeled_records += open_labeled_path(directory, format_name).records
    paths, skipped = find_photos(directory, is_labeled)
    names = _name_photos(directory, paths, skipped[DERIVED], labeled_records)
    skipped[DERIVED] = [x for x in sorted({*skipped[DERIVED], *paths}) if x not in names]
    if include_videos:
        names = {**names, **{path: path for path in skipped.pop(VIDEOS)}}
    skipped = {reason: x for reason, x in skipped.items() if x}
    if skipped:
        logger.warning("Skipped in %s: %s.", directory, describe_skipped(skipped))
    prefix = "" if directory == Path() else os.path.join(directory, "")  # noqa: PTH118
    records = [{"file_name": prefix + path, "name": name} for path, name in names.items()]
    return Dataset(str(directory), records, skipped=skipped)


def _name_photos(
    directory: Path, paths: list[str], derived: Sequence[str], labeled_records: Sequence[Record]
) -> Mapping[str, str]:
    """Return each photo's name, by its path relative to `directory`.

    The labeled dataset overrules the division into `paths` and `derived` for the files it lists.
    """
    if not labeled_records:
        return {path: path for path in paths}
    resolve_directory = cache(os.path.realpath)

    def resolve_file(path: str) -> tuple[str, str]:
        parent, _, name = path.rpartition("/")
        return resolve_directory(parent), name

    known_names = {resolve_file(x["file_name"]): x["name"] for x in labeled_records}
    label_files = {resolve_file(str(x["label_file_name"])) for x in labeled_records}
    names, prefixes, root = {}, set(), str(directory)
    for path in (*paths, *derived):
        if name := known_names.get(resolve_file(f"{root}/{path}")):
            names[path] = name
            prefixes.add(path.removesuffix(name))
    # An unlabeled photo is named as the labeled ones beside it, unless that name is taken.
    prefix, used_names = min(prefixes, default=""), set(names.values())
    for path in paths:
        if path not in names and resolve_file(f"{root}/{path}") not in label_files:
            name = path.removeprefix(prefix)
            while name in used_names:
                name = f"_/{name}"
            used_names.add(names.setdefault(path, name))
    return {path: names[path] for path in (*paths, *derived) if path in names}

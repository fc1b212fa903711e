"""The interface and the registry of label formats."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from detectron2.utils.registry import Registry

from udaplugins.data.dataset import LabeledDataset
from udaplugins.data.formats.coco.coco_detection import find_json_files, list_json_files
from udaplugins.data.formats.label_writer import LabelWriter
from udaplugins.structures import ClassTable
from udaplugins.utils import InputError, format_truncated_list, pause_garbage_collection

_MAX_SPLITS = 100
LABEL_FORMAT_REGISTRY = Registry("LABEL_FORMAT")
LABEL_FORMAT_REGISTRY.__doc__ = "Subclasses of `LabelFormat`, built without arguments."


class LabelFormat(ABC):
    """One way to store a labeled dataset in a directory or an index file."""

    name: ClassVar[str]  # As users write it, such as "coco-panoptic"

    @abstractmethod
    def matches(self, path: Path) -> bool:
        """Return whether `path` is in this format, even if it is invalid. No other may match."""

    @abstractmethod
    def read(self, path: Path) -> LabeledDataset:
        """List the dataset's records and classes. Images and labels are decoded on demand."""

    def create_writer(self, directory: Path, classes: ClassTable) -> LabelWriter:
        raise InputError(f"The format {self.name} can be read, but not written.")


def get_label_formats() -> dict[str, LabelFormat]:
    return {format_class.name: format_class() for _, format_class in LABEL_FORMAT_REGISTRY}


def has_labels(path: Path) -> bool:
    return any(label_format.matches(path) for label_format in get_label_formats().values())


def split_format_name(name: str) -> tuple[str, str]:
    """Split `yolo:data` into a format's name and a path. Without that prefix, the name is ""."""
    prefix, _, path = name.partition(":")
    has_prefix = path and prefix in get_label_formats() and not Path(name).exists()
    return (prefix, path) if has_prefix else ("", name)


@pause_garbage_collection()
def open_labeled_path(path: Path, format_name: str = "") -> LabeledDataset:
    """Read `path` in the named format, or else in the one that matches it."""
    if format_name:
        return get_label_formats()[format_name].read(path)
    matches = [x for x in get_label_formats().values() if x.matches(path)]
    if len(matches) > 1:
        names = " and ".join(label_format.name for label_format in matches)
        raise InputError(
            f"{path} matches the formats {names}. Name the one to read, as in "
            f"{matches[0].name}:{path}."
        )
    if matches:
        return matches[0].read(path)
    raise _create_unknown_format_error(path)


def _create_unknown_format_error(path: Path) -> InputError:
    splits = sorted(path.glob("[!.]*/"))[:_MAX_SPLITS]
    if indices := [index for split in splits for index in find_json_files(split)]:
        return create_ambiguous_index_error(path, indices)
    cause = f"{path / 'panoptic.json'} is missing"
    if json_files := [path] if path.suffix.lower() == ".json" else list_json_files(path):
        cause = f"{format_truncated_list(json_files)} is not COCO JSON"
    return InputError(
        f"{path} has no labels in a known format: {cause}, and no other format matches. Lay it "
        f"out as one of {', '.join(get_label_formats())}, which datasets/README.md describes."
    )


def create_ambiguous_index_error(path: Path, json_files: Sequence[Path]) -> InputError:
    names = format_truncated_list(json_files)
    return InputError(f"{path} has {len(json_files)} JSON files. Give the path of one: {names}.")

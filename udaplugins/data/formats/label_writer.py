"""The interface of label writers, and the names of the files that they write for an image."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, NamedTuple

from udaplugins.structures import ClassTable, Label


class ImageName(NamedTuple):
    """Relative POSIX paths that cannot escape an output directory."""

    name: str  # With the image's suffix
    stem: str  # Without it, and unique in any letter case

    @property
    def unique_name(self) -> str:
        """The image's name for a format that pairs images and labels by their stems."""
        return self.stem + PurePosixPath(self.name).suffix


def to_safe_path(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


class ImageNamer:
    """Gives each image a stem of its own: `a.png` after `a.jpg` gets `a_`."""

    def __init__(self, used_stems: Iterable[str] = ()) -> None:
        self._used_stems = {stem.casefold() for stem in used_stems}

    def assign_name(self, name: str) -> ImageName:
        path = PurePosixPath(to_safe_path(name))
        stem = str(path.with_suffix(""))
        while stem.casefold() in self._used_stems:
            stem += "_"
        self._used_stems.add(stem.casefold())
        return ImageName(str(path), stem)


class LabelWriter(ABC):
    """Writes labels into `directory`, atomically. The caller copies the images.

    The index is built from entries alone, so that several processes or runs can share a dataset.

    Attributes:
        index_files: the files that `write_index` writes, relative to `directory`.
        changed_pixels: counts of the pixels that the format cannot hold, by reason.
    """

    index_files: ClassVar[Sequence[str]] = ()

    def __init__(self, directory: Path, classes: ClassTable) -> None:
        self.directory, self.classes = directory, classes
        self.changed_pixels: Counter[str] = Counter()

    def get_image_file(self, image: ImageName) -> str | None:
        """Return where the format expects the image, relative to `directory`."""
        return f"images/{image.name}"

    def list_label_files(self, image: ImageName) -> list[str]:
        """Return the files that `write_label` writes, relative to `directory`."""
        return []

    @abstractmethod
    def write_label(self, image: ImageName, label: Label) -> Any:
        """Write the image's own files. Return its entry for the index, as a JSON value."""

    @abstractmethod
    def write_index(self, entries: Sequence[Any]) -> None:
        """Write the files that describe the whole dataset."""

    def write_dataset(self, labels: Iterable[tuple[str, Label]]) -> None:
        """Write the label of each image name, and the index."""
        namer = ImageNamer()
        self.write_index([self.write_label(namer.assign_name(name), x) for name, x in labels])

"""Adding images with their labels to a directory, in several formats, without losing any file."""

import hashlib
import logging
import os
import shutil
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from udaplugins.data.formats.label_format import get_label_formats, has_labels
from udaplugins.data.formats.label_writer import ImageName, ImageNamer, LabelWriter, to_safe_path
from udaplugins.data.images import write_image
from udaplugins.data.journal import Journal, compute_short_digest
from udaplugins.structures import ClassTable, Label
from udaplugins.utils import (
    InputError,
    check_choice,
    format_truncated_list,
    is_out_of_memory_error,
    write_atomically,
)

logger = logging.getLogger(__name__)

_LOCK_NAME = ".udaplugins.lock"


@dataclass(frozen=True)
class SourceFile:
    """An input image or video. It is recognized again by its location or by its content."""

    path: Path
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)  # That its label has

    @cached_property
    def location(self) -> str:
        return hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:16]

    @cached_property
    def digest(self) -> str:
        return compute_short_digest(self.path)


@dataclass
class WriteSummary:
    written_count: int = 0
    earlier_count: int = 0  # Images that an earlier run finished
    pixel_count: int = 0
    failures: list[str] = field(default_factory=list)  # Names
    changes: list[str] = field(default_factory=list)  # What each format could not hold

    @contextmanager
    def record_failure(self, name: str, memory_hint: str = "Split the image.") -> Iterator[None]:
        """Report an error that concerns one image, and continue."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory_error(error) and not isinstance(error, InputError):
                tqdm.write(f"Out of memory on {name}. {memory_hint}", sys.stderr)
            elif isinstance(error, InputError):
                tqdm.write(str(error) if name in str(error) else f"{name}: {error}", sys.stderr)
            else:
                raise
            self.failures.append(name)


def create_writers(
    directory: Path, classes: ClassTable, format_names: Sequence[str]
) -> dict[str, LabelWriter]:
    formats = get_label_formats()
    for name in format_names:
        check_choice("--format", name, formats)
    return {name: formats[name].create_writer(directory, classes) for name in format_names}


@contextmanager
def open_dataset_writer(
    directory: Path,
    writers: Mapping[str, LabelWriter],
    origin: Mapping[str, str],
    sources: Collection[SourceFile],
    overwrite: bool = False,
) -> Iterator[DatasetWriter]:
    """Lock `directory` and check that it can be added to. Write the indices on any exit.

    Args:
        origin: digests of what the labels follow from, by description, such as "model".
        overwrite: delete earlier results first, except files among `sources`.
    """
    if not Journal(directory).header and directory.is_dir() and has_labels(directory):
        raise InputError(
            f"{directory} holds labels that udaplugins did not write. Choose another --output."
        )
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / _LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.warning("Waiting for another command that writes to %s.", directory)
        lock.acquire()
    try:
        journal = Journal(directory)
        if overwrite:
            journal.delete_files({source.path.resolve() for source in sources})
        writer = DatasetWriter(directory, writers, journal, origin)
        try:
            yield writer
        finally:
            writer.write_indices()
        writer.summary.changes = writer.describe_changes()
    finally:
        lock.release()


class DatasetWriter:
    """`assign_name` each source, and `add_image` those that are not `is_finished`."""

    def __init__(
        self,
        directory: Path,
        writers: Mapping[str, LabelWriter],
        journal: Journal,
        origin: Mapping[str, str],
    ) -> None:
        self.directory, self.summary = directory, WriteSummary()
        self._writers, self._journal = writers, journal
        self._header = {"origin": dict(origin), "formats": sorted(writers)}
        self._index_files = [name for x in writers.values() for name in x.index_files]
        self._check_journal()
        self._check_unowned(self._index_files)
        rows = journal.rows.values()
        self._namer = ImageNamer(x for row in rows for x in (row["stem"], row["source"][1]))
        self._rows_by_location = {row["location"]: row for row in rows}
        self._rows_by_name = {row["source"][0]: row for row in rows}
        self._used_names = set(self._rows_by_name)

    def _check_journal(self) -> None:
        stored, hint = self._journal.header, "Choose another --output, or add --overwrite."
        if not self._journal.rows:
            return
        origin: Any = self._header["origin"]
        if changed := [key for key, x in origin.items() if stored["origin"].get(key) != x]:
            raise InputError(f"{self.directory} holds results of another {changed[0]}. {hint}")
        if stored["formats"] != self._header["formats"]:
            names = " ".join(x for x in stored["formats"] if x in get_label_formats())
            raise InputError(f"{self.directory} holds results of --format {names}. {hint}")
        if edited := self._journal.find_edited_indices():
            path = self.directory / edited[0]
            raise InputError(f"{path} was edited, and adding images would undo that. {hint}")

    def _check_unowned(self, names: Sequence[str]) -> None:
        if foreign := self._journal.find_foreign_files(names):
            raise InputError(
                f"{self.directory} has {format_truncated_list(foreign, 3)}, which udaplugins did "
                "not write there. Choose another --output."
            )

    def assign_name(self, name: str, source: SourceFile) -> ImageName:
        """Return the name that `source` has in the directory, or else a new one.

        If another file has `name`, the directories above `source` are put before it.
        """
        row, name = self._rows_by_location.get(source.location), to_safe_path(name)
        parents = [*source.path.resolve().parts[1 : -len(PurePosixPath(name).parts)]]
        while row is None and name in self._used_names:
            if name in self._rows_by_name and self._rows_by_name[name]["digest"] == source.digest:
                row = self._rows_by_name[name]  # It has moved.
            name = f"{parents.pop() if parents else '_'}/{name}"
        if row is not None:
            if row["digest"] == source.digest and row["settings"] == source.settings:
                return ImageName(*row["source"])
            difference = "settings" if row["digest"] == source.digest else "content"
            raise InputError(
                f"{self.directory} has a result for {source.path} with other {difference}. Give "
                "only new inputs, choose another --output, or add --overwrite."
            )
        self._used_names.add(name)
        return self._namer.assign_name(name)

    def _list_label_files(self, image: ImageName) -> list[str]:
        return [name for x in self._writers.values() for name in x.list_label_files(image)]

    def is_finished(self, image: ImageName, *other_files: str) -> bool:
        names = [*self._list_label_files(image), *other_files]
        return image.name in self._journal.rows and all(
            (self.directory / x).exists() for x in names
        )

    def claim_files(self, names: Sequence[str], kind: str = "files") -> None:
        """Record relative paths as ours, before they are written."""
        self._check_unowned(names)
        if not self._journal.rows and self._journal.header != self._header:
            self._journal.append_line(**self._header)
        if unowned := [name for name in names if name not in self._journal.owned_files]:
            self._journal.append_line(**{kind: unowned})

    def add_image(
        self,
        image: ImageName,
        label: Label,
        source: SourceFile,
        pixels: np.ndarray | None = None,
        source_name: ImageName | None = None,
    ) -> None:
        """Write `label` and a copy of `source`, or `pixels` in its place.

        `source_name` is what `assign_name` returned, if `image` is derived from it, as a frame is.
        """
        earlier_entries = self._journal.rows.get(image.name, {}).get("entries", {})
        self.claim_files(claimed_files := self._list_label_files(image))
        for name in {x.get_image_file(image) for x in self._writers.values()}:
            if name is not None:
                self._copy_image(name, source, pixels)
        entries = {}
        for key, writer in self._writers.items():
            # A file of a finished image may hold the user's corrections.
            paths = (self.directory / name for name in writer.list_label_files(image))
            is_kept = key in earlier_entries and all(path.exists() for path in paths)
            entries[key] = earlier_entries[key] if is_kept else writer.write_label(image, label)
        # A file's suffix can depend on the label, as that of 32-bit instance ids does.
        if other_files := sorted({*self._list_label_files(image)}.difference(claimed_files)):
            self._journal.append_line(files=other_files)
        identity = {"location": source.location, "digest": source.digest}
        self._journal.append_line(
            **image._asdict(),
            **identity,
            settings=source.settings,
            source=source_name or image,
            entries=entries,
        )
        self.summary.written_count += 1
        self.summary.pixel_count += label.segment_map.size

    def _copy_image(self, name: str, source: SourceFile, pixels: np.ndarray | None) -> None:
        path = self.directory / name
        if pixels is None and path.is_file() and compute_short_digest(path) == source.digest:
            return
        self.claim_files([name], "images")
        if pixels is not None:
            return write_image(path, pixels)
        with write_atomically(path, sync=False) as temporary_path:
            shutil.copyfile(source.path, temporary_path)

    def write_indices(self) -> None:
        if not (rows := self._journal.rows.values()):
            return
        self.claim_files(self._index_files)
        self._journal.append_line(index_digests=dict.fromkeys(self._index_files))
        for key, writer in self._writers.items():
            writer.write_index([row["entries"][key] for row in rows])
        paths = {name: self.directory / name for name in self._index_files}
        digests = {
            name: compute_short_digest(path) for name, path in paths.items() if path.exists()
        }
        self._journal.append_line(index_digests=digests)

    def describe_changes(self) -> list[str]:
        """Return a sentence for each format that could not hold some of the labels' pixels."""

        def describe_counts(counts: Counter[str]) -> str:
            total = self.summary.pixel_count
            return "; ".join(
                f"{k}, {x:,} pixels ({x / total:.2%})" for k, x in counts.most_common()
            )

        changes = {key: +writer.changed_pixels for key, writer in self._writers.items()}
        return [f"The format {k} changed: {describe_counts(x)}." for k, x in changes.items() if x]

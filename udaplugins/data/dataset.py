"""A dataset: a list of records, and the functions that read their images and labels."""

import hashlib
import logging
import os
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from udaplugins.data.images import (
    UNREADABLE,
    check_dynamic_range,
    create_unreadable_error,
    describe_skipped,
    is_nearly_black,
    measure_peak,
    read_pixels,
    select_channels,
    to_8_bits,
)
from udaplugins.data.transforms import Scale
from udaplugins.structures import ClassTable, Label
from udaplugins.utils import (
    MAX_UINT16,
    InputError,
    format_truncated_list,
    get_cached_path,
    get_datasets_root,
)

logger = logging.getLogger(__name__)

# A Detectron2 dataset dict. `file_name` is the image's path, and `name` that path relative to
# the dataset. A labeled record has `label_file_name`, and whatever else its reader needs.
# An optional `missing_file_hint` names the download that has the record's files, and an optional
# `class_areas` has the pixel count of each class id, as the dataset's index declares it.
Record = dict[str, Any]

_THREAD_COUNT = 6  # Each thread may hold a large image.
_MAX_PENDING_RECORDS = 512
_PEAK_SAMPLE_SIZE = 15


def find_dataset_directory(title: str, archives: str, *candidates: str) -> Path:
    """Return the first of `candidates` that is a directory below `DETECTRON2_DATASETS`."""
    root = get_datasets_root()
    for candidate in candidates:
        if (root / candidate).is_dir():
            return root / candidate
    raise InputError(
        f"{title} is missing: there is no directory {root / candidates[0]}. Unpack {archives} "
        f"in {root / Path(candidates[0]).parts[0]}, or set DETECTRON2_DATASETS."
    )


def make_record(image: Path, image_root: Path, label: Path | None = None) -> Record:
    file_name = str(image)
    # `relative_to` takes as long as all the rest of opening a dataset.
    if (name := file_name.removeprefix(f"{image_root}/")) == file_name:
        name = image.relative_to(image_root).as_posix()
    record = {"file_name": file_name, "name": name}
    return record if label is None else {**record, "label_file_name": str(label)}


def read_record_pixels(record: Record) -> np.ndarray:
    return read_pixels(record["file_name"])


@dataclass(frozen=True)
class Dataset:
    name: str
    records: Sequence[Record]
    # Returns (H, W, 3) RGB in 8 or 16 bits.
    read_pixels: Callable[[Record], np.ndarray] = field(default=read_record_pixels, kw_only=True)
    white_level: int = field(default=0, kw_only=True)
    channels: Sequence[int] = field(default=(), kw_only=True)  # As `INPUT.CHANNELS`
    scale: Scale = field(default=Scale(), kw_only=True)  # Of its images in training
    # The files of its directory that are not among `records`, by reason, as relative paths
    skipped: Mapping[str, Sequence[str]] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        if not self.records:
            detail = f", only {describe_skipped(self.skipped)}" if self.skipped else ""
            raise InputError(f"The dataset {self.name} has no images{detail}. Check its directory.")

    def read_raw_pixels(self, record: Record) -> np.ndarray:
        """Return (H, W, 3) RGB in 8 or 16 bits, made of `channels`."""
        if self.read_pixels is read_record_pixels:  # Only the file has all of its bands.
            return read_pixels(record["file_name"], self.channels)
        return select_channels(self.read_pixels(record), self.channels, record["file_name"])

    def read_image(self, record: Record) -> np.ndarray:
        return self._to_8_bits(self.read_raw_pixels(record), record)

    def _to_8_bits(self, pixels: np.ndarray, record: Record) -> np.ndarray:
        """One dark frame is accepted if the dataset as a whole uses all 16 bits."""
        white_level = self.white_level
        if not white_level and pixels.itemsize == 2 and is_nearly_black(measure_peak(pixels)):
            self.check_value_range()
            white_level = MAX_UINT16 if self._median_peak else 0
        return to_8_bits(pixels, white_level, record["file_name"])

    def check_value_range(self) -> None:
        """Refuse 16-bit images that are nearly black as a whole, unless `white_level` is set."""
        if not self.white_level:
            check_dynamic_range(self._median_peak, self.name)

    @cached_property
    def _median_peak(self) -> int:
        """The median over a sample of the 16-bit images that are not blank, or else 0."""
        peaks = []
        for record in sample_records_evenly(self, _PEAK_SAMPLE_SIZE):
            with suppress(InputError):  # It is reported when the record itself is read.
                pixels = self.read_raw_pixels(record)
                peaks.append(measure_peak(pixels) if pixels.itemsize == 2 else 0)
        return statistics.median_high([peak for peak in peaks if peak] or [0])

    @cached_property
    def file_sizes(self) -> np.ndarray:
        """The size of each record's image file, in bytes."""
        return np.array([os.path.getsize(x["file_name"]) for x in self.records])  # noqa: PTH202

    def map_records[T](self, function: Callable[[Record], T]) -> Iterator[T]:
        """Yield `function` of each record, from threads: decoding releases the GIL."""
        records, step = self.records, _MAX_PENDING_RECORDS
        bar = tqdm(desc=self.name, total=len(records), leave=False, disable=None)
        with bar, ThreadPoolExecutor(_THREAD_COUNT) as pool:
            for start in range(0, len(records), step):
                for result in pool.map(function, records[start : start + step]):
                    bar.update()
                    yield result

    def check_listing(self) -> None:
        """Refuse dead links and unreadable directories, behind which images may be missing."""
        if names := self.skipped.get(UNREADABLE):
            raise create_unreadable_error(self.name, names)

    def check_files(self, *keys: str) -> None:
        """Check that the files in the record fields `keys` exist, before a run needs them."""
        self.check_listing()
        paths = dict.fromkeys(str(record[key]) for key in keys for record in self.records)
        # `repr` reveals invisible characters, with which a name would look correct.
        if missing := [
            x if x.isprintable() else repr(x) for x in filterfalse(os.path.isfile, paths)
        ]:
            hint = self.records[0].get("missing_file_hint", "Restore them, or remove their images.")
            raise InputError(
                f"The dataset {self.name} lacks {len(missing)} files: "
                f"{format_truncated_list(missing, 3)}. {hint}"
            )


def sample_records_evenly(dataset: Dataset, count: int) -> list[Record]:
    indices = np.unique(np.linspace(0, len(dataset.records) - 1, count).round().astype(int))
    return [dataset.records[index] for index in indices]


@dataclass(frozen=True)
class LabeledDataset(Dataset):
    classes: ClassTable
    read_label: Callable[[Record], Label]  # With class ids in `classes`

    def read(self, record: Record) -> tuple[np.ndarray, Label]:
        """Return a record's RGB image and its label."""
        image, label = self.read_image(record), self.read_label(record)
        height, width = label.segment_map.shape
        if (height, width) != image.shape[:2] == (width, height):
            # Some labeling tools ignore EXIF rotation, and draw on the pixels as stored.
            stored = read_pixels(record["file_name"], self.channels, upright=False)
            image = self._to_8_bits(stored, record)
        if image.shape[:2] != (height, width):
            raise InputError(
                f"{record['file_name']} is {image.shape[1]}x{image.shape[0]}, but its label "
                f"{record['label_file_name']} is {width}x{height}. Make them the same size."
            )
        return image, label

    def map_class_ids(self, classes: ClassTable) -> list[int]:
        """Return the id in `classes` of each of this dataset's classes."""
        return classes.get_ids(self.classes.names, f"The dataset {self.name}")

    def check_readable(self) -> None:
        """Read every image and label, unless the cache shows that they were read before."""

        def read_all_records(marker_path: Path) -> None:
            logger.info("Checking the %d images of %s", len(self.records), self.name)
            deque(self.map_records(lambda record: bool(self.read(record))), maxlen=0)
            marker_path.touch()

        labels, images = self.compute_fingerprint(), self.compute_fingerprint("file_name")
        settings = "-".join(map(str, (self.white_level, *self.channels)))
        get_cached_path(f"readable/{labels}-{images}-{settings}", read_all_records)

    def compute_fingerprint(self, key: str = "label_file_name") -> str:
        """Return a digest that changes whenever the classes, records or files under `key` do."""
        digest = hashlib.sha256(repr(self.classes).encode())
        get_status = lru_cache(1)(os.stat)  # Records can share an index file.
        for record in self.records:
            status = get_status(record[key])
            state = record, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            digest.update(ascii(state).encode())
        return digest.hexdigest()[:24]

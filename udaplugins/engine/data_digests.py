"""Identifying datasets by content, so that moved data is the same and edited data is not."""

import hashlib
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from udaplugins.checkpoint import ModelFile
from udaplugins.data import Dataset, LabeledDataset, Record, RunDatasets
from udaplugins.utils import (
    MAX_SCANNED_RECORDS,
    InputError,
    compute_file_digest,
    format_truncated_list,
    get_cached_path,
)

logger = logging.getLogger(__name__)

# A checkpoint's `trainer["data"]`. Each training role of `RunDatasets` has one int64 per sample,
# for at most `MAX_SCANNED_RECORDS` samples of each dataset.
type DataDigests = dict[str, Tensor]
# Every image whose label the model or its ancestors have been trained on
_LABELED_IMAGES = "labeled_images"
_ROLE_KEYS = {
    "sources": "DATASETS.TRAIN",
    "targets": "DATASETS.TARGET",
    "labeled_targets": "DATASETS.TARGET_LABELED",
}
_MAX_REPAIRED_FRACTION = 0.1
_HASH_FACTOR = 2654435761  # Knuth's, so that a sample is not just the smallest files


def _to_int64(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _load_digests(dataset: Dataset, name: str, compute: Callable[[Record], bytes]) -> Tensor:
    def write_digests(path: Path) -> None:
        logger.info("Computing digests of %d files of %s", len(dataset.records), dataset.name)
        np.save(path, np.array(list(map(_to_int64, dataset.map_records(compute))), np.int64))

    return torch.from_numpy(np.load(get_cached_path(f"digests/{name}.npy", write_digests)))


def compute_image_digests(dataset: Dataset) -> Tensor:
    """Return a digest of each image's file. They are cached until a file changes."""
    state, read_digest = hashlib.sha256(), cache(compute_file_digest)
    for record in dataset.records:
        status = Path(record["file_name"]).stat()
        times = status.st_mtime_ns, status.st_ctime_ns
        state.update(ascii((record["file_name"], record["name"], status.st_size, times)).encode())
    use_counts = Counter(record["file_name"] for record in dataset.records)

    def compute_digest(record: Record) -> bytes:
        path = record["file_name"]  # A custom reader may take several images from one file.
        return read_digest(path) + ascii(record["name"] if use_counts[path] > 1 else "").encode()

    return _load_digests(dataset, f"images-{state.hexdigest()[:24]}", compute_digest)


def compute_sample_digests(datasets: Sequence[Dataset]) -> Tensor:
    """Return a digest of each image together with its decoded label, if it has one."""
    parts = [
        compute_image_digests(x)
        ^ (_compute_label_digests(x) if isinstance(x, LabeledDataset) else 0)
        for x in datasets
    ]
    return torch.cat([torch.zeros(0, dtype=torch.int64), *parts])


def _compute_label_digests(dataset: LabeledDataset) -> Tensor:
    def describe_label(record: Record) -> bytes:
        label = dataset.read_label(record)
        rows = ((dataset.classes[x.class_id], bool(x.is_crowd)) for x in label.segments)
        segments = [(category.name, category.is_thing, is_crowd) for category, is_crowd in rows]
        checksum = zlib.crc32(np.ascontiguousarray(label.segment_map, np.int32).data)
        return ascii((checksum, segments)).encode()

    return _load_digests(dataset, f"labels-{dataset.compute_fingerprint()}", describe_label)


def get_stored_digests(stored: ModelFile | None) -> DataDigests:
    """Return `{}` for a model file without training state, or from before digests were stored."""
    return ((stored and stored.trainer_state) or {}).get("data", {})


def compute_training_digests(datasets: RunDatasets, stored: ModelFile | None) -> DataDigests:
    """Return what to store in the checkpoints of a run that starts from `stored`."""
    roles = {
        role.name: [_sample_by_file_size(x) for x in getattr(datasets, role.name)]
        for role in fields(datasets)
        if role.name != "tests"
    }
    labeled = (x for group in roles.values() for x in group if isinstance(x, LabeledDataset))
    images = [torch.zeros(0, dtype=torch.int64), *map(compute_image_digests, labeled)]
    images += [x for key, x in get_stored_digests(stored).items() if key == _LABELED_IMAGES]
    digests = {role: compute_sample_digests(group) for role, group in roles.items()}
    return digests | {_LABELED_IMAGES: torch.cat(images).unique()}


def _sample_by_file_size(dataset: Dataset) -> Dataset:
    """Limit a large dataset to records that renaming, adding or removing others hardly changes."""
    if len(dataset.records) <= MAX_SCANNED_RECORDS:
        return dataset
    order = np.argsort(dataset.file_sizes * _HASH_FACTOR % 2**32, kind="stable")
    indices = np.sort(order[:MAX_SCANNED_RECORDS])
    return replace(dataset, records=[dataset.records[index] for index in indices])


def add_overlap_candidates(digests: DataDigests, datasets: RunDatasets) -> DataDigests:
    """Add the images of large datasets that have a test image's file size, and so may equal it."""
    test_sizes = [size for dataset in datasets.tests for size in dataset.file_sizes]
    labeled = [*datasets.sources, *datasets.labeled_targets]
    for key, group in ((_LABELED_IMAGES, labeled), ("targets", datasets.targets)):
        for dataset in group:
            if test_sizes and len(dataset.records) > MAX_SCANNED_RECORDS:
                is_candidate = np.isin(dataset.file_sizes, test_sizes)
                if records := list(compress(dataset.records, is_candidate)):
                    candidates = compute_image_digests(replace(dataset, records=records))
                    digests = digests | {key: torch.cat([digests[key], candidates])}
    return digests


def check_same_data(checkpoint: ModelFile, digests: DataDigests, *, allow_repairs: bool) -> None:
    """Refuse other training data. Repairing or removing a few files is no new experiment."""
    for role, old in get_stored_digests(checkpoint).items():
        new = digests.get(role, old)
        removed, added = int((~torch.isin(old, new)).sum()), int((~torch.isin(new, old)).sum())
        if role == _LABELED_IMAGES or not (removed or added):
            continue
        message = (
            f"{checkpoint.path} was trained on other data than {_ROLE_KEYS.get(role, role)} holds "
            f"now: {removed} of its {len(old)} samples are missing or changed, and {added} of "
            f"the current {len(new)} are new or changed."
        )
        limit = min(max(_MAX_REPAIRED_FRACTION * len(old), 1), len(old) - 1)
        if not allow_repairs or max(removed, added) > limit:
            raise InputError(
                f"{message} To train on this data, choose another OUTPUT_DIR. With that file as "
                "MODEL.WEIGHTS, the new run starts from it."
            )
        logger.warning("%s Training continues on the current data.", message)


def check_test_overlap(dataset: LabeledDataset, title: str, digests: DataDigests) -> list[str]:
    """Return notes on the test images that training saw. Refuse a partial leak of labels.

    A test set wholly within the training set measures the fit, on purpose. A mixture measures
    neither that nor generalization.
    """
    if not digests:
        return []
    images, total, notes = compute_image_digests(dataset), len(dataset.records), []
    seen = list(compress(dataset.records, torch.isin(images, digests[_LABELED_IMAGES]).tolist()))
    if len(seen) == total:
        notes.append(
            f"All {total} images of {title} are also in the labeled training data. These scores "
            "overstate the accuracy on new images."
        )
    # Blank tiles are equal by chance.
    elif leaked := [x["file_name"] for x in seen if np.ptp(dataset.read_image(x), (0, 1)).any()]:
        raise InputError(
            f"{len(leaked)} of the {total} test images of {dataset.name} are also in the model's "
            f"labeled training data, which would inflate its scores: "
            f"{format_truncated_list(leaked, 3)}. Remove them from the test set, or train "
            "without them. To score on training images, list them as a test set of their own."
        )
    elif target_count := int(torch.isin(images, digests["targets"]).sum()):
        notes.append(
            f"{target_count} of the {total} images of {title} are also in the unlabeled training "
            "data (DATASETS.TARGET), so these scores are transductive."
        )
    return notes

"""Measuring sizes and value ranges on a sample of each dataset."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress

import numpy as np
from detectron2.config import CfgNode

from udaplugins.config import (
    DataStatistics,
    ImageStatistics,
    LabelStatistics,
    SideRange,
    SizeStatistics,
    get_class_table,
)
from udaplugins.data.dataset import (
    Dataset,
    LabeledDataset,
    Record,
    read_record_pixels,
    sample_records_evenly,
)
from udaplugins.data.images import read_image_size
from udaplugins.data.run_datasets import RunDatasets
from udaplugins.structures import ClassTable, Label

_SAMPLE_SIZE = 48


def measure_datasets(cfg: CfgNode, datasets: RunDatasets, for_fitting: bool) -> DataStatistics:
    """Check the range of 16-bit images and, `for_fitting`, measure the source's labels too."""
    sources, count = (
        datasets.sources or datasets.labeled_targets,
        _SAMPLE_SIZE if for_fitting else 1,
    )
    targets = datasets.targets or datasets.labeled_targets or datasets.tests or sources
    for dataset in chain.from_iterable(vars(datasets).values()):
        dataset.check_value_range()
    labels = measure_labels(sources, get_class_table(cfg)) if for_fitting else None
    has_open_scale = cfg.INPUT.REFERENCE_SIDES and not cfg.INPUT.SCALE_BY
    sizes = _measure_sizes(datasets) if for_fitting or has_open_scale else None
    images = _measure_images(sources or targets, count), _measure_images(targets, count)
    return DataStatistics(*images, labels, sizes)


def _measure_sizes(datasets: RunDatasets) -> SizeStatistics:
    """Every test image is measured, so that none is refused after training."""
    others = [*datasets.sources[1:], *datasets.labeled_targets, *datasets.targets]
    sides = list(_read_short_sides((datasets.sources or others)[:1], _SAMPLE_SIZE).values())
    source_range = SideRange(*map(int, np.percentile(sides, [10, 50, 90], method="nearest")))
    training_sides = _read_short_sides(others, _SAMPLE_SIZE)
    return SizeStatistics(source_range, training_sides, _read_short_sides(datasets.tests))


def _read_short_sides(datasets: Sequence[Dataset], count: int | None = None) -> dict[str, int]:
    sides: dict[str, int] = {}
    for dataset in datasets:
        records = sample_records_evenly(dataset, count or len(dataset.records))
        sizes = replace(dataset, records=records).map_records(partial(_read_size, dataset))
        sides |= {x["file_name"]: min(size) for x, size in zip(records, sizes, strict=True)}
    return sides


def read_sample_sizes(datasets: Sequence[Dataset], count: int = _SAMPLE_SIZE) -> np.ndarray:
    """Return the (N, 2) heights and widths of up to `count` images of each dataset."""
    return np.array([_read_size(x, y) for x in datasets for y in sample_records_evenly(x, count)])


def _read_size(dataset: Dataset, record: Record) -> Sequence[int]:
    if dataset.read_pixels is read_record_pixels:  # Another reader may resize.
        return read_image_size(record["file_name"])
    return dataset.read_pixels(record).shape[:2]


def _measure_images(datasets: Sequence[Dataset], count: int) -> ImageStatistics:
    sizes = read_sample_sizes(datasets, count)
    return ImageStatistics(float(np.median(sizes.min(1))), float(np.median(sizes.prod(1))))


def measure_labels(datasets: Sequence[LabeledDataset], classes: ClassTable) -> LabelStatistics:
    object_areas, densities, class_pixels, max_count = [], [], [], 0
    for dataset in datasets:
        class_ids = dataset.map_class_ids(classes)
        # A sample would miss the densest image, which an index file reveals without decoding.
        densest = max(dataset.records, key=lambda x: len(x.get("segments") or x.get("objects", ())))
        max_count = max(max_count, len(_compute_object_areas(dataset.read_label(densest), dataset)))
        for record in sample_records_evenly(dataset, _SAMPLE_SIZE):
            label = dataset.read_label(record)
            areas = _compute_object_areas(label, dataset) if classes.things else []
            object_areas += areas
            max_count = max(max_count, len(areas))
            densities.append(len(areas) / label.segment_map.size)
            class_pixels.append(label.with_class_ids(class_ids).compute_class_areas(len(classes)))
    size = float(np.median(object_areas)) ** 0.5 if object_areas else None
    density = float(np.percentile(densities, 90))
    return LabelStatistics(size, density, max_count, np.stack(class_pixels))


def _compute_object_areas(label: Label, dataset: LabeledDataset) -> list[int]:
    is_object = [dataset.classes[x.class_id].is_thing and not x.is_crowd for x in label.segments]
    return [area for area in compress(label.compute_areas().tolist(), is_object) if area]

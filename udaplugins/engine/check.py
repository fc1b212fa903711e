"""Validating a config and all of its data without training."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from udaplugins.config import get_class_table, get_source_names, has_training_labels
from udaplugins.data import (
    Dataset,
    LabeledDataset,
    LabeledStream,
    Record,
    RunDatasets,
    TargetStream,
    build_rare_class_sampler,
    list_dataset,
    list_unlabeled_dataset,
)
from udaplugins.engine.output_directory import check_metrics_file
from udaplugins.engine.run_setup import prepare_run
from udaplugins.engine.trainer import Trainer
from udaplugins.utils import MAX_UINT16, InputError
from udaplugins.viz import draw_sample_sheet

_SHEET_SAMPLE_COUNT = 8


@dataclass
class DatasetCheckResult:
    datasets: list[tuple[str, str, int]] = field(default_factory=list)  # Role, name, image count
    problems: list[str] = field(default_factory=list)
    # Of the sources, by class name
    pixel_counts: Counter[str] = field(default_factory=Counter)
    instance_counts: Counter[str] = field(default_factory=Counter)


def validate_datasets(cfg: CfgNode) -> DatasetCheckResult:
    """Read each image and label once, and collect every problem instead of raising the first."""
    result = DatasetCheckResult()
    channels = cfg.INPUT.CHANNELS
    source_channels = channels if cfg.DATASETS.ORACLE else cfg.INPUT.SOURCE_CHANNELS or channels
    roles: dict[str, Any] = {
        "source": (get_source_names(cfg), list_dataset, source_channels),
        "target": (cfg.DATASETS.TARGET, list_unlabeled_dataset, channels),
        "labeled target": (cfg.DATASETS.TARGET_LABELED, list_dataset, channels),
        "test": (cfg.DATASETS.TEST, list_dataset, channels),
    }
    for role, (names, list_records, role_channels) in roles.items():
        for name in names:
            try:
                dataset = list_records(name, MAX_UINT16)  # Fitting checks the 16-bit range.
                dataset.check_listing()
            except InputError as error:
                result.problems.append(str(error))
                continue
            dataset = replace(dataset, channels=role_channels)
            result.datasets.append((role, name, len(dataset.records)))
            for problems, segments in dataset.map_records(partial(_check_record, dataset)):
                result.problems += problems
                for class_name, area, is_instance in segments if role == "source" else ():
                    result.pixel_counts[class_name] += area
                    result.instance_counts[class_name] += is_instance
    result.problems = list(dict.fromkeys(result.problems))
    return result


def _check_record(
    dataset: Dataset, record: Record
) -> tuple[list[str], list[tuple[str, int, bool]]]:
    """Return a record's problems, and each segment's class, area and whether it is not a crowd."""
    try:
        if not isinstance(dataset, LabeledDataset):
            dataset.read_image(record)
            return [], []
        label = dataset.read(record)[1]
    except InputError as error:
        problems = [str(error)]
        if isinstance(dataset, LabeledDataset):
            try:
                dataset.read_label(record)  # A bad image must not hide a bad label.
            except InputError as label_error:
                problems.append(str(label_error))
        return problems, []
    rows = zip(label.segments, label.compute_areas().tolist(), strict=True)
    return [], [(dataset.classes.names[s.class_id], area, not s.is_crowd) for s, area in rows]


def validate_run_setup(cfg: CfgNode) -> tuple[RunDatasets, dict[str, Any]]:
    """Build what a new run builds, so that it fails here. Also return the fitted keys."""
    check_metrics_file(Path(cfg.OUTPUT_DIR).expanduser())
    cfg.DATALOADER.NUM_WORKERS = 0
    setup = prepare_run(cfg)
    Trainer(cfg, setup.model, setup.datasets)
    return setup.datasets, setup.fitted


def build_class_rows(
    cfg: CfgNode, datasets: RunDatasets, result: DatasetCheckResult
) -> list[list[Any]]:
    """Return each class's name, kind, pixel percentage, instance count and sampling probability."""
    classes = get_class_table(cfg)
    sampler = build_rare_class_sampler(cfg, datasets.sources) if datasets.sources else None
    counts = np.zeros((len(classes), 2), dtype=np.int64)
    for name, pixels in result.pixel_counts.items():
        counts[classes.find(name)] += pixels, result.instance_counts[name]
    percentages, rows = 100 * counts[:, 0] / max(result.pixel_counts.total(), 1), []
    for i, category in enumerate(classes):
        kind, count = ("thing", int(counts[i, 1])) if category.is_thing else ("stuff", None)
        probability = None if sampler is None else 100 * sampler.probabilities[i]
        rows.append([category.name, kind, percentages[i], count, probability])
    return rows


def draw_contact_sheet(cfg: CfgNode, datasets: RunDatasets) -> np.ndarray:
    """Draw augmented training crops: source crops with and without labels, and target crops."""
    streams: list[Any] = [
        has_training_labels(cfg) and LabeledStream(cfg, datasets),
        datasets.targets and TargetStream(cfg, datasets.targets),
    ]
    source, target = ([x[i] for i in range(_SHEET_SAMPLE_COUNT)] if x else [] for x in streams)
    return draw_sample_sheet(source, target, get_class_table(cfg))

"""Diagnostics of a model on the target domain, which need no labels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.evaluation import inference_context
from torch import Tensor

from udaplugins.data import Dataset, LabeledDataset, measure_labels, sample_records_evenly
from udaplugins.inference import InferencePipeline
from udaplugins.modeling import PredictionOptions
from udaplugins.structures import ClassTable

# Prefixes of keys in metrics.json. The last two are followed by a class name.
DIAGNOSTIC_PREFIX = "signs/"
TARGET_PERCENT_PREFIX = "share/"
_SOURCE_PERCENT_PREFIX = "source_share/"


def read_probe_images(
    pipeline: InferencePipeline, datasets: Sequence[Dataset], count: int
) -> list[np.ndarray]:
    """Return center crops of about `count` fixed images, at the model's scale."""
    return [
        pipeline.crop_probe(dataset.read_image(record))
        for dataset in datasets
        for record in sample_records_evenly(dataset, -(-count // len(datasets)))
    ]


def measure_source_percentages(
    datasets: Sequence[LabeledDataset], classes: ClassTable
) -> dict[str, float]:
    if not datasets:
        return {}
    pixel_counts = measure_labels(datasets, classes).class_pixels.sum(axis=0)
    percentages = (100 * pixel_counts / max(pixel_counts.sum(), 1)).tolist()
    return {_SOURCE_PERCENT_PREFIX + k: x for k, x in zip(classes.names, percentages, strict=True)}


@torch.no_grad()
def measure_diagnostics(
    pipeline: InferencePipeline, images: Sequence[np.ndarray]
) -> dict[str, float]:
    """Run the semantic head on resized images and their mirror images. Values are in percent."""
    model, names = pipeline.model, pipeline.model.classes.names

    def classify_pixels(image: np.ndarray) -> tuple[Tensor, Tensor]:
        features = pipeline.extract_features(image, semantic_only=True)
        (sizes,) = PredictionOptions().get_sizes(features.images)
        logits = sizes.restore(model.compute_logits(features)[0], sizes.image, model.align_corners)
        return logits.softmax(dim=0).max(dim=0)

    pixel_count, totals = 0, torch.zeros(2 + len(names), dtype=torch.float64)
    with inference_context(model):
        for window in (x[y.region] for x in images for y in pipeline.split_image(x.shape[:2])):
            confidence, class_ids = classify_pixels(window)
            is_consistent = classify_pixels(window[:, ::-1])[1].flip(1) == class_ids
            # Unconfident pixels do not count, since adaptation rightly reassigns many of them.
            class_counts = class_ids[confidence > 0.5].bincount(minlength=len(names))
            sums = torch.stack([confidence.sum(), is_consistent.sum()])
            totals += torch.cat([sums, class_counts]).cpu()
            pixel_count += class_ids.numel()
    keys = [DIAGNOSTIC_PREFIX + name for name in ("confidence", "flip_consistency")]
    keys += [TARGET_PERCENT_PREFIX + name for name in names]
    return dict(zip(keys, (100 * totals / pixel_count).tolist(), strict=True))


class ClassFrequencyDrift(NamedTuple):
    """A class's percentage of the target's pixels at two steps, and of the source's labels."""

    name: str
    baseline_percent: float
    current_percent: float
    source_percent: float

    @property
    def drift_type(self) -> str:
        """Empty unless `current_percent` is far outside the interval between the other two.

        A move toward `source_percent` is often a correction. Rare classes fluctuate, so both rules
        also require a minimum size.
        """
        low, high = sorted([self.baseline_percent, self.source_percent])
        current = self.current_percent
        if low >= 2 and current <= low / 3:
            return "vanishing"
        if current >= high + 10 and (current >= 2 * high or 100 - current <= (100 - high) / 3):
            return "taking over"
        return ""

    def __str__(self) -> str:
        return (
            f"{self.name} is {self.drift_type}: it went from {self.baseline_percent:.1f}% to "
            f"{self.current_percent:.1f}% of the target's pixels."
        )


def compute_drifts(
    metrics: Sequence[Mapping[str, Any]], first_target_iter: int
) -> list[ClassFrequencyDrift]:
    """Compare the latest percentages with the last before adaptation, or else with the first."""
    prefix = TARGET_PERCENT_PREFIX
    lines = [line for line in metrics if any(key.startswith(prefix) for key in line)]
    if not lines:
        return []
    baseline = [lines[0], *(line for line in lines if line["iteration"] < first_target_iter)][-1]
    names = [key.removeprefix(prefix) for key in lines[-1] if key.startswith(prefix)]
    has_source = _SOURCE_PERCENT_PREFIX + names[0] in lines[-1]
    source_column = (lines[-1], _SOURCE_PERCENT_PREFIX) if has_source else (baseline, prefix)
    columns = (baseline, prefix), (lines[-1], prefix), source_column
    return [ClassFrequencyDrift(x, *(line[key + x] for line, key in columns)) for x in names]

"""Which labeled image is sampled how often: dataset weights and rare class sampling."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from udaplugins.config import get_class_table
from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.distributed import run_on_main_process
from udaplugins.utils import InputError, create_rng, get_cached_path

logger = logging.getLogger(__name__)

_VERIFIED_LABEL_COUNT = 200


@lru_cache(maxsize=4)
def get_epoch_order(seed: int, stream: str, size: int, epoch: int) -> np.ndarray:
    return create_rng(seed, f"{stream} order", epoch).permutation(size)


def count_class_pixels(dataset: LabeledDataset) -> np.ndarray:
    """Return (images, classes) counts without crowds, from the cache unless labels changed.

    The areas that records declare replace decoding, if they equal those of a sample of labels.
    """

    def count_pixels(record: Record) -> np.ndarray:
        return dataset.read_label(record).compute_class_areas(len(dataset.classes))

    def write_counts(path: Path) -> None:
        logger.info("Counting the classes in %d labels of %s", len(dataset.records), dataset.name)
        np.save(path, np.stack(list(dataset.map_records(count_pixels))))

    def load_counts() -> np.ndarray:
        if (declared := _get_declared_areas(dataset)) is not None:
            indices = np.linspace(0, len(declared) - 1, _VERIFIED_LABEL_COUNT).astype(int)
            if all(np.array_equal(declared[i], count_pixels(dataset.records[i])) for i in indices):
                return declared
        name = f"class-pixels/{dataset.compute_fingerprint()}.npy"
        return np.load(get_cached_path(name, write_counts))

    return run_on_main_process(load_counts)


def _get_declared_areas(dataset: LabeledDataset) -> np.ndarray | None:
    areas = np.zeros((len(dataset.records), len(dataset.classes)), np.int64)
    for row, record in zip(areas, dataset.records, strict=True):
        class_areas = record.get("class_areas")
        if class_areas is None or max(class_areas, default=0) >= len(row):
            return None
        for class_id, area in class_areas.items():
            row[class_id] = area
    return areas


def compute_class_probabilities(pixel_counts: np.ndarray, temperature: float) -> np.ndarray:
    """Return softmax((1 - frequency) / temperature) of each class's pixel count."""
    frequencies = pixel_counts / pixel_counts.sum()
    weights = np.exp((frequencies.min() - frequencies) / temperature)
    return weights / weights.sum()


class RareClassSampler:
    """Samples a class, then an image that has it (Hoyer et al., "DAFormer")."""

    def __init__(
        self, cfg: CfgNode, pixel_counts: np.ndarray, image_weights: np.ndarray | None = None
    ) -> None:
        """`pixel_counts` is (images, classes). Without `image_weights`, images are uniform."""
        node = cfg.DATALOADER.RARE_CLASS_SAMPLING
        self.min_crop_pixels = node.MIN_PIXELS * node.MIN_CROP_RATIO
        self._image_weights = image_weights
        self._images_by_class = [np.flatnonzero(x > node.MIN_PIXELS) for x in pixel_counts.T]
        totals, is_sampled = pixel_counts.sum(axis=0), pixel_counts.max(axis=0) > node.MIN_PIXELS
        setting = f"DATALOADER.RARE_CLASS_SAMPLING.MIN_PIXELS ({node.MIN_PIXELS})"
        if not is_sampled.any():
            raise InputError(
                f"No source image has more than {setting} pixels of one class. Lower it, or set "
                "DATALOADER.RARE_CLASS_SAMPLING.ENABLED False."
            )
        if names := list(compress(get_class_table(cfg).names, (totals > 0) & ~is_sampled)):
            logger.warning("No image has more than %s pixels of: %s", setting, ", ".join(names))
        self.probabilities = np.zeros(len(totals))
        probabilities = compute_class_probabilities(totals[is_sampled], node.TEMPERATURE)
        self.probabilities[is_sampled] = probabilities

    def sample_image_and_class(self, rng: np.random.Generator) -> tuple[int, int]:
        """Return an image index, and the class id that its crop should contain."""
        class_id = int(rng.choice(len(self.probabilities), p=self.probabilities))
        images = self._images_by_class[class_id]
        if self._image_weights is None:
            return int(rng.choice(images)), class_id
        weights = self._image_weights[images]
        return int(rng.choice(images, p=weights / weights.sum())), class_id


def compute_image_weights(cfg: CfgNode, datasets: Sequence[LabeledDataset]) -> np.ndarray | None:
    """Return each image's probability, or None if all are equal.

    With uniform sampling, 10 labeled target images among 10,000 others would rarely be sampled.
    """
    sizes = np.array([len(dataset.records) for dataset in datasets])
    weights = np.repeat(sizes ** (cfg.DATALOADER.DATASET_SIZE_EXPONENT - 1.0), sizes)
    return None if np.ptp(weights) == 0 else weights / weights.sum()


def build_rare_class_sampler(
    cfg: CfgNode, datasets: Sequence[LabeledDataset]
) -> RareClassSampler | None:
    if not cfg.DATALOADER.RARE_CLASS_SAMPLING.ENABLED:
        return None
    classes = get_class_table(cfg)
    counts = [np.zeros((len(dataset.records), len(classes)), np.int64) for dataset in datasets]
    for table, dataset in zip(counts, datasets, strict=True):
        table[:, dataset.map_class_ids(classes)] = count_class_pixels(dataset)
    if not any(table.any() for table in counts):
        names = ", ".join(dataset.name for dataset in datasets)
        logger.warning("All labels of %s are void or crowds, so they give no loss.", names)
        return None
    return RareClassSampler(cfg, np.concatenate(counts), compute_image_weights(cfg, datasets))

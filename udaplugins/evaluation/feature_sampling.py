"""Sampling a model's feature vectors on a dataset, by class."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from detectron2.structures import ImageList
from torch import Tensor
from tqdm import tqdm

from udaplugins.data import Dataset, LabeledDataset, resize_ids, sample_records_evenly
from udaplugins.inference import InferencePipeline
from udaplugins.utils import format_truncated_list

logger = logging.getLogger(__name__)


def sample_features(
    pipeline: InferencePipeline,
    dataset: Dataset,
    class_ids: Sequence[int],
    *,
    image_count: int,
    vectors_per_class: int,
    seed: int = 0,
) -> dict[int, np.ndarray]:
    """Return up to `vectors_per_class` uniformly sampled (cells, C) vectors for each class id.

    A cell's class is its true one if `dataset` is labeled, and otherwise the predicted one.
    """
    rng, classes = np.random.default_rng(seed), pipeline.model.classes
    true_names = dataset.classes.names if isinstance(dataset, LabeledDataset) else ()
    if unknown := [name for name in true_names if classes.find(name) is None]:
        message = "The model lacks these classes of %s, so they are left out: %s."
        logger.warning(message, dataset.name, format_truncated_list(unknown))
    reservoirs: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for record in tqdm(sample_records_evenly(dataset, image_count), leave=False, disable=None):
        if isinstance(dataset, LabeledDataset):
            image, label = dataset.read(record)
            label = label.with_class_ids([classes.find(name) for name in true_names])
            true_map = label.to_semantic_map(classes.ignore_value, ignore_crowds=False)
        else:
            image, true_map = dataset.read_image(record), None
        for vectors, cell_classes in _iterate_cells(pipeline, image, true_map):
            for class_id in set(class_ids) & set(np.unique(cell_classes).tolist()):
                # Keeping the lowest random keys is a uniform sample, in constant memory.
                new_vectors = vectors[cell_classes == class_id]
                keys, old_vectors = reservoirs.get(class_id, (np.zeros(0), new_vectors[:0]))
                keys = np.concatenate([keys, rng.random(len(new_vectors))])
                kept = np.argsort(keys)[:vectors_per_class]
                reservoirs[class_id] = keys[kept], np.concatenate([old_vectors, new_vectors])[kept]
    return {class_id: reservoirs[class_id][1] for class_id in class_ids if class_id in reservoirs}


@torch.no_grad()
def _iterate_cells(
    pipeline: InferencePipeline, image: np.ndarray, true_map: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each window's (cells, C) embeddings and (cells,) class ids, without padding."""
    image = pipeline.resize_image(image)
    true_map = None if true_map is None else resize_ids(true_map, image.shape[:2])
    for region, _ in pipeline.split_image(image.shape[:2]):
        features = pipeline.extract_features(image[region], semantic_only=True)
        embeddings = _remove_padding(pipeline.model.compute_embeddings(features), features.images)
        if true_map is None:
            logits = _remove_padding(pipeline.model.compute_logits(features), features.images)
            class_map = logits.argmax(dim=0).int().cpu().numpy()
        else:
            class_map = true_map[region]
        vectors = embeddings.flatten(1).T.float().cpu().numpy()
        yield vectors, resize_ids(class_map, embeddings.shape[1:]).ravel()


def _remove_padding(maps: Tensor, images: ImageList) -> Tensor:
    sides = zip(maps.shape[-2:], images.image_sizes[0], images.tensor.shape[-2:], strict=True)
    height, width = (max(round(cells * side / padded), 1) for cells, side, padded in sides)
    return maps[0, :, :height, :width]

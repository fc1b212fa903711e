"""Infinite streams of training samples.

A sample is a function of the seed and its position alone. So a resumed run gets the same samples
as an uninterrupted one, with any number of loader workers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from udaplugins.config import get_class_table, get_first_target_only_iter
from udaplugins.data import transforms
from udaplugins.data.dataset import Dataset, LabeledDataset
from udaplugins.data.run_datasets import RunDatasets, translate_classes
from udaplugins.data.sampling import (
    build_rare_class_sampler,
    compute_image_weights,
    get_epoch_order,
)
from udaplugins.data.store_schedule import StoreSchedule
from udaplugins.data.transforms import Augmentation, Window, resize_ids, to_image_tensor
from udaplugins.structures import Label, WindowCounter, convert_label_to_sample
from udaplugins.utils import create_rng, resolve_seed

_MAX_CROP_ATTEMPTS = 11


class _Stream[D: Dataset]:
    def __init__(self, cfg: CfgNode, datasets: Sequence[D]) -> None:
        self._items = [(dataset, record) for dataset in datasets for record in dataset.records]
        self._augmentation = Augmentation.from_config(cfg)
        self._seed = resolve_seed(cfg.SEED)
        self._edge_sigma = cfg.MODEL.EDGE_HEAD.CANNY_SIGMA if cfg.MODEL.EDGE_HEAD.ENABLED else None

    def _get_shuffled_index(self, stream: str, position: int) -> int:
        epoch, offset = divmod(position, len(self._items))
        return int(get_epoch_order(self._seed, stream, len(self._items), epoch)[offset])

    def _compute_edges(self, crop: np.ndarray, area_scale: float) -> dict[str, Any]:
        """Return `edges` if the model needs them. The sigma is in pixels before resizing."""
        if self._edge_sigma is None:
            return {}
        return {"edges": transforms.compute_edge_targets(crop, self._edge_sigma * area_scale**0.5)}


class SourceStream(_Stream[LabeledDataset]):
    """Labeled crops, as the dicts that the model takes in training."""

    def __init__(self, cfg: CfgNode, datasets: Sequence[LabeledDataset] | None = None) -> None:
        datasets = datasets or RunDatasets.from_config(cfg, ["sources"]).sources
        super().__init__(cfg, datasets)
        self._classes = get_class_table(cfg)
        self._class_ids = {x.name: x.map_class_ids(self._classes) for x in datasets}
        self._sampler = build_rare_class_sampler(cfg, datasets)
        self._image_weights = compute_image_weights(cfg, datasets)
        self._max_class_fraction = cfg.INPUT.CROP.SINGLE_CATEGORY_MAX_AREA
        self._has_color_distortion = cfg.INPUT.COLOR_AUG_SSD

    def __getitem__(self, position: int) -> dict[str, Any]:
        rng, rare_class_id = create_rng(self._seed, "source", position), None
        if self._sampler is not None:
            index, rare_class_id = self._sampler.sample_image_and_class(rng)
        elif self._image_weights is not None:
            index = rng.choice(len(self._items), p=self._image_weights)
        else:
            index = self._get_shuffled_index("source", position)
        dataset, record = self._items[index]
        original, label = dataset.read(record)
        label = label.with_class_ids(self._class_ids[dataset.name])
        image = dataset.scale.resize_randomly(original, rng)
        label = Label(resize_ids(label.segment_map, image.shape[:2]), label.segments)

        area_scale = image.size / original.size
        window = self._sample_window(label, rare_class_id, area_scale, rng)
        geometry = self._augmentation.sample_geometry(image.shape[:2], window, rng)
        crop, ids = geometry.crop_and_flip(image), geometry.crop_and_flip(label.segment_map)
        sample = convert_label_to_sample(Label(ids, label.segments), self._classes)
        sample |= self._compute_edges(crop, area_scale)
        if self._has_color_distortion:
            crop = transforms.apply_color_distortion(crop, rng)
        return {"file_name": record["file_name"], "image": to_image_tensor(crop), **sample}

    def _sample_window(
        self, label: Label, rare_class_id: int | None, area_scale: float, rng: np.random.Generator
    ) -> Window:
        """Resample until no class dominates the window and it has enough of `rare_class_id`."""
        count_pixels = WindowCounter(label, len(self._classes))
        sampler, max_fraction = self._sampler, self._max_class_fraction
        for _ in range(_MAX_CROP_ATTEMPTS):
            for _ in range(_MAX_CROP_ATTEMPTS):
                window = self._augmentation.sample_window(label.segment_map.shape, rng)
                counts = count_pixels(window)
                if max_fraction >= 1 or counts.max() < max_fraction * counts.sum():
                    break
            if sampler is None or counts[rare_class_id] / area_scale > sampler.min_crop_pixels:
                break
        return window


class LabeledStream:
    """Source crops, with a fixed fraction of labeled target crops evenly among them.

    Target-only steps get only labeled target crops, if there are any.
    """

    def __init__(self, cfg: CfgNode, datasets: RunDatasets) -> None:
        targets = [translate_classes(x, get_class_table(cfg)) for x in datasets.labeled_targets]
        self._streams = [SourceStream(cfg, x) for x in (datasets.sources, targets) if x]
        self._fraction = cfg.DATALOADER.TARGET_LABELED_SHARE if len(self._streams) > 1 else 0
        self._batch_size = cfg.SOLVER.IMS_PER_BATCH
        self._target_only_iters = range(get_first_target_only_iter(cfg), cfg.SOLVER.MAX_ITER)

    def __getitem__(self, position: int) -> dict[str, Any]:
        if position // self._batch_size in self._target_only_iters:
            return self._streams[-1][position]
        target_position = int(position * self._fraction)
        if int((position + 1) * self._fraction) > target_position:
            return self._streams[1][target_position]
        return self._streams[0][position - target_position]


class TargetStream(_Stream[Dataset]):
    """Unlabeled crops: dicts with `file_name` and `image`, and `edges` for the edge head.

    With a pseudo-label store, `store_key` and `geometry` say where a crop is from.
    """

    def __init__(self, cfg: CfgNode, datasets: Sequence[Dataset] | None = None) -> None:
        datasets = datasets or RunDatasets.from_config(cfg, ["targets"]).targets
        super().__init__(cfg, datasets)
        self._schedule, self._stored_fraction = StoreSchedule(cfg, datasets), cfg.UDA.STORE.SHARE
        self._batch_size = cfg.SOLVER.IMS_PER_BATCH

    def __getitem__(self, position: int) -> dict[str, Any]:
        rng = create_rng(self._seed, "target", position)
        index = self._get_shuffled_index("target", position)
        period = self._schedule.get_period(position // self._batch_size)
        if period >= 0 and rng.random() < self._stored_fraction:
            index = int(rng.choice(self._schedule.select_images(period)))
        dataset, record = self._items[index]
        original = dataset.read_image(record)
        image = dataset.scale.resize_randomly(original, rng)
        window = self._augmentation.sample_window(image.shape, rng)
        geometry = self._augmentation.sample_geometry(image.shape[:2], window, rng)
        crop = geometry.crop_and_flip(image)
        sample = {"file_name": record["file_name"], "image": to_image_tensor(crop)}
        if period >= 0:
            sample |= {"store_key": self._schedule.get_key(index), "geometry": geometry}
        return sample | self._compute_edges(crop, image.size / original.size)

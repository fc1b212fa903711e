"""Which target images have stored pseudo-labels at a step. It follows from the seed alone."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from detectron2.config import CfgNode

from udaplugins.config import build_test_resize_rule, get_first_target_iter, to_settings
from udaplugins.data.dataset import Dataset, Record
from udaplugins.data.dataset_statistics import read_sample_sizes
from udaplugins.data.sampling import get_epoch_order

# UDA.STORE.MAX_MEGAPIXELS must hold this many images. Crops of fewer would be too similar.
_MIN_IMAGE_COUNT = 4


class StoreSchedule:
    """Each period has the next `image_count` images of one fixed, shuffled order.

    An image's index counts the records of all `datasets`.
    """

    def __init__(self, cfg: CfgNode, datasets: Sequence[Dataset]) -> None:
        node, self._datasets = cfg.UDA.STORE, datasets
        self._offsets = [0, *accumulate(len(dataset.records) for dataset in datasets)]
        self._seed, self.image_count = max(cfg.SEED, 0), min(node.NUM_IMAGES, self._offsets[-1])
        self._first_iter, self._period_length = get_first_target_iter(cfg) + node.DELAY, node.PERIOD
        self._resize_rule = build_test_resize_rule(to_settings(cfg))
        self._max_area = node.MAX_MEGAPIXELS * 1e6
        if self.image_count:
            mean_area = np.mean([self._compute_area(x) for x in read_sample_sizes(datasets)])
            capacity = int(self._max_area / mean_area)
            is_useful = capacity >= _MIN_IMAGE_COUNT
            self.image_count = min(self.image_count, capacity) if is_useful else 0

    def can_store(self, size: Sequence[int]) -> bool:
        """Whether an image of this height and width is small enough to be labeled whole."""
        return self._compute_area(size) * _MIN_IMAGE_COUNT <= self._max_area

    def _compute_area(self, size: Sequence[int]) -> float:
        return size[0] * size[1] * self._resize_rule.compute_factor(size) ** 2

    def get_period(self, iteration: int) -> int:
        """Return the index of the step's period, or -1 if nothing is stored at that step."""
        if not self.image_count or iteration < self._first_iter:
            return -1
        return (iteration - self._first_iter) // self._period_length

    def select_images(self, period: int) -> np.ndarray:
        order = get_epoch_order(self._seed, "store", self._offsets[-1], 0)
        return order.take(period * self.image_count + np.arange(self.image_count), mode="wrap")

    def get_key(self, index: int) -> str:
        """Return a name of the image that stays the same if others are added or removed."""
        dataset_index, record = self._locate_record(index)
        return f"{dataset_index}/{record['name']}"

    def read_image(self, index: int) -> np.ndarray:
        dataset_index, record = self._locate_record(index)
        return self._datasets[dataset_index].read_image(record)

    def _locate_record(self, index: int) -> tuple[int, Record]:
        dataset_index = bisect_right(self._offsets, index) - 1
        records = self._datasets[dataset_index].records
        return dataset_index, records[index - self._offsets[dataset_index]]

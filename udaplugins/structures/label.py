"""The label type of all readers: a map of segment ids, and a list of segments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from udaplugins.structures.class_table import ClassTable


class Segment(NamedTuple):
    class_id: int
    is_crowd: bool = False
    score: float = 1.0  # Below 1 only for predicted things


def encode_runs(id_map: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the value, flat start and length of each run of equal pixels within a row.

    A label map has far fewer runs than pixels, so sorting or counting runs is cheap.
    """
    is_start = np.ones(id_map.shape, dtype=bool)
    np.not_equal(id_map[:, 1:], id_map[:, :-1], out=is_start[:, 1:])
    starts = np.flatnonzero(is_start)
    return id_map.flat[starts], starts, np.diff(starts, append=id_map.size)


def count_ids(id_map: np.ndarray) -> dict[int, int]:
    """Return the number of pixels of each value in an (H, W) map."""
    values, _, lengths = encode_runs(id_map)
    unique_values, index = np.unique(values, return_inverse=True)
    counts = np.bincount(index, lengths).astype(np.int64)
    return dict(zip(unique_values.tolist(), counts.tolist(), strict=True))


@dataclass(frozen=True)
class Label:
    """`segment_map` is (H, W) int32: 0 is void, and id i is `segments[i - 1]`.

    After cropping or resizing, a segment may have no pixels.
    """

    segment_map: np.ndarray
    segments: Sequence[Segment]

    @classmethod
    def from_ids(
        cls,
        id_map: np.ndarray,
        segments: Mapping[int, Segment] | Callable[[list[int]], Mapping[int, Segment]],
        get_ids: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> Label:
        """Build a label from an (H, W) map of any ids.

        `segments` maps ids to segments, in the order to keep, or returns that for the ids that
        occur. Ids that it lacks are void. Segments without pixels are dropped. If the map's
        values are not the ids themselves, `get_ids` translates an array of them.
        """
        values, _, lengths = encode_runs(id_map)
        unique_values, index = np.unique(get_ids(values), return_inverse=True)
        indices = {value: i for i, value in enumerate(unique_values.tolist())}
        segments = segments(list(indices)) if callable(segments) else segments
        segments = {k: v for k, v in segments.items() if k in indices}
        new_ids = np.zeros(len(unique_values), dtype=np.int32)
        new_ids[[indices[value] for value in segments]] = np.arange(1, len(segments) + 1)
        segment_map = np.repeat(new_ids[index], lengths).reshape(id_map.shape)
        return cls(segment_map, list(segments.values()))

    def with_class_ids(self, new_ids: Sequence[int | None]) -> Label:
        """Translate class i to `new_ids[i]`. Where that is None, its segments become void."""
        translated = {
            segment_id: segment._replace(class_id=new_id)
            for segment_id, segment in enumerate(self.segments, 1)
            if (new_id := new_ids[segment.class_id]) is not None
        }
        if len(translated) == len(self.segments):
            return Label(self.segment_map, list(translated.values()))
        return Label.from_ids(self.segment_map, translated)

    def with_merged_stuff(self, classes: ClassTable) -> Label:
        """Join all segments of each stuff class into the first of them."""
        first_ids: dict[int, int] = {}
        segment_ids = [
            i if classes[segment.class_id].is_thing else first_ids.setdefault(segment.class_id, i)
            for i, segment in enumerate(self.segments, 1)
        ]
        segments = dict(enumerate(self.segments, 1))
        return Label.from_ids(self.segment_map, segments, np.array([0, *segment_ids]).take)

    def to_semantic_map(self, ignore_value: int, *, ignore_crowds: bool) -> np.ndarray:
        """Return (H, W) class ids, as uint8 or uint16, with `ignore_value` for void."""
        ids = [ignore_value if ignore_crowds and s.is_crowd else s.class_id for s in self.segments]
        lookup = np.array([ignore_value, *ids], dtype=np.min_scalar_type(ignore_value))
        return lookup.take(self.segment_map)

    def compute_areas(self) -> np.ndarray:
        """Return each segment's number of pixels."""
        segment_ids, _, lengths = encode_runs(self.segment_map)
        return np.bincount(segment_ids, lengths, len(self.segments) + 1)[1:].astype(np.int64)

    def compute_class_areas(self, class_count: int) -> np.ndarray:
        """Return each class's number of pixels, without crowds."""
        class_ids = np.array([segment.class_id for segment in self.segments], dtype=np.int64)
        areas = self.compute_areas() * [not segment.is_crowd for segment in self.segments]
        return np.bincount(class_ids, areas, class_count).astype(np.int64)

    def compute_centroids(self) -> np.ndarray:
        """Return (segments, 2) mean (x, y), where the first pixel's center is (0.5, 0.5)."""
        segment_ids, starts, lengths = encode_runs(self.segment_map)
        rows, columns = np.divmod(starts, self.segment_map.shape[1])
        weights = lengths, lengths * (columns + lengths / 2), lengths * (rows + 0.5)
        areas, *sums = (np.bincount(segment_ids, x, len(self.segments) + 1)[1:] for x in weights)
        return np.stack(sums, axis=1) / areas.clip(min=1)[:, None]

    def compute_boxes(self) -> np.ndarray:
        """Return (segments, 4) boxes (x0, y0, x1, y1), ends excluded. Empty ones have x1 = 0."""
        height, width = self.segment_map.shape
        segment_ids, starts, lengths = encode_runs(self.segment_map)
        rows, columns = np.divmod(starts, width)
        boxes = np.tile([width, height, 0, 0], (len(self.segments) + 1, 1))
        np.minimum.at(boxes[:, 0], segment_ids, columns)
        np.minimum.at(boxes[:, 1], segment_ids, rows)
        np.maximum.at(boxes[:, 2], segment_ids, columns + lengths)
        np.maximum.at(boxes[:, 3], segment_ids, rows + 1)
        return boxes[1:]


class WindowCounter:
    """Counts each class's pixels in windows of a label, without crowds. It takes O(runs) time."""

    def __init__(self, label: Label, num_classes: int) -> None:
        segment_ids, starts, lengths = encode_runs(label.segment_map)
        class_ids = [-1, *(-1 if s.is_crowd else s.class_id for s in label.segments)]
        self._bins = np.array(class_ids)[segment_ids] + 1
        self._rows, columns = np.divmod(starts, label.segment_map.shape[1])
        self._starts = columns.astype(np.float32)
        self._ends = (columns + lengths).astype(np.float32)
        self._num_classes = num_classes

    def __call__(self, window: tuple[slice, slice]) -> np.ndarray:
        rows, columns = window
        runs = slice(*self._rows.searchsorted([rows.start, rows.stop]))
        left, right = float(columns.start), float(columns.stop)
        inside = self._ends[runs].clip(left, right) - self._starts[runs].clip(left, right)
        return np.bincount(self._bins[runs], inside, self._num_classes + 1)[1:]

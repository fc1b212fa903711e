"""The shapes that LabelMe and CVAT draw, and joining them into objects."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from pycocotools import mask as rle

from udaplugins.data.dataset import Record
from udaplugins.data.formats.class_table_builder import VOID_NAME
from udaplugins.data.formats.object_labels import ObjectDatasetBuilder
from udaplugins.data.formats.run_lengths import (
    compress_runs,
    convert_crop_to_rle,
    crop_segment_masks,
    rasterize_polygons,
)
from udaplugins.data.formats.text_files import find_background_id
from udaplugins.structures import ClassTable, Label, Segment

logger = logging.getLogger(__name__)

_ELLIPSE_VERTEX_COUNT = 128


class EncodedMask(Protocol):
    def decode_crop(self) -> tuple[np.ndarray, int, int]:
        """Return a bool mask, and its left and top in the image."""


class Shape(NamedTuple):
    class_name: str
    geometry: np.ndarray | EncodedMask  # The array is a polygon's (N, 2) x and y.
    group_id: Hashable = None
    is_crowd: bool = False
    score: float = 1.0
    layer: float = 0


class _DeferredRle(dict[str, Any]):
    """COCO RLE whose `counts` are computed on access, so that opening decodes no masks."""

    def __missing__(self, key: str) -> str:
        size = self["size"]
        crops = (mask.decode_crop() for mask in self["masks"])
        parts = [convert_crop_to_rle(crop, left, top, size) for crop, left, top in crops]
        if polygons := [np.array(polygon) for polygon in self["polygons"] if len(polygon) >= 6]:
            parts.append(compress_runs(rasterize_polygons(polygons, size), size))
        return rle.merge(parts)[key].decode()


def create_ellipse(center: Any, first_axis: Any, second_axis: Any) -> np.ndarray:
    """Return a polygon. The axes are (x, y) vectors from `center` to the outline."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)[:, None]
    return center + np.cos(angles) * first_axis + np.sin(angles) * second_axis


def create_rectangle(x0: float, y0: float, x1: float, y1: float) -> np.ndarray:
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])


def group_shapes(shapes: Iterable[Shape]) -> list[list[Shape]]:
    """Shapes with the same class and `group_id` are parts of one object."""
    groups: dict[Hashable, list[Shape]] = {}
    for index, shape in enumerate(shapes):
        key = index if shape.group_id is None else (shape.class_name, shape.group_id)
        groups.setdefault(key, []).append(shape)
    return list(groups.values())


def add_shape_group(
    builder: ObjectDatasetBuilder, record: Record, parts: Sequence[Shape], class_id: int | None
) -> None:
    """Add one object. `record` has the image's size."""
    polygons = [x.geometry.ravel() for x in parts if isinstance(x.geometry, np.ndarray)]
    segmentation: Any = polygons
    if masks := [x.geometry for x in parts if not isinstance(x.geometry, np.ndarray)]:
        size = record["height"], record["width"]
        segmentation = _DeferredRle(size=size, masks=masks, polygons=[x.tolist() for x in polygons])
    builder.add_object(
        record,
        segmentation,
        class_id,
        is_crowd=any(x.is_crowd for x in parts),
        score=parts[0].score,
        layer=max(x.layer for x in parts),
    )


def parse_score(value: Any) -> float:
    """Return 1 for anything but a probability: a user's own `score` may mean something else."""
    try:
        return float(value) if 0 <= float(value) <= 1 else 1.0
    except TypeError, ValueError:
        return 1.0


def report_ignored_shapes(
    origin: Path, type_counts: Counter[str], region_types: Sequence[str]
) -> None:
    ignored = sorted(type_counts.keys() - region_types)
    if listed := ", ".join(f"{type_counts[kind]} {kind}" for kind in ignored):
        logger.warning("%s: shapes that outline no region are ignored: %s.", origin, listed)


def crop_drawn_masks(
    label: Label, classes: ClassTable
) -> Iterator[tuple[str, Segment | None, int, int, np.ndarray]]:
    """Yield the class name, segment, left, top and mask of everything that needs a shape.

    Readers give uncovered pixels to the background class. If there is one, void needs a shape.
    """
    background_id = find_background_id(classes)
    if background_id is not None and not label.segment_map.all():
        void = Label((label.segment_map == 0).view(np.uint8), [Segment(0)])
        yield VOID_NAME, None, *next(crop_segment_masks(void))[1:]
    for segment, left, top, mask in crop_segment_masks(label):
        if segment.class_id != background_id:
            yield classes[segment.class_id].name, segment, left, top, mask

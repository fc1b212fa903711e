"""Datasets whose labels are lists of objects, each polygons or RLE, over a background."""

import logging
import math
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.class_table_builder import ClassTableBuilder
from udaplugins.data.formats.run_lengths import is_empty_rle, parse_runs, rasterize_polygons
from udaplugins.data.images import read_image_size
from udaplugins.structures import Label, Segment, Size
from udaplugins.utils import (
    InputError,
    check_segment_limit,
    format_truncated_list,
)

logger = logging.getLogger(__name__)

BOTTOM_LAYER = -math.inf


class LabeledObject(NamedTuple):
    """An entry of a record's `objects`."""

    segmentation: list[array[float]] | dict[str, Any]  # Flat polygons, or COCO RLE
    segment: Segment | None  # None is void.
    layer: float
    is_stuff: bool  # The objects of a stuff class are one segment.


class ObjectDatasetBuilder(ClassTableBuilder):
    """Collects the classes, images and objects of a dataset, and checks them.

    Its errors name the image. The caller adds the label file's name, as `open_json` does.

    Args:
        is_normalized: coordinates are fractions of the image's width and height, not pixels.
        has_background: if False, pixels outside all objects are void.
    """

    def __init__(self, *, is_normalized: bool = False, has_background: bool = True) -> None:
        super().__init__(has_background=has_background)
        self._image_fields = {"is_normalized": is_normalized, "has_background": has_background}
        self._records: list[Record] = []
        self._mask_count = self._box_count = 0
        self._empty_object_images: list[str] = []

    def add_image(self, record: Record) -> Record:
        """`record` has `name`, `file_name` and `label_file_name`, and may have its size."""
        record.update(self._image_fields, objects=[])
        self._records.append(record)
        return record

    def add_object(
        self,
        record: Record,
        segmentation: Any,
        class_id: int | None,
        *,
        is_crowd: bool = False,
        score: float = 1.0,
        layer: float = 0,
    ) -> None:
        """Add COCO RLE, or a list of polygons (x, y, ...) in which a pixel's corner is an integer.

        Where objects overlap, that of the higher `layer` is kept whole, and then the smaller.
        """
        if not isinstance(segmentation, dict):
            segmentation = parse_polygons(segmentation, record["name"])
        if class_id is None:
            segment, is_stuff = None, False
        else:
            self._mask_count += 1
            is_stuff = not self._categories[class_id].is_thing
            segment = Segment(class_id, is_crowd, 1.0 if is_stuff else score)
            if not _may_have_pixels(segmentation, record):
                self._empty_object_images.append(record["name"])
        check_segment_limit(len(record["objects"]) + 1, record["name"])
        record["objects"].append(LabeledObject(segmentation, segment, layer, is_stuff))

    def add_box(self, record: Record, x0: float, y0: float, x1: float, y1: float) -> None:
        """Add an object without a mask. Its box is void, except where other objects cover it."""
        self._box_count += 1
        self.add_object(record, [[x0, y0, x1, y0, x1, y1, x0, y1]], None, layer=BOTTOM_LAYER)

    def build(self, name: str, index: Path, *, is_complete: bool = False) -> LabeledDataset:
        """Errors and warnings name `index`, the file or directory of the labels.

        `is_complete` says that an image without objects is known to show none.
        """
        if self._box_count and not self._mask_count:
            raise InputError(
                f"{index} has boxes but no masks. Export the labels with their segmentation."
            )
        if empty := self._empty_object_images:
            images = format_truncated_list(dict.fromkeys(empty))
            problem = f"{index}: {len(empty)} of {self._mask_count} objects cover no pixel"
            if 2 * len(empty) > self._mask_count:
                unit = "from 0 to 1" if self._image_fields["is_normalized"] else "in pixels"
                raise InputError(f"{problem}, in {images}. Give their coordinates {unit}.")
            logger.warning("%s and are omitted, in %s.", problem, images)
        if self._box_count:
            logger.warning(
                "%s: %d objects have only a box and become void.", index, self._box_count
            )
        if not is_complete:
            self._check_unannotated_images(index)
        return LabeledDataset(name, self._records, self.classes, read_label)

    def _check_unannotated_images(self, index: Path) -> None:
        names = [record["name"] for record in self._records if not record["objects"]]
        if names and len(names) == len(self._records):
            raise InputError(f"{index} has no annotations. Label the images, and export again.")
        if names:
            logger.warning(
                "%s: %d of %d images have no annotation and count as all background: %s. "
                "Remove those that are not labeled yet.",
                *(index, len(names), len(self._records), format_truncated_list(names)),
            )


def parse_polygons(polygons: Sequence[Any], image: str) -> list[array[float]]:
    """Return the polygons that have at least three points."""
    try:
        parsed = [array("d", np.array(polygon, dtype=float).tobytes()) for polygon in polygons]
    except (TypeError, ValueError) as error:
        raise InputError(f"a polygon of {image} is not a list of numbers. Correct it.") from error
    for polygon in parsed:
        if len(polygon) % 2 or not math.isfinite(sum(polygon)):
            raise InputError(
                f"a polygon of {image} has {len(polygon)} values, which are not pairs of finite x "
                "and y. Correct it."
            )
    return [polygon for polygon in parsed if len(polygon) >= 6]


def _may_have_pixels(segmentation: Any, record: Record) -> bool:
    """Test only the bounds of polygons, since rasterizing them all would slow down opening."""
    if isinstance(segmentation, dict):
        return not is_empty_rle(segmentation)
    if record["is_normalized"]:
        width = height = 1
    else:
        width, height = record.get("width", math.inf), record.get("height", math.inf)
    for polygon in segmentation:
        if not record["is_normalized"] and _is_in_fractions(polygon):
            raise InputError(
                f"a polygon of {record['name']} has coordinates from 0 to 1, so it covers no "
                "pixel. Multiply them by the image's width and height."
            )
        xs, ys = polygon[::2], polygon[1::2]
        extents = min(max(xs), width) - max(min(xs), 0), min(max(ys), height) - max(min(ys), 0)
        is_subpixel = max(extents) < 1 and not record["is_normalized"]
        if min(extents) > 0 and not is_subpixel:
            return True
    return False


def _is_in_fractions(polygon: array[float]) -> bool:
    return all(0 <= value <= 1 for value in polygon) and any(value % 1 for value in polygon)


def read_label(record: Record) -> Label:
    if "height" in record and "width" in record:
        size = record["height"], record["width"]
    else:
        size = read_image_size(record["file_name"])
    objects = [(_compute_runs(x.segmentation, size, record), x) for x in record["objects"]]
    objects.sort(key=lambda pair: (pair[1].layer, -pair[0][1::2].sum()))
    column_major_ids = np.ones(size[0] * size[1], dtype=np.int32)
    segments = {1: Segment(0)} if record["has_background"] else {}
    stuff_ids = {segment: segment_id for segment_id, segment in segments.items()}
    for segment_id, (runs, (_, segment, _, is_stuff)) in enumerate(objects, 2):
        if segment is not None:
            segment_id = stuff_ids.setdefault(segment, segment_id) if is_stuff else segment_id
            segments[segment_id] = segment
        edges = runs.cumsum().tolist()
        for start, stop in zip(edges[::2], edges[1::2], strict=False):
            column_major_ids[start:stop] = segment_id
    ids = np.ascontiguousarray(column_major_ids.reshape(size, order="F"))
    del column_major_ids  # `from_ids` allocates another map.
    return Label.from_ids(ids, segments)


def _compute_runs(segmentation: Any, size: Size, record: Record) -> np.ndarray:
    if isinstance(segmentation, list):
        scale = size[::-1] if record["is_normalized"] else 1
        polygons = [(np.reshape(polygon, (-1, 2)) * scale).ravel() for polygon in segmentation]
        return rasterize_polygons(polygons, size) if polygons else np.zeros(1, int)
    try:
        return parse_runs(segmentation, size)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{record['label_file_name']}: a mask of {record['name']} is not run-length code for "
            f"its size, {size[1]}x{size[0]}. Export the labels again."
        ) from error

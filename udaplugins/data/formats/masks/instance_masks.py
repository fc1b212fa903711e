"""Masks of instance ids, as Cellpose and StarDist use them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.class_table_builder import BACKGROUND, is_background_name
from udaplugins.data.formats.masks.class_lists import ClassList
from udaplugins.data.formats.masks.mask_files import Mask, read_mask
from udaplugins.data.formats.masks.mask_layouts import INSTANCE_DIRECTORIES
from udaplugins.structures import Category, ClassTable, Label, Segment, create_distinct_color
from udaplugins.utils import MAX_UINT16, InputError, check_segment_limit

_MIN_CONNECTED_FRACTION = 0.9  # Of an id's pixels in one region, and of the ids that are so
_MIN_MASKS_TO_COMPARE = 5
_MAX_PLAUSIBLE_CLASS_COUNT = 40  # In one image


class MaskSummary(NamedTuple):
    """The evidence in one mask on whether its values are classes or instances."""

    ids: tuple[int, ...]  # Positive and ascending
    connected_count: int
    is_tool_output: bool  # By its depth or path

    @classmethod
    def from_mask(cls, mask: Mask) -> MaskSummary:
        from skimage.measure import label as label_regions

        ids = tuple(value for value in mask.colors if value > 0)
        regions = label_regions(mask.pixels).ravel()
        areas = np.bincount(regions)
        region_ids = np.zeros(len(areas), np.int64)
        region_ids[regions] = mask.pixels.ravel()
        indices = np.unique(region_ids, return_inverse=True)[1]
        is_dominant = areas >= _MIN_CONNECTED_FRACTION * np.bincount(indices, areas)[indices]
        path = Path(mask.path)
        is_tool_output = (
            (mask.storage == "gray" and mask.pixels.itemsize > 1)
            or path.stem.endswith("_masks")
            or path.parent.name.lower() in INSTANCE_DIRECTORIES
        )
        return cls(ids, int((is_dominant & (region_ids > 0)).sum()), is_tool_output)


def has_instance_ids(summaries: Sequence[MaskSummary]) -> bool:
    """Return whether the evidence rules out class ids. Each id must be one connected region."""
    id_sets = {summary.ids for summary in summaries}
    all_ids, id_count = set[int]().union(*id_sets), sum(len(x.ids) for x in summaries)
    if sum(x.connected_count for x in summaries) < _MIN_CONNECTED_FRACTION * id_count:
        return False
    if max(map(len, id_sets)) > _MAX_PLAUSIBLE_CLASS_COUNT and min(all_ids) < 256:
        return True
    has_void = any(x == max(all_ids) and x - 1 not in all_ids for x in (255, MAX_UINT16))
    has_packed_classes = min(all_ids) >= 256  # As in KITTI
    has_fixed_ids = len(id_sets) == 1 and len(summaries) >= _MIN_MASKS_TO_COMPARE
    if has_void or has_packed_classes or has_fixed_ids:
        return False
    is_counted = len(id_sets) >= _MIN_MASKS_TO_COMPARE and all(x[-1] == len(x) for x in id_sets)
    return is_counted or all(summary.is_tool_output for summary in summaries)


def open_instance_masks(
    name: str, records: Sequence[Record], class_list: ClassList | None = None
) -> LabeledDataset:
    """Open masks of one thing class. `class_list` can name it."""
    thing = Category("object", create_distinct_color(1), is_thing=True)
    if class_list is not None:
        things = [x for x in class_list.classes if not is_background_name(x.name)]
        if len(things) != 1:
            raise InputError(
                f"{class_list.origin} lists {len(things)} classes besides background, but instance "
                "ids have no class. List one, or keep masks of classes in labels/ and of instance "
                "ids in instances/."
            )
        thing = Category(things[0].name, things[0].color, is_thing=True)
    return LabeledDataset(name, records, ClassTable((BACKGROUND, thing)), _read_instance_label)


def _read_instance_label(record: Record) -> Label:
    """0 is background, and negative ids are void, as in StarDist."""
    mask = read_mask(record["label_file_name"])
    ids = mask.pixels
    if set(mask.colors) - {0} in ({255}, {MAX_UINT16}):  # White is no id, but a binary mask.
        from skimage.measure import label as label_regions

        ids = label_regions(ids)

    def create_segments(values: list[int]) -> dict[int, Segment]:
        check_segment_limit(len(values), mask.path)
        return {value: Segment(int(value > 0)) for value in values if value >= 0}

    return Label.from_ids(ids, create_segments)

"""Reading a dataset from masks of classes and, for its things, masks of instance ids."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.masks.class_lists import VOC_VOID_COLOR, ClassList
from udaplugins.data.formats.masks.mask_files import pack_color, read_mask
from udaplugins.data.formats.masks.mask_pairing import add_instance_files
from udaplugins.data.formats.masks.mask_values import MaskDecoder
from udaplugins.structures import Label, Segment
from udaplugins.utils import InputError, check_segment_limit, format_truncated_list


def open_class_masks(
    name: str,
    records: Sequence[Record],
    class_list: ClassList,
    instance_directory: Path | None = None,
    *,
    allow_stuff_ids: bool = False,
) -> LabeledDataset:
    """Without `instance_directory`, all classes are stuff.

    Unless `allow_stuff_ids`, an instance that lies only on stuff is an error, as it would be lost.
    """
    decoder = MaskDecoder(class_list, records)
    # As a part of the records, a changed mapping invalidates the cached statistics.
    digest = hashlib.sha256(ascii((class_list, decoder.encodings)).encode()).hexdigest()[:16]
    for record in records:
        record["value_mapping"] = digest
    if instance_directory is None:
        return LabeledDataset(name, records, class_list.classes.as_stuff(), decoder)
    add_instance_files(records, instance_directory)
    read_label = partial(_read_panoptic_label, decoder, allow_stuff_ids)
    return LabeledDataset(name, records, class_list.classes, read_label)


def _read_panoptic_label(decoder: MaskDecoder, allow_stuff_ids: bool, record: Record) -> Label:
    """Split each thing class by instance id. Its pixels without an id are a crowd."""
    label, mask = decoder(record), read_mask(record["instance_file_name"])
    classes = decoder.class_list.classes
    if mask.pixels.shape != label.segment_map.shape:
        raise InputError(
            f"{mask.path} and {record['label_file_name']} differ in size. Make them equal."
        )
    void = pack_color(VOC_VOID_COLOR)
    has_void = mask.storage == "rgb" or 254 not in mask.colors
    void_ids = {0, *(x for x, color in mask.colors.items() if color == void and has_void)}
    # The high half is the segment id of the class, and the low half the instance id.
    keys = label.segment_map.astype(np.int64) << 32
    keys |= mask.pixels.astype(np.uint32)
    is_thing = np.array([False, *(classes[x.class_id].is_thing for x in label.segments)])

    def merge_keys(values: np.ndarray) -> np.ndarray:
        segment_ids, instance_ids = np.divmod(values, 2**32)
        has_id = ~np.isin(instance_ids, list(void_ids))
        is_instance = is_thing[segment_ids] & has_id
        on_stuff = instance_ids[has_id & (segment_ids > 0) & ~is_instance]
        lost = np.setdiff1d(on_stuff, instance_ids[is_instance]).tolist()
        if lost and not allow_stuff_ids:
            raise InputError(
                f"{mask.path} has the instances {format_truncated_list(lost)}, where "
                f"{record['label_file_name']} has no thing. Paint their class there, or erase them."
            )
        return np.where(is_instance, values, segment_ids << 32)

    def create_segments(values: list[int]) -> dict[int, Segment]:
        check_segment_limit(len(values), mask.path)
        return {
            x: Segment(label.segments[i - 1].class_id, bool(is_thing[i]) and not x % 2**32)
            for x in values
            if (i := x >> 32)
        }

    return Label.from_ids(keys, create_segments, merge_keys)

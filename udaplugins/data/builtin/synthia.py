"""SYNTHIA-RAND-CITYSCAPES, from `RGB/` and `GT/LABELS/`, in Cityscapes' 19 classes."""

from functools import partial

import numpy as np

from udaplugins.data.builtin.cityscapes import CLASSES
from udaplugins.data.dataset import Record, find_dataset_directory, make_record
from udaplugins.data.images import list_images, read_png
from udaplugins.structures import Label, Segment
from udaplugins.utils import InputError, format_truncated_list

# The other SYNTHIA ids are void: 0, 13 (parking slot), 14 (road work) and 22 (lane marking).
_CLASS_NAMES = {
    1: "sky",
    2: "building",
    3: "road",
    4: "sidewalk",
    5: "fence",
    6: "vegetation",
    7: "pole",
    8: "car",
    9: "traffic sign",
    10: "person",
    11: "bicycle",
    12: "motorcycle",
    15: "traffic light",
    16: "terrain",
    17: "rider",
    18: "truck",
    19: "bus",
    20: "train",
    21: "wall",
}
_MAX_SYNTHIA_ID = 22
_HINT = "Use GT/LABELS as downloaded: saving it again can swap or scale the channels."
_CLASS_IDS = {synthia_id: CLASSES.names.index(name) for synthia_id, name in _CLASS_NAMES.items()}
# Only things have instances: this is ANDed with the instance channel.
_INSTANCE_MASKS = np.zeros(2**16, dtype=np.uint16)
_INSTANCE_MASKS[[k for k, class_id in _CLASS_IDS.items() if CLASSES[class_id].is_thing]] = 0xFFFF


def list_records() -> list[Record]:
    candidates = "synthia/RGB", "synthia/RAND_CITYSCAPES/RGB"
    images = find_dataset_directory("SYNTHIA", "SYNTHIA-RAND-CITYSCAPES", *candidates)
    labels = images.parent / "GT/LABELS"
    return [make_record(image, images, labels / image.name) for image in list_images(images)]


def read_label(record: Record) -> Label:
    pixels = read_png(record["label_file_name"])
    if pixels.ndim != 3 or pixels.dtype != np.uint16:
        raise InputError(
            f"{record['label_file_name']} is not a 16-bit color PNG. Use GT/LABELS as downloaded: "
            "converting it to 8 bits loses the classes."
        )
    # Red is the class and green the instance. They are read as one number, without a copy.
    path, ids = record["label_file_name"], pixels[..., :2].view(np.uint32)[..., 0]
    label = Label.from_ids(ids, partial(_get_segments, path), _to_segment_ids)
    if not label.segments and pixels[..., 1:3].any():
        raise InputError(f"{path} has no class in its red channel. {_HINT}")
    return label


def _to_segment_ids(values: np.ndarray) -> np.ndarray:
    synthia_ids, instances = values.view(np.uint16).reshape(-1, 2).T
    return synthia_ids.astype(np.uint32) << 16 | instances & _INSTANCE_MASKS.take(synthia_ids)


def _get_segments(path: str, values: list[int]) -> dict[int, Segment]:
    if invalid := sorted({i >> 16 for i in values if i >> 16 > _MAX_SYNTHIA_ID}):
        raise InputError(
            f"{path} has the class ids {format_truncated_list(invalid)}, but SYNTHIA's end at "
            f"{_MAX_SYNTHIA_ID}. {_HINT}"
        )
    return {i: Segment(_CLASS_IDS[i >> 16]) for i in values if i >> 16 in _CLASS_IDS}

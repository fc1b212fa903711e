"""GTA5, from `images/` and `labels/`: Cityscapes' 19 classes, without instances."""

from collections.abc import Collection, Sequence
from itertools import batched

import numpy as np

from udaplugins.data.builtin import cityscapes
from udaplugins.data.dataset import Record, find_dataset_directory, make_record
from udaplugins.data.images import list_images, open_with_pillow
from udaplugins.data.transforms import resize_ids
from udaplugins.structures import Color, Label, count_ids
from udaplugins.utils import InputError

CLASSES = cityscapes.CLASSES.as_stuff()
_LABEL_ID_BY_COLOR = {CLASSES[i].color: x for x, i in cityscapes.LABEL_ID_TO_CLASS_ID.items()}


def list_records() -> list[Record]:
    images = find_dataset_directory("GTA5", "its image and label archives", "gta5/images")
    return [make_record(x, images, images.parent / "labels" / x.name) for x in list_images(images)]


def read_label(record: Record) -> Label:
    with open_with_pillow(record["label_file_name"]) as label:
        if label.mode != "P":
            raise InputError(
                f"{record['label_file_name']} is not a palette PNG. Use the file as downloaded: "
                "converting it to color or gray loses the label ids."
            )
        label_ids = np.asarray(label)
        colors = list(batched(label.getpalette() or (), 3, strict=True))
    # About sixty of the download's labels are not the size of their image.
    with open_with_pillow(record["file_name"]) as image:
        label_ids = resize_ids(label_ids, (image.height, image.width))
    _check_palette(colors, count_ids(label_ids), record["label_file_name"])
    return cityscapes.convert_label_ids(label_ids, record["label_file_name"])


def _check_palette(colors: Sequence[Color], indices: Collection[int], path: str) -> None:
    """An optimizer or editor keeps the colors, but renumbers the indices."""
    for index, color in enumerate(colors):
        label_id = _LABEL_ID_BY_COLOR.get(color, index)
        # The pole group and the license plate repeat the color of an evaluated class.
        if index in indices and index != label_id and colors[label_id : label_id + 1] != [color]:
            raise InputError(
                f"{path} has the color {color} at the palette index {index}, not {label_id}. Use "
                "the file as downloaded: saving it again can renumber the label ids."
            )

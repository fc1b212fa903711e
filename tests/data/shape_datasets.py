"""Helpers for the tests of the YOLO, LabelMe and CVAT formats."""

import numpy as np
import pytest
from PIL import Image

from udaplugins.data import open_dataset
from udaplugins.utils import InputError

WIDTH, HEIGHT = 40, 20


def write_files(directory, files):
    """Write text or bytes by relative path. None is a black image."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (WIDTH, HEIGHT)).save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def read_areas(path):
    """Return the sorted (class name, area) of each image's segments, without the background."""
    dataset, areas = open_dataset(str(path)), {}
    for record in dataset.records:
        label = dataset.read(record)[1]
        names = [dataset.classes[segment.class_id].name for segment in label.segments]
        pairs = [*zip(names, label.compute_areas().tolist(), strict=True)]
        pairs.append(("void", int(np.sum(label.segment_map == 0))))
        areas[record["name"]] = sorted(x for x in pairs if x[0] != "background" and x[1])
    return areas


def get_refusal_message(path):
    with pytest.raises(InputError) as error:
        read_areas(path)
    return str(error.value)

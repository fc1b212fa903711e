"""Parsing one LabelMe JSON file, and finding its image."""

import base64
import hashlib
import io
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from udaplugins.data.dataset import Record
from udaplugins.data.formats.coco.coco_json import open_json
from udaplugins.data.formats.vector import shapes
from udaplugins.data.formats.vector.file_lookup import (
    ImageIndex,
    to_absolute_path,
)
from udaplugins.data.formats.vector.shapes import Shape
from udaplugins.data.images import read_image_size
from udaplugins.utils import (
    InputError,
    check_pixel_limit,
    get_cached_path,
)

_POLYGON_TYPES = ("polygon", "rectangle", "oriented_rectangle", "rotation", "quadrilateral")
REGION_TYPES = (*_POLYGON_TYPES, "mask", "circle", "ellipse")

type ParsedImage = tuple[Record, list[Shape]]


class _PngMask(NamedTuple):
    encoded: bytes
    left: int
    top: int

    def decode_crop(self) -> tuple[np.ndarray, int, int]:
        try:
            with Image.open(io.BytesIO(self.encoded), formats=["PNG"]) as image:
                mask = np.atleast_3d(np.array(image))[..., :3].any(axis=2)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError("invalid PNG") from error
        return mask, self.left, self.top


def read_label_file(
    file: Path, index: ImageIndex, directory: Path, type_counts: Counter[str]
) -> ParsedImage:
    with open_json(file, "LabelMe JSON") as content:
        drawn = [shape for x in content["shapes"] if (shape := _parse_shape(x, type_counts))]
        image = _find_image(file, content, index)
        if image.is_relative_to(directory):
            name = image.relative_to(directory).as_posix().removeprefix("images/")
        else:
            name = (file.parent.relative_to(directory) / image.name).as_posix()
        if content.get("imageHeight") and content.get("imageWidth"):
            height, width = int(content["imageHeight"]), int(content["imageWidth"])
        else:
            height, width = read_image_size(image)
        if min(height, width) < 1:
            raise ValueError(f"its size is {width}x{height}")
        check_pixel_limit(width, height, file)
    record = {"name": name, "file_name": str(image), "label_file_name": str(file)}
    return {**record, "height": height, "width": width}, drawn


def _find_image(file: Path, content: dict[str, Any], index: ImageIndex) -> Path:
    """`imagePath` is stale if the files were renamed or moved, so the JSON's name comes first."""
    written = PureWindowsPath(content.get("imagePath") or f"{file.stem}.png")
    declared = to_absolute_path(file.parent / written.as_posix())
    renamed = file.with_suffix(written.suffix)
    for image in [declared, renamed] if declared.stem == file.stem else [renamed]:
        if image != file and image.is_file():
            return image
    names = [f"{file.parent.name}/{renamed.name}", f"{file.parent.name}/{file.stem}"]
    # Another split or day may have an image of the same name, so `imageData` is safer.
    names += [] if content.get("imageData") or declared.is_file() else [renamed.name, file.stem]
    if found := next(filter(None, map(index.find_image, names)), None):
        return found
    if not content.get("imageData"):
        return declared
    encoded = base64.b64decode(content["imageData"])
    # As a file, the image can be copied, and read by loader workers.
    suffix = ".png" if encoded.startswith(b"\x89PNG") else ".jpg"
    name = f"labelme/{hashlib.sha256(encoded).hexdigest()[:24]}/{file.stem}{suffix}"
    return get_cached_path(name, lambda path: path.write_bytes(encoded))


def _parse_shape(entry: dict[str, Any], type_counts: Counter[str]) -> Shape | None:
    kind = entry.get("shape_type") or "polygon"
    points = np.array(entry["points"], float).reshape(-1, 2)
    geometry: Any = points
    type_counts[kind] += 1
    if kind == "mask":
        geometry = _PngMask(base64.b64decode(entry["mask"]), *map(round, points[0].tolist()))
    elif kind == "rectangle" and len(points) == 2:  # X-AnyLabeling stores all four corners.
        geometry = shapes.create_rectangle(*points.ravel())
    elif kind == "circle":
        radius = np.hypot(*(points[1] - points[0]))
        geometry = shapes.create_ellipse(points[0], (radius, 0), (0, radius))
    elif kind == "ellipse":  # The corners of its rotated box
        geometry = shapes.create_ellipse(points.mean(axis=0), *np.diff(points[:3], axis=0) / 2)
    elif kind not in _POLYGON_TYPES:
        return None
    if entry["label"] is None or not (class_name := str(entry["label"]).strip()):
        raise InputError("a shape has no label. Give it one.")
    is_crowd = (entry.get("flags") or {}).get("iscrowd") is True
    group_id = None if entry.get("group_id") in (None, "") else str(entry["group_id"])
    return Shape(class_name, geometry, group_id, is_crowd, shapes.parse_score(entry.get("score")))

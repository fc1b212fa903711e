"""Writing LabelMe JSON beside each image, where LabelMe looks for it."""

import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from udaplugins.data.formats import text_files
from udaplugins.data.formats.class_table_builder import VOID_NAME
from udaplugins.data.formats.label_writer import ImageName, LabelWriter
from udaplugins.data.formats.vector.polygon_tracing import trace_polygons
from udaplugins.data.formats.vector.shapes import crop_drawn_masks
from udaplugins.structures import ClassTable, Label

NAMES_FILE = "labels.txt"


class LabelMeWriter(LabelWriter):
    index_files = (NAMES_FILE, text_files.STUFF_FILE)

    def __init__(self, directory: Path, classes: ClassTable) -> None:
        super().__init__(directory, classes)
        text_files.check_printable_names(classes, "labelme")

    def get_image_file(self, image: ImageName) -> str:
        return f"images/{image.unique_name}"

    def list_label_files(self, image: ImageName) -> list[str]:
        return [f"images/{image.stem}.json"]

    def write_label(self, image: ImageName, label: Label) -> None:
        shapes: list[dict[str, Any]] = []
        for name, segment, left, top, mask in crop_drawn_masks(label, self.classes):
            polygons = trace_polygons(mask, (left, top), self.changed_pixels)
            fields: dict[str, Any] = {"group_id": None, "shape_type": "polygon", "flags": {}}
            if segment is not None and self.classes[segment.class_id].is_thing:
                fields["group_id"] = len(shapes) + 1 if len(polygons) > 1 else None
                fields["flags"] = {"iscrowd": True} if segment.is_crowd else {}
                fields["score"] = round(
                    float(segment.score), 6
                )  # X-AnyLabeling's. LabelMe keeps it.
            shapes += [{"label": name, "points": x.tolist(), **fields} for x in polygons]
        content = {
            "version": "5.0.1",
            "flags": {},
            "shapes": shapes,
            "imagePath": PurePosixPath(image.unique_name).name,
            "imageData": None,
            "imageHeight": label.segment_map.shape[0],
            "imageWidth": label.segment_map.shape[1],
        }
        path = self.directory / self.list_label_files(image)[0]
        text_files.write_lines(path, [json.dumps(content)])

    def write_index(self, entries: Sequence[Any]) -> None:
        text_files.write_lines(self.directory / NAMES_FILE, [VOID_NAME, *self.classes.names])
        text_files.write_stuff_names(self.directory, self.classes)

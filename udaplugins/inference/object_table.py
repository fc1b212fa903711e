"""`objects.csv`: one row for each predicted thing."""

import csv
from collections.abc import Sequence
from typing import Any

from udaplugins.data import ImageName, LabelWriter
from udaplugins.structures import Label
from udaplugins.utils import escape_cell, write_atomically

_COLUMNS = (
    *("image", "id", "class", "score", "area"),
    *("box_x", "box_y", "box_width", "box_height", "centroid_x", "centroid_y"),
)


class ObjectTableWriter(LabelWriter):
    """`id` is the segment's id in the panoptic map. Coordinates count from the image's corner."""

    index_files = ("objects.csv",)

    def get_image_file(self, image: ImageName) -> None:
        return None

    def write_label(self, image: ImageName, label: Label) -> Any:
        areas, boxes = label.compute_areas().tolist(), label.compute_boxes()
        boxes[:, 2:] -= boxes[:, :2]
        centroids = label.compute_centroids().round(2).tolist()
        rows = zip(label.segments, areas, boxes.tolist(), centroids, strict=True)
        return image.name, [
            [segment_id, x.class_id, round(x.score, 4), area, *box, *centroid]
            for segment_id, (x, area, box, centroid) in enumerate(rows, 1)
            if area and self.classes[x.class_id].is_thing
        ]

    def write_index(self, entries: Sequence[Any]) -> None:
        class_names = [escape_cell(name) for name in self.classes.names]
        with (
            write_atomically(self.directory / self.index_files[0]) as temporary_path,
            temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerow(_COLUMNS)
            for name, rows in entries:
                table.writerows([escape_cell(name), i, class_names[k], *x] for i, k, *x in rows)

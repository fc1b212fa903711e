"""Reading and writing COCO instance JSON: polygons and RLE, over a `background` class.

COCO has no void. Our own files keep it in an image's `void` field, which other tools ignore, and
`info.has_background` says whether their classes include the background.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.class_table_builder import BACKGROUND, VOID_NAME, is_background_name
from udaplugins.data.formats.coco import coco_json
from udaplugins.data.formats.coco.coco_json import CocoDataset, Entry, normalize_id, parse_flag
from udaplugins.data.formats.label_format import LABEL_FORMAT_REGISTRY
from udaplugins.data.formats.label_writer import ImageName, LabelWriter
from udaplugins.data.formats.object_labels import BOTTOM_LAYER, ObjectDatasetBuilder, parse_polygons
from udaplugins.data.formats.run_lengths import describe_segments
from udaplugins.structures import ClassTable, Label
from udaplugins.utils import write_text


@LABEL_FORMAT_REGISTRY.register()
class CocoInstancesFormat(coco_json.CocoFormat):
    name = "coco-instances"

    def create_writer(self, directory: Path, classes: ClassTable) -> LabelWriter:
        return CocoInstancesWriter(directory, classes)

    def parse_index(self, name: str, index: Path, content: Entry) -> LabeledDataset:
        annotations, info = content.get("annotations") or [], content.get("info")
        is_own_file = isinstance(info, dict) and "has_background" in info
        has_background = not is_own_file or parse_flag(content["info"]["has_background"])
        builder = ObjectDatasetBuilder(has_background=has_background)
        class_ids = _add_classes(builder, content, annotations)
        records = coco_json.parse_image_records(content, index)
        void_masks = {
            normalize_id(x["id"]): x.get("void") for x in content["images"] if is_own_file
        }
        # Datumaro, CVAT with its `attributes`, and others set `iscrowd` on every mask, to mean RLE.
        has_crowds = is_own_file or not (
            coco_json.is_datumaro_export(content)
            or all(parse_flag(entry.get("iscrowd")) for entry in annotations)
        )
        for image_id, entries in coco_json.group_annotations(annotations, records).items():
            record = builder.add_image(records[image_id] | {"label_file_name": str(index)})
            if void_mask := void_masks.get(image_id):
                builder.add_object(record, void_mask, None, layer=BOTTOM_LAYER)
            for entry in entries:
                class_id = coco_json.get_class_id(entry, class_ids, record["name"])
                _add_annotation(builder, record, entry, class_id, has_crowds)
        dataset = builder.build(name, index, is_complete=is_own_file)
        return CocoDataset(**vars(dataset), class_ids=class_ids)


def _add_classes(
    builder: ObjectDatasetBuilder, content: Entry, annotations: list[Entry]
) -> dict[str, int | None]:
    """Return the class id of each category id."""
    entries = coco_json.parse_categories(content)
    used_ids = {normalize_id(annotation["category_id"]) for annotation in annotations}
    parents = {entry.get("supercategory") for entry in entries.values()}
    class_ids = {}
    for category_id, entry in entries.items():
        # Roboflow lists the project's name as a category, the parent of all the others.
        is_project = entry["name"] in parents and entry.get("supercategory") == "none"
        if category_id in used_ids or not is_project:
            is_thing = entry.get("isthing") in (None, "") or parse_flag(entry["isthing"])
            class_ids[category_id] = builder.add_class(entry["name"], entry.get("color"), is_thing)
    return class_ids


def _add_annotation(
    builder: ObjectDatasetBuilder,
    record: Record,
    entry: Entry,
    class_id: int | None,
    has_crowds: bool,
) -> None:
    mask = entry.get("segmentation")
    if mask and not isinstance(mask, dict):
        # One polygon may stand alone, flat or as a list of points.
        is_nested = any(isinstance(part, list) and len(part) != 2 for part in mask)
        mask = parse_polygons(mask if is_nested else [mask], record["name"])
    if mask or not entry.get("bbox"):
        is_crowd = parse_flag(entry.get("iscrowd")) and has_crowds and "attributes" not in entry
        score = coco_json.parse_score(entry)
        builder.add_object(record, mask or [], class_id, is_crowd=is_crowd, score=score)
    else:
        x, y, width, height = map(float, entry["bbox"])
        builder.add_box(record, x, y, x + width, y + height)


class CocoInstancesWriter(LabelWriter):
    """Writes every segment but the background as RLE. All ids count from 1, as importers need."""

    index_files = ("instances.json",)

    def __init__(self, directory: Path, classes: ClassTable) -> None:
        super().__init__(directory, classes)
        # Otherwise, the reader would merge or rename them, so they are ordinary categories.
        backgrounds = [(x.name, x.is_thing) for x in classes if is_background_name(x.name)]
        has_background = backgrounds == [(BACKGROUND.name, False)]
        self._background_id = classes.find(BACKGROUND.name) if has_background else None
        categories = (x for i, x in enumerate(classes) if i != self._background_id)
        self._listed_classes = ClassTable(tuple(categories))
        self._listed_ids = [self._listed_classes.find(name) for name in classes.names]

    def write_label(self, image: ImageName, label: Label) -> Any:
        height, width = label.segment_map.shape
        entry, annotations = {"file_name": image.name, "width": width, "height": height}, []
        for segment_id, mask in describe_segments(label):
            if not segment_id:
                entry["void"] = mask["segmentation"]
                continue
            segment = label.segments[segment_id - 1]
            if segment.class_id == self.classes.find(VOID_NAME):
                self.changed_pixels[f"the class {VOID_NAME} became void"] += mask["area"]
            if (listed_id := self._listed_ids[segment.class_id]) is not None:
                segment = segment._replace(class_id=listed_id)
                annotations.append(
                    mask | coco_json.format_segment(segment, self._listed_classes, 1)
                )
            elif segment.is_crowd:
                self.changed_pixels["background lost its crowd flag"] += mask["area"]
        return entry, annotations

    def write_index(self, entries: Sequence[Any]) -> None:
        annotations = (
            {"image_id": i, **x} for i, (_, group) in enumerate(entries, 1) for x in group
        )
        content = {
            "info": {"has_background": self._background_id is not None},
            "licenses": [],
            "categories": coco_json.format_categories(self._listed_classes, 1),
            "images": [{"id": i, **image} for i, (image, _) in enumerate(entries, 1)],
            "annotations": [{"id": i, **x} for i, x in enumerate(annotations, 1)],
        }
        write_text(self.directory / "instances.json", json.dumps(content))

"""A dataset that was registered in Detectron2's standard panoptic format."""

import os
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, Metadata, MetadataCatalog

from udaplugins.data.dataset import LabeledDataset, make_record
from udaplugins.data.formats.coco.coco_json import CocoDataset, normalize_id
from udaplugins.data.formats.coco.coco_panoptic import read_label
from udaplugins.structures import Category, ClassTable, Segment, parse_color
from udaplugins.utils import InputError

type _CategoryKey = tuple[int, bool]  # `category_id` and `isthing`


def open_detectron2_dataset(name: str) -> LabeledDataset:
    """A segment's `category_id` indexes `thing_classes` if it is a thing, else `stuff_classes`."""
    dicts, metadata = DatasetCatalog.get(name), MetadataCatalog.get(name)
    if not all("pan_seg_file_name" in entry and "segments_info" in entry for entry in dicts):
        raise InputError(
            f"The dataset {name!r} has no `pan_seg_file_name` and `segments_info`. Register it "
            "in Detectron2's panoptic format, or give the path of its COCO JSON."
        )
    thing_ids = set(metadata.get("thing_dataset_id_to_contiguous_id", {}).values())

    def get_category_key(info: dict[str, Any]) -> _CategoryKey:
        return info["category_id"], bool(info.get("isthing", info["category_id"] in thing_ids))

    used_keys = {get_category_key(info) for entry in dicts for info in entry["segments_info"]}
    categories = _parse_categories(metadata, used_keys)
    if unknown := sorted(used_keys - categories.keys()):
        category_id, is_thing = unknown[0]
        raise InputError(
            f"The dataset {name!r} uses the category id {category_id}, which is not an index of "
            f"its metadata's {'thing' if is_thing else 'stuff'}_classes. Use contiguous ids."
        )
    class_ids = {key: class_id for class_id, key in enumerate(categories)}
    root = os.path.commonpath([Path(e["file_name"]).absolute().parent for e in dicts] or [Path()])
    records = []
    for entry in dicts:
        segments = {
            info["id"]: Segment(class_ids[get_category_key(info)], bool(info.get("iscrowd")))
            for info in entry["segments_info"]
        }
        image, label = Path(entry["file_name"]).absolute(), entry["pan_seg_file_name"]
        records.append(make_record(image, Path(root), label) | {"segments": segments})
        if "image_id" in entry:
            records[-1]["coco_image_id"] = normalize_id(entry["image_id"])
    ids_by_category = {
        str(category_id): class_ids[key]
        for kind in ("stuff", "thing")
        for category_id, index in metadata.get(f"{kind}_dataset_id_to_contiguous_id", {}).items()
        if (key := (index, kind == "thing")) in class_ids
    }
    classes = ClassTable(tuple(categories.values()))
    return CocoDataset(name, records, classes, read_label, ids_by_category)


def _parse_categories(
    metadata: Metadata, used_keys: set[_CategoryKey]
) -> dict[_CategoryKey, Category]:
    """Both lists may name every class, as COCO's do. Id maps and segments identify the things."""
    categories: dict[_CategoryKey, Category] = {}
    confirmed_keys = set(used_keys)
    for kind, is_thing in (("thing", True), ("stuff", False)):
        colors = dict(enumerate(metadata.get(f"{kind}_colors", ())))
        for i, name in enumerate(metadata.get(f"{kind}_classes", ())):
            color = parse_color(colors.get(i), len(categories))
            categories[i, is_thing] = Category(name, color, is_thing)
        mapped = metadata.get(f"{kind}_dataset_id_to_contiguous_id", {}).values()
        confirmed_keys |= {(i, is_thing) for i in mapped}
    key_by_name: dict[str, _CategoryKey] = {}
    for key in sorted(categories, key=lambda key: key not in confirmed_keys):
        key_by_name.setdefault(categories[key].name, key)
    return {key: categories[key] for key in sorted(key_by_name.values())}

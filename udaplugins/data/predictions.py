"""Opening saved predictions, to score them against a labeled dataset."""

from pathlib import Path, PurePosixPath

from udaplugins.data.catalog import open_dataset
from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.coco import coco_json, coco_panoptic
from udaplugins.data.formats.coco.coco_detection import (
    PANOPTIC,
    detect_coco_format,
    find_json_files,
)
from udaplugins.data.formats.coco.coco_json import CocoDataset, Entry, normalize_id
from udaplugins.data.formats.label_format import split_format_name
from udaplugins.utils import InputError


def open_predictions(name: str, truth: LabeledDataset) -> LabeledDataset:
    """Open predictions in any label format. Of several in one directory, COCO panoptic is read.

    A COCO panoptic results file has no `images` and may have no `categories`. Its ids are then
    those of `truth`, and its records get the names of `truth`'s.
    """
    format_name, path = split_format_name(name)
    indices = find_json_files(Path(path).expanduser()) if format_name in ("", PANOPTIC) else []
    if len(indices) != 1 or detect_coco_format(indices[0]) != PANOPTIC:
        return open_dataset(name, need_images=False)
    with coco_json.open_json(index := indices[0]) as content:
        if content.get("categories"):
            classes, class_ids = coco_panoptic.parse_classes(content)
        elif isinstance(truth, CocoDataset) and truth.class_ids:
            classes, class_ids = truth.classes, dict(truth.class_ids)
        else:
            raise InputError(f"it has no `categories`, and {truth.name} has no COCO ids. Add them.")
        if content.get("images"):
            records = coco_panoptic.parse_records(content, index, class_ids)
        else:
            pairs = _pair_results(content["annotations"], truth)
            records = coco_panoptic.attach_labels(pairs, index, class_ids)
    predictions = LabeledDataset(name, records, classes, coco_panoptic.read_label)
    predictions.check_files("label_file_name")
    return predictions


def _pair_results(annotations: list[Entry], truth: LabeledDataset) -> list[tuple[Record, Entry]]:
    entries = ((normalize_id(entry["image_id"]), entry) for entry in annotations)
    results = coco_json.build_unique_index(entries, "annotated image id")
    records = ((_get_image_id(record), record) for record in truth.records)
    pairs = [
        ({"name": record["name"], "file_name": record["file_name"]}, results[image_id])
        for image_id, record in coco_json.build_unique_index(records, "true image id").items()
        if image_id in results
    ]
    if not pairs:
        raise InputError(
            f"none of its image ids is one of {truth.name}, such as "
            f"{_get_image_id(truth.records[0])}. Use those ids, or list the `images`."
        )
    return pairs


def _get_image_id(record: Record) -> str:
    """Outside COCO, an image's id is its file stem, as cityscapesScripts shortens it."""
    stem = PurePosixPath(record["name"]).stem.removesuffix("_leftImg8bit")
    return record.get("coco_image_id", stem)

"""Reading and writing COCO panoptic JSON, with its PNGs in a directory of the same name."""

import json
import logging
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.class_table_builder import ClassTableBuilder
from udaplugins.data.formats.coco import coco_json
from udaplugins.data.formats.coco.coco_json import CocoDataset, Entry, normalize_id, parse_flag
from udaplugins.data.formats.file_resolution import resolve_files
from udaplugins.data.formats.label_format import LABEL_FORMAT_REGISTRY
from udaplugins.data.formats.label_writer import ImageName, LabelWriter
from udaplugins.data.formats.run_lengths import STRIP_PIXELS, describe_segments
from udaplugins.data.images import read_png
from udaplugins.structures import ClassTable, Label, Segment
from udaplugins.utils import (
    MAX_SCANNED_RECORDS,
    InputError,
    check_segment_limit,
    format_truncated_list,
    write_atomically,
    write_text,
)

logger = logging.getLogger(__name__)


@LABEL_FORMAT_REGISTRY.register()
class CocoPanopticFormat(coco_json.CocoFormat):
    name = "coco-panoptic"

    def create_writer(self, directory: Path, classes: ClassTable) -> LabelWriter:
        return CocoPanopticWriter(directory, classes)

    def parse_index(self, name: str, index: Path, content: Entry) -> LabeledDataset:
        classes, class_ids = parse_classes(content)
        records = parse_records(content, index, class_ids)
        if coco_json.is_datumaro_export(content) and not classes.things:
            logger.warning(
                "%s: Datumaro marks every class as stuff. Set `isthing` to 1 for objects.", index
            )
        return CocoDataset(name, records, classes, read_label, class_ids)


def parse_classes(content: Entry) -> tuple[ClassTable, dict[str, int | None]]:
    """Return the table, and the class id of each category id."""
    builder, class_ids = ClassTableBuilder(has_background=False), {}
    for category_id, entry in coco_json.parse_categories(content).items():
        if entry["isthing"] in (None, ""):
            raise InputError(f"the category {entry['name']} needs `isthing`. Set it to 0 or 1.")
        is_thing = parse_flag(entry["isthing"])
        class_ids[category_id] = builder.add_class(entry["name"], entry.get("color"), is_thing)
    return builder.classes, class_ids


def parse_records(content: Entry, index: Path, class_ids: Mapping[str, int | None]) -> list[Record]:
    """Return the records of the images that have an annotation."""
    subdirectories = {path.name for path in _get_label_directory(index).glob("*/")}
    records = coco_json.parse_image_records(content, index, subdirectories)
    groups = coco_json.group_annotations(content["annotations"], records)
    if not any(groups.values()):
        raise InputError("it has no annotations. Label the images, and export again.")
    # Datumaro writes no annotation for an image without masks.
    if skipped := [records[image_id]["name"] for image_id, x in groups.items() if not x]:
        arguments = index, len(skipped), format_truncated_list(skipped)
        logger.warning("%s: %d images have no annotation and are skipped: %s.", *arguments)
    if repeated := [image_id for image_id, entries in groups.items() if len(entries) > 1]:
        raise InputError(f"the annotated image id {repeated[0]} occurs twice. Make it unique.")
    pairs = [(records[image_id], entries[0]) for image_id, entries in groups.items() if entries]
    return attach_labels(pairs, index, class_ids)


def attach_labels(
    pairs: Sequence[tuple[Record, Entry]], index: Path, class_ids: Mapping[str, int | None]
) -> list[Record]:
    """Return each record with the label file and the segments of its annotation."""
    directory = _get_label_directory(index)
    image_directories = {part for record, _ in pairs for part in record["name"].split("/")[:-1]}
    names = [coco_json.parse_file_name(annotation) for _, annotation in pairs]
    files, records = resolve_files(names, [directory], image_directories), []
    for (record, annotation), name in zip(pairs, names, strict=True):
        infos, image = annotation.get("segments_info") or (), record["name"]
        check_segment_limit(len(infos), image)
        segments = (_parse_segment(info, class_ids, image) for info in infos)
        label: Record = {
            "label_file_name": files[name][1] if name in files else f"{directory}/{name}",
            "segments": coco_json.build_unique_index(segments, f"{image} segment id"),
        }
        if len(pairs) > MAX_SCANNED_RECORDS:
            label["class_areas"] = _sum_areas(infos, label["segments"].values())
        records.append(record | label)
    return records


def _sum_areas(infos: Iterable[Entry], segments: Iterable[Segment | None]) -> dict[int, int] | None:
    """Return the declared area of each class without crowds, or None if one is missing."""
    areas: dict[int, int] = {}
    for info, segment in zip(infos, segments, strict=True):
        if segment is not None and not segment.is_crowd:
            if not isinstance(area := info.get("area"), int | float) or not 0 <= area < 2**32:
                return None
            areas[segment.class_id] = areas.get(segment.class_id, 0) + int(area)
    return areas


def _get_label_directory(index: Path) -> Path:
    return index.with_suffix("") if index.with_suffix("").is_dir() else index.parent / "panoptic"


def _parse_segment(
    info: Entry, class_ids: Mapping[str, int | None], image: str
) -> tuple[int, Segment | None]:
    segment_id = int(normalize_id(info["id"]))
    if (class_id := coco_json.get_class_id(info, class_ids, image)) is None:
        return segment_id, None
    if segment_id == 0:
        raise InputError(f"{image} has a segment with id 0, which means void. Number them from 1.")
    is_crowd = parse_flag(info.get("iscrowd"))
    return segment_id, Segment(class_id, is_crowd, coco_json.parse_score(info))


def read_segment_ids(path: str | Path) -> np.ndarray:
    """Return the (H, W) int32 ids in a panoptic PNG."""
    pixels = read_png(path)
    if pixels.ndim != 3 or pixels.shape[2] < 3 or pixels.dtype != np.uint8:
        raise InputError(
            f"{path} is not an 8-bit color PNG. Store each segment id as R + 256 G + 65536 B."
        )
    ids = pixels[..., 2].astype(np.int32)
    for channel in (1, 0):
        ids <<= 8
        ids |= pixels[..., channel]
    return ids


def read_label(record: Record) -> Label:
    path = record["label_file_name"]

    def get_segments(ids: list[int]) -> dict[int, Segment]:
        if unlisted := [i for i in ids if i and i not in record["segments"]]:
            raise InputError(
                f"{path} has the segment ids {format_truncated_list(unlisted)}, which its JSON "
                "does not list. Add them to its `segments_info`, or set their pixels to 0."
            )
        return {i: segment for i, segment in record["segments"].items() if segment}

    return Label.from_ids(read_segment_ids(path), get_segments)


def _write_segment_ids(path: Path, ids: np.ndarray) -> None:
    """Write a panoptic PNG in strips. Image libraries need an RGB copy of the whole map."""
    height, width = ids.shape
    step, compressor = STRIP_PIXELS // width + 1, zlib.compressobj(1, strategy=zlib.Z_RLE)
    with write_atomically(path, sync=False) as temporary_path, temporary_path.open("wb") as file:

        def write_chunk(chunk: bytes) -> None:
            file.write(struct.pack(">I", len(chunk) - 4) + chunk + zlib.crc32(chunk).to_bytes(4))

        file.write(b"\x89PNG\r\n\x1a\n")
        write_chunk(struct.pack(">4sII5B", b"IHDR", width, height, 8, 2, 0, 0, 0))  # 8-bit RGB
        for top in range(0, height, step):
            strip = ids[top : top + step]
            rows = np.ones((len(strip), 1 + 3 * width), np.uint8)  # Filter 1 stores differences.
            for channel in range(3):
                values = (strip >> 8 * channel).astype(np.uint8)
                rows[:, 1 + channel :: 3] = np.diff(values, prepend=np.uint8(0))
            write_chunk(b"IDAT" + compressor.compress(rows.data))
        write_chunk(b"IDAT" + compressor.flush())
        write_chunk(b"IEND")


class CocoPanopticWriter(LabelWriter):
    """Category ids are class ids, and image ids count from 0."""

    index_files = ("panoptic.json",)

    def list_label_files(self, image: ImageName) -> list[str]:
        return [f"panoptic/{image.stem}.png"]

    def write_label(self, image: ImageName, label: Label) -> Any:
        _write_segment_ids(self.directory / self.list_label_files(image)[0], label.segment_map)
        height, width = label.segment_map.shape
        segments_info = [
            {"id": segment_id, "area": mask["area"], "bbox": mask["bbox"]}
            | coco_json.format_segment(label.segments[segment_id - 1], self.classes, 0)
            for segment_id, mask in describe_segments(label)
            if segment_id
        ]
        annotation = {"file_name": f"{image.stem}.png", "segments_info": segments_info}
        return {"file_name": image.name, "width": width, "height": height}, annotation

    def write_index(self, entries: Sequence[Any]) -> None:
        content = {
            "info": {},
            "images": [{"id": i, **image} for i, (image, _) in enumerate(entries)],
            "annotations": [{"image_id": i, **x} for i, (_, x) in enumerate(entries)],
            "categories": coco_json.format_categories(self.classes, 0),
        }
        write_text(self.directory / "panoptic.json", json.dumps(content))

"""Writing `labels/`, `instances/` and `classes.json`."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from udaplugins.data.formats.label_writer import ImageName, LabelWriter
from udaplugins.structures import Label
from udaplugins.utils import MAX_UINT16, write_atomically, write_json

_STRIP_PIXELS = 2**20


class MaskWriter(LabelWriter):
    """An instance's id is its segment id. A crowd has its class, and the instance id 0.

    An image's entry is whether it has a class other than 0.
    """

    index_files = ("classes.json",)

    def get_image_file(self, image: ImageName) -> str:
        return f"images/{image.unique_name}"

    def list_label_files(self, image: ImageName) -> list[str]:
        tiff = f"instances/{image.stem}.tif"
        instances = tiff if (self.directory / tiff).exists() else f"instances/{image.stem}.png"
        return [f"labels/{image.stem}.png", *([instances] if self.classes.things else [])]

    def write_label(self, image: ImageName, label: Label) -> Any:
        areas = np.zeros(len(label.segments) + 1, np.int64)
        for strip in _iter_strips(label.segment_map):
            areas[1:] += Label(strip, label.segments).compute_areas()
        instance_ids, crowd_classes = np.zeros(len(areas), np.uint32), set()
        segments = [(i, x) for i, x in enumerate(label.segments, 1) if areas[i]]
        for segment_id, segment in segments:
            is_thing = self.classes[segment.class_id].is_thing
            if not segment.is_crowd:
                instance_ids[segment_id] = segment_id * is_thing
            elif not is_thing:
                self.changed_pixels["crowd flags of stuff dropped"] += int(areas[segment_id])
            elif segment.class_id in crowd_classes:
                self.changed_pixels["crowds of one class merged"] += int(areas[segment_id])
            else:
                crowd_classes.add(segment.class_id)
        void = self.classes.ignore_value
        class_ids = np.array(
            [void, *(x.class_id for x in label.segments)], np.min_scalar_type(void)
        )
        label_file, *instance_files = (self.directory / x for x in self.list_label_files(image))
        _write_png(label_file, label.segment_map, class_ids)
        for path in instance_files:
            if path.suffix == ".tif" or instance_ids.max() > MAX_UINT16:
                _write_tiff(path.with_suffix(".tif"), label.segment_map, instance_ids)
                path.with_suffix(".png").unlink(missing_ok=True)
            else:
                _write_png(path, label.segment_map, instance_ids.astype(np.uint16))
        return any(segment.class_id for _, segment in segments)

    def write_index(self, entries: Sequence[Any]) -> None:
        classes = [
            {"id": i, "name": x.name, "color": list(x.color), "isthing": x.is_thing}
            for i, x in enumerate(self.classes)
        ]
        content = {"classes": classes, "void": self.classes.ignore_value}
        # Only if needed: without it, the reader notices masks that were edited to 0 and 255.
        if not any(entries) or any(x.color == (255, 255, 255) for x in self.classes):
            content["encoding"] = "ids"
        write_json(self.directory / "classes.json", content)


def _count_strip_rows(segment_map: np.ndarray) -> int:
    return max(1, _STRIP_PIXELS // segment_map.shape[1])


def _iter_strips(segment_map: np.ndarray) -> Iterator[np.ndarray]:
    row_count = _count_strip_rows(segment_map)
    return (segment_map[top : top + row_count] for top in range(0, len(segment_map), row_count))


def _write_png(path: Path, segment_map: np.ndarray, lookup: np.ndarray) -> None:
    """Write `lookup[segment_map]` as gray, in strips: encoders need the whole image in memory."""
    lookup, compressor = lookup.astype(lookup.dtype.newbyteorder(">")), zlib.compressobj(3)
    with write_atomically(path, sync=False) as temporary_path, temporary_path.open("wb") as file:

        def write_chunk(kind: bytes, data: bytes) -> None:
            checksum = zlib.crc32(kind + data)
            file.write(struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum))

        file.write(b"\x89PNG\r\n\x1a\n")
        write_chunk(b"IHDR", struct.pack(">IIB4x", *segment_map.shape[::-1], 8 * lookup.itemsize))
        for strip in _iter_strips(segment_map):
            rows = np.pad(lookup.take(strip).view(np.uint8), [(0, 0), (1, 0)])  # Filter type 0
            if data := compressor.compress(rows.tobytes()):
                write_chunk(b"IDAT", data)
        write_chunk(b"IDAT", compressor.flush())
        write_chunk(b"IEND", b"")


def _write_tiff(path: Path, segment_map: np.ndarray, lookup: np.ndarray) -> None:
    """Write `lookup[segment_map]` in strips, since ImageJ opens no tiled TIFF."""
    import tifffile

    with write_atomically(path, sync=False) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            (zlib.compress(lookup.take(x).tobytes(), 3) for x in _iter_strips(segment_map)),
            shape=segment_map.shape,
            dtype=lookup.dtype,
            compression="zlib",
            rowsperstrip=_count_strip_rows(segment_map),
        )

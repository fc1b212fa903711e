"""Conversions between segment maps, bitmaps, polygons and COCO's run-length encoding.

A mask's *runs* are lengths down the image's columns: outside the mask, inside it, and so on.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle

from udaplugins.structures import Label, Segment, Size

STRIP_PIXELS = 2**22  # Bounds the temporary arrays of a large map.
_MAX_CHARACTERS_PER_RUN = 7


def encode_segment_runs(label: Label) -> list[np.ndarray]:
    """Return the runs of each segment id, void (0) included, in O(pixels + runs) time."""
    ids = label.segment_map
    height, width = ids.shape
    parts = [np.flatnonzero(np.r_[True, ids[0, 1:] != ids[-1, :-1]]) * height]
    step = STRIP_PIXELS // width + 1
    for top in range(0, height, step):
        strip = ids[top : top + step + 1]
        rows, columns = np.divmod(np.flatnonzero(strip[1:] != strip[:-1]), width)
        parts.append(columns * height + rows + top + 1)
    starts = np.sort(np.concatenate(parts))
    values = ids[starts % height, starts // height]
    edges = np.stack([starts, np.r_[starts[1:], ids.size]], axis=1)[values.argsort(kind="stable")]
    counts = np.bincount(values, minlength=len(label.segments) + 1)
    groups = np.split(edges, counts.cumsum()[:-1])
    runs = (np.diff(np.concatenate([[0], group.ravel(), [ids.size]])) for group in groups)
    return [x if x[-1] else x[:-1] for x in runs]


def crop_segment_masks(label: Label) -> Iterator[tuple[Segment, int, int, np.ndarray]]:
    """Yield each segment that has pixels, its box's left and top, and its bool mask in the box."""
    boxes = zip(label.segments, label.compute_boxes().tolist(), strict=True)
    for segment_id, (segment, (x0, y0, x1, y1)) in enumerate(boxes, 1):
        if x1:
            yield segment, x0, y0, label.segment_map[y0:y1, x0:x1] == segment_id


def convert_crop_to_rle(mask: np.ndarray, left: int, top: int, size: Size) -> dict[str, Any]:
    """Return the COCO RLE of a bool mask at (left, top) in an image, which may cut it off."""
    height, width = size
    mask = mask[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    columns, rows = np.nonzero(np.diff(mask.T, prepend=False, append=False))
    edges = (columns + max(left, 0)) * height + rows + max(top, 0)
    return compress_runs(np.diff(edges, prepend=0, append=height * width), size)


def compress_runs(runs: np.ndarray, size: Size) -> dict[str, Any]:
    """Return COCO's compressed RLE, as a JSON value."""
    encoded = rle.frPyObjects({"size": size, "counts": runs}, *size)
    return {"size": list(size), "counts": encoded["counts"].decode()}


def describe_segments(label: Label) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each segment id that has pixels, void included, with COCO's fields for its mask."""
    for segment_id, runs in enumerate(encode_segment_runs(label)):
        if area := int(runs[1::2].sum()):
            encoded = compress_runs(runs, label.segment_map.shape)
            box = rle.toBbox(encoded).astype(int).tolist()
            yield segment_id, {"segmentation": encoded, "area": area, "bbox": box}


def is_empty_rle(encoded: dict[str, Any]) -> bool:
    """Return whether COCO RLE has no run inside its mask, without decoding a long one."""
    counts = encoded.get("counts")
    if isinstance(counts, str):
        counts = _decompress_runs(counts[: _MAX_CHARACTERS_PER_RUN * 2].encode())
    return isinstance(counts, list) and len(counts) < 2


def rasterize_polygons(polygons: Sequence[np.ndarray], size: Size) -> np.ndarray:
    """Return the runs of the union of flat (x, y, ...) polygons, as pycocotools draws them."""
    limit = 4 * max(size)  # Distant points would make pycocotools allocate without bound.
    clipped = [polygon.clip(-limit, limit).tolist() for polygon in polygons]
    return np.array(_decompress_runs(rle.merge(rle.frPyObjects(clipped, *size))["counts"]))


def parse_runs(encoded: dict[str, Any], size: Size) -> np.ndarray:
    """Return the runs of compressed or plain COCO RLE. Raise ValueError unless they fill `size`."""
    counts = encoded["counts"]
    runs = np.array(_decompress_runs(counts.encode()) if isinstance(counts, str) else counts, int)
    if tuple(encoded["size"]) != size or runs.min() < 0 or runs.sum() != size[0] * size[1]:
        raise ValueError("the runs do not match the size")
    return runs.ravel()


def _decompress_runs(text: bytes) -> list[int]:
    """pycocotools only gives compressed runs as a bitmap of the whole image.

    A character holds five bits of a signed number, and a sixth if more follow. From the fourth
    on, a number is the difference from the last run of its kind.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = character - ord("0")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= (bits >> 4 & 1) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs

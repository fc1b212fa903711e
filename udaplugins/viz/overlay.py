"""Drawing labels, predictions and training samples over their images."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from torch import Tensor

from udaplugins.data import resize_ids
from udaplugins.structures import Batch, ClassTable, Label, Segment, Targets

_MAX_OVERLAY_PIXELS = 25_000_000
_MAX_JPEG_SIDE = 65_500
_OPACITY = 0.6
_CAPTION_HEIGHT = 18
_WHITE = (255, 255, 255)
_CELL_SIDE = 256
_EDGE_COLOR = (255, 255, 0)


def draw_overlay(image: np.ndarray, label: Label, classes: ClassTable) -> np.ndarray:
    """Tint an RGB image with its segments' colors, void with black, and outline the things."""
    categories = [classes[segment.class_id] for segment in label.segments]
    colors = np.array([(0, 0, 0), *(category.color for category in categories)], dtype=np.uint8)
    is_thing = np.array([False, *(category.is_thing for category in categories)])
    ids = resize_ids(label.segment_map, image.shape[:2])
    overlay = colors[ids]
    cv2.addWeighted(overlay, _OPACITY, image, 1 - _OPACITY, 0, dst=overlay)
    is_border = np.zeros(ids.shape, dtype=bool)
    for values, border_view in ((ids, is_border), (ids.T, is_border.T)):
        differs = values[1:] != values[:-1]
        border_view[1:] |= differs
        border_view[:-1] |= differs
    is_border[is_border] = is_thing[ids[is_border]]
    overlay[is_border] = _WHITE
    return overlay


def downscale_for_overlay(image: np.ndarray) -> np.ndarray:
    """Return `image`, or a smaller copy if it is too large for JPEG or for an image viewer."""
    height, width = image.shape[:2]
    max_side = max(height, width) * min((_MAX_OVERLAY_PIXELS / (height * width)) ** 0.5, 1)
    if (max_side := min(int(max_side), _MAX_JPEG_SIDE)) == max(height, width):
        return image
    return downscale_to_max_side(image, [], max_side)[0]


def draw_comparison(
    image: np.ndarray, prediction: tuple[Label, ClassTable], truth: tuple[Label, ClassTable]
) -> np.ndarray:
    """Put an RGB image beside its two overlays, each under its caption."""
    panels = {"image": image, "prediction": draw_overlay(image, *prediction)}
    return join_panels(panels | {"ground truth": draw_overlay(image, *truth)})


def join_panels(panels: dict[str, np.ndarray]) -> np.ndarray:
    """Join RGB images of one height, each under its caption."""
    return np.hstack([_add_caption(panel, title) for title, panel in panels.items()])


def downscale_to_max_side(
    image: np.ndarray, labels: list[Label], max_side: int
) -> tuple[np.ndarray, list[Label]]:
    """Downscale an image and its labels, if a side is longer than `max_side`."""
    scale = min(max_side / max(image.shape[:2]), 1)
    height, width = (max(round(scale * side), 1) for side in image.shape[:2])
    labels = [Label(resize_ids(x.segment_map, (height, width)), x.segments) for x in labels]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA), labels


def _add_caption(panel: np.ndarray, title: str) -> np.ndarray:
    framed = np.pad(panel, ((_CAPTION_HEIGHT, 0), (1, 1), (0, 0)))
    cv2.putText(framed, title, (4, 13), cv2.FONT_HERSHEY_SIMPLEX, 0.45, _WHITE, 1, cv2.LINE_AA)
    return framed


def _to_rgb_array(image: Tensor) -> np.ndarray:
    """Convert (3, H, W) from 0 to 255 to (H, W, 3) uint8."""
    return image.detach().permute(1, 2, 0).byte().contiguous().cpu().numpy()


def draw_training_panels(
    batches: Mapping[str, tuple[Tensor, Targets | None]], classes: ClassTable
) -> np.ndarray:
    """Draw each batch's first image, with its labels and edges, in one row."""
    panels, segments = {}, {class_id: Segment(class_id) for class_id in range(len(classes))}
    for title, (images, targets) in batches.items():
        image = panels[title] = _to_rgb_array(images[0])
        if targets is not None:
            label = Label.from_ids(targets.labels[0].cpu().numpy(), segments)
            panels[f"{title} labels"] = draw_overlay(image, label, classes.as_stuff())
        if targets is not None and targets.edges is not None:
            edge_panel = panels[f"{title} edges"] = image // 2
            edge_panel[(targets.edges[0] > 0).cpu().numpy()] = _EDGE_COLOR
    return join_panels(panels)


def _draw_labels(sample: dict[str, Any], classes: ClassTable) -> np.ndarray:
    """Draw a source sample's classes, with each instance outlined."""
    ids = sample["instances"].gt_masks.segment_map.numpy()
    class_ids = np.full(ids.max() + 1, classes.ignore_value)
    class_ids[ids] = sample["sem_seg"].numpy()
    segments = {i: Segment(x) for i, x in enumerate(class_ids) if x != classes.ignore_value}
    return draw_overlay(_to_rgb_array(sample["image"]), Label.from_ids(ids, segments), classes)


def draw_sample_sheet(source: Batch, target: Batch, classes: ClassTable) -> np.ndarray:
    """Return one row each of source crops, their labels and target crops, all at one scale."""
    rows = {
        "source": [_to_rgb_array(sample["image"]) for sample in source],
        "labels": [_draw_labels(sample, classes) for sample in source],
        "target": [_to_rgb_array(sample["image"]) for sample in target],
    }
    height, width = (max(x.shape[axis] for row in rows.values() for x in row) for axis in (0, 1))
    size = tuple(max(round(side * _CELL_SIDE / max(height, width)), 1) for side in (width, height))

    def resize_to_cell(crop: np.ndarray) -> np.ndarray:
        padded = np.pad(crop, ((0, height - crop.shape[0]), (0, width - crop.shape[1]), (0, 0)))
        return cv2.resize(padded, size, interpolation=cv2.INTER_AREA)

    panels = ({f"{k} {i}": resize_to_cell(x) for i, x in enumerate(rows[k], 1)} for k in rows)
    return np.vstack([join_panels(row) for row in panels if row])

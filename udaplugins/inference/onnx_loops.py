"""ONNX translations of the operators that the exporter lacks, such as our two loops.

Each iteration updates the same few maps, so memory does not grow with the instance count.
"""

from typing import Any

import torch
from onnxscript import FLOAT, opset18, script

op: Any = opset18  # Its annotations do not cover the operator syntax of scripts.
_OnnxTensor: Any = FLOAT[...]  # type: ignore[misc]


@script()
def _rasterize_masks(
    masks: _OnnxTensor, boxes: _OnnxTensor, rows: _OnnxTensor, columns: _OnnxTensor
) -> tuple[_OnnxTensor, _OnnxTensor]:
    """Paste each mask into its box, over the masks before it.

    Args:
        masks, boxes: (N, M, M) probabilities, and (N, 4) XYXY coordinates in output pixels.
        rows, columns: (H,) and (W,) coordinates of the pixel centers.

    Returns:
        The (H, W) float index of the last mask that covers each pixel, or 0 if none does, and the
        (N,) area of each whole mask.
    """
    mask_count = op.Shape(masks, end=1)
    cell_count = op.Cast(op.Squeeze(op.Shape(masks, start=2)), to=FLOAT.dtype)
    cell_centers = op.Range(0.5, cell_count, 1.0)
    instance_map = op.ConstantOfShape(op.Concat(op.Shape(rows), op.Shape(columns), axis=0))
    areas = op.ConstantOfShape(mask_count)
    for index in range(op.Squeeze(mask_count)):
        box = op.Gather(boxes, index)
        cell_size = op.Max(box[2:] - box[:2], 1e-6) / cell_count
        # Bilinear interpolation is separable, with (H, M) and (M, W) weights.
        dy = op.Unsqueeze((rows - box[1]) / cell_size[1], [1]) - cell_centers
        dx = (columns - box[0]) / cell_size[0] - op.Unsqueeze(cell_centers, [1])
        mask = op.Gather(masks, index)
        probabilities = op.Relu(1.0 - op.Abs(dy)) @ mask @ op.Relu(1.0 - op.Abs(dx))
        is_inside = op.Cast(probabilities >= 0.5, to=FLOAT.dtype)
        instance_map = op.Max(instance_map, is_inside * op.Cast(index, to=FLOAT.dtype))
        area = op.Reshape(op.ReduceSum(is_inside), [1])
        areas = op.ScatterElements(areas, op.Reshape(index, [1]), area)
    return instance_map, areas


@script()
def _assign_nearest_centers(centers: _OnnxTensor, points: _OnnxTensor) -> _OnnxTensor:
    """As `assign_nearest_centers`, with float indices."""
    ys = op.Gather(points, 0)
    xs = op.Gather(points, 1)
    indices = op.ConstantOfShape(op.Shape(ys))
    min_distances = indices + 1e30
    for index in range(op.Squeeze(op.Shape(centers, end=1))):
        center = op.Gather(centers, index)
        dy = ys - center[0]
        dx = xs - center[1]
        distances = dy * dy + dx * dx
        is_nearer = op.Cast(distances < min_distances, to=FLOAT.dtype)
        indices = op.Max(indices, is_nearer * op.Cast(index + 1, to=FLOAT.dtype))
        min_distances = op.Min(min_distances, distances)
    return indices


def _translate_roi_pool(maps: Any, rois: Any, spatial_scale: float, height: int, width: int) -> Any:
    """ONNX Script's own translation does not match the signature of torchvision's operator."""
    pooled = op.MaxRoiPool(maps, rois, pooled_shape=(height, width), spatial_scale=spatial_scale)
    return pooled, op.Identity(pooled)  # The second output, argmax, is unused in inference.


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.udaplugins.rasterize_masks.default: _rasterize_masks,
    torch.ops.udaplugins.assign_nearest_centers.default: _assign_nearest_centers,
    torch.ops.torchvision.roi_pool.default: _translate_roi_pool,
}

"""Non-maximum suppression of many groups of boxes at once, for a GPU."""

import torch
from torch import Tensor

_ITERATIONS_PER_CHECK = 16


def compute_nms_mask(boxes: Tensor, is_valid: Tensor, iou_threshold: float) -> Tensor:
    """Mark the boxes that greedy NMS keeps, as (groups, K) bool.

    A box is kept if no kept box before it overlaps it. Iterating that rule on all boxes at once
    converges to the greedy result (Zheng et al., "Cluster-NMS", 2021). torchvision's CUDA kernel
    visits the boxes one by one.

    Args:
        boxes: (groups, K, 4) XYXY, each group in descending order of score.
        is_valid: (groups, K). Other boxes are neither kept nor suppress any.
    """
    x0, y0, x1, y1 = boxes.permute(2, 0, 1).contiguous()

    def compute_overlap(start: Tensor, end: Tensor) -> Tensor:
        overlap = torch.minimum(end[:, None], end[..., None])
        return overlap.sub_(torch.maximum(start[:, None], start[..., None])).clamp_(min=0)

    # IoU > t, as intersection > t / (1 + t) * (sum of areas)
    areas = (x1 - x0) * (y1 - y0) * (iou_threshold / (1 + iou_threshold))
    intersections = compute_overlap(x0, x1).mul_(compute_overlap(y0, y1))
    suppresses = (intersections > areas[:, None] + areas[..., None]).triu_(1).half()
    is_kept = is_valid
    with torch.autocast(boxes.device.type, enabled=False):
        while True:
            for _ in range(_ITERATIONS_PER_CHECK):
                previous = is_kept
                is_kept = is_valid & ((previous[:, None].half() @ suppresses)[:, 0] == 0)
            if torch.equal(is_kept, previous):
                return is_kept

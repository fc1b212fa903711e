"""Matching, sampling and box regression with shapes that do not depend on the data.

Detectron2's versions select by `nonzero` and assert on values, and each of those makes the host
wait for a GPU. These give the same results from masks.
"""

import torch
import torch.nn.functional as F
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Instances
from fvcore.nn import smooth_l1_loss
from torch import Tensor

from udaplugins.structures import SegmentMasks

_MAX_IGNORED_FRACTION = 0.3  # An ellipse fills 0.39 of a box that has an IoU of 0.5 with its own.


def match_boxes(matcher: Matcher, ious: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `matcher`'s thresholds to (boxes, candidates) IoUs.

    Return each candidate's best box index (0 without boxes), and its int8 label: 1, 0 or -1.
    """
    labels = ious.new_full(ious.shape[1:], matcher.labels[0], dtype=torch.int8)
    if len(ious) == 0:
        return torch.zeros_like(labels, dtype=torch.int64), labels
    best_ious, matches = ious.max(dim=0)
    for threshold, label in zip(matcher.thresholds[1:-1], matcher.labels[1:], strict=True):
        labels.masked_fill_(best_ious >= threshold, label)
    return matches, labels


def get_ignored_map(targets: Instances) -> Tensor | None:
    masks = targets.get_fields().get("gt_masks")
    return masks.ignored if isinstance(masks, SegmentMasks) else None


def ignore_covered_boxes(labels: Tensor, boxes: Tensor, ignored: Tensor | None) -> Tensor:
    """Change the label 0 to -1 for each (K, 4) XYXY box that the (H, W) `ignored` pixels cover."""
    if ignored is None:
        return labels
    sums, (height, width) = F.pad(ignored.cumsum(0).cumsum(1), (1, 0, 1, 0)), ignored.shape
    left, right = boxes[:, 0::2].round().long().clamp(0, width).unbind(1)
    top, bottom = boxes[:, 1::2].round().long().clamp(0, height).unbind(1)
    counts = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    is_covered = counts > _MAX_IGNORED_FRACTION * (right - left) * (bottom - top)
    return labels.masked_fill(is_covered & (labels == 0), -1)


def sample_labels(labels: Tensor, sample_count: int, positive_fraction: float) -> Tensor:
    """Keep a random `sample_count` of the 1s and 0s in a vector, and set all else to -1.

    At most `positive_fraction` of `sample_count` are 1s. 0s fill the rest, if there are enough.
    """
    keys = torch.rand(labels.shape, device=labels.device)
    candidate_keys = torch.where(torch.stack([labels == 1, labels == 0]), keys, -1)
    best_keys, indices = candidate_keys.topk(min(sample_count, len(labels)))
    is_sampled = best_keys >= 0
    is_sampled[0, int(sample_count * positive_fraction) :] = False
    ranks = torch.arange(indices.shape[1], device=labels.device)
    is_sampled[1] &= ranks < sample_count - is_sampled[0].sum()
    masks = torch.zeros_like(candidate_keys, dtype=torch.bool).scatter_(1, indices, is_sampled)
    return torch.where(masks.any(dim=0), labels, -1)


def sum_box_loss(
    deltas: Tensor,
    boxes: Tensor,
    gt_boxes: Tensor,
    is_positive: Tensor,
    weights: tuple[float, ...],
    beta: float,
) -> Tensor:
    """Sum the smooth L1 loss of the `deltas` from `boxes` to `gt_boxes` where `is_positive`.

    Boxes are (..., 4) XYXY. `weights` are those of a `Box2BoxTransform`.
    """
    sizes, gt_sizes = (x[..., 2:] - x[..., :2] for x in (boxes, gt_boxes))
    shifts = (gt_boxes[..., :2] - boxes[..., :2] + 0.5 * (gt_sizes - sizes)) / sizes
    unweighted = torch.cat([shifts, (gt_sizes / sizes).log()], dim=-1).unbind(-1)
    targets = torch.stack([x * weight for x, weight in zip(unweighted, weights, strict=True)], -1)
    # A negative's target may be NaN, so it is replaced before the loss, not after it.
    errors = torch.where(is_positive[..., None], deltas - targets, 0)
    return smooth_l1_loss(errors, torch.zeros_like(errors), beta, reduction="sum")

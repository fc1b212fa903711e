"""Mask R-CNN's inference on one image, in a form that `torch.export` can capture.

Detectron2's versions branch on tensor values and take `len()` of tensors whose length depends on
data. Boxes here are plain (N, 4) XYXY tensors in input pixels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes
from torch import Tensor, nn
from torchvision.ops import nms

from udaplugins.modeling.image_sizes import ImageSizes, find_true_indices, to_float_tensor
from udaplugins.modeling.postprocess.fusion import Fusion, InstanceCandidates
from udaplugins.utils import InputError


def trace_detections(
    rpn: RPN, roi_heads: nn.Module, pyramid: dict[str, Tensor], sizes: ImageSizes, fusion: Fusion
) -> InstanceCandidates:
    """Return the detections that can enter the panoptic map, at `sizes.output`."""
    for module, supported_class in ((rpn, RPN), (roi_heads, StandardROIHeads)):
        if not isinstance(module, supported_class):
            raise InputError(f"{type(module).__name__} is not a {supported_class.__name__}.")
    image_size = to_float_tensor(sizes.image)
    proposals = predict_proposals(rpn, pyramid, image_size)
    detections = detect_boxes(roi_heads, pyramid, proposals, image_size, fusion.min_score)
    order = fusion.sort_detections(*detections[1:])
    # Instance 0 is an empty box, which also keeps the mask head's batch from being empty.
    boxes = F.pad(detections[0][order], (0, 0, 1, 0))
    scores, thing_ids = (F.pad(values[order], (1, 0)) for values in detections[1:])
    masks = predict_masks(roi_heads, pyramid, boxes, thing_ids)
    boxes = boxes * (to_float_tensor(sizes.output) / image_size).flip(0).repeat(2)
    rows, columns = (torch.arange(side).float() + 0.5 for side in sizes.output)

    def rasterize_masks(is_kept: Tensor) -> tuple[Tensor, Tensor]:
        kept_masks = masks * is_kept[:, None, None]
        instance_map, areas = torch.ops.udaplugins.rasterize_masks(kept_masks, boxes, rows, columns)
        return instance_map.long(), areas

    return InstanceCandidates(scores, rasterize_masks)


def predict_proposals(rpn: RPN, pyramid: dict[str, Tensor], image_size: Tensor) -> Tensor:
    """Return the proposals of `RPN.forward`. `image_size` is a float (height, width)."""
    features = [pyramid[name] for name in rpn.in_features]
    candidates = []
    levels = zip(rpn.anchor_generator(features), *rpn.rpn_head(features), strict=True)
    for level, (anchors, logit_map, delta_map) in enumerate(levels):
        logits = logit_map.permute(0, 2, 3, 1).flatten()
        logits, indices = logits.topk(torch.sym_min(logits.shape[0], rpn.pre_nms_topk[False]))
        deltas = delta_map.permute(0, 2, 3, 1).reshape(-1, 4)
        level_ids = torch.full_like(indices, level)
        candidates.append((logits, deltas[indices], anchors.tensor[indices], level_ids))
    logits, deltas, anchor_boxes, level_ids = map(torch.cat, zip(*candidates, strict=True))
    boxes = _clip_boxes(rpn.box2box_transform.apply_deltas(deltas, anchor_boxes), image_size)
    is_valid = (boxes[:, 2:] - boxes[:, :2]).amin(dim=1) > rpn.min_box_size
    limit = rpn.post_nms_topk[False]
    return boxes[_select_by_nms(boxes, logits, level_ids, is_valid, rpn.nms_thresh, limit)]


def detect_boxes(
    roi_heads: StandardROIHeads,
    pyramid: dict[str, Tensor],
    proposals: Tensor,
    image_size: Tensor,
    min_score: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return boxes, (N,) scores of at least `min_score` and (N,) thing ids, by descending score."""
    predictor = roi_heads.box_predictor
    proposals = F.pad(proposals, (0, 0, 1, 0))  # Layers fail on an empty batch.
    features = [pyramid[name] for name in roi_heads.box_in_features]
    logits, deltas = predictor(
        roi_heads.box_head(_pool_boxes(roi_heads.box_pooler, features, proposals))
    )
    # In float64, as in `PreciseROIHeads`. The last column is the background.
    scores = logits.double().softmax(dim=1).float()[1:, :-1]
    thing_count = scores.shape[1]
    boxes = predictor.box2box_transform.apply_deltas(deltas, proposals)[1:]
    if boxes.shape[1] == 4:  # Class-agnostic regression
        boxes = boxes.repeat(1, thing_count)
    boxes, scores = _clip_boxes(boxes.reshape(-1, 4), image_size), scores.flatten()
    thing_ids = torch.arange(scores.shape[0]) % thing_count
    is_valid = (scores > predictor.test_score_thresh) & (scores >= min_score)
    kept = _select_by_nms(
        boxes, scores, thing_ids, is_valid, predictor.test_nms_thresh, predictor.test_topk_per_image
    )
    return boxes[kept], scores[kept], thing_ids[kept]


def predict_masks(
    roi_heads: StandardROIHeads, pyramid: dict[str, Tensor], boxes: Tensor, thing_ids: Tensor
) -> Tensor:
    """Return the (N, M, M) mask probabilities inside N >= 1 boxes."""
    features = [pyramid[name] for name in roi_heads.mask_in_features]
    logits = roi_heads.mask_head.layers(_pool_boxes(roi_heads.mask_pooler, features, boxes))
    channels = thing_ids.clamp(max=logits.shape[1] - 1)  # A class-agnostic head has one channel.
    return logits[torch.arange(logits.shape[0]), channels].sigmoid()


def _clip_boxes(boxes: Tensor, image_size: Tensor) -> Tensor:
    return boxes.clamp(min=0).minimum(image_size.flip(0).repeat(2))


def _select_by_nms(
    boxes: Tensor,
    scores: Tensor,
    group_ids: Tensor,
    is_valid: Tensor,
    iou_threshold: float,
    limit: int,
) -> Tensor:
    """Return the indices of the valid boxes that NMS keeps in each group, by descending score.

    At most `limit` indices are returned, unless `limit` is negative.
    """
    indices = find_true_indices(is_valid)
    # The offsets keep boxes of different groups from overlapping.
    offsets = group_ids * (F.pad(boxes.flatten(), (0, 1)).max() + 1)
    kept = indices[nms((boxes + offsets[:, None])[indices], scores[indices], iou_threshold)]
    return kept if limit < 0 else kept[find_true_indices(torch.arange(kept.shape[0]) < limit)]


def _pool_boxes(pooler: ROIPooler, features: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Return the (N, C, M, M) output of `ROIPooler.forward` for N >= 1 boxes."""
    levels = assign_boxes_to_levels(
        [Boxes(boxes)],
        pooler.min_level,
        pooler.max_level,
        pooler.canonical_box_size,
        pooler.canonical_level,
    )
    rois = F.pad(boxes, (1, 0))  # Column 0 is the image index.
    pooled = [
        level_pooler(features[level], rois[find_true_indices(levels == level)])
        for level, level_pooler in enumerate(pooler.level_poolers)
    ]
    box_count = boxes.shape[0]
    pooled_order = (levels * box_count + torch.arange(box_count)).argsort()
    return torch.cat(pooled).index_select(0, pooled_order.argsort())

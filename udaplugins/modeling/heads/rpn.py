"""Detectron2's RPN with the anchor matching that EDAPS was trained with."""

from typing import Any, override

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor

from udaplugins.modeling.heads.box_targets import (
    get_ignored_map,
    ignore_covered_boxes,
    match_boxes,
    sample_labels,
    sum_box_loss,
)
from udaplugins.modeling.kernels.nms import compute_nms_mask
from udaplugins.structures import Size, copy_to_device

# `compute_nms_mask` needs about 12 bytes for each pair of boxes in a group.
_MAX_NMS_PAIRS = 2**26


class IoUFloorMatcher(Matcher):
    """Gives each box its best anchors, but only if they overlap it by at least `floor`.

    Without the floor, each of the many anchors that contain a tiny object would be positive.
    """

    def __init__(self, thresholds: list[float], labels: list[int], floor: float) -> None:
        super().__init__(thresholds, labels, allow_low_quality_matches=False)
        self.floor = floor

    def __call__(self, ious: Tensor) -> tuple[Tensor, Tensor]:
        """Map (boxes, anchors) IoUs to each anchor's box index and its label: 1, 0 or -1."""
        matches, labels = match_boxes(self, ious)
        if not ious.numel():
            return matches, labels
        is_best = ious >= ious.amax(dim=1, keepdim=True).clamp(min=self.floor)
        # An anchor that is the best of several boxes goes to the last of them.
        is_best_of_any, reversed_index = is_best.flip(0).max(dim=0)
        matches = torch.where(is_best_of_any, len(ious) - 1 - reversed_index, matches)
        return matches, labels.masked_fill_(is_best_of_any, 1)


class _CachedAnchorGenerator(DefaultAnchorGenerator):
    """Reuses a GPU's last anchors. Detectron2's git main uploads them, with a synchronization."""

    _cache: tuple[tuple[Any, ...], list[Tensor]] = (), []

    @override
    def _grid_anchors(self, grid_sizes: list[Any]) -> list[Tensor]:
        device = next(iter(self.cell_anchors)).device
        if device.type == "cpu":
            return super()._grid_anchors(grid_sizes)
        key, (cached_key, anchors) = (device, *grid_sizes), self._cache
        if key != cached_key:
            anchors = super()._grid_anchors(grid_sizes)
            self._cache = key, anchors
        return anchors


@PROPOSAL_GENERATOR_REGISTRY.register()
class IoUFloorRPN(RPN):
    """On a GPU, sampling, losses and proposals use fixed shapes, with two synchronizations."""

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        rpn = cfg.MODEL.RPN
        matcher = IoUFloorMatcher(rpn.IOU_THRESHOLDS, rpn.IOU_LABELS, rpn.IOU_FLOOR)
        arguments = {**super().from_config(cfg, input_shape), "anchor_matcher": matcher}
        if type(arguments["anchor_generator"]) is DefaultAnchorGenerator:
            shapes = [input_shape[name] for name in rpn.IN_FEATURES]
            arguments["anchor_generator"] = _CachedAnchorGenerator(cfg, shapes)
        return arguments

    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        if all(get_ignored_map(targets) is None for targets in gt_instances):
            return super().label_and_sample_anchors(anchors, gt_instances)
        boxes, all_labels, matched_boxes = Boxes.cat(anchors), [], []
        for targets in gt_instances:
            matches, labels = self.anchor_matcher(pairwise_iou(targets.gt_boxes, boxes))
            labels = ignore_covered_boxes(labels, boxes.tensor, get_ignored_map(targets))
            if self.anchor_boundary_thresh >= 0:
                is_inside = boxes.inside_box(targets.image_size, self.anchor_boundary_thresh)
                labels = labels.masked_fill(~is_inside, -1)
            all_labels.append(self._subsample_labels(labels))
            matched_boxes.append(targets.gt_boxes.tensor[matches] if len(targets) else boxes.tensor)
        return all_labels, matched_boxes

    @override
    def _subsample_labels(self, labels: Tensor) -> Tensor:
        if labels.is_cpu:
            return super()._subsample_labels(labels)
        return sample_labels(labels, self.batch_size_per_image, self.positive_fraction)

    def losses(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        gt_labels: list[Tensor],
        deltas: list[Tensor],
        gt_boxes: list[Tensor],
    ) -> dict[str, Tensor]:
        if logits[0].is_cpu or self.box_reg_loss_type != "smooth_l1":
            return super().losses(anchors, logits, gt_labels, deltas, gt_boxes)
        labels, scores = torch.stack(gt_labels), torch.cat(logits, dim=1)
        targets, is_sampled = (labels == 1).float(), (labels >= 0).float()
        cls_sum = F.binary_cross_entropy_with_logits(scores, targets, is_sampled, reduction="sum")
        boxes = torch.cat(deltas, dim=1), Boxes.cat(anchors).tensor, torch.stack(gt_boxes)
        weights = self.box2box_transform.weights
        box_sum = sum_box_loss(*boxes, labels == 1, weights, self.smooth_l1_beta)
        sums = {"loss_rpn_cls": cls_sum, "loss_rpn_loc": box_sum}
        sample_count = self.batch_size_per_image * len(labels)
        return {k: x * (self.loss_weight.get(k, 1) / sample_count) for k, x in sums.items()}

    @torch.no_grad()
    def predict_proposals(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor], sizes: list[Size]
    ) -> list[Instances]:
        pair_count = len(logits) * self.pre_nms_topk[self.training] ** 2
        if logits[0].is_cpu or pair_count > _MAX_NMS_PAIRS:
            select = super().predict_proposals if self.training else self._select_by_rank
            return select(anchors, logits, deltas, sizes)
        boxes, scores = self._decode_best_anchors(anchors, logits, deltas)
        is_valid = boxes.isfinite().all(dim=-1) & scores.isfinite()
        limits = torch.tensor([[width, height] * 2 for height, width in sizes])
        boxes = boxes.clamp(min=0).minimum(copy_to_device(limits, boxes.device)[:, None, None])
        is_valid &= (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).all(dim=-1)

        groups_per_call = _MAX_NMS_PAIRS // scores.shape[2] ** 2
        chunks = (x.flatten(0, 1).split(groups_per_call) for x in (boxes, is_valid))
        masks = [compute_nms_mask(x, y, self.nms_thresh) for x, y in zip(*chunks, strict=True)]
        is_kept = torch.cat(masks).view(len(scores), -1)
        scores, order = torch.where(is_kept, scores.flatten(1), -torch.inf).sort(descending=True)
        boxes = boxes.flatten(1, 2).take_along_dim(order[..., None], dim=1)
        counts = is_kept.sum(dim=1).clamp(max=self.post_nms_topk[self.training]).tolist()
        return [
            Instances(size, proposal_boxes=Boxes(boxes[i, :n]), objectness_logits=scores[i, :n])
            for i, (size, n) in enumerate(zip(sizes, counts, strict=True))
        ]

    def _select_by_rank(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor], sizes: list[Size]
    ) -> list[Instances]:
        """Run Detectron2's selection so that the earlier anchor wins a tie, as it does in ONNX.

        Anchors tie wherever all hidden units are 0, and Detectron2's sort is not stable.
        """
        all_logits = torch.cat(logits, dim=1)
        sorted_logits, order = all_logits.sort(descending=True, stable=True)
        ranks = torch.arange(order.shape[1], device=order.device).float().expand_as(order)
        scores = torch.empty_like(ranks).scatter_(1, order, -ranks)
        scores = torch.where(all_logits.isfinite(), scores, -torch.inf)
        levels = list(scores.split([level.shape[1] for level in logits], dim=1))
        proposals = super().predict_proposals(anchors, levels, deltas, sizes)
        for proposed, image_logits in zip(proposals, sorted_logits, strict=True):
            proposed.objectness_logits = image_logits[-proposed.objectness_logits.long()]
        return proposals

    def _decode_best_anchors(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return (N, levels, K, 4) boxes and their logits, best first. Padding's logit is -inf."""
        count = min(self.pre_nms_topk[self.training], max(map(len, anchors)))
        scores, indices, offset = [], [], 0
        for level_logits in logits:
            anchor_count = level_logits.shape[1]
            padded = F.pad(level_logits, (0, max(count - anchor_count, 0)), value=-torch.inf)
            best = padded.topk(count)
            scores.append(best.values)
            indices.append(best.indices.clamp(max=anchor_count - 1) + offset)
            offset += anchor_count
        index = torch.cat(indices, dim=1)
        boxes = self.box2box_transform.apply_deltas(
            torch.cat(deltas, dim=1).take_along_dim(index[..., None], dim=1).flatten(0, 1),
            Boxes.cat(anchors).tensor[index.flatten()],
        )
        return boxes.view(len(index), -1, count, 4), torch.stack(scores, dim=1)

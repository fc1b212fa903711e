"""Losses on dense predictions."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from udaplugins.modeling.layers import resize_maps


@dataclass(frozen=True)
class SemanticCriterion:
    """The loss of (N, classes, h, w) logits, upsampled to the size of (N, H, W) int64 labels.

    Labels are class ids or `ignore_value`. Pixel weights are (N, H, W), or None for 1 everywhere.
    """

    loss_weight: float = 1.0
    ignore_value: int = 255
    align_corners: bool = False
    average_over: str = "all"  # With pixel weights, the mean is always over all pixels.
    dice_weight: float = 0.0

    @classmethod
    def from_config(cls, cfg: CfgNode) -> SemanticCriterion:
        node = cfg.MODEL.SEM_SEG_HEAD
        return cls(
            node.LOSS_WEIGHT,
            node.IGNORE_VALUE,
            node.ALIGN_CORNERS,
            node.AVERAGE_OVER,
            node.DICE_WEIGHT,
        )

    def __call__(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        upsampled = self._upsample_logits(logits, labels)
        loss = F.cross_entropy(upsampled, labels, ignore_index=self.ignore_value, reduction="none")
        loss = (loss if weights is None else loss * weights).mean()
        if weights is None and self.average_over == "labelled":
            loss = loss * labels.numel() / (labels != self.ignore_value).sum().clamp(min=1)
        if self.dice_weight:
            loss = loss + self.dice_weight * self.compute_class_dice(logits, labels, weights)
        return self.loss_weight * loss

    def compute_class_dice(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """Return the mean of 1 - Dice over the classes in the batch."""
        class_count = logits.shape[1]
        probabilities = self._upsample_logits(logits, labels).softmax(1)
        weights = (labels != self.ignore_value) * (1.0 if weights is None else weights)
        labels = labels.clamp(max=class_count - 1)
        true_positives = probabilities.gather(1, labels[:, None])[:, 0] * weights
        overlap, true = (
            logits.new_zeros(class_count).index_add(0, labels.flatten(), values.flatten())
            for values in (true_positives, weights)
        )
        predicted = (probabilities * weights[:, None]).sum(dim=(0, 2, 3))
        return compute_masked_mean(1 - 2 * overlap / (true + predicted + 1), true > 0)

    def _upsample_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return resize_maps(logits.float().contiguous(), labels.shape[-2:], self.align_corners)


def compute_dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the batch's mean of 1 - Dice, smoothed by 1 so that an empty image can score 0.

    Both arguments are (N, H, W). Targets are 0 or 1, or negative where a pixel does not count.
    """
    probabilities = (probabilities * (targets >= 0)).flatten(1)
    targets = (targets > 0).flatten(1)
    overlap = (probabilities * targets).sum(dim=1)
    size = probabilities.square().sum(dim=1) + targets.sum(dim=1)
    return (1 - (2 * overlap + 1) / (size + 1)).mean()


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where a bool mask of their shape is set; 0 if it is empty."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def get_loss_weights(node: CfgNode) -> dict[str, float]:
    """Key the entries of a `LOSS_WEIGHTS` config group by the names of their losses."""
    return {f"loss_{key.lower()}": weight for key, weight in node.items()}


def add_losses(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Merge two dicts of losses, and sum those with the same name."""
    return {**first, **{k: first[k] + x if k in first else x for k, x in second.items()}}

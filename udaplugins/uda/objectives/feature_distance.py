"""Feature distance (Hoyer et al., "DAFormer"): keep things' features near the pretrained ones."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from udaplugins.modeling import (
    Segmenter,
    compute_masked_mean,
    get_deepest_level,
    load_pretrained_backbone,
)
from udaplugins.structures import pad_to
from udaplugins.uda.objective import OBJECTIVE_REGISTRY, Objective, Step
from udaplugins.utils import InputError


def find_class_cells(
    labels: Tensor, class_ids: Tensor, grid: Sequence[int], stride: int, min_fraction: float
) -> Tensor:
    """Mark the cells that one class of `class_ids` fills to at least `min_fraction`.

    Args:
        labels: (N, H, W) int64 class ids.
        grid: the rows and columns of `stride` x `stride` cells, and of the (N, *grid) result.
    """
    labels = pad_to(labels, (grid[0] * stride, grid[1] * stride), -1)
    cells = labels.unfold(1, stride, stride).unfold(2, stride, stride).flatten(3)
    modal_ids = cells.mode(dim=3).values
    fraction = (cells == modal_ids[..., None]).float().mean(dim=3)
    return (fraction >= min_fraction) & torch.isin(modal_ids, class_ids)


def compute_masked_distance(features: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """Return the mean L2 distance of (N, C, h, w) maps over an (N, h, w) mask; 0 if it is empty."""
    distances = torch.linalg.vector_norm(features.float() - reference.float(), dim=1)
    return compute_masked_mean(distances, mask)


@OBJECTIVE_REGISTRY.register()
class FeatureDistance(Objective):
    class_ids: Tensor

    @configurable
    def __init__(
        self,
        student: Segmenter,
        *,
        class_ids: Sequence[int],
        pretrained_weights: str = "",
        loss_weight: float = 0.005,
        min_fraction: float = 0.75,
    ) -> None:
        super().__init__()
        if not student.encoders:
            raise InputError("FeatureDistance needs an encoder. Remove it from UDA.OBJECTIVES.")
        self.encoder = copy.deepcopy(student.encoders[""]).requires_grad_(False).eval()
        self.level, shape = get_deepest_level(self.encoder)
        self.stride = shape.stride
        self.register_buffer("class_ids", torch.tensor(class_ids, dtype=torch.int64), False)
        self.pretrained_weights = pretrained_weights
        self.loss_weight = loss_weight
        self.min_fraction = min_fraction

    @classmethod
    def from_config(cls, cfg: CfgNode, student: Segmenter) -> dict[str, Any]:
        settings = cfg.UDA.FEATURE_DISTANCE
        class_ids = student.classes.get_ids(settings.CLASSES, "UDA.FEATURE_DISTANCE.CLASSES")
        return {
            "student": student,
            "class_ids": class_ids or student.classes.things,
            "pretrained_weights": cfg.MODEL.BACKBONE.WEIGHTS,
            "loss_weight": settings.LOSS_WEIGHT,
            "min_fraction": settings.MIN_CELL_SHARE,
        }

    def load_initial_weights(self) -> None:
        # The student may start from a trained model, so its copy is not the pretrained encoder.
        if self.pretrained_weights:
            load_pretrained_backbone(self.encoder, self.pretrained_weights)

    def source_losses(self, step: Step, features: dict[str, Tensor]) -> dict[str, Tensor]:
        student, feature = step.student, features[self.level]
        mask = find_class_cells(
            step.source_labels, self.class_ids, feature.shape[-2:], self.stride, self.min_fraction
        )
        levels = {f"loss_feature_distance{s}": features[self.level + s] for s in student.encoders}
        # A CPU skips the images without a cell to compare. A GPU would have to synchronize.
        rows = mask.flatten(1).any(dim=1) if mask.is_cpu else slice(None)
        if len(mask[rows]) == 0:
            return dict.fromkeys(levels, torch.zeros((), device=feature.device))
        # Cropped to the source pass's size: larger target images add padding.
        size = student.get_padded_size(step.source_targets.image_sizes)
        images = pad_to(step.source_images[rows], size)
        with torch.no_grad(), student.autocast():
            reference = self.encoder(student.normalize_images(images))[self.level]
        return {
            name: self.loss_weight * compute_masked_distance(level[rows], reference, mask[rows])
            for name, level in levels.items()
        }

"""Masked image consistency (Hoyer et al., "MIC", CVPR 2023)."""

from dataclasses import replace
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from udaplugins.modeling import Segmenter
from udaplugins.uda.augmentations import BlockMasking
from udaplugins.uda.mixers import ClassMix
from udaplugins.uda.objective import OBJECTIVE_REGISTRY, Step
from udaplugins.uda.objectives.self_training import SelfTraining


@OBJECTIVE_REGISTRY.register()
class MaskedConsistency(SelfTraining):
    """A student pass on the masked, unmixed target images, with the teacher's semantic labels.

    Its losses end in `_target_masked`, so that it can be listed beside `SelfTraining`.
    """

    visualization_name = "masked"

    @classmethod
    def from_config(cls, cfg: CfgNode, student: Segmenter) -> dict[str, Any]:
        node = cfg.UDA.MASKED_CONSISTENCY
        photometric_augmentation, _ = super().from_config(cfg, student)["augmentations"]
        masking = BlockMasking(student.pixel_mean, node.MASKED_SHARE, node.MASK_BLOCK)
        return {
            # The teacher has instances if another objective needs them.
            "refiners": [lambda targets, _: replace(targets, instances=None)],
            "mixer": ClassMix(student.classes, is_enabled=False),
            "augmentations": [photometric_augmentation, masking],
            "loss_weight": node.LOSS_WEIGHT,
        }

    def own_losses(self, step: Step) -> dict[str, Tensor]:
        return {f"{name}_masked": loss for name, loss in super().own_losses(step).items()}

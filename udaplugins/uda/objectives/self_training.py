"""Self-training: the student learns the teacher's labels on mixed, augmented target images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.structures import ImageList
from torch import Tensor, nn

from udaplugins.config import has_training_labels
from udaplugins.modeling import Segmenter
from udaplugins.structures import Targets
from udaplugins.uda.augmentations import BlockMasking, PhotometricAugmentation
from udaplugins.uda.mixers import ClassMix, InstanceMixer, LabeledImages, UnclaimedThingsToVoid
from udaplugins.uda.objective import OBJECTIVE_REGISTRY, Objective, Step
from udaplugins.uda.pseudo_labels import InstanceSampler

type Refiner = Callable[[Targets, np.random.Generator], Targets]
type Mixer = Callable[[LabeledImages, LabeledImages, np.random.Generator], LabeledImages]
type Augmenter = Callable[[LabeledImages, np.random.Generator], LabeledImages]


@OBJECTIVE_REGISTRY.register()
class SelfTraining(Objective):
    """As configured, this is DACS, which trains only the semantic head on the target.

    Another method overrides `from_config` to compose other stages.
    """

    needs_target = can_replace_source_pass = True
    visualization_name = "mix"  # The row of TensorBoard's panels that shows this pass

    @configurable
    def __init__(
        self,
        *,
        mixer: Mixer,
        refiners: Sequence[Refiner] = (),
        target_augmentations: Sequence[Augmenter] = (),
        augmentations: Sequence[Augmenter] = (),
        loss_weight: float = 1.0,
    ) -> None:
        """The stages run in this order: `refiners`, `target_augmentations`, `mixer`, the rest."""
        super().__init__()
        self.refiners, self.mixer, self.augmentations = refiners, mixer, augmentations
        self.target_augmentations, self.loss_weight = target_augmentations, loss_weight
        # Registering the stages that are modules checkpoints and trains them.
        stages: list[object] = [*refiners, *target_augmentations, *augmentations]
        self.stages = nn.ModuleList(stage for stage in stages if isinstance(stage, nn.Module))

    @classmethod
    def from_config(cls, cfg: CfgNode, student: Segmenter) -> dict[str, Any]:
        node = cfg.UDA.SELF_TRAINING
        jitter = node.JITTER_PROBABILITY, node.JITTER_STRENGTH
        visible_classes = [] if node.MASK_THINGS else student.classes.things
        masking = BlockMasking(
            student.pixel_mean, node.MASKED_SHARE, node.MASK_BLOCK, visible_classes
        )
        return {
            "mixer": ClassMix(student.classes, node.CLASS_MIX),
            "augmentations": [PhotometricAugmentation(*jitter, node.BLUR_PROBABILITY), masking],
            "loss_weight": node.LOSS_WEIGHT,
        }

    def own_losses(self, step: Step) -> dict[str, Tensor]:
        pseudo_labels = step.pseudo_labels
        for refiner in self.refiners:
            pseudo_labels = refiner(pseudo_labels, step.rng)
        target = LabeledImages(step.target_images, pseudo_labels)
        for augmentation in self.target_augmentations:
            target = augmentation(target, step.rng)
        if step.source and not step.is_target_only:
            source = LabeledImages(step.source_images, step.source_targets)
            mixed = self.mixer(source, target, step.rng)
        else:
            ignore_value = step.student.classes.ignore_value
            mixed = target._replace(targets=target.targets.with_ignored_void(ignore_value))
        for augmentation in self.augmentations:
            # Without true labels in the image, masking erodes objects.
            if not (step.is_target_only and isinstance(augmentation, BlockMasking)):
                mixed = augmentation(mixed, step.rng)
        images, targets = step.visualizations[self.visualization_name] = mixed
        inputs = ImageList(images, targets.image_sizes)
        features = step.student.extract_features(inputs, semantic_only=targets.instances is None)
        losses = step.student.compute_losses(features, targets)
        return {f"{name}_target": self.loss_weight * loss for name, loss in losses.items()}


@OBJECTIVE_REGISTRY.register()
class InstanceMix(SelfTraining):
    """Self-training of both heads, on the teacher's confident instances."""

    needs_instances = True

    def __init__(self, cfg: CfgNode, student: Segmenter) -> None:
        best_scores = torch.full((len(student.classes.things),), 0.5, device=student.device)
        threshold = cfg.UDA.INSTANCE_MIX.RELATIVE_THRESHOLD
        refiners: list[Refiner] = [InstanceSampler(student.classes, best_scores, threshold)]
        if cfg.MODEL.INSTANCE_HEAD.IGNORE_VOID or not has_training_labels(cfg):
            refiners.append(UnclaimedThingsToVoid(student.classes))
        stages = self.from_config(cfg, student)
        mixer = InstanceMixer(stages["mixer"], cfg.MODEL.INSTANCE_HEAD.IGNORE_VOID)
        super().__init__(**stages | {"refiners": refiners, "mixer": mixer})
        self.register_buffer("best_scores", best_scores)  # Its key in checkpoints

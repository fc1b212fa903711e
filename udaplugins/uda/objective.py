"""The base class of adaptation objectives, and the data that they get in a step."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from udaplugins.modeling import Segmenter
from udaplugins.structures import (
    Batch,
    Prediction,
    Size,
    Targets,
    get_image_sizes,
    pad_to,
    stack_edges,
)
from udaplugins.uda.label_store import PseudoLabelStore
from udaplugins.uda.pseudo_labels import PseudoLabeler, extract_instance_targets, label_segments
from udaplugins.uda.teacher import Teacher

OBJECTIVE_REGISTRY = Registry("UDA_OBJECTIVE")
OBJECTIVE_REGISTRY.__doc__ = "Subclasses of `Objective`, built as `objective(cfg, student)`."


@dataclass
class Step:
    """The data of one micro-batch. Tensors are computed on first use, and shared by objectives.

    Both domains are padded to one size (H, W). Images are (N, 3, H, W) RGB from 0 to 255.
    """

    student: Segmenter
    teacher: Teacher | None
    pseudo_labeler: PseudoLabeler
    iteration: int
    source: Batch  # With labeled target crops. Empty in a source-free run.
    target: Batch  # Empty in a source-only step
    rng: np.random.Generator
    store: PseudoLabelStore | None = None
    is_target_only: bool = False  # In the final `UDA.TARGET_ONLY_SHARE` of a run
    scalars: dict[str, Tensor] = field(default_factory=dict)  # To log, by name
    # To show in TensorBoard, by caption
    visualizations: dict[str, tuple[Tensor, Targets | None]] = field(default_factory=dict)

    @cached_property
    def padded_size(self) -> Size:
        return self.student.get_padded_size(get_image_sizes(self.source + self.target))

    @cached_property
    def source_images(self) -> Tensor:
        return self.student.stack_images(self.source, self.padded_size).tensor

    @cached_property
    def source_targets(self) -> Targets:
        student = self.student
        return Targets.from_samples(self.source, student.classes, self.padded_size, student.device)

    @property
    def source_labels(self) -> Tensor:
        """(N, H, W) class ids."""
        return self.source_targets.labels

    @cached_property
    def target_images(self) -> Tensor:
        return self.student.stack_images(self.target, self.padded_size).tensor

    @cached_property
    def teacher_predictions(self) -> list[Prediction]:
        """Each target crop's prediction, without padding. It needs `needs_instances`."""
        assert self.teacher is not None, "Set needs_target = True on the objective."
        return self.teacher.predict(self.target, self.pseudo_labeler.is_panoptic)

    @cached_property
    def teacher_outputs(self) -> list[dict[str, Any]]:
        """`teacher_predictions` as Detectron2's `sem_seg`, `instances` and `panoptic_seg`."""
        classes, device = self.student.classes, self.student.device
        return [x.to_detectron2(classes, device) for x in self.teacher_predictions]

    @cached_property
    def pseudo_labels(self) -> Targets:
        """The teacher's `labels` and `weights`, and `instances` with `needs_instances`."""
        assert self.teacher is not None, "Set needs_target = True on the objective."
        size, classes, labeler = self.padded_size, self.student.classes, self.pseudo_labeler
        is_initial = self.iteration < labeler.initial_prediction_iters
        predictions, instances = [], None
        if self.teacher.has_instances or labeler.is_panoptic:
            predictions = self.teacher_predictions
        if self.teacher.has_instances:
            instances = [extract_instance_targets(x, classes, size) for x in predictions]
        if not predictions or is_initial:
            logits = self.teacher(self.target_images, is_initial)
        else:
            logits = torch.stack([pad_to(cast(Tensor, x.logits), size) for x in predictions])
        targets, fraction = labeler(logits, get_image_sizes(self.target))
        if labeler.is_panoptic:
            targets = label_segments(targets, predictions, classes)
        edges = stack_edges(self.target, size, self.student.device)
        targets = replace(targets, edges=edges, instances=instances)
        if self.store is not None:
            targets = self.store.merge_labels(targets, self.target)
        self.scalars["pseudo_labels/confident_share"] = fraction
        self.visualizations["target"] = self.target_images, targets
        return targets


class Objective(nn.Module):
    """Adds losses to the source pass, or runs a pass of its own.

    Its state is checkpointed. Its parameters are trained at the heads' learning rate, without
    weight decay, and their gradients are averaged over the processes.
    """

    # If set, it gets target images and a teacher, and is skipped when there is no target.
    needs_target = False
    # If set, the teacher also predicts instances, provided that the student does.
    needs_instances = False
    # If set, every objective's pseudo-labels are the teacher's panoptic map and its confidence.
    needs_panoptic_labels = False
    # If any objective sets it, `UDA.TARGET_ONLY_SHARE` applies: `own_losses` can train alone.
    can_replace_source_pass = False

    def load_initial_weights(self) -> None:
        """Called before the first step of a new run, and not on resuming."""

    def restyled(self, source: Batch, target: Batch, rng: np.random.Generator) -> Batch:
        """Return the source samples that all passes of the step will use."""
        return source

    def source_losses(self, step: Step, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return losses on the encoder's `features` of the source batch.

        Those of a separate instance encoder are named with the suffix `_instance`.
        """
        return {}

    def own_losses(self, step: Step) -> dict[str, Tensor]:
        """Run the student again, after the source pass has been backpropagated and freed."""
        return {}

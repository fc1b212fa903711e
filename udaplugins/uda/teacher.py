"""The mean teacher: an exponential moving average of the student's parameters."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, override

import torch
from detectron2.evaluation import inference_context
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from udaplugins.modeling import PredictionOptions, Segmenter
from udaplugins.structures import Batch, Prediction


def update_ema(teacher: list[Tensor], student: list[Tensor], iteration: int, limit: float) -> None:
    """Move `teacher` toward `student`. In early steps, it is the mean of all steps so far."""
    momentum = min(1 - 1 / (iteration + 1), limit)
    get_ema_multi_avg_fn(momentum)(teacher, student, iteration)


class Teacher(nn.Module):
    """A copy of the student that has no dropout, but normalizes with batch statistics."""

    def __init__(
        self,
        student: Segmenter,
        momentum: float,
        with_instances: bool = False,
        head_statistics: str = "batch",
        is_pretrained: bool = False,
        score_threshold: float = 0.4,
        frozen_iters: int | None = None,
    ) -> None:
        """With `head_statistics` "running", the semantic head uses the student's statistics.

        A batch's own statistics would remove the evidence of which classes are frequent in it.
        A teacher that `is_pretrained` starts as the student in evaluation mode. With
        `frozen_iters`, it keeps its weights for that many steps, and then copies the student's.
        """
        super().__init__()
        self.momentum, self._is_pretrained = momentum, is_pretrained
        self._score_threshold, self._frozen_iters = score_threshold, frozen_iters
        self._with_instances = with_instances
        self.has_instances = with_instances and bool(student.classes.things)
        self.model = student.build_teacher(self.has_instances).train()
        for module in self.model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.momentum = 0  # Running statistics are unused, and would differ by process.
            else:
                module.training = False
        self._ema_parameters: list[Tensor] = list(self.model.parameters())
        self._student_parameters: list[Tensor] = [
            student.get_parameter(name) for name, _ in self.model.named_parameters()
        ]
        self._buffer_pairs: list[tuple[Tensor, Tensor]] = []
        if is_pretrained:
            # Its weights fit only its own statistics, so those are averaged with the weights.
            buffers = {k: x for k, x in self.model.eval().named_buffers() if x.is_floating_point()}
            self._ema_parameters += buffers.values()
            self._student_parameters += map(student.get_buffer, buffers)
        elif head_statistics == "running":
            heads = [nn.ModuleList(x.get_semantic_modules()) for x in (self.model, student)]
            heads[0].eval()
            self._buffer_pairs = list(zip(*(head.buffers() for head in heads), strict=True))

    @override
    def train(self, mode: bool = True) -> Self:
        """Keep the modes that construction set, whatever mode the owner is put in."""
        return self

    @property
    def is_constant(self) -> bool:
        """Whether `update_weights` never changes the parameters or BatchNorm's statistics."""
        return self._is_pretrained and self.momentum == 1 and self._frozen_iters is None

    def update_weights(self, iteration: int) -> None:
        momentum = self.momentum
        if self._frozen_iters is not None and iteration <= self._frozen_iters:
            momentum = float(iteration < self._frozen_iters)
        # Averaging only the steps so far would discard a trained model's weights.
        iteration = sys.maxsize if self._is_pretrained else iteration
        update_ema(self._ema_parameters, self._student_parameters, iteration, momentum)
        for own_buffer, student_buffer in self._buffer_pairs:
            own_buffer.copy_(student_buffer)

    @contextmanager
    def apply_weights_to(self, student: Segmenter) -> Iterator[None]:
        """Within this context, `student` is in evaluation mode and has the teacher's parameters.

        Unlike the teacher, it has running statistics, and limits that suit whole images.
        """
        self._swap_weights()
        try:
            with inference_context(student):
                yield
        finally:
            self._swap_weights()

    @torch.no_grad()
    def _swap_weights(self) -> None:
        for own, other in zip(self._ema_parameters, self._student_parameters, strict=True):
            values = own.clone()
            own.copy_(other)
            other.copy_(values)

    @torch.no_grad()
    def forward(self, images: Tensor, initial: bool = False) -> Tensor:
        """As `Segmenter.semantic_logits`."""
        return self.model.semantic_logits(images, initial=initial)

    @torch.no_grad()
    def predict(self, batch: Batch, with_confidence: bool = False) -> list[Prediction]:
        assert self._with_instances, "Set needs_instances = True on the objective."
        features = self.model.extract_features(self.model.stack_images(batch))
        options = PredictionOptions(
            score_threshold=self._score_threshold,
            with_all_detections=False,
            with_confidence=with_confidence,
        )
        return self.model.predict(features, options)

"""The base class and the registry of instance heads."""

from collections.abc import Sequence
from typing import Any

from detectron2.layers import paste_masks_in_image
from detectron2.modeling import detector_postprocess
from detectron2.structures import ImageList, Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from udaplugins.modeling.activation_checkpointing import get_decoder_branches
from udaplugins.modeling.image_sizes import ImageSizes
from udaplugins.modeling.postprocess.fusion import Fusion, InstanceCandidates
from udaplugins.modeling.postprocess.grouping import create_empty_instances
from udaplugins.utils import InputError

INSTANCE_HEAD_REGISTRY = Registry("INSTANCE_HEAD")
INSTANCE_HEAD_REGISTRY.__doc__ = """
Instance heads, built as `head(cfg, input_shape)` and called as `head(images, features, targets)`.
They return each image's prediction and a dict of losses. A prediction is Mask R-CNN's detections,
unless the head overrides `InstanceHead.group`. A plain module gets the defaults of `InstanceHead`.
"""


class InstanceHead(nn.Module):
    """Its targets and outputs are Detectron2's `Instances`, with thing ids."""

    @property
    def has_disjoint_masks(self) -> bool:
        """Whether the head groups pixels. Fusion then applies no score threshold."""
        return type(self).group is not InstanceHead.group

    def detect_instances(
        self, images: ImageList, features: dict[str, Tensor], min_score: float
    ) -> Sequence[Any]:
        """Return each image's input for `group`. Scores below `min_score` may be skipped."""
        return self(images, features)[0]

    def group(
        self, prediction: Any, sizes: ImageSizes, logits: Tensor, semantic_map: Tensor
    ) -> Instances:
        """Return one image's instances with (K, H, W) bool masks, at `sizes.output`.

        `logits`, (classes, H, W), and their argmax `semantic_map` have that size too.
        """
        if len(prediction) == 0:
            return create_empty_instances(sizes.output, logits.device)
        if logits.is_cpu or prediction.pred_masks.dim() != 4:
            return detector_postprocess(prediction, *sizes.output)
        # The same steps without their checks, which synchronize. An empty box gets no pixel.
        boxes, (height, width) = prediction.pred_boxes.clone(), prediction.image_size
        boxes.scale(sizes.output[1] / width, sizes.output[0] / height)
        for axis, length in enumerate(sizes.output[::-1]):
            boxes.tensor[:, axis::2].clamp_(0, length)
        masks = paste_masks_in_image(prediction.pred_masks[:, 0], boxes.tensor, sizes.output)
        fields = prediction.get_fields() | {"pred_boxes": boxes, "pred_masks": masks}
        return Instances(sizes.output, **fields)

    def trace_candidates(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        sizes: ImageSizes,
        logits: Tensor,
        semantic_map: Tensor,
        fusion: Fusion,
    ) -> InstanceCandidates:
        """As `detect_instances` and `group` on one image, for `torch.export`."""
        raise InputError(f"{type(self).__name__} does not implement trace_candidates.")

    def get_per_instance_modules(self) -> list[nn.Module]:
        """As `Segmenter.get_per_instance_modules`."""
        return [] if self.has_disjoint_masks else [self]

    def get_checkpointed_modules(self) -> list[nn.Module]:
        """Return the modules that `MODEL.ACTIVATION_CHECKPOINTING` recomputes."""
        return get_decoder_branches(self)

    def prepare_teacher(self) -> None:
        """Called once on the teacher's copy, which predicts only on training crops."""

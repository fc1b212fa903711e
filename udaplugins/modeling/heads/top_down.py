"""The top-down instance branch: Detectron2's FPN, RPN and Mask R-CNN heads."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, Backbone, ROIHeads, build_proposal_generator, build_roi_heads
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from udaplugins.modeling.heads.instance_head import INSTANCE_HEAD_REGISTRY, InstanceHead
from udaplugins.modeling.heads.roi_heads import PreciseROIHeads
from udaplugins.modeling.heads.semantic_head import DECODED
from udaplugins.modeling.heads.traced_detection import trace_detections
from udaplugins.modeling.image_sizes import ImageSizes
from udaplugins.modeling.kernels.winograd import enable_winograd
from udaplugins.modeling.layers import cast_outputs_to_fp32, round_up
from udaplugins.modeling.losses import get_loss_weights
from udaplugins.modeling.postprocess.fusion import Fusion, InstanceCandidates
from udaplugins.structures import pad_to
from udaplugins.utils import InputError


class _IdentityBackbone(Backbone):
    """Replaces the FPN's bottom-up network, whose output the semantic head also needs."""

    def __init__(self, shapes: dict[str, ShapeSpec]) -> None:
        super().__init__()
        self._shapes = shapes

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self._shapes

    def forward(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        return features


@INSTANCE_HEAD_REGISTRY.register()
class TopDownInstanceHead(InstanceHead):
    @configurable
    def __init__(
        self,
        *,
        fpn: FPN,
        proposal_generator: RPN,
        roi_heads: ROIHeads,
        init: str = "mmdetection",
        loss_weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.fpn = fpn
        self.proposal_generator = proposal_generator
        self.roi_heads = roi_heads
        self.loss_weights = loss_weights or {}
        for name, module in self.named_modules():
            if name.endswith(("rpn_head", "mask_head.predictor")):
                module.register_forward_hook(cast_outputs_to_fp32)
        enable_winograd(self)
        if init == "mmdetection":
            self._initialize_as_mmdetection()

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        if DECODED in input_shape:
            raise InputError(
                "MODEL.INSTANCE_HEAD.SHARES decoder needs MODEL.INSTANCE_HEAD.NAME "
                "BottomUpInstanceHead: the top-down head has a decoder of another kind."
            )
        strides = [input_shape[name].stride for name in cfg.MODEL.FPN.IN_FEATURES]
        if len(set(strides)) < len(strides):
            raise InputError(
                f"The top-down head needs a feature pyramid, but {cfg.MODEL.BACKBONE.NAME} has the "
                f"strides {strides}. Set MODEL.INSTANCE_HEAD.NAME to BottomUpInstanceHead or ''."
            )
        fpn = FPN(
            bottom_up=_IdentityBackbone(input_shape),
            in_features=cfg.MODEL.FPN.IN_FEATURES,
            out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
            norm=cfg.MODEL.FPN.NORM,
            top_block=LastLevelMaxPool(),
            fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
        )
        return {
            "fpn": fpn,
            "proposal_generator": build_proposal_generator(cfg, fpn.output_shape()),
            "roi_heads": build_roi_heads(cfg, fpn.output_shape()),
            "init": cfg.MODEL.INSTANCE_HEAD.INIT,
            "loss_weights": get_loss_weights(cfg.MODEL.TOP_DOWN.LOSS_WEIGHTS),
        }

    def _initialize_as_mmdetection(self) -> None:
        for name, weight in self.named_parameters():
            if weight.dim() > 1 and name.startswith(("fpn.", "roi_heads.box_head.")):
                nn.init.xavier_uniform_(weight)
            elif name == "roi_heads.mask_head.predictor.weight":
                nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu")

    def get_per_instance_modules(self) -> list[nn.Module]:
        return [self.proposal_generator, self.roi_heads]

    def prepare_teacher(self) -> None:
        """Use training's proposal limits where they are lower: crops need fewer than images."""
        for limits in (self.proposal_generator.pre_nms_topk, self.proposal_generator.post_nms_topk):
            limits[False] = min(limits.values())

    def compute_pyramid(self, images: ImageList, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run the FPN, on encoder maps padded so that each is exactly twice the next."""
        height, width = round_up(images.tensor.shape[-2:], self.fpn.size_divisibility)
        shapes = self.fpn.bottom_up.output_shape()
        strides = {name: shapes[name].stride for name in self.fpn.in_features}
        sizes = {name: (height // s, width // s) for name, s in strides.items()}
        return self.fpn({name: pad_to(features[name], size) for name, size in sizes.items()})

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        targets: list[Instances] | None = None,
        min_score: float = 0.0,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Return five losses in training, and otherwise each image's detections.

        Detections have `pred_boxes`, `scores`, `pred_classes` (thing ids) and `pred_masks`,
        (detections, 1, 28, 28) probabilities inside their boxes.
        """
        pyramid = self.compute_pyramid(images, features)
        proposals, rpn_losses = self.proposal_generator(images, pyramid, targets)
        # RoIAlign rounds the boxes to its input's dtype, by whole pixels if that is bf16.
        pyramid = {name: level.float() for name, level in pyramid.items()}
        if min_score and isinstance(self.roi_heads, PreciseROIHeads):
            return self.roi_heads.detect_instances(pyramid, proposals, min_score), {}
        detections, roi_losses = self.roi_heads(images, pyramid, proposals, targets)
        losses = {**rpn_losses, **roi_losses}
        return detections, {k: self.loss_weights.get(k, 1) * loss for k, loss in losses.items()}

    def detect_instances(
        self, images: ImageList, features: dict[str, Tensor], min_score: float
    ) -> list[Instances]:
        return self(images, features, min_score=min_score)[0]

    def trace_candidates(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        sizes: ImageSizes,
        logits: Tensor,
        semantic_map: Tensor,
        fusion: Fusion,
    ) -> InstanceCandidates:
        pyramid = self.compute_pyramid(images, features)
        return trace_detections(self.proposal_generator, self.roi_heads, pyramid, sizes, fusion)

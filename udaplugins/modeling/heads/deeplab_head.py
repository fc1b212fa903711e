"""The semantic head of Chen et al., "DeepLab" (v2), TPAMI 2018, which DACS and ELDA use."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn

from udaplugins.modeling.heads.semantic_head import SemanticHead
from udaplugins.modeling.layers import FeatureSelector, build_prediction_conv
from udaplugins.modeling.losses import SemanticCriterion


class AtrousPredictor(nn.ModuleList):
    """DeepLabV2's ASPP: the sum of a 3x3 convolution at each dilation."""

    def __init__(self, in_channels: int, out_channels: int, dilations: Sequence[int]) -> None:
        super().__init__(build_prediction_conv(in_channels, out_channels, d) for d in dilations)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([conv(x) for conv in self]).sum(dim=0)


@SEM_SEG_HEADS_REGISTRY.register()
class DeepLabV2Head(SemanticHead):
    """Predicts directly from the last of `MODEL.SEM_SEG_HEAD.IN_FEATURES`."""

    __init__ = configurable(SemanticHead.__init__)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head = cfg.MODEL.SEM_SEG_HEAD
        shape = input_shape[head.IN_FEATURES[-1]]
        return {
            "decoder": FeatureSelector(head.IN_FEATURES[-1]),
            "decoded_shape": shape,
            "predictor": AtrousPredictor(shape.channels, head.NUM_CLASSES, head.DILATIONS),
            "dropout": head.DROPOUT,
            "criterion": SemanticCriterion.from_config(cfg),
        }

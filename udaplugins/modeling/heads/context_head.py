"""The context-aware semantic head of Hoyer et al., "DAFormer", CVPR 2022, which EDAPS uses."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn

from udaplugins.modeling.activation_checkpointing import DecoderBranches
from udaplugins.modeling.heads.semantic_head import SemanticHead
from udaplugins.modeling.kernels.cpu_layers import DilatedDepthwiseConv
from udaplugins.modeling.kernels.winograd import enable_winograd
from udaplugins.modeling.layers import build_prediction_conv, cast_for_autocast, resize_maps
from udaplugins.modeling.losses import SemanticCriterion


def _build_conv_block(conv: nn.Conv2d, norm: str) -> nn.Sequential:
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    normalize = get_norm(norm, conv.out_channels) or nn.Identity()
    return nn.Sequential(OrderedDict(conv=conv, norm=normalize, relu=nn.ReLU(inplace=True)))


class ContextDecoder(nn.Module):
    """Fuses all encoder levels into one map at the finest stride, with dilated branches."""

    @configurable
    def __init__(
        self, input_shape: dict[str, ShapeSpec], width: int, dilations: Sequence[int], norm: str
    ) -> None:
        super().__init__()
        self.in_features = sorted(input_shape, key=lambda name: input_shape[name].stride)
        self.output_shape = ShapeSpec(width, stride=input_shape[self.in_features[0]].stride)
        self.embeddings = nn.ModuleList(
            nn.Conv2d(input_shape[name].channels, width, 1) for name in self.in_features
        )
        stacked = width * len(self.in_features)

        def build_pointwise() -> nn.Sequential:
            return _build_conv_block(nn.Conv2d(stacked, width, 1, bias=False), norm)

        self.branches = DecoderBranches([build_pointwise()])
        for dilation in dilations:
            depthwise = _build_conv_block(DilatedDepthwiseConv(stacked, dilation), norm)
            layers = {"depthwise": depthwise, "pointwise": build_pointwise()}
            self.branches.append(nn.Sequential(OrderedDict(layers)))
        fuse = Conv2d(width * len(self.branches), width, 3, padding=1, bias=False)
        self.fuse = _build_conv_block(fuse, norm)
        enable_winograd(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head = cfg.MODEL.SEM_SEG_HEAD
        return {
            "input_shape": {name: input_shape[name] for name in head.IN_FEATURES},
            "width": head.CONVS_DIM,
            "dilations": head.DILATIONS,
            "norm": head.NORM,
        }

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        size = features[self.in_features[0]].shape[-2:]
        pairs = zip(self.embeddings, self.in_features, strict=True)
        levels = (resize_maps(embed(features[name]), size) for embed, name in pairs)
        # CUDA's autocast upsamples to fp32, which would double the concatenation's memory.
        stacked = torch.cat([cast_for_autocast(level) for level in levels], dim=1)
        return self.fuse(torch.cat([branch(stacked) for branch in self.branches], dim=1))


@SEM_SEG_HEADS_REGISTRY.register()
class ContextAwareHead(SemanticHead):
    __init__ = configurable(SemanticHead.__init__)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head, decoder = cfg.MODEL.SEM_SEG_HEAD, ContextDecoder(cfg, input_shape)
        return {
            "decoder": decoder,
            "decoded_shape": decoder.output_shape,
            "predictor": build_prediction_conv(head.CONVS_DIM, head.NUM_CLASSES),
            "dropout": head.DROPOUT,
            "criterion": SemanticCriterion.from_config(cfg),
        }

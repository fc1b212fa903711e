"""The Mix Transformer (MiT) encoder of Xie et al., "SegFormer", NeurIPS 2021.

An independent implementation. Inside it, tensors are (N, H, W, C), so that the token sequence
and the channels-last feature map are both views of the same memory.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from timm.layers import DropPath
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from udaplugins.modeling.backbones.base import STRIDES, PyramidBackbone
from udaplugins.modeling.backbones.mit_layouts import convert_mit_weights
from udaplugins.modeling.kernels.cpu_layers import PixelLinear, compute_attention, is_eager_cpu
from udaplugins.modeling.layers import cast_for_autocast
from udaplugins.utils import check_choice


class Variant(NamedTuple):
    depths: tuple[int, ...]
    widths: tuple[int, ...] = (64, 128, 320, 512)


VARIANTS = {
    "b0": Variant((2, 2, 2, 2), (32, 64, 160, 256)),
    "b1": Variant((2, 2, 2, 2)),
    "b2": Variant((3, 4, 6, 3)),
    "b3": Variant((3, 4, 18, 3)),
    "b4": Variant((3, 8, 27, 3)),
    "b5": Variant((3, 6, 40, 3)),
}
_HEAD_COUNTS = (1, 2, 5, 8)
_REDUCTIONS = (8, 4, 2, 1)
# The pretrained weights were made with two different LayerNorm epsilons.
_BLOCK_EPS = 1e-6
_AFTER_CONV_EPS = 1e-5


def _convolve_tokens(conv: nn.Module, tokens: Tensor) -> Tensor:
    return conv(tokens.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ReducedAttention(nn.Module):
    """Self-attention whose keys and values come from a map `reduction` times smaller."""

    def __init__(self, width: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.heads = heads
        self.reduction = reduction
        self.query = PixelLinear(width, width)
        self.key_value = PixelLinear(width, 2 * width)
        self.output = PixelLinear(width, width)
        if reduction > 1:
            self.reduce = nn.Conv2d(width, width, reduction, stride=reduction)
            self.reduce_norm = nn.LayerNorm(width, eps=_AFTER_CONV_EPS)

    def forward(self, x: Tensor) -> Tensor:
        x = cast_for_autocast(x)  # Once, for both layers that read it
        context = self.reduce_norm(_convolve_tokens(self.reduce, x)) if self.reduction > 1 else x
        key, value = self.key_value(context).chunk(2, dim=-1)
        inputs = self.query(x), key, value
        by_head = (t.flatten(1, 2).unflatten(2, (self.heads, -1)) for t in inputs)
        return self.output(compute_attention(*by_head).reshape(x.shape))


class MixFeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 4 * width
        self.expand = PixelLinear(width, hidden)
        self.depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.project = PixelLinear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.expand(x)
        if not (hidden.requires_grad and is_eager_cpu(hidden)):
            return self._mix_and_project(hidden)
        # The convolution and GELU are cheap, but hold a third of the encoder's activations.
        # Recomputation stops at the projection's input, so the projection runs only once.
        return checkpoint(
            self._mix_and_project, hidden, use_reentrant=False, preserve_rng_state=False
        )

    def _mix_and_project(self, hidden: Tensor) -> Tensor:
        return self.project(F.gelu(_convolve_tokens(self.depthwise, hidden)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, reduction: int, drop_path_rate: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, eps=_BLOCK_EPS)
        self.attention = ReducedAttention(width, heads, reduction)
        self.ffn_norm = nn.LayerNorm(width, eps=_BLOCK_EPS)
        self.ffn = MixFeedForward(width)
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attention(self.attention_norm(x)))
        return x + self.drop_path(self.ffn(self.ffn_norm(x)))


class Stage(nn.Module):
    """(N, C, H, W) -> (N, width, H / stride, W / stride), rounded up."""

    def __init__(self, in_channels: int, width: int, stride: int, blocks: list[Block]) -> None:
        super().__init__()
        self.embed = nn.Conv2d(in_channels, width, 2 * stride - 1, stride, padding=stride - 1)
        self.embed_norm = nn.LayerNorm(width, eps=_AFTER_CONV_EPS)
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width, eps=_BLOCK_EPS)

    def forward(self, x: Tensor) -> Tensor:
        # The residual stream is fp32: in bf16, the small updates of 40 blocks would round away.
        tokens = self.embed_norm(self.embed(x).permute(0, 2, 3, 1).float())
        return self.norm(self.blocks(tokens)).permute(0, 3, 1, 2)


@BACKBONE_REGISTRY.register()
class MixTransformer(PyramidBackbone):
    supports_cuda_graphs = True

    @configurable
    def __init__(
        self,
        *,
        depths: Sequence[int],
        widths: Sequence[int],
        drop_path_rate: float = 0.1,
        freeze_at: int = 0,
    ) -> None:
        super().__init__(widths)
        rates = torch.linspace(0, drop_path_rate, sum(depths), device="cpu").split(list(depths))
        self.stages = nn.ModuleList()
        for i, width in enumerate(widths):
            blocks = [
                Block(width, _HEAD_COUNTS[i], _REDUCTIONS[i], rate) for rate in rates[i].tolist()
            ]
            in_channels, stride = (3, 4) if i == 0 else (widths[i - 1], 2)
            self.stages.append(Stage(in_channels, width, stride, blocks))
        self.apply(_initialize_weights)
        self.freeze(freeze_at)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        variant = cfg.MODEL.MIT.VARIANT.lower()
        check_choice("MODEL.MIT.VARIANT", variant, VARIANTS)
        return {
            **VARIANTS[variant]._asdict(),
            "drop_path_rate": cfg.MODEL.MIT.DROP_PATH_RATE,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
        }

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Encode normalized (N, 3, H, W) images of any size from 29 pixels a side."""
        features = {}
        x = images.contiguous(memory_format=torch.channels_last)
        for name, stage in zip(STRIDES, self.stages, strict=True):
            features[name] = x = stage(x)
        return features

    def convert_pretrained(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return convert_mit_weights(state)


def _initialize_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        std = 0.02  # The original's truncation at 2 is 100 standard deviations away.
    elif isinstance(module, nn.Conv2d):
        std = math.sqrt(2 * module.groups / (math.prod(module.kernel_size) * module.out_channels))
    else:
        return
    nn.init.normal_(module.weight, std=std)
    if module.bias is not None:
        nn.init.zeros_(module.bias)

"""DINOv2 (Oquab et al., 2023) on timm's ViT, with a feature pyramid."""

import re
from typing import Any

import timm
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from timm.models.vision_transformer import Attention
from torch import Tensor, nn

from udaplugins.modeling.backbones.base import STRIDES, PyramidBackbone
from udaplugins.modeling.kernels.cpu_layers import compute_attention
from udaplugins.modeling.layers import resize_maps

_PATCH = 14
_MIN_WINDOW = 64
# Substrings of Hugging Face's state-dict keys, and timm's equivalents
_KEY_REPLACEMENTS = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer.": "blocks.",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def _build_stride2_block(in_channels: int, out_channels: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 4, 2, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class _Attention(nn.Module):
    """The layers of timm's attention, with `compute_attention` as the kernel."""

    def __init__(self, source: Attention) -> None:
        super().__init__()
        self.qkv, self.proj, self.num_heads = source.qkv, source.proj, source.num_heads

    def forward(self, tokens: Tensor, **unused_masks: Any) -> Tensor:
        batch, count, width = tokens.shape
        parts = self.qkv(tokens).reshape(batch, count, 3, self.num_heads, -1).unbind(2)
        return self.proj(compute_attention(*parts).reshape(batch, count, width))


class _FineLevels(nn.Module):
    """Computes `res2` and `res3`. Convolutions on the image add the detail that patches lack."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        stem = _build_stride2_block(3, width // 4), _build_stride2_block(width // 4, width)
        self.stages = nn.ModuleList([nn.Sequential(*stem), _build_stride2_block(width, width)])
        self.projections = nn.ModuleList(nn.Conv2d(token_width, width, 1) for _ in self.stages)

    def forward(self, images: Tensor, patches: Tensor) -> list[Tensor]:
        levels, detail = [], images
        for stage, project in zip(self.stages, self.projections, strict=True):
            detail = stage(detail)
            levels.append(detail + resize_maps(project(patches), detail.shape[-2:]))
        return levels


@BACKBONE_REGISTRY.register()
class DinoV2(PyramidBackbone):
    """`res4` and `res5` are the ViT's last layer, resized. The finer levels have new weights."""

    supports_cuda_graphs = True

    @configurable
    def __init__(
        self,
        *,
        variant: str = "small",
        patch_stride: int = 16,
        window: int = 1024,
        detail_width: int = 64,
        drop_path_rate: float = 0.0,
        freeze_at: int = 0,
        frozen_blocks: int = 0,
    ) -> None:
        """A patch covers `patch_stride` pixels a side, and attention at most `window`."""
        vit: Any = timm.create_model(f"vit_{variant}_patch14_dinov2", drop_path_rate=drop_path_rate)
        super().__init__([detail_width, detail_width, vit.embed_dim, vit.embed_dim])
        for block in vit.blocks:
            block.attn = _Attention(block.attn)
        self.vit = vit
        self.vit.pos_embed.requires_grad_(False)
        self.fine = _FineLevels(vit.embed_dim, detail_width)
        self.patch_stride = patch_stride
        self.window = window
        if freeze_at:  # Every level depends on the whole ViT.
            self.vit.requires_grad_(False)
        elif frozen_blocks:
            for part in (vit.cls_token, vit.patch_embed, vit.blocks[:frozen_blocks]):
                part.requires_grad_(False)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.DINOV2
        return {
            "variant": node.VARIANT,
            "patch_stride": node.PATCH_STRIDE,
            "window": node.WINDOW or max(_MIN_WINDOW, 2 * int(max(cfg.INPUT.CROP.SIZE))),
            "detail_width": node.DETAIL_WIDTH,
            "drop_path_rate": node.DROP_PATH_RATE,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
            "frozen_blocks": node.FROZEN_BLOCKS,
        }

    @property
    def size_divisibility(self) -> int:
        return max(STRIDES.values())

    def get_checkpointed_modules(self) -> list[nn.Module]:
        return list(self.vit.blocks)

    def count_layers_above(self, name: str) -> int | None:
        """Count the blocks after a parameter's own. None marks one that is not pretrained."""
        if not name.startswith("vit."):
            return None
        if block := re.match(r"vit\.blocks\.(\d+)", name):
            return len(self.vit.blocks) - 1 - int(block[1])
        return 0 if name.startswith("vit.norm.") else len(self.vit.blocks)

    def encode_patches(self, images: Tensor) -> Tensor:
        """Map normalized (N, 3, 14 h, 14 w) images to the ViT's (N, C, h, w) output."""
        vit = self.vit
        patches = vit.patch_embed.proj(images)
        grid = patches.shape[-2:]
        # timm would antialias the positions, which DINOv2 was not trained with.
        positions = vit.pos_embed[:, 1:].unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)
        patches = patches + F.interpolate(positions, grid, mode="bicubic")
        cls_token = (vit.cls_token + vit.pos_embed[:, :1]).expand(patches.shape[0], -1, -1)
        tokens = vit.norm(vit.blocks(torch.cat([cls_token, patches.flatten(2).mT], dim=1)))
        return tokens[:, 1:].reshape(tokens.shape[0], *grid, -1).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Encode normalized (N, 3, H, W) images whose sides are multiples of 32."""
        images = images.contiguous(memory_format=torch.channels_last)
        patches = self._encode_windows(images)
        res4 = resize_maps(patches, [side // STRIDES["res4"] for side in images.shape[-2:]])
        levels = [*self.fine(images, patches), res4, F.avg_pool2d(res4, 2)]
        return dict(zip(STRIDES, levels, strict=True))

    def _encode_windows(self, images: Tensor) -> Tensor:
        """Return the patch features of the fewest equal windows that cover the images.

        Attention over a whole large image is slow, and spans more tokens than in training.
        """
        sides, stride = images.shape[-2:], self.patch_stride
        rows, columns = counts = [(side + self.window - 1) // self.window for side in sides]
        pairs = zip(sides, counts, strict=True)
        height, width = ((side // count + stride // 2) // stride for side, count in pairs)
        images = resize_maps(images, [rows * height * _PATCH, columns * width * _PATCH])
        windows = images.reshape(-1, 3, rows, height * _PATCH, columns, width * _PATCH)
        windows = windows.permute(0, 2, 4, 3, 5, 1).reshape(-1, height * _PATCH, width * _PATCH, 3)
        patches = self.encode_patches(windows.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        channels = self.vit.embed_dim
        patches = patches.reshape(-1, rows, columns, height, width, channels).transpose(2, 3)
        return patches.reshape(-1, rows * height, columns * width, channels).permute(0, 3, 1, 2)

    def convert_pretrained(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert Hugging Face's, timm's or the official layout. `fine` keeps its weights."""
        renamed = {}
        for key, tensor in state.items():
            for hub_name, timm_name in _KEY_REPLACEMENTS.items():
                key = key.replace(hub_name, timm_name)
            renamed[f"vit.{key}"] = tensor
        for key in [key for key in renamed if ".query." in key]:
            parts = [key.replace("query", part) for part in ("query", "key", "value")]
            if renamed.keys() >= set(parts):
                qkv_key = key.replace("attention.attention.query", "attn.qkv")
                renamed[qkv_key] = torch.cat([renamed.pop(part) for part in parts])
        pretrained = {key: tensor for key, tensor in renamed.items() if "mask_token" not in key}
        return pretrained | self.fine.state_dict(prefix="fine.")

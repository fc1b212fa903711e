"""Renaming MiT weights from the three published layouts: official, Hugging Face and mmseg."""

import re

import torch
from torch import Tensor

# Our name for a layer, then its names in the three layouts. {s} is the stage from 0, {S} from 1.
_STAGE_LAYERS = {
    "embed": ("patch_embed{S}.proj", "patch_embeddings.{s}.proj", "layers.{s}.0.projection"),
    "embed_norm": ("patch_embed{S}.norm", "patch_embeddings.{s}.layer_norm", "layers.{s}.0.norm"),
    "norm": ("norm{S}", "layer_norm.{s}", "layers.{s}.2"),
}
_BLOCK_PREFIXES = ("block{S}.{b}.", "block.{s}.{b}.", "layers.{s}.1.{b}.")
_BLOCK_LAYERS = {
    "attention_norm": ("norm1", "layer_norm_1"),
    "attention.query": ("attn.q", "attention.self.query"),
    "attention.key_value": ("attn.kv",),
    "attention.key": ("attention.self.key",),
    "attention.value": ("attention.self.value",),
    "attention.query_key_value": ("attn.attn.in_proj",),
    "attention.reduce": ("attn.sr", "attention.self.sr"),
    "attention.reduce_norm": ("attn.norm", "attention.self.layer_norm"),
    "attention.output": ("attn.proj", "attention.output.dense", "attn.attn.out_proj"),
    "ffn_norm": ("norm2", "layer_norm_2"),
    "ffn.expand": ("mlp.fc1", "mlp.dense1", "ffn.layers.0"),
    "ffn.depthwise": ("mlp.dwconv.dwconv", "ffn.layers.1"),
    "ffn.project": ("mlp.fc2", "mlp.dense2", "ffn.layers.4"),
}
_KEY_PATTERN = re.compile(r"(?:backbone\.|segformer\.)?(?:encoder\.)?(.+)[._](weight|bias)")
_HEAD_PREFIXES = ("head.", "classifier.", "decode_head.")
_NUM_STAGES = 4
_MAX_DEPTH = 40


def _build_layer_names() -> dict[str, str]:
    """Map each layer name of each layout to the one in `MixTransformer`."""
    names: dict[str, str] = {}
    for s in range(_NUM_STAGES):
        for target_name, patterns in _STAGE_LAYERS.items():
            names |= {p.format(s=s, S=s + 1): f"stages.{s}.{target_name}" for p in patterns}
        for b in range(_MAX_DEPTH):
            prefixes = [p.format(s=s, S=s + 1, b=b) for p in _BLOCK_PREFIXES]
            for target_name, layers in _BLOCK_LAYERS.items():
                name = f"stages.{s}.blocks.{b}.{target_name}"
                names |= {prefix + layer: name for prefix in prefixes for layer in layers}
    return names


def convert_mit_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` in our layout, without heads. Unknown keys stay, to be reported."""
    layer_names = _build_layer_names()
    renamed = {}
    for key, tensor in state.items():
        match = _KEY_PATTERN.fullmatch(key)
        if match and match[1] in layer_names:
            renamed[f"{layer_names[match[1]]}.{match[2]}"] = tensor
        elif not key.removeprefix("backbone.").startswith(_HEAD_PREFIXES):
            renamed[key] = tensor
    _reshape_projections(renamed)
    return renamed


def _reshape_projections(state: dict[str, Tensor]) -> None:
    """Regroup query, key and value, and turn mmseg's 1x1 convolutions into linear layers."""
    for key in list(state):
        layer, _, kind = key.rpartition(".")
        parent = layer.rpartition(".")[0]
        if layer.endswith(".query_key_value"):
            query, *key_and_value = state.pop(key).chunk(3)
            state[f"{parent}.query.{kind}"] = query
            state[f"{parent}.key_value.{kind}"] = torch.cat(key_and_value)
        elif layer.endswith(".key") and f"{parent}.value.{kind}" in state:
            halves = state.pop(key), state.pop(f"{parent}.value.{kind}")
            state[f"{parent}.key_value.{kind}"] = torch.cat(halves)
        elif key.endswith((".expand.weight", ".project.weight")):
            state[key] = state[key].flatten(1)

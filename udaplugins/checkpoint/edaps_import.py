"""Converting a checkpoint of the official EDAPS code to a model file."""

import re
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import Tensor

from udaplugins.checkpoint.model_file import write_model_file
from udaplugins.config import get_class_table, get_shipped_path, read_config, update_config
from udaplugins.data import register_builtin_datasets
from udaplugins.modeling import (
    VARIANTS,
    convert_mit_weights,
    load_state_dict_strict,
    read_tensor_file,
    unwrap_state_dict,
)
from udaplugins.utils import InputError

_RPN = "instance_head.proposal_generator.rpn_head."
_FPN = "instance_head.fpn."
# Every pattern that matches is applied, in this order.
_RENAMES = {
    r"^decode_head\.conv_seg": "sem_seg_head.predictor",
    r"^decode_head\.conv_(center|offset)": r"instance_head.\1_predictor",
    r"^decode_head\.(embed_layers|fuse_layer)_instance": r"instance_head.decoder.\1",
    r"^decode_head\.(embed_layers|fuse_layer)(_semantic)?": r"sem_seg_head.decoder.\1",
    r"embed_layers\.(\d)\.proj": r"embeddings.\1",
    r"fuse_layer\.aspp_modules": "branches",
    r"fuse_layer\.bottleneck": "fuse",
    r"wise_conv\.": "wise.",
    r"\.bn\.": ".norm.",
    **{rf"^neck\.lateral_convs\.{i}\.conv": f"{_FPN}fpn_lateral{i + 2}" for i in range(4)},
    **{rf"^neck\.fpn_convs\.{i}\.conv": f"{_FPN}fpn_output{i + 2}" for i in range(4)},
    r"^rpn_head\.rpn_conv": _RPN + "conv",
    r"^rpn_head\.rpn_cls": _RPN + "objectness_logits",
    r"^rpn_head\.rpn_reg": _RPN + "anchor_deltas",
    r"^roi_head\.": "instance_head.roi_heads.",
    **{rf"bbox_head\.shared_fcs\.{i}": f"box_head.fc{i + 1}" for i in range(2)},
    r"bbox_head\.fc_cls": "box_predictor.cls_score",
    r"bbox_head\.fc_reg": "box_predictor.bbox_pred",
    **{rf"mask_head\.convs\.{i}\.conv": f"mask_head.mask_fcn{i + 1}" for i in range(4)},
    r"mask_head\.upsample": "mask_head.deconv",
    r"mask_head\.conv_logits": "mask_head.predictor",
}


def import_edaps(checkpoint: Path, output: Path) -> CfgNode:
    """Write the student of an official checkpoint to `output`, and return its config."""
    if output.exists():
        raise InputError(f"{output} exists already. Remove it, or choose another name.")
    state = unwrap_state_dict(read_tensor_file(checkpoint))
    state = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    # Models that were trained without adaptation have no teacher, and no prefix.
    weights = convert_official_weights(_select_by_prefix("model.", state) or state)
    overrides = ["MODEL.INSTANCE_HEAD.NAME", _detect_instance_head(weights, checkpoint)]
    overrides += ["MODEL.MIT.VARIANT", _detect_mit_variant(weights, checkpoint)]
    overrides += ["MODEL.DEVICE", "cpu"]
    register_builtin_datasets()
    cfg = read_config(get_shipped_path("configs/edaps.yaml"), overrides)
    cfg.MODEL.BACKBONE.WEIGHTS = f"nvidia/mit-{cfg.MODEL.MIT.VARIANT}"
    update_config(cfg, get_class_table(cfg).to_settings())
    model = build_model(cfg)
    hint = "Only EDAPS with the paper's heads and Cityscapes' 19 classes can be imported."
    load_state_dict_strict(model, weights, str(checkpoint), hint)
    write_model_file(output, cfg, model)
    return cfg


def convert_official_weights(student: dict[str, Tensor]) -> dict[str, Tensor]:
    encoder = convert_mit_weights(_select_by_prefix("backbone.", student))
    converted = {f"backbone.{key}": tensor for key, tensor in encoder.items()}
    for key, tensor in student.items():
        if key.startswith("backbone."):
            continue
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        # The official embeddings are linear layers, which become 1x1 convolutions.
        is_embedding = ".embeddings." in key and tensor.dim() == 2
        converted[key] = tensor[..., None, None] if is_embedding else tensor
    return converted


def _select_by_prefix(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def _detect_instance_head(weights: dict[str, Tensor], checkpoint: Path) -> str:
    if _select_by_prefix(_RPN, weights):
        return "TopDownInstanceHead"
    if _select_by_prefix("instance_head.decoder.", weights):
        return "BottomUpInstanceHead"
    raise InputError(
        f"{checkpoint} is not an official EDAPS checkpoint of M-Dec-TD or M-Dec-BU. "
        "Only those can be imported."
    )


def _detect_mit_variant(weights: dict[str, Tensor], checkpoint: Path) -> str:
    stages = [_select_by_prefix(f"backbone.stages.{s}.", weights) for s in range(4)]
    depths = tuple(sum(key.endswith(".ffn_norm.bias") for key in stage) for stage in stages)
    widths = tuple(len(stage.get("norm.bias", ())) for stage in stages)
    for name, variant in VARIANTS.items():
        if (variant.depths, variant.widths) == (depths, widths):
            return name
    raise InputError(f"{checkpoint} cannot be imported: its encoder is not one of MiT-B0 to B5.")

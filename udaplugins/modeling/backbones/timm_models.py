"""Any timm model with a feature pyramid, as a Detectron2 backbone."""

import sys
from typing import Any

import timm
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor

from udaplugins.modeling.backbones.base import STRIDES, PyramidBackbone
from udaplugins.utils import InputError, suggest_name


def _create_pyramid(name: str) -> Any:
    """Create the timm model, truncated to its outputs at `STRIDES`, with random weights."""
    if ":" in name or not timm.is_model(name):
        hint = suggest_name(name, timm.list_models())
        raise InputError(f"MODEL.TIMM.NAME {name!r} is not a timm model. {hint}")
    try:
        probe: Any = timm.create_model(name, features_only=True)
    except RuntimeError as error:
        raise InputError(f"MODEL.TIMM.NAME {name!r} has no feature pyramid: {error}") from error
    index_by_stride = {level["reduction"]: i for i, level in enumerate(probe.feature_info.info)}
    if not index_by_stride.keys() >= set(STRIDES.values()):
        raise InputError(
            f"MODEL.TIMM.NAME {name!r} has features at strides {list(index_by_stride)}. "
            f"Choose a model that has {list(STRIDES.values())}."
        )
    options: dict[str, Any] = {
        "out_indices": [index_by_stride[stride] for stride in STRIDES.values()]
    }
    # Several unrelated patch embeddings have this attribute.
    if any(getattr(module, "strict_img_size", False) for module in probe.modules()):
        options["strict_img_size"] = False
    return timm.create_model(name, features_only=True, **options)


@BACKBONE_REGISTRY.register()
class TimmBackbone(PyramidBackbone):
    supports_cuda_graphs = True

    @configurable
    def __init__(self, *, name: str, freeze_bn: bool = True, freeze_at: int = 0) -> None:
        model = _create_pyramid(name)
        super().__init__(model.feature_info.channels())
        self.name = name
        self.model = model
        self._is_nhwc = getattr(model, "output_fmt", None) == "NHWC"  # Not every family has it.
        if freeze_bn:
            self.freeze_batch_norms(with_statistics=True)
        self.freeze(freeze_at)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "name": cfg.MODEL.TIMM.NAME,
            "freeze_bn": cfg.MODEL.TIMM.FREEZE_BN,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
        }

    @property
    def size_divisibility(self) -> int:
        return max(STRIDES.values())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Encode normalized (N, 3, H, W) images whose sides are multiples of 32."""
        maps = self.model(images.contiguous(memory_format=torch.channels_last))
        if self._is_nhwc:
            maps = [feature.permute(0, 3, 1, 2) for feature in maps]
        return dict(zip(STRIDES, maps, strict=True))

    def convert_pretrained(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rename a whole classifier's weights, and drop the layers that the pyramid lacks.

        timm's own loading ignores unknown keys for a pyramid, and rejects PyTorch's old format.
        """
        classifier = timm.create_model(self.name)
        family = sys.modules[timm.model_entrypoint(self.name).__module__]
        if hasattr(family, "checkpoint_filter_fn"):  # timm's own upgrade of older files
            state = family.checkpoint_filter_fn(state, classifier)
        # timm's feature wrappers add a `model.` level, or turn `stages.0` into `stages_0`.
        keys = self.model.state_dict()
        pyramid_keys = {k.removeprefix("model.").replace(".", "_"): f"model.{k}" for k in keys}
        classifier_keys = classifier.state_dict()
        return {
            pyramid_keys.get(key.replace(".", "_"), key): tensor
            for key, tensor in state.items()
            if key.replace(".", "_") in pyramid_keys or key not in classifier_keys
        }

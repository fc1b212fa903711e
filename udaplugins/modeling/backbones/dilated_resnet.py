"""DeepLabV2's encoder: timm's ResNet, with dilation in place of its last two strides."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from udaplugins.modeling.backbones.base import STRIDES, PyramidBackbone

_DILATIONS = {"layer3": 2, "layer4": 4}
_HEAD_PREFIXES = ("fc.", "layer5.")
_CAFFE_RGB_MEAN = (122.679, 116.669, 104.008)


@BACKBONE_REGISTRY.register()
class DilatedResNet(PyramidBackbone):
    """BatchNorm's scale and shift are frozen. With `freeze_bn`, its statistics are too.

    DeepLab's COCO weights come from Caffe. They expect mean-subtracted BGR from 0 to 255, and a
    bottleneck's stride in its first convolution. The `from_caffe` buffer is in the state dict, so
    that loading the weights also selects that architecture.
    """

    max_stride = 8
    supports_cuda_graphs = True
    from_caffe: Tensor
    pixel_std: Tensor
    caffe_shift: Tensor

    @configurable
    def __init__(
        self,
        *,
        depth: int,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        freeze_bn: bool = False,
        freeze_at: int = 0,
    ) -> None:
        name = f"resnet{depth}"
        model: Any = timm.create_model(name, features_only=True, out_indices=(1, 2, 3, 4))
        super().__init__(model.feature_info.channels())
        self.model = model
        model.maxpool.ceil_mode = True
        for path, module in model.named_modules():
            dilation = _DILATIONS.get(path.partition(".")[0])
            if isinstance(module, nn.Conv2d) and dilation:
                module.stride = (1, 1)
                if module.kernel_size == (3, 3):
                    module.dilation = module.padding = (dilation, dilation)

        shift = torch.tensor(pixel_mean) - torch.tensor(_CAFFE_RGB_MEAN)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(3, 1, 1), False)
        self.register_buffer("caffe_shift", shift.view(3, 1, 1), False)
        self.register_buffer("from_caffe", torch.tensor(False))
        self._takes_caffe_input = False
        self.register_load_state_dict_post_hook(DilatedResNet._apply_caffe_mode)
        self.freeze_batch_norms(with_statistics=freeze_bn)
        self.freeze(freeze_at)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "depth": cfg.MODEL.DILATED_RESNET.DEPTH,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "freeze_bn": cfg.MODEL.DILATED_RESNET.FREEZE_BN,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
        }

    def _apply_caffe_mode(self, incompatible_keys: Any) -> None:
        self._takes_caffe_input = bool(self.from_caffe)
        block = self.model.layer2[0]
        if isinstance(block, Bottleneck):
            strides = ((2, 2), (1, 1)) if self._takes_caffe_input else ((1, 1), (2, 2))
            block.conv1.stride, block.conv2.stride = strides

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Encode normalized (N, 3, H, W) images. A side of 512 gives maps of 129, then 65."""
        if self._takes_caffe_input:
            images = (images * self.pixel_std + self.caffe_shift).flip(1)
        maps = self.model(images.contiguous(memory_format=torch.channels_last))
        return dict(zip(STRIDES, maps, strict=True))

    def convert_pretrained(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert an ImageNet classifier of timm or torchvision, or DeepLabV2's file from Caffe.

        DeepLabV2's file is identified by its `Scale.` prefix or its `layer5` classifier.
        """
        from_caffe = any(key.startswith(("Scale.", "layer5.")) for key in state)
        state = {key.removeprefix("Scale."): tensor for key, tensor in state.items()}
        encoder = {f"model.{k}": x for k, x in state.items() if not k.startswith(_HEAD_PREFIXES)}
        return {**encoder, "from_caffe": torch.tensor(from_caffe)}

"""A backbone that lives outside udaplugins: four plain convolutional stages."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch import Tensor, nn

from udaplugins.modeling import PyramidBackbone


def add_config_keys(cfg: CfgNode) -> None:
    cfg.MODEL.PLAIN_NET = CfgNode({"WIDTH": 16})


@BACKBONE_REGISTRY.register()
class PlainNet(PyramidBackbone):
    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        widths = [cfg.MODEL.PLAIN_NET.WIDTH * 2**i for i in range(4)]
        super().__init__(widths)
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(in_width, width, 2 * stride - 1, stride, padding=stride - 1),
                nn.GroupNorm(1, width),
                nn.ReLU(),
            )
            for in_width, width, stride in zip([3, *widths], widths, [4, 2, 2, 2], strict=False)
        )

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Map normalized (N, 3, H, W) images to `res2` to `res5`, at strides 4 to 32."""
        features = {}
        for name, stage in zip(self.output_shape(), self.stages, strict=True):
            features[name] = x = stage(x)
        return features

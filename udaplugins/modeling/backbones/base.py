"""The base classes of encoders, and loading their pretrained weights."""

import logging
from collections.abc import Iterator, Sequence

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

from udaplugins.modeling.downloads import locate_weights
from udaplugins.modeling.layers import add_base_class
from udaplugins.modeling.weights import load_state_dict_strict, read_tensor_file, unwrap_state_dict
from udaplugins.utils import InputError

logger = logging.getLogger(__name__)

STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class Encoder(Backbone):
    """Detectron2's `Backbone`, with defaults for the other methods that a `Segmenter` calls."""

    # Set it where `forward` launches the same kernels for all inputs of a shape. It is not
    # inherited, since a subclass's `forward` may branch on values or on Python's random numbers.
    supports_cuda_graphs = False

    def convert_pretrained(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rename the tensors of a `MODEL.BACKBONE.WEIGHTS` file to this module's names."""
        return state

    def count_layers_above(self, name: str) -> int | None:
        """Return a parameter's exponent for `SOLVER.LAYER_DECAY`; None if it is not pretrained."""
        return 0

    def get_checkpointed_modules(self) -> list[nn.Module]:
        """Return the modules that `MODEL.ACTIVATION_CHECKPOINTING` recomputes."""
        return []


class PyramidBackbone(Encoder):
    """An encoder with the outputs of `STRIDES`, `widths` channels wide."""

    max_stride = 32  # Smaller in a dilated encoder

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = tuple(widths)
        self._has_frozen_statistics = False

    def output_shape(self) -> dict[str, ShapeSpec]:
        levels = zip(STRIDES.items(), self.widths, strict=True)
        return {
            name: ShapeSpec(channels=width, stride=min(stride, self.max_stride))
            for (name, stride), width in levels
        }

    def train(self, mode: bool = True) -> PyramidBackbone:
        super().train(mode)
        for norm in self._get_batch_norms() if self._has_frozen_statistics else ():
            norm.eval()
        return self

    def freeze_batch_norms(self, *, with_statistics: bool) -> None:
        """Freeze each BatchNorm's scale and shift, and optionally its running statistics."""
        for norm in self._get_batch_norms():
            norm.requires_grad_(False)
        self._has_frozen_statistics = with_statistics
        self.train(self.training)

    def _get_batch_norms(self) -> list[nn.Module]:
        return [m for m in self.modules() if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm)]

    def get_checkpointed_modules(self) -> list[nn.Module]:
        return list(_find_blocks(self))

    def freeze(self, freeze_at: int) -> None:
        """Stop training every parameter that the output `res{freeze_at}` depends on.

        Autograd finds them, since neither plugins nor timm's feature extractors list their stages.
        """
        if freeze_at == 0:
            return
        if f"res{freeze_at}" not in STRIDES:
            raise InputError(f"MODEL.BACKBONE.FREEZE_AT must be 0, or 2 to 5, not {freeze_at}.")
        parameters = [p for p in self.parameters() if p.requires_grad]
        self.eval()
        with torch.enable_grad():
            feature = self(torch.zeros(1, 3, 64, 64))[f"res{freeze_at}"]
            gradients = torch.autograd.grad(feature.sum(), parameters, allow_unused=True)
        self.train()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is None)


def _find_blocks(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that are entries of a `Sequential` and have children."""
    for child in parent.children():
        if isinstance(parent, nn.Sequential) and list(child.children()):
            yield child
        else:
            yield from _find_blocks(child)


def get_deepest_level(encoder: Backbone) -> tuple[str, ShapeSpec]:
    """Return the name and shape of the last of an encoder's coarsest outputs."""
    return max(reversed(encoder.output_shape().items()), key=lambda level: level[1].stride)


def load_pretrained_backbone(backbone: nn.Module, weights: str) -> None:
    """Load `weights`, a value of `MODEL.BACKBONE.WEIGHTS`. All keys and shapes must match."""
    if not weights:
        logger.warning("MODEL.BACKBONE.WEIGHTS is empty: the encoder has random weights.")
        return
    state = unwrap_state_dict(read_tensor_file(locate_weights(weights, "MODEL.BACKBONE.WEIGHTS")))
    hint = "Set MODEL.BACKBONE.WEIGHTS to weights of the encoder that the config names."
    state = add_base_class(backbone, Encoder).convert_pretrained(state)
    load_state_dict_strict(backbone, state, weights, hint)
    logger.info("Loaded the encoder's weights from %s", weights)

"""The auxiliary edge task of Liao et al., "ELDA", BMVC 2022, on top of any semantic head."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import Tensor, nn

from udaplugins.modeling.heads.deeplab_head import AtrousPredictor
from udaplugins.modeling.heads.semantic_head import SemanticHead
from udaplugins.modeling.layers import build_prediction_conv, resize_maps, run_in_fp32
from udaplugins.modeling.losses import compute_dice_loss
from udaplugins.structures import Targets
from udaplugins.utils import InputError


def _initialize_convs(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.01)
    return module


def _build_task_branch(in_channels: int, width: int, norm: str) -> nn.Module:
    blocks = (
        BottleneckBlock(channels, width, bottleneck_channels=max(width // 4, 1), norm=norm)
        for channels in (in_channels, width)
    )
    return _initialize_convs(nn.Sequential(*blocks))


class Correlation(nn.Module):
    """One direction of the correlation module: a task's map, plus the other task's, gated."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.gate = nn.Conv2d(width, width, 3, padding=1, bias=False)
        _initialize_convs(self)

    def forward(self, own: Tensor, other: Tensor) -> Tensor:
        return own + self.value(other) * self.gate(other).sigmoid()


class EdgeAuxiliaryHead(SemanticHead):
    """Splits the decoded map of `base` into a branch for classes and one for edges.

    Each task has an initial prediction, and a final one after the branches have exchanged
    features. The final class logits are the head's output. The other three are auxiliary.
    """

    @configurable
    def __init__(
        self,
        base: SemanticHead,
        *,
        num_classes: int,
        width: int = 256,
        norm: str = "BN",
        dilations: Sequence[int] = (6, 12),
        correlation: bool = True,
        initial_prediction: str = "branch",
        loss_weight: float = 0.5,
    ) -> None:
        super().__init__(
            decoder=base.decoder,
            decoded_shape=base.decoded_shape,
            predictor=AtrousPredictor(width, num_classes, dilations),
            dropout=base.dropout.p,
            criterion=base.criterion,
        )
        self.class_branch = _build_task_branch(base.decoded_shape.channels, width, norm)
        self.edge_branch = _build_task_branch(base.decoded_shape.channels, width, norm)
        self.starts_from_branch = initial_prediction == "branch"
        self.initial_predictor = (
            build_prediction_conv(width, num_classes) if self.starts_from_branch else base.predictor
        )
        self.initial_edge_predictor = build_prediction_conv(width, 1)
        self.edge_predictor = AtrousPredictor(width, 1, dilations)
        self.edges_into_classes = Correlation(width) if correlation else None
        self.classes_into_edges = Correlation(width) if correlation else None
        self.loss_weight = loss_weight

    @classmethod
    def from_config(cls, cfg: CfgNode, base: nn.Module) -> dict[str, Any]:
        semantic, edge = cfg.MODEL.SEM_SEG_HEAD, cfg.MODEL.EDGE_HEAD
        if not isinstance(base, SemanticHead):
            raise InputError(
                f"MODEL.EDGE_HEAD needs a subclass of udaplugins.modeling.SemanticHead, which "
                f"{semantic.NAME} is not. Choose another MODEL.SEM_SEG_HEAD.NAME."
            )
        return {
            "base": base,
            "num_classes": semantic.NUM_CLASSES,
            "width": semantic.CONVS_DIM,
            "norm": semantic.NORM,
            "dilations": edge.DILATIONS,
            "correlation": edge.CORRELATION,
            "initial_prediction": edge.INITIAL_PREDICTION,
            "loss_weight": edge.LOSS_WEIGHT,
        }

    def embed(self, features: dict[str, Tensor]) -> Tensor:
        decoded = self.decode(features)
        if self.edges_into_classes is None:
            return self.class_branch(decoded)
        return self.edges_into_classes(self.class_branch(decoded), self.edge_branch(decoded))

    def compute_initial_logits(self, features: dict[str, Tensor]) -> Tensor:
        """As `layers`, for the initial prediction."""
        decoded = self.decode(features)
        x = self.class_branch(decoded) if self.starts_from_branch else decoded
        return run_in_fp32(self.initial_predictor, x)

    def compute_losses(self, features: dict[str, Tensor], targets: Targets) -> dict[str, Tensor]:
        labels, weights, edges = targets.labels, targets.weights, targets.edges
        if edges is None and weights is None:
            raise InputError("MODEL.EDGE_HEAD needs the `edges` that build_train_loader adds.")
        decoded = self.decode(features)
        class_map, edge_map = self.class_branch(decoded), self.edge_branch(decoded)
        initial_map = class_map if self.starts_from_branch else decoded
        initial = run_in_fp32(self.initial_predictor, initial_map)
        final_map = _apply_correlation(self.edges_into_classes, class_map, edge_map)
        final = run_in_fp32(self.predictor, final_map)
        losses = {
            "loss_sem_seg": self.criterion(final, labels, weights),
            "loss_sem_seg_initial": self.criterion(initial, labels, weights),
        }
        if edges is not None:
            final_map = _apply_correlation(self.classes_into_edges, edge_map, class_map)
            losses["loss_edge"] = self._compute_edge_loss(self.edge_predictor, final_map, edges)
            initial_loss = self._compute_edge_loss(self.initial_edge_predictor, edge_map, edges)
            losses["loss_edge_initial"] = initial_loss
        return losses

    def _compute_edge_loss(self, predictor: nn.Module, x: Tensor, edges: Tensor) -> Tensor:
        logits = run_in_fp32(predictor, x)
        logits = resize_maps(logits, edges.shape[-2:], self.criterion.align_corners)
        return self.loss_weight * compute_dice_loss(logits[:, 0].sigmoid(), edges)


def _apply_correlation(correlation: Correlation | None, own: Tensor, other: Tensor) -> Tensor:
    return own if correlation is None else correlation(own, other)

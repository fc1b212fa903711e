"""The base classes of semantic heads."""

from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from udaplugins.modeling.activation_checkpointing import get_decoder_branches
from udaplugins.modeling.layers import resize_maps, run_in_fp32
from udaplugins.modeling.losses import SemanticCriterion
from udaplugins.structures import Targets

# The decoder's output has this name in the features, if both heads use it.
DECODED = "decoded"


class BaseSemanticHead(nn.Module):
    """A head needs `layers` and `forward` as `SemanticHead` has them. The rest has defaults."""

    def layers(self, features: dict[str, Tensor]) -> Tensor:
        """Return fp32 logits, (N, classes, h, w)."""
        raise NotImplementedError(f"{type(self).__name__} must implement layers(features).")

    def compute_losses(self, features: dict[str, Tensor], targets: Targets) -> dict[str, Tensor]:
        return self(features, targets.labels, targets.weights)[1]

    def compute_initial_logits(self, features: dict[str, Tensor]) -> Tensor:
        return self.layers(features)

    def embed(self, features: dict[str, Tensor]) -> Tensor:
        """Return the (N, C, h, w) map that classes are predicted from. By default, the last."""
        return [*features.values()][-1]

    def get_checkpointed_modules(self) -> list[nn.Module]:
        """Return the modules that `MODEL.ACTIVATION_CHECKPOINTING` recomputes."""
        return get_decoder_branches(self)


class SemanticHead(BaseSemanticHead):
    """`decoder` maps the encoder's features to one map of `decoded_shape`, for `predictor`."""

    def __init__(
        self,
        *,
        decoder: nn.Module,
        decoded_shape: ShapeSpec,
        predictor: nn.Module,
        dropout: float,
        criterion: SemanticCriterion,
    ) -> None:
        super().__init__()
        self.decoder = decoder
        self.decoded_shape = decoded_shape
        self.dropout = nn.Dropout2d(dropout)
        self.predictor = predictor
        self.criterion = criterion

    def decode(self, features: dict[str, Tensor]) -> Tensor:
        return self.dropout(features[DECODED] if DECODED in features else self.decoder(features))

    def embed(self, features: dict[str, Tensor]) -> Tensor:
        return self.decode(features)

    def layers(self, features: dict[str, Tensor]) -> Tensor:
        return run_in_fp32(self.predictor, self.embed(features))

    def forward(
        self,
        features: dict[str, Tensor],
        targets: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """As Detectron2's heads: `(None, losses)` with targets, else `(full-size logits, {})`.

        `targets` are (N, H, W) class ids, and `weights` (N, H, W) factors on the pixels' losses.
        """
        logits = self.layers(features)
        if targets is None:
            size = [side * self.decoded_shape.stride for side in logits.shape[-2:]]
            return resize_maps(logits, size, self.criterion.align_corners), {}
        return None, {"loss_sem_seg": self.criterion(logits, targets, weights)}

"""The bottom-up instance head: it predicts centers, and each pixel's offset to its center."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from udaplugins.modeling.heads.context_head import ContextDecoder
from udaplugins.modeling.heads.instance_head import INSTANCE_HEAD_REGISTRY, InstanceHead
from udaplugins.modeling.heads.semantic_head import DECODED
from udaplugins.modeling.image_sizes import ImageSizes
from udaplugins.modeling.layers import (
    FeatureSelector,
    build_prediction_conv,
    resize_maps,
    run_in_fp32,
)
from udaplugins.modeling.losses import compute_masked_mean, get_loss_weights
from udaplugins.modeling.postprocess.fusion import Fusion, InstanceCandidates
from udaplugins.modeling.postprocess.grouping import CenterGrouping
from udaplugins.structures import SegmentMasks, pad_to


class CenterTargets(NamedTuple):
    center: Tensor  # (H, W): the maximum of Gaussians that peak at 1
    offset: Tensor  # (2, H, W): the centroid minus the pixel's position, as (dy, dx)
    center_mask: Tensor  # (H, W) bool: labeled pixels, but not crowds
    offset_mask: Tensor  # (H, W) bool: the instances' pixels


def compute_center_targets(masks: SegmentMasks, sigma: float) -> CenterTargets:
    """Crowds get a peak and offsets, as in Panoptic-DeepLab, but lie outside both masks."""
    ids = masks.segment_map.long()
    height, width = ids.shape
    rows, columns = (torch.arange(side, device=ids.device) for side in ids.shape)
    pixels = torch.stack(torch.meshgrid(rows, columns, indexing="ij"))
    things = torch.cat([masks.ids, masks.crowd_ids]).long()
    size = int(torch.cat([things, ids.max()[None]]).max()) + 1

    areas = ids.flatten().bincount(minlength=size)
    # In float64, since a centroid that is a whole number must not be floored to the one below.
    sums = torch.stack([ids.flatten().bincount(p.flatten().double(), size) for p in pixels])
    centroids = sums / areas.clamp(min=1)

    def select_pixels(segments: Tensor) -> Tensor:
        is_listed = torch.zeros(size, dtype=torch.bool, device=ids.device)
        return is_listed.index_fill_(0, segments.long(), True).take(ids)

    is_instance, is_crowd = select_pixels(masks.ids), select_pixels(masks.crowd_ids)
    offset = torch.stack([axis.take(ids) for axis in centroids]).sub_(pixels).float()
    peaks = centroids[:, things[areas[things] > 0]].long()
    center, offset = _draw_gaussians(peaks, height, width, sigma), offset * (is_instance | is_crowd)
    is_ignored = is_crowd if masks.ignored is None else is_crowd | pad_to(masks.ignored, ids.shape)
    return CenterTargets(center, offset, (ids > 0) & ~is_ignored, is_instance)


def _draw_gaussians(peaks: Tensor, height: int, width: int, sigma: float) -> Tensor:
    """Draw a Gaussian at each of (2, K) positions, to a radius of 3 `sigma` + 1."""
    radius = int(3 * sigma) + 1
    steps = torch.arange(-radius, radius + 1, device=peaks.device)
    patch = torch.exp((steps[:, None] ** 2 + steps**2) / (-2 * sigma**2))
    # Drawn on a canvas with a margin, so that no patch needs clipping.
    canvas = patch.new_zeros(height + 2 * radius, width + 2 * radius)
    rows, columns = peaks[:, :, None] + steps + radius
    index = rows[:, :, None] * canvas.shape[1] + columns[:, None, :]
    canvas.view(-1).scatter_reduce_(0, index.flatten(), patch.expand_as(index).flatten(), "amax")
    return canvas[radius:-radius, radius:-radius]


@INSTANCE_HEAD_REGISTRY.register()
class BottomUpInstanceHead(InstanceHead):
    """Its decoder is a second context decoder, unless it is given the semantic head's output."""

    @configurable
    def __init__(
        self,
        *,
        decoder: nn.Module,
        width: int,
        grouping: CenterGrouping,
        loss_weights: Mapping[str, float],
        sigma: float = 8.0,
        dropout: float = 0.1,
        align_corners: bool = False,
    ) -> None:
        super().__init__()
        self.decoder = decoder
        self.dropout = nn.Dropout2d(dropout)
        self.center_predictor = build_prediction_conv(width, 1)
        self.offset_predictor = build_prediction_conv(width, 2)
        self.grouping = grouping
        self.loss_weights = loss_weights
        self.sigma = sigma
        self.align_corners = align_corners

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        semantic, shared = cfg.MODEL.SEM_SEG_HEAD, input_shape.get(DECODED)
        return {
            "decoder": ContextDecoder(cfg, input_shape)
            if shared is None
            else FeatureSelector(DECODED),
            "width": semantic.CONVS_DIM if shared is None else shared.channels,
            "grouping": CenterGrouping.from_config(cfg),
            "loss_weights": get_loss_weights(cfg.MODEL.BOTTOM_UP.LOSS_WEIGHTS),
            "sigma": cfg.MODEL.BOTTOM_UP.SIGMA,
            "dropout": semantic.DROPOUT,
            "align_corners": semantic.ALIGN_CORNERS,
        }

    def forward(
        self, images: ImageList, features: dict[str, Tensor], targets: list[Instances] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return (N, 3, h, w) maps of center, dy and dx, and two losses if there are targets.

        Offsets are in the input's pixels. The targets' `gt_masks` are `SegmentMasks`.
        """
        decoded = self.dropout(self.decoder(features)).float()
        predictors = self.center_predictor, self.offset_predictor
        maps = torch.cat([run_in_fp32(predictor, decoded) for predictor in predictors], dim=1)
        if targets is None:
            return maps, {}
        size = images.tensor.shape[-2:]
        per_image = [compute_center_targets(target.gt_masks, self.sigma) for target in targets]
        fields = zip(*per_image, strict=True)
        batch = (torch.stack([pad_to(x, size) for x in field]) for field in fields)
        return maps, self.losses(maps, CenterTargets(*batch))

    def losses(self, maps: Tensor, targets: CenterTargets) -> dict[str, Tensor]:
        """Compare the maps with targets that have a batch dimension."""
        maps = resize_maps(maps, targets.center.shape[-2:], self.align_corners)
        center_error = (maps[:, 0] - targets.center).square()
        offset_error = (maps[:, 1:] - targets.offset).abs().mean(dim=1)
        losses = {
            "loss_center": compute_masked_mean(center_error, targets.center_mask),
            "loss_offset": compute_masked_mean(offset_error, targets.offset_mask),
        }
        return {name: self.loss_weights[name] * loss for name, loss in losses.items()}

    def group(
        self, prediction: Tensor, sizes: ImageSizes, logits: Tensor, semantic_map: Tensor
    ) -> Instances:
        return self.grouping(*self._restore_maps(prediction, sizes), logits, semantic_map)

    def trace_candidates(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        sizes: ImageSizes,
        logits: Tensor,
        semantic_map: Tensor,
        fusion: Fusion,
    ) -> InstanceCandidates:
        maps = self._restore_maps(self(images, features)[0][0], sizes)
        pixels, indices, _, scores = self.grouping.assign_pixels(*maps, logits, semantic_map)
        instance_map = torch.zeros_like(semantic_map).flatten().scatter(0, pixels, indices)
        return InstanceCandidates.from_map(instance_map.view_as(semantic_map), scores)

    def _restore_maps(self, maps: Tensor, sizes: ImageSizes) -> tuple[Tensor, Tensor]:
        """Return the heatmap at the input's size, and the offsets at the output's."""
        # In fp32, rounding would decide which of the border's equal pixels are maxima.
        heatmap = maps[:1] if torch.compiler.is_exporting() else maps[:1].double()
        heatmap = sizes.restore(heatmap, sizes.image, self.align_corners)[0].float()
        return heatmap, sizes.restore(maps[1:], sizes.output, self.align_corners)

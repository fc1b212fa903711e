"""Giving source crops the colors of target crops."""

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from skimage.exposure import match_histograms

from udaplugins.modeling import Segmenter
from udaplugins.structures import Batch
from udaplugins.uda.objective import OBJECTIVE_REGISTRY, Objective


@OBJECTIVE_REGISTRY.register()
class ColorMatching(Objective):
    """Matches histograms, so that true labels supervise images with the target's colors."""

    needs_target = True

    @configurable
    def __init__(self, *, probability: float = 0.5) -> None:
        super().__init__()
        self.probability = probability

    @classmethod
    def from_config(cls, cfg: CfgNode, student: Segmenter) -> dict[str, Any]:
        return {"probability": cfg.UDA.COLOR_MATCHING.PROBABILITY}

    def restyled(self, source: Batch, target: Batch, rng: np.random.Generator) -> Batch:
        def match_colors(sample: dict[str, Any], reference: dict[str, Any]) -> dict[str, Any]:
            # DistributedDataParallel moves the source batch to the GPU before any hook runs.
            images = sample["image"].cpu().numpy(), reference["image"].cpu().numpy()
            return {**sample, "image": torch.from_numpy(match_histograms(*images, channel_axis=0))}

        pairs = zip(source, target, strict=True)
        return [match_colors(x, y) if rng.random() < self.probability else x for x, y in pairs]

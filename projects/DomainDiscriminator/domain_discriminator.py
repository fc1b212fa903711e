"""An adversarial objective with its own parameters and config keys, in one file."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor, nn

from udaplugins.config import Key, register_keys, require_range
from udaplugins.modeling import Segmenter
from udaplugins.structures import get_image_sizes
from udaplugins.uda import OBJECTIVE_REGISTRY, Objective, Step

register_keys(
    Key("UDA.DOMAIN_DISCRIMINATOR.WIDTH", 32, "Channels of the hidden layers.", require_range(1)),
    Key(
        "UDA.DOMAIN_DISCRIMINATOR.REVERSAL_WEIGHT",
        0.01,
        "Factor on the reversed gradient. 0 trains only the discriminator.",
        require_range(0),
    ),
)


def reverse_gradient(tensor: Tensor, weight: float) -> Tensor:
    """Return the values of `tensor`, with a gradient that is multiplied by `-weight`."""
    constant = tensor.detach()
    return constant - weight * (tensor - constant)


@OBJECTIVE_REGISTRY.register()
class DomainDiscriminator(Objective):
    """Classifies patches of the student's softmax outputs as source or target.

    The discriminator minimizes the loss. Through the reversed gradient, the student maximizes it.
    """

    needs_target = True

    def __init__(self, cfg: CfgNode, student: Segmenter) -> None:
        super().__init__()
        width = cfg.UDA.DOMAIN_DISCRIMINATOR.WIDTH
        self.reversal_weight = cfg.UDA.DOMAIN_DISCRIMINATOR.REVERSAL_WEIGHT
        self.discriminator = nn.Sequential(
            nn.Conv2d(len(student.classes), width, 3, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, width, 3, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 1, 3, stride=2, padding=1),
        )

    def own_losses(self, step: Step) -> dict[str, Tensor]:
        logits = step.student.semantic_logits(torch.cat([step.source_images, step.target_images]))
        # Padding could identify the domain, so only the region inside all crops is classified.
        heights, widths = zip(*get_image_sizes(step.source + step.target), strict=True)
        probabilities = logits[:, :, : min(heights), : min(widths)].softmax(dim=1)
        domain_logits = self.discriminator(reverse_gradient(probabilities, self.reversal_weight))
        is_target = torch.ones_like(domain_logits)
        is_target[: len(step.source)] = 0
        return {"loss_domain": F.binary_cross_entropy_with_logits(domain_logits, is_target)}

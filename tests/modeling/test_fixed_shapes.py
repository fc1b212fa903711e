"""The RPN and RoI heads. Their GPU code paths must equal Detectron2's own code on a CPU."""

import copy

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import EventStorage
from torchvision.ops import nms

from tests.support import TINY_RESNET_OVERRIDES, TOY_CLASSES, build_tiny_config
from udaplugins.modeling.heads.box_targets import match_boxes, sample_labels
from udaplugins.modeling.heads.instance_head import InstanceHead
from udaplugins.modeling.heads.rpn import IoUFloorMatcher
from udaplugins.modeling.image_sizes import ImageSizes
from udaplugins.modeling.kernels.nms import compute_nms_mask
from udaplugins.modeling.layers import disable_tf32
from udaplugins.structures import SegmentMasks

IMAGE_SIZES = [(64, 96), (57, 80)]


@pytest.mark.parametrize("seed", range(3))
def test_compute_nms_mask_equals_torchvision(seed):
    generator = torch.Generator().manual_seed(seed)
    corners, sizes = torch.rand(2, 3, 300, 2, generator=generator) * 30 + 10
    boxes = torch.cat([corners, corners + sizes], dim=-1)
    is_valid = torch.rand(3, 300, generator=generator) < 0.8
    for group, valid, kept in zip(
        boxes, is_valid, compute_nms_mask(boxes, is_valid, 0.4), strict=True
    ):
        indices = valid.nonzero()[:, 0]
        expected = indices[nms(group[indices], -indices.float(), 0.4)]
        assert torch.equal(kept.nonzero()[:, 0], expected)


def test_compute_nms_mask_resolves_a_long_suppression_chain():
    lefts = torch.arange(101.0)
    boxes = torch.stack([lefts, 0 * lefts, lefts + 10, 0 * lefts + 10], dim=1)
    is_kept = compute_nms_mask(boxes[None], torch.ones(1, 101, dtype=torch.bool), 0.7)
    assert torch.equal(is_kept[0], lefts % 2 == 0)


@pytest.mark.parametrize("box_count", [0, 1, 7])
def test_match_boxes_equals_detectron2(box_count):
    ious = torch.randint(11, (box_count, 50), generator=torch.Generator().manual_seed(0)) / 10
    matcher = Matcher([0.3, 0.7], [0, -1, 1])
    torch.testing.assert_close(match_boxes(matcher, ious), matcher(ious))


@pytest.mark.parametrize("counts", [(0, 0, 0), (0, 0, 3), (2, 50, 9), (30, 50, 9), (30, 3, 9)])
def test_sample_labels_draws_as_many_as_detectron2(counts):
    labels = torch.tensor([1, 0, -1]).repeat_interleave(torch.tensor(counts))
    sampled = sample_labels(labels, 16, 0.25)
    expected_counts = [len(indices) for indices in subsample_labels(labels, 16, 0.25, 0)]
    assert [(sampled == label).sum() for label in (1, 0)] == expected_counts
    assert torch.equal(sampled[sampled >= 0], labels[sampled >= 0])


def test_iou_floor_matcher_makes_best_anchors_positive_only_above_the_floor():
    ious = torch.tensor(
        [
            [0.07, 0.07, 0.00, 0.00, 0.00, 0.00],  # A tiny object, wholly inside two anchors
            [0.00, 0.00, 0.80, 0.50, 0.45, 0.00],
            [0.00, 0.00, 0.00, 0.35, 0.00, 0.35],  # The last box gets anchor 3.
        ]
    )
    matches, labels = IoUFloorMatcher([0.3, 0.7], [0, -1, 1], 0.3)(ious)
    assert labels.tolist() == [0, 0, 1, 1, -1, 1]
    assert matches[labels == 1].tolist() == [1, 2, 2]


def test_iou_floor_matcher_makes_all_anchors_negative_without_boxes():
    assert IoUFloorMatcher([0.3, 0.7], [0, -1, 1], 0.3)(torch.zeros(0, 3))[1].tolist() == [0, 0, 0]


def test_sample_labels_is_uniform():
    torch.manual_seed(0)
    labels = torch.tensor([1] * 8 + [0] * 24)
    frequencies = sum(sample_labels(labels, 8, 0.5) >= 0 for _ in range(1000)) / 1000
    torch.testing.assert_close(
        frequencies, torch.where(labels == 1, 1 / 2, 1 / 6), atol=0.06, rtol=0
    )


def test_anchor_cache_follows_the_feature_sizes(cuda_device):
    model = build_model(build_tiny_config(TINY_RESNET_OVERRIDES, TOY_CLASSES))
    on_cpu = model.instance_head.proposal_generator.anchor_generator
    on_gpu = copy.deepcopy(on_cpu).to(cuda_device)
    for size in [(4, 6), (4, 6), (6, 4)]:
        levels = [torch.zeros(1, 1, *size)] * 4
        actual = on_gpu([level.to(cuda_device) for level in levels])
        assert torch.equal(Boxes.cat(actual).tensor.cpu(), Boxes.cat(on_cpu(levels)).tensor)


def test_predict_proposals_prefers_the_earlier_anchor_in_a_tie():
    model = build_model(build_tiny_config(TINY_RESNET_OVERRIDES, TOY_CLASSES))
    rpn = model.instance_head.proposal_generator
    anchors = 10 * torch.arange(3000.0)[:, None] * torch.tensor([1, 0, 1, 0])
    anchors += torch.tensor([0, 0, 8, 8])
    logits = (torch.arange(3000) % 3 == 0).float()[None]
    [proposals] = rpn.eval().predict_proposals(
        [Boxes(anchors)], [logits], [torch.zeros(1, 3000, 4)], [(8, 30000)]
    )
    assert torch.equal(proposals.proposal_boxes.tensor, anchors[:60:3])
    assert proposals.objectness_logits.tolist() == [1] * 20


def create_targets(size, boxes):
    segment_map = torch.zeros(size, dtype=torch.int32)
    for segment_id, (x0, y0, x1, y1) in enumerate(boxes, 1):
        segment_map[y0:y1, x0:x1] = segment_id
    return Instances(
        size,
        gt_boxes=Boxes(torch.tensor(boxes).view(-1, 4)),
        gt_classes=torch.arange(len(boxes)) % 2,
        gt_masks=SegmentMasks(segment_map, torch.arange(1, len(boxes) + 1).int()),
    )


def run_head(head, features, targets, device):
    """Return the losses and gradients, and each image's proposals and detections, on the CPU."""
    head = copy.deepcopy(head).to(device)
    features = {name: level.to(device) for name, level in features.items()}
    images = ImageList(torch.zeros(2, 3, 64, 96, device=device), IMAGE_SIZES)
    targets = [target.to(device) for target in targets]
    with EventStorage(), disable_tf32():
        _, losses = head(images, features, targets)
        sum(losses.values()).backward()
        with torch.no_grad():
            proposals, _ = head.eval().proposal_generator(
                images, head.compute_pyramid(images, features)
            )
            detections, _ = head(images, features)
    return {
        "losses": {name: loss.detach().cpu() for name, loss in losses.items()},
        "gradients": {name: parameter.grad.cpu() for name, parameter in head.named_parameters()},
        "proposals": [x.proposal_boxes.tensor.cpu() for x in proposals],
        "masks": [x.pred_masks.cpu() for x in detections],
    }


@pytest.mark.parametrize(
    ("settings", "boxes"),
    [
        ({}, [[(3, 5, 31, 28), (40, 9, 91, 60), (20, 41, 33, 53)], [(9, 7, 70, 50)]]),
        ({"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True}, [[], [(9, 7, 33, 30)] * 2]),
        ({"MODEL.ROI_MASK_HEAD.NORM": "BN", "MODEL.RPN.SMOOTH_L1_BETA": 0.1}, [[], []]),
    ],
    ids=["objects", "one empty image", "no objects"],
)
def test_top_down_head_equals_detectron2(cuda_device, settings, boxes):
    # With every anchor and RoI sampled, the two random number generators have no effect.
    sample_all = {f"MODEL.{head}.BATCH_SIZE_PER_IMAGE": 9999 for head in ("RPN", "ROI_HEADS")}
    limits = {"MODEL.RPN.PRE_NMS_TOPK_TRAIN": 40, "MODEL.RPN.PRE_NMS_TOPK_TEST": 40}
    torch.manual_seed(0)
    cfg = build_tiny_config(
        {**TINY_RESNET_OVERRIDES, **sample_all, **limits, **settings}, TOY_CLASSES
    )
    model = build_model(cfg)
    model.instance_head.roi_heads.box_pooler.canonical_box_size = 48  # Uses several levels
    features = {
        name: 3 * x.detach() for name, x in model.backbone(torch.randn(2, 3, 64, 96)).items()
    }
    targets = [create_targets(*pair) for pair in zip(IMAGE_SIZES, boxes, strict=True)]
    actual, expected = (
        run_head(model.instance_head, features, targets, device) for device in (cuda_device, "cpu")
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert (expected["losses"]["loss_mask"] > 0) == any(boxes)


def test_instance_head_pastes_unclipped_and_empty_boxes_on_gpu_as_on_cpu(cuda_device):
    def paste_masks(device):
        boxes = Boxes(torch.tensor([[-9.0, 4, 20, 50], [7, 7, 7, 12]], device=device))
        masks = torch.linspace(0, 1, 28).expand(2, 1, 28, 28).to(device)
        detections = Instances((20, 30), pred_boxes=boxes, pred_masks=masks)
        sizes, logits = ImageSizes((20, 30), (32, 32), (40, 60)), torch.zeros(1, device=device)
        return InstanceHead().group(detections, sizes, logits, logits).pred_masks.cpu()

    (expected,), (actual, empty) = paste_masks("cpu"), paste_masks(cuda_device)
    assert expected.any() and torch.equal(actual, expected) and not empty.any()

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks
from torch.profiler import ProfilerActivity, profile

from tests.support import TOY_CLASSES
from udaplugins.modeling.heads.bottom_up import compute_center_targets
from udaplugins.modeling.layers import resize_maps
from udaplugins.modeling.postprocess.grouping import CenterGrouping
from udaplugins.structures import Label, Segment, convert_label_to_sample

GROUPING = CenterGrouping(TOY_CLASSES)


def create_scene(seed):
    """Return a semantic map and instances: overlapping boxes, with one centroid per grid cell."""
    rng = np.random.default_rng(seed)
    ids = np.ones((120, 200), np.int32)
    segments = [Segment(0)]
    for y in range(20, 120, 40):
        for x in range(20, 200, 40):
            height, width = rng.integers(1, 26, 2)
            segments.append(Segment(int(rng.choice(TOY_CLASSES.things))))
            ids[max(y - height, 0) : y + height, max(x - width, 0) : x + width] = len(segments)
    targets = convert_label_to_sample(Label(ids, segments), TOY_CLASSES)
    return targets["sem_seg"].long(), targets["instances"]


def create_logits(semantic):
    return 3 * torch.eye(4)[semantic].permute(2, 0, 1)


def as_set(masks, classes):
    return {(mask.numpy().tobytes(), int(c)) for mask, c in zip(masks, classes, strict=True)}


@pytest.mark.parametrize("seed", range(10))
def test_grouping_recovers_instances_from_their_targets(seed):
    semantic, truth = create_scene(seed)
    targets = compute_center_targets(truth.gt_masks, sigma=8)
    instances = GROUPING(targets.center, targets.offset, create_logits(semantic), semantic)
    assert len(instances) == len(truth) == 15
    assert as_set(instances.pred_masks, instances.pred_classes) == as_set(
        truth.gt_masks.tensor, truth.gt_classes
    )
    assert torch.equal(
        instances.pred_boxes.tensor, BitMasks(instances.pred_masks).get_bounding_boxes().tensor
    )
    assert instances.scores.tolist() == pytest.approx([np.exp(3) / (np.exp(3) + 3)] * 15)


def test_grouping_supports_outputs_larger_than_the_input():
    semantic, truth = create_scene(0)
    targets = compute_center_targets(truth.gt_masks, sigma=8)

    def upsample_maps(maps):
        return maps.repeat_interleave(3, -1).repeat_interleave(3, -2)

    semantic = upsample_maps(semantic)
    instances = GROUPING(
        targets.center, upsample_maps(targets.offset), create_logits(semantic), semantic
    )
    expected = as_set(upsample_maps(truth.gt_masks.tensor), truth.gt_classes)
    assert as_set(instances.pred_masks, instances.pred_classes) == expected


def test_grouping_assigns_the_most_frequent_class_and_its_mean_probability():
    semantic = torch.tensor([[1, 3, 3, 0]])
    heatmap = torch.tensor([[0.0, 1, 0, 0]])
    instances = GROUPING(heatmap, torch.zeros(2, 1, 4), create_logits(semantic), semantic)
    assert instances.pred_masks.tolist() == [[[True, True, True, False]]]
    assert instances.pred_classes.tolist() == [1]
    assert instances.scores.item() == pytest.approx((1 + 2 * np.exp(3)) / (np.exp(3) + 3) / 3)


@pytest.mark.parametrize(("peak", "class_id"), [(0.1, 1), (1.0, 0)])
def test_grouping_returns_no_instances_without_centers_or_thing_pixels(peak, class_id):
    semantic = torch.full((9, 9), class_id)
    heatmap = torch.zeros(9, 9)
    heatmap[4, 4] = peak
    instances = GROUPING(heatmap, torch.zeros(2, 9, 9), create_logits(semantic), semantic)
    assert instances.pred_masks.shape == (0, 9, 9)


def test_find_centers_keeps_the_highest_peaks():
    heatmap = torch.zeros(1, 50)
    heatmap[0, ::10] = torch.tensor([0.5, 0.9, 0.2, 0.7, 0.6])
    grouping = CenterGrouping(TOY_CLASSES, max_centers=3)
    assert grouping.find_centers(heatmap).tolist() == [[0, 10], [0, 30], [0, 40]]


def test_grouping_allocates_no_full_distance_matrix():
    torch.manual_seed(0)
    semantic = torch.ones(384, 512, dtype=torch.int64)
    heatmap = resize_maps(torch.rand(1, 1, 96, 128), semantic.shape)[0, 0]
    inputs = heatmap, torch.zeros(2, 384, 512), create_logits(semantic), semantic
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        instances = GROUPING(*inputs)
    assert len(instances) > 190
    largest = max(event.self_cpu_memory_usage for event in profiler.events())
    assert largest == instances.pred_masks.numel()  # The output masks, at one byte per pixel

import numpy as np
import pytest
import torch
from detectron2.layers import paste_masks_in_image
from detectron2.structures import BitMasks, Boxes, Instances

from tests.support import TOY_CLASSES
from udaplugins.structures import (
    Label,
    Prediction,
    Segment,
    SegmentMasks,
    Targets,
    convert_label_to_sample,
    convert_to_detections,
)

CPU = torch.device("cpu")


def sample_boxes(count, extent):
    corners = torch.rand(count, 2) * extent * 0.7
    return torch.cat([corners, corners + 0.2 + torch.rand(count, 2) * extent * 0.3], dim=1)


def test_segment_masks_crop_and_resize_equals_bit_masks():
    torch.manual_seed(0)
    segment_map = torch.randint(6, (8, 8), dtype=torch.int32).kron(torch.ones(6, 6).int())
    masks = SegmentMasks(segment_map, torch.tensor([5, 1, 3], dtype=torch.int32))
    indices, boxes = torch.randint(3, (40,)), sample_boxes(40, 48)
    expected = BitMasks(masks.tensor)[indices].crop_and_resize(boxes, 28)
    assert expected.any()
    assert torch.equal(masks[indices].crop_and_resize(boxes, 28), expected)


@pytest.mark.parametrize("seed", range(5))
def test_segment_masks_bounding_boxes_equal_label_boxes(seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 9, (4, 5), dtype=np.int32).repeat(3, axis=0).repeat(2, axis=1)
    label = Label(ids, [Segment(1)] * 9)  # The last has no pixels.
    masks = SegmentMasks(torch.from_numpy(ids), torch.arange(1, 10, dtype=torch.int32))
    expected = label.compute_boxes() * (label.compute_areas() > 0)[:, None]
    assert np.array_equal(masks.get_bounding_boxes().tensor, expected)


@pytest.mark.parametrize("box_count", [0, 100])
def test_prediction_round_trips_detectron2_instances(box_count):
    torch.manual_seed(0)
    size = 60, 70
    # Boxes that end at half a pixel paste masks beyond their own bounds.
    boxes = Boxes(
        torch.cat([sample_boxes(box_count, 60), sample_boxes(box_count, 30).round() + 0.5])
    )
    boxes = boxes[boxes.nonempty()]
    expected = Instances(
        size,
        pred_boxes=boxes,
        scores=torch.rand(len(boxes)),
        pred_classes=torch.randint(2, (len(boxes),)),
        pred_masks=paste_masks_in_image(torch.ones(len(boxes), 28, 28), boxes, size).bool(),
    )
    detections = convert_to_detections(expected, TOY_CLASSES)
    assert [x.class_id for x in detections] == [(1, 3)[i] for i in expected.pred_classes]
    void = torch.zeros(size, dtype=torch.int32)
    prediction = Prediction(void, [], void, detections=detections)
    actual = prediction.to_detectron2(TOY_CLASSES, CPU)["instances"]
    assert actual.image_size == size
    assert torch.equal(actual.pred_boxes.tensor, boxes.tensor)
    for name in ("scores", "pred_classes", "pred_masks"):
        torch.testing.assert_close(actual.get(name), expected.get(name), atol=0, rtol=0)


def test_prediction_to_detectron2_gives_things_thing_ids():
    segment_map = torch.tensor([[1, 2, 2, 0]], dtype=torch.int32)
    segments = [Segment(2), Segment(3, score=0.5)]
    prediction = Prediction(segment_map, segments, segment_map, detection_indices={2: 7})
    _, segments_info = prediction.to_detectron2(TOY_CLASSES, CPU)["panoptic_seg"]
    assert segments_info == [
        {"id": 1, "isthing": False, "area": 1, "category_id": 2},
        {"id": 2, "isthing": True, "area": 2, "category_id": 1, "score": 0.5, "instance_id": 7},
    ]
    assert [TOY_CLASSES.class_id_of(info) for info in segments_info] == [2, 3]


def test_targets_from_samples_accepts_bit_masks():
    ids = np.array([[1, 2, 2], [3, 3, 0]], np.int32)
    sample = convert_label_to_sample(Label(ids, [Segment(2), Segment(3), Segment(1)]), TOY_CLASSES)
    sample["image"] = torch.zeros(3, 2, 3)
    bitmaps = sample["instances"].gt_masks.tensor
    sample["instances"].gt_masks = BitMasks(bitmaps)

    targets = Targets.from_samples([sample], TOY_CLASSES, (2, 4), CPU)
    assert targets.labels.tolist() == [[[2, 3, 3, 255], [1, 1, 255, 255]]]
    assert targets.instances[0].class_ids.tolist() == [3, 1]
    instances = targets.instances[0][torch.tensor([1])].to_detectron2(TOY_CLASSES, (2, 3))
    assert instances.gt_classes.tolist() == [0]
    assert instances.gt_boxes.tensor.tolist() == [[0, 1, 2, 2]]
    assert torch.equal(instances.gt_masks.tensor, bitmaps[1:])

"""The training rules, targets and fusion equal the official code's."""

from dataclasses import replace

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Instances

from tests.parity.official import load_arrays, to_official_ids, unpack_masks
from tests.support import ROOT, TINY_RESNET_OVERRIDES, TOY_CLASSES, build_tiny_config
from udaplugins.config import get_class_table
from udaplugins.data.sampling import compute_class_probabilities
from udaplugins.engine import build_lr_scheduler, build_optimizer, load_config
from udaplugins.modeling import MajorityVoteFusion, SemanticCriterion
from udaplugins.structures import (
    Label,
    Segment,
    Targets,
    convert_label_to_sample,
    convert_to_detections,
)
from udaplugins.uda.mixers import LabeledImages, mix_pixels
from udaplugins.uda.objectives.feature_distance import compute_masked_distance, find_class_cells
from udaplugins.uda.pseudo_labels import PseudoLabeler
from udaplugins.uda.teacher import update_ema

UDA = load_arrays("uda.npz")
# Every number comes from the paper's config, so that these tests check it too.
CFG = load_config(ROOT / "configs/edaps.yaml")
CLASSES = get_class_table(CFG)


def assert_close(actual, expected, atol=1e-7):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=atol, check_dtype=False)


def test_rare_class_probabilities_equal_official():
    assert UDA["rcs_temperatures"][0] == CFG.DATALOADER.RARE_CLASS_SAMPLING.TEMPERATURE
    for temperature, expected in zip(UDA["rcs_temperatures"], UDA["rcs_probs"], strict=True):
        actual = compute_class_probabilities(UDA["rcs_pixel_counts"].numpy(), temperature.item())
        assert_close(torch.from_numpy(actual), expected)


def test_feature_distance_cells_equal_official():
    settings, labels = CFG.UDA.FEATURE_DISTANCE, UDA["fd_labels"].long()

    def find_cells(class_ids):
        return find_class_cells(
            labels, torch.tensor(class_ids), (4, 6), 32, settings.MIN_CELL_SHARE
        )

    assert torch.equal(find_cells(CLASSES.get_ids(settings.CLASSES, "")), UDA["fd_mask"])
    for class_id in range(19):
        assert torch.equal(find_cells([class_id]), UDA["fd_downscaled"] == class_id)


def test_feature_distance_loss_and_gradient_equal_official():
    student = UDA["fd_student"].clone().requires_grad_()
    distance = compute_masked_distance(student, UDA["fd_imagenet"], UDA["fd_mask"])
    loss = CFG.UDA.FEATURE_DISTANCE.LOSS_WEIGHT * distance
    loss.backward()
    assert_close(loss, UDA["fd_loss"])
    assert_close(student.grad, UDA["fd_grad"])


def test_cross_entropy_equals_official():
    logits, labels = UDA["ce_logits"], UDA["ce_labels"].long()
    criterion = SemanticCriterion.from_config(CFG)
    assert_close(criterion(logits, labels, None), UDA["ce_loss"])
    assert_close(criterion(logits, labels, UDA["ce_weights"]), UDA["ce_loss_weighted"])


def test_moving_average_equals_official():
    teacher = torch.zeros(6)
    rows = zip(UDA["ema_iterations"].tolist(), UDA["ema_student"], UDA["ema_teacher"], strict=True)
    for iteration, student, expected in rows:
        update_ema([teacher], [student], iteration, CFG.UDA.TEACHER.MOMENTUM)
        assert_close(teacher, expected)


def test_pseudo_labels_and_mixed_targets_equal_official():
    pseudo, _ = PseudoLabeler.from_config(CFG)(UDA["pseudo_logits"].float(), [(160, 8)] * 2)
    assert torch.equal(pseudo.labels, UDA["pseudo_labels"].long())
    assert_close(pseudo.weights, UDA["pseudo_weights"])
    source = Targets(UDA["mix_source_labels"].long(), pseudo.image_sizes)
    images = torch.zeros(2, 3, 160, 8)
    _, mixed = mix_pixels(
        UDA["mix_mask"], LabeledImages(images, source), LabeledImages(images, pseudo)
    )
    assert torch.equal(mixed.labels, UDA["mix_labels"].long())
    assert_close(mixed.weights, UDA["mix_weights"])


def test_learning_rates_equal_official():
    model = build_model(build_tiny_config(TINY_RESNET_OVERRIDES, TOY_CLASSES))
    schedulers = [
        build_lr_scheduler(CFG, build_optimizer(CFG, model), iteration)
        for iteration in UDA["lr_iterations"].tolist()
    ]
    rates = torch.tensor([scheduler.get_last_lr() for scheduler in schedulers], dtype=torch.float64)
    assert_close(rates[:, 0], UDA["lr_encoder"], atol=0)
    assert_close(rates[:, -1], UDA["lr_heads"], atol=0)


def test_targets_equal_official():
    expected = load_arrays("targets.npz")
    segments = {i: Segment(c, bool(crowd)) for i, c, crowd in expected["segments"].tolist()}
    label = Label.from_ids(expected["segment_map"].numpy(), segments)
    targets = convert_label_to_sample(label, CLASSES)
    assert torch.equal(targets["sem_seg"], expected["semantic"])

    # Box ends are exclusive, so an instance one pixel wide has a box and stays.
    instances = targets["instances"]
    boxes = instances.gt_boxes.tensor
    is_thin = (boxes[:, 2:] - boxes[:, :2] == 1).any(dim=1)
    assert is_thin.sum() == 1
    instances = instances[~is_thin]
    assert torch.equal(instances.gt_boxes.tensor, expected["boxes"] + torch.tensor([0, 0, 1, 1]))
    assert torch.equal(instances.gt_classes, expected["classes"])
    assert torch.equal(instances.gt_masks.tensor, unpack_masks(expected["masks"], 160))


@pytest.mark.parametrize(
    "case", ["overlap", "ties", "threshold", "disagree", "small_stuff", "empty", "street"]
)
def test_fusion_equals_official(case):
    data = {key.removeprefix(f"{case}_"): value for key, value in load_arrays("fusion.npz").items()}
    size = data["semantic"].shape
    instances = Instances(
        size,
        scores=data["scores"],
        pred_classes=data["classes"],
        pred_masks=unpack_masks(data["masks"], size[1]),
    )
    fusion = replace(MajorityVoteFusion.from_config(CFG), overlap_order="official")
    semantic_map, detections = data["semantic"].long(), convert_to_detections(instances, CLASSES)
    prediction = fusion.fuse_detections(torch.zeros(len(CLASSES), *size), semantic_map, detections)
    output = prediction.to_detectron2(CLASSES, semantic_map.device)
    panoptic = to_official_ids(output["panoptic_seg"], CLASSES)
    assert torch.equal(panoptic, data["panoptic"])

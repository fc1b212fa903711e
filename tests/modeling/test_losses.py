import math

import pytest
import torch

from udaplugins.modeling.losses import SemanticCriterion, add_losses, compute_dice_loss


def test_class_dice_weights_small_and_large_classes_equally():
    labels = torch.tensor([[[0] * 97 + [1] * 2 + [255]]])
    logits = torch.zeros(1, 3, 1, 100)
    logits[:, 0] = 99
    criterion = SemanticCriterion()
    expected = (1 - 2 * 97 / (97 + 99 + 1) + 1) / 2
    assert criterion.compute_class_dice(logits, labels, None) == pytest.approx(expected)
    assert criterion.compute_class_dice(logits, labels, torch.zeros(1, 1, 100)) == 0


def test_dice_loss_equals_elda_equation_6_smoothed_by_one():
    predicted = torch.tensor([[[0.5, 1.0], [0.0, 0.5]], [[0.0, 0.0], [0.0, 1.0]]])
    edges = torch.tensor([[[1, 1], [0, 0]], [[0, 0], [0, 0]]])
    first = 1 - (2 * 1.5 + 1) / (1.5 + 2 + 1)
    second = 1 - (0 + 1) / (1 + 0 + 1)
    assert compute_dice_loss(predicted, edges).item() == pytest.approx((first + second) / 2)
    assert compute_dice_loss(edges.float(), edges).item() == 0
    edges[1, 1, 1] = -1  # Padding
    assert compute_dice_loss(predicted, edges).item() == pytest.approx(first / 2)


def test_criterion_averages_over_labeled_pixels_only_without_weights():
    criterion = SemanticCriterion(average_over="labelled")
    logits, labels = torch.zeros(1, 4, 1, 4), torch.tensor([[[0, 255, 255, 255]]])
    assert criterion(logits, labels, None).item() == pytest.approx(math.log(4))
    assert criterion(logits, labels, torch.ones(1, 1, 4)).item() == pytest.approx(math.log(4) / 4)
    assert criterion(logits, torch.full_like(labels, 255), None) == 0


def test_add_losses_sums_losses_of_the_same_name():
    assert add_losses({"a": 1, "b": 2}, {"b": 4, "c": 8}) == {"a": 1, "b": 6, "c": 8}

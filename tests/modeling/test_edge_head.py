import math

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model

from tests.support import TOY_CLASSES, build_tiny_config
from udaplugins.modeling import DeepLabV2Head, EdgeAuxiliaryHead
from udaplugins.modeling.heads.edge_head import Correlation
from udaplugins.structures import Targets


def build_edge_head(**options):
    settings = {
        "MODEL.SEM_SEG_HEAD.IN_FEATURES": ["x"],
        "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 3,
        "MODEL.SEM_SEG_HEAD.DROPOUT": 0,
    }
    base = DeepLabV2Head(build_tiny_config(settings), {"x": ShapeSpec(6, stride=8)})
    return EdgeAuxiliaryHead(base, num_classes=3, width=8, **options)


@torch.no_grad()
def test_correlation_equals_elda_equations_1_to_3():
    correlation = Correlation(1)
    correlation.value.weight[0, 0] = torch.tensor([[0, 0, 0], [0, 2.0, 1], [0, 0, 0]])
    correlation.gate.weight[0, 0] = torch.tensor([[0, 0, 0], [0, math.log(3), 0], [0, 0, 0]])
    own, other = torch.tensor([[[[10.0, 20, 30]]]]), torch.tensor([[[[1.0, 0, -2]]]])
    # The values are 2, -2 and -4. The gates are 3/4, 1/2 and 1/10.
    assert correlation(own, other).flatten().tolist() == pytest.approx([11.5, 19, 29.6])


def test_edge_head_correlates_the_unmodified_outputs_of_both_branches():
    head, calls = build_edge_head(), {}
    for name, module in head.named_children():
        module.register_forward_hook(lambda _, x, y, name=name: calls.update({name: (x, y)}))
    labels = torch.zeros(2, 32, 32, dtype=torch.int64)
    head.compute_losses(
        {"x": torch.randn(2, 6, 4, 4)}, Targets(labels, [(32, 32)] * 2, None, labels)
    )
    classes, edges = calls["class_branch"][1], calls["edge_branch"][1]
    inputs = {
        "edges_into_classes": (classes, edges),
        "classes_into_edges": (edges, classes),
        "initial_predictor": (classes,),
        "initial_edge_predictor": (edges,),
        "predictor": (calls["edges_into_classes"][1],),
        "edge_predictor": (calls["classes_into_edges"][1],),
    }
    torch.testing.assert_close({name: calls[name][0] for name in inputs}, inputs, rtol=0, atol=0)


@torch.no_grad()
def test_edge_head_losses_have_known_values_for_zero_logits():
    head = build_edge_head()
    for name, parameter in head.named_parameters():
        if "predictor" in name:
            parameter.zero_()
    labels, edges = torch.zeros((2, 1, 16, 16), dtype=torch.int64)
    edges[0, 3] = 1
    targets = Targets(labels, [(16, 16)], edges=edges)
    losses = head.compute_losses({"x": torch.randn(1, 6, 2, 2)}, targets)
    edge_loss = 0.5 * (1 - (2 * 8 + 1) / (64 + 16 + 1))
    expected = [math.log(3), math.log(3), edge_loss, edge_loss]
    assert [loss.item() for loss in losses.values()] == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"correlation": False}, {"initial_prediction": "head"}])
def test_edge_head_predicts_the_logits_that_its_losses_supervise(options):
    head, features = build_edge_head(**options), {"x": torch.randn(2, 6, 4, 4)}
    labels, weights = torch.randint(3, (2, 32, 32)), torch.ones(2, 32, 32)
    losses = head.compute_losses(features, Targets(labels, [(32, 32)] * 2, weights))
    assert losses["loss_sem_seg"] == head.criterion(head.layers(features), labels, None)
    initial = head.compute_initial_logits(features)
    assert losses["loss_sem_seg_initial"] == head.criterion(initial, labels, None)


@pytest.mark.parametrize("head", ["ContextAwareHead", "DeepLabV2Head"])
@pytest.mark.parametrize("backbone", ["MixTransformer", "TimmBackbone", "DilatedResNet"])
def test_edge_head_trains_on_any_encoder_and_semantic_head(backbone, head):
    settings = {
        "MODEL.BACKBONE.NAME": backbone,
        "MODEL.DILATED_RESNET.DEPTH": 18,
        "MODEL.SEM_SEG_HEAD.NAME": head,
        "MODEL.EDGE_HEAD.ENABLED": True,
        "MODEL.INSTANCE_HEAD.NAME": "",
        "MODEL.PRECISION": "bf16",
    }
    model = build_model(build_tiny_config(settings, TOY_CLASSES))
    batch = [
        {
            "image": torch.rand(3, *size) * 255,
            "sem_seg": torch.randint(4, size),
            "edges": torch.rand(size) < 0.1,
        }
        for size in [(50, 70), (67, 45)]
    ]
    sum(model(batch).values()).backward()
    assert [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
    assert model.eval()(batch)[1]["sem_seg"].shape == (4, 67, 45)

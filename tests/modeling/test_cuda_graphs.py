import copy

import pytest
import torch
from detectron2.modeling import build_model
from torch import nn

from tests.support import TINY_RESNET_OVERRIDES, TOY_CLASSES, build_tiny_config
from udaplugins.modeling import Encoder, TimmBackbone
from udaplugins.modeling.cuda_graphs import GraphedForward, enable_cuda_graphs
from udaplugins.modeling.layers import add_base_class, disable_tf32


@pytest.fixture
def encoders(cuda_device):
    """An encoder with BatchNorm that uses graphs, and a copy of it that does not."""
    model = build_model(
        build_tiny_config({**TINY_RESNET_OVERRIDES, "MODEL.DEVICE": cuda_device}, TOY_CLASSES)
    )
    eager = copy.deepcopy(model.backbone).to(cuda_device)
    enable_cuda_graphs(model)
    with disable_tf32():
        yield model.backbone, eager


def create_images(count, height=64):
    generator = torch.Generator().manual_seed(height)
    return [torch.randn(2, 3, height, 64, generator=generator).cuda() for _ in range(count)]


def compute_loss(features):
    return features["res2"].square().mean() + features["res5"].sin().mean()


def assert_same_state(actual, expected):
    gradients = [[parameter.grad for parameter in x.parameters()] for x in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-3)


def test_graphs_accumulate_gradients_and_follow_weight_updates(encoders):
    for encoder in encoders:
        for images in create_images(5):
            compute_loss(encoder(images)).backward()
            with torch.no_grad():
                next(encoder.parameters()).add_(0.01)
    assert len(encoders[0].forward.graphs) == 1
    assert_same_state(*encoders)


def test_graphs_allow_two_forward_passes_before_one_backward_pass(encoders):
    for encoder in encoders:
        for first, second in zip(create_images(3), create_images(4)[1:], strict=True):
            (compute_loss(encoder(first)) + 2 * compute_loss(encoder(second))).backward()
    assert len(encoders[0].forward.graphs) == 1
    assert_same_state(*encoders)


@torch.no_grad()
def test_graphs_are_limited_in_count_and_replays_keep_earlier_outputs(encoders):
    inputs = [images for height in (32, 64, 96, 128) for images in create_images(4, height)]
    torch.testing.assert_close(*([*map(encoder.eval(), inputs)] for encoder in encoders))
    assert len(encoders[0].forward.graphs) == 3


def test_deep_copy_has_its_own_graphs(encoders):
    student = encoders[0]
    teacher = copy.deepcopy(student)
    assert isinstance(teacher.forward, GraphedForward)
    assert teacher.forward._encoder is teacher


class CallCounter(nn.Module):
    """Its output depends on Python state, which a graph freezes."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.call_count = 0

    def forward(self, images):
        self.call_count += 1
        return {"res2": images * self.scale * self.call_count}


def test_graph_that_differs_from_eager_mode_is_reported_and_unused(cuda_device, caplog):
    forward = GraphedForward(CallCounter().to(cuda_device))
    outputs = [forward(images)["res2"] / images for images in create_images(1) * 5]
    assert "without CUDA graphs" in caplog.text and "differ from eager mode" in caplog.text
    assert (outputs[4] - outputs[3]).mean().item() == pytest.approx(1)


class HostReader(CallCounter):
    def forward(self, images):
        return {"res2": images * self.scale * images.max().item() * torch.rand_like(images)}


def test_failed_capture_is_reported_and_leaves_eager_mode_working(cuda_device, caplog):
    forward = GraphedForward(HostReader().to(cuda_device))
    outputs = [forward(images)["res2"] for images in create_images(5)]
    assert caplog.text.count("without CUDA graphs") == 1 and not forward.graphs
    assert outputs[-1].isfinite().all()


def test_graphs_are_skipped_without_enough_free_memory(encoders, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**50)
        for images in create_images(4):
            encoders[0](images)
    assert "GPU memory" in caplog.text and not encoders[0].forward.graphs


def test_enable_cuda_graphs_skips_subclasses(cuda_device):
    class Subclass(TimmBackbone):
        pass

    model = build_model(
        build_tiny_config({**TINY_RESNET_OVERRIDES, "MODEL.DEVICE": cuda_device}, TOY_CLASSES)
    )
    model.backbone.__class__ = Subclass
    enable_cuda_graphs(model)
    assert not isinstance(model.backbone.forward, GraphedForward)


def test_enable_cuda_graphs_accepts_a_plain_module_that_supports_them(cuda_device):
    class PlainEncoder(nn.Conv2d):
        supports_cuda_graphs = True

    model = build_model(
        build_tiny_config({**TINY_RESNET_OVERRIDES, "MODEL.DEVICE": cuda_device}, TOY_CLASSES)
    )
    model.backbone = add_base_class(PlainEncoder(3, 8, 1), Encoder)
    enable_cuda_graphs(model)
    assert isinstance(model.backbone.forward, GraphedForward)

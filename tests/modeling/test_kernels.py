"""Each fast path gives the reference implementation's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, ROIAlign

from udaplugins.modeling.backbones.mit import MixFeedForward
from udaplugins.modeling.kernels.cpu_layers import (
    DilatedDepthwiseConv,
    PixelLinear,
    SeparableROIAlign,
    compute_attention,
)
from udaplugins.modeling.kernels.winograd import enable_winograd


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same(fast, reference, inputs, tolerance=1e-5):
    """The tolerance is relative to each tensor's largest value."""
    upstream = torch.randn_like(reference)
    actual = fast, *torch.autograd.grad(fast, inputs, upstream.to(fast.dtype))
    expected = reference, *torch.autograd.grad(reference, inputs, upstream)
    for first, second in zip(actual, expected, strict=True):
        atol = tolerance * second.abs().max().item()
        torch.testing.assert_close(first, second, atol=atol, rtol=0, check_dtype=False)


@pytest.mark.parametrize("queries", [5, 2500], ids=["one chunk", "several"])
def test_compute_attention_equals_reference_in_bf16(queries):
    inputs = [torch.randn(2, n, 3, 64).bfloat16().requires_grad_() for n in (queries, 700, 700)]
    query, key, value = (x.double().transpose(1, 2) for x in inputs)
    reference = ((query @ key.mT / 8).softmax(dim=-1) @ value).transpose(1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        fast = compute_attention(*inputs)
    assert_same(
        fast, reference, inputs, tolerance=2**-5
    )  # bf16 has 8 bits, and rounds three times.


@pytest.mark.parametrize("size", [(2, 67, 83), (40, 14, 14), (1, 1, 2050), (1, 2100, 3)])
def test_winograd_convolution_equals_direct_convolution(size, monkeypatch):
    conv = Conv2d(130, 128, 3, padding=1, norm=torch.nn.GroupNorm(2, 128), activation=torch.tanh)
    x = torch.randn(size[0], 130, *size[1:], requires_grad=True)
    reference = conv(x)
    enable_winograd(conv)
    monkeypatch.delattr(F, "conv2d")
    with torch.inference_mode():  # The transforms that this call caches must suit training.
        conv(x)
    assert_same(conv(x), reference, [x, conv.weight], tolerance=2e-5)


def test_winograd_convolution_leaves_bf16_and_other_geometries_unchanged():
    x = torch.randn(1, 128, 48, 48)
    for options, is_autocast in [({}, True), ({"stride": 2}, False), ({"dilation": 2}, False)]:
        conv = Conv2d(128, 128, 3, padding=1, **options)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
            expected = conv(x)
            enable_winograd(conv)
            assert torch.equal(conv(x), expected)


def test_pixel_linear_equals_linear():
    layer, x = PixelLinear(24, 40), torch.randn(2, 30, 50, 24, requires_grad=True)
    assert_same(layer(x), F.linear(x, layer.weight, layer.bias), [x, *layer.parameters()])


@pytest.mark.parametrize("dilation", [1, 6, 18])
@pytest.mark.parametrize("size", [(36, 36), (13, 41), (1, 2)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dilated_depthwise_conv_equals_conv2d(dilation, size, layout):
    conv = DilatedDepthwiseConv(5, dilation).double()
    x = torch.randn(2, 5, *size).double().contiguous(memory_format=layout).requires_grad_()
    reference = F.conv2d(x, conv.weight, padding=dilation, dilation=dilation, groups=5)
    assert_same(conv(x), reference, [x, conv.weight], tolerance=1e-12)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("size", [(40, 70), (1, 3)])
def test_separable_roi_align_equals_roi_align(sampling_ratio, size):
    maps = torch.randn(2, 6, *size, requires_grad=True)
    corners = torch.rand(200, 2, 2) * torch.tensor([400, 260]) - 50  # Some lie outside.
    boxes = corners.sort(dim=1).values.flatten(1)
    boxes[:3] = torch.tensor([[8, 8, 8, 8], [0, 0, 280, 160], [1.1, 2.2, 1.3, 90]])
    rois = torch.cat([torch.randint(2, (200, 1)), boxes], dim=1)
    reference = ROIAlign((7, 5), 1 / 4, sampling_ratio)
    assert_same(SeparableROIAlign(reference)(maps, rois), reference(maps, rois), [maps])
    assert SeparableROIAlign(reference)(maps, rois[:0]).shape == (0, 6, 7, 5)


def test_mix_feed_forward_equals_reference_with_recomputation():
    layer, x = MixFeedForward(8), torch.randn(2, 9, 11, 8, requires_grad=True)
    hidden = F.linear(x, layer.expand.weight, layer.expand.bias).permute(0, 3, 1, 2)
    hidden = F.gelu(layer.depthwise(hidden)).permute(0, 2, 3, 1)
    reference = F.linear(hidden, layer.project.weight, layer.project.bias)
    assert_same(layer(x), reference, [x, *layer.parameters()])

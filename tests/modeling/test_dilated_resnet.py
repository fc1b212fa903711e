import pytest
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from detectron2.modeling.backbone.resnet import BasicStem, ResNet

from tests.support import ROOT, TOY_CLASSES, build_tiny_config
from udaplugins.engine import build_optimizer, load_config
from udaplugins.modeling import DilatedResNet, load_pretrained_backbone
from udaplugins.utils import InputError

MEAN, STD = torch.tensor([123.675, 116.28, 103.53]), torch.tensor([58.395, 57.12, 57.375])


def build_encoder():
    return DilatedResNet(depth=50, pixel_mean=MEAN.tolist(), pixel_std=STD.tolist()).eval()


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    return torchvision.models.resnet50(replace_stride_with_dilation=[False, True, True]).eval()


def normalize_images(images):
    return (images - MEAN[:, None, None]) / STD[:, None, None]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5 * expected.abs().max().item(), rtol=0)


@torch.no_grad()
def test_dilated_resnet_equals_torchvision_with_imagenet_weights(classifier, tmp_path):
    torch.save(classifier.state_dict(), tmp_path / "imagenet.pth")
    encoder = build_encoder()
    load_pretrained_backbone(encoder, str(tmp_path / "imagenet.pth"))
    # At this size ceil mode changes nothing. torchvision's later stages use other dilations.
    images = torch.randn(1, 3, 65, 97)
    expected = torch.nn.Sequential(*list(classifier.children())[:6])(images)
    assert_close(encoder(images)["res3"], expected)


@pytest.mark.parametrize("prefix", ["", "Scale."])
@torch.no_grad()
def test_dilated_resnet_uses_caffe_input_and_strides_with_coco_weights(
    classifier, tmp_path, prefix
):
    state = {k: v for k, v in classifier.state_dict().items() if not k.startswith("fc.")}
    file = {**state, "layer5.conv2d_list.0.weight": torch.zeros(21, 2048, 3, 3)}
    torch.save(
        {prefix + k: v for k, v in file.items() if "tracked" not in k}, tmp_path / "coco.pth"
    )
    pretrained, encoder = build_encoder(), build_encoder()
    load_pretrained_backbone(pretrained, str(tmp_path / "coco.pth"))
    # Through Detectron2's checkpointer, as when a model file is loaded.
    torch.save({"model": pretrained.state_dict()}, tmp_path / "model.pth")
    DetectionCheckpointer(encoder).load(str(tmp_path / "model.pth"))

    stages = ResNet.make_default_stages(50, stride_in_1x1=True, norm="BN")
    for stage, dilation in zip(stages[2:], [2, 4], strict=True):
        stage[0].conv1.stride = stage[0].shortcut.stride = (1, 1)
        for block in stage:
            block.conv2.dilation = block.conv2.padding = (dilation, dilation)
    reference = ResNet(BasicStem(norm="BN"), stages).eval()
    for name, tensor in reference.state_dict().items():
        parts = name.replace("stem.", "").replace("shortcut.norm", "downsample.1").split(".")
        if parts[0].startswith("res"):
            parts[0] = f"layer{int(parts[0][3]) - 1}"
        key = ".".join(parts).replace("shortcut", "downsample.0")
        for i in "123":
            key = key.replace(f"conv{i}.norm", f"bn{i}")
        tensor.copy_(state[key])

    images = torch.rand(1, 3, 65, 97) * 255
    bgr = images.flip(1) - torch.tensor([104.008, 116.669, 122.679])[:, None, None]
    assert_close(encoder(normalize_images(images))["res5"], reference(bgr)["res5"])


def test_elda_config_builds_the_published_model_and_optimizer():
    cfg = load_config(ROOT / "configs/elda.yaml")
    model = build_model(cfg)
    assert model.instance_head is None
    with torch.device("meta"):
        features = DilatedResNet(cfg, None)(torch.zeros(1, 3, 512, 512))
    assert features["res5"].shape[1:] == (2048, 65, 65)
    norm = model.train().backbone.model.layer3[5].bn2
    assert norm.training and not norm.weight.requires_grad

    optimizer = build_optimizer(cfg, model)
    assert isinstance(optimizer, torch.optim.SGD)
    groups = [g[key] for g in optimizer.param_groups for key in ("lr", "weight_decay", "momentum")]
    assert groups == pytest.approx([7.5e-4, 5e-4, 0.9, 2.5e-3, 5e-4, 0.9])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MODEL.BACKBONE.NAME": "DilatedResNet"}, "needs a feature pyramid"),
        ({"MODEL.INSTANCE_HEAD.SHARES": "decoder"}, "BottomUpInstanceHead"),
    ],
)
def test_build_model_rejects_incompatible_components(settings, message):
    with pytest.raises(InputError, match=message):
        build_model(build_tiny_config({"MODEL.DILATED_RESNET.DEPTH": 18, **settings}, TOY_CLASSES))

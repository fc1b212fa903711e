import pytest
import timm
import torch
import transformers
from detectron2.modeling import build_model

from tests.support import TOY_CLASSES, build_tiny_config
from udaplugins.engine import build_optimizer
from udaplugins.modeling import DinoV2, load_pretrained_backbone
from udaplugins.utils import InputError

NAME = "facebook/dinov2-small"


@pytest.fixture(scope="module")
def pretrained():
    backbone = DinoV2().eval()
    load_pretrained_backbone(backbone, NAME)
    return backbone


@pytest.mark.parametrize("size", [(518, 518), (98, 154)])
@torch.no_grad()
def test_dinov2_features_equal_transformers(pretrained, size):
    images = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
    expected = transformers.Dinov2Model.from_pretrained(NAME)(images).last_hidden_state[:, 1:]
    actual = pretrained.encode_patches(images).flatten(2).mT
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_dinov2_features_in_bf16_are_close_to_fp32(pretrained):
    images = torch.randn(1, 3, 98, 154, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        actual = pretrained.encode_patches(images)
    assert torch.cosine_similarity(actual, pretrained.encode_patches(images)).mean() > 0.99


@torch.no_grad()
def test_dinov2_encodes_windows_independently():
    torch.manual_seed(0)
    backbone, images = DinoV2(window=100).eval(), torch.randn(2, 3, 128, 288)
    rows = [
        torch.cat([backbone(window)["res4"] for window in row.split(96, dim=3)], dim=3)
        for row in images.split(64, dim=2)
    ]
    torch.testing.assert_close(backbone(images)["res4"], torch.cat(rows, 2), atol=1e-4, rtol=1e-4)


def test_dinov2_window_defaults_to_two_crops():
    def get_window(settings):
        cfg = build_tiny_config({"INPUT.CROP.SIZE": [64, 96], **settings})
        return DinoV2.from_config(cfg, None)["window"]

    assert (get_window({}), get_window({"MODEL.DINOV2.WINDOW": 500})) == (192, 500)


def test_dinov2_loads_the_official_layout_of_its_own_variant_only(tmp_path):
    state = timm.create_model("vit_small_patch14_dinov2").state_dict()
    torch.save({**state, "mask_token": torch.zeros(1, 384)}, tmp_path / "official.pth")
    load_pretrained_backbone(backbone := DinoV2(), str(tmp_path / "official.pth"))
    torch.testing.assert_close(backbone.vit.state_dict(), state)
    with torch.device("meta"), pytest.raises(InputError, match="of another shape"):
        load_pretrained_backbone(DinoV2(variant="base"), str(tmp_path / "official.pth"))


@pytest.mark.parametrize(("variant", "millions"), [("small", 22), ("base", 87), ("large", 304)])
def test_dinov2_variants_have_the_published_parameter_counts(variant, millions):
    with torch.device("meta"):
        backbone = DinoV2(variant=variant)
    assert round(sum(p.numel() for p in backbone.vit.parameters()) / 1e6) == millions


def test_layer_decay_applies_to_the_vit_but_not_to_the_fine_levels():
    settings = {"MODEL.BACKBONE.NAME": "DinoV2", "SOLVER.LAYER_DECAY": 0.5, "SOLVER.BASE_LR": 1}
    cfg = build_tiny_config(settings, TOY_CLASSES)
    model = build_model(cfg)
    groups = build_optimizer(cfg, model).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    expected = {
        "vit.norm.weight": 1,
        "vit.blocks.11.attn.qkv.weight": 1,
        "vit.blocks.9.norm1.bias": 0.25,
        "vit.patch_embed.proj.weight": 0.5**12,
        "fine.projections.0.weight": cfg.SOLVER.HEAD_LR_FACTOR,
    }
    assert {name: rates[model.backbone.get_parameter(name)] for name in expected} == expected

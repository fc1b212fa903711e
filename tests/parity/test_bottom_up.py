"""M-Dec-BU computes what the official network computes, and trains on the same targets."""

from functools import cache

import pytest
import torch
from detectron2.modeling import build_model

from tests.parity.official import (
    assert_parameter_groups_match,
    assert_pixels_match,
    assert_samples_match,
    fixture,
    imported,
    load_arrays,
    to_official_ids,
)
from tests.support import ROOT
from udaplugins.engine import load_config
from udaplugins.modeling.heads.bottom_up import CenterTargets, compute_center_targets
from udaplugins.modeling.layers import resize_maps
from udaplugins.structures import Label, Segment, convert_label_to_sample


@pytest.fixture(scope="module")
def get_predictor(tmp_path_factory):
    return cache(lambda variant: imported("mdecbu", variant, tmp_path_factory.mktemp(variant)))


@pytest.mark.parametrize(
    ("variant", "size"), [("b0", "203x333"), ("b5", "203x333"), ("b5", "256x512")]
)
def test_bottom_up_model_equals_official(get_predictor, variant, size):
    predictor, expected = get_predictor(variant), load_arrays(f"mdecbu_{variant}_{size}.npz")
    model, outputs = predictor.model, {}
    with (
        model.backbone.register_forward_hook(lambda *call: outputs.update(encoder=call[2])),
        model.instance_head.register_forward_hook(lambda *call: outputs.update(maps=call[2][0])),
    ):
        output = predictor(fixture(f"image_{size}.png"))
    for stage, feature in enumerate(outputs["encoder"].values(), 1):
        assert_samples_match(feature[0], expected, f"encoder{stage}")
    with torch.no_grad():
        logits = model.sem_seg_head.layers(outputs["encoder"])
    assert_samples_match(logits[0], expected, "semantic_logits")
    assert_pixels_match(output["sem_seg"].argmax(0), expected["semantic"])

    maps = torch.cat([expected["center"], expected["offset"]])
    torch.testing.assert_close(outputs["maps"][0], maps, atol=1e-3, rtol=0)
    heatmap = resize_maps(outputs["maps"].double(), expected["semantic"].shape)[0, 0].float()
    assert torch.equal(
        model.instance_head.grouping.find_centers(heatmap), expected["center_points"]
    )

    assert any(segment["isthing"] for segment in output["panoptic_seg"][1])
    panoptic = to_official_ids(output["panoptic_seg"], predictor.classes)
    assert_pixels_match(panoptic, expected["panoptic"])


def test_parameter_groups_equal_official(get_predictor):
    assert_parameter_groups_match(get_predictor("b5"), "mdecbu")


def test_center_targets_and_losses_equal_official():
    expected = load_arrays("targets.npz")
    cfg = load_config(ROOT / "projects/EDAPS/m_dec_bu.yaml", ["MODEL.MIT.VARIANT", "b0"])
    model = build_model(cfg)
    segments = {i: Segment(c, bool(crowd)) for i, c, crowd in expected["segments"].tolist()}
    label = Label.from_ids(expected["segment_map"].numpy(), segments)
    masks = convert_label_to_sample(label, model.classes)["instances"].gt_masks
    targets = compute_center_targets(masks, model.instance_head.sigma)
    assert torch.equal(targets.center_mask, expected["center_weights"].bool())
    assert torch.equal(targets.offset_mask, expected["offset_weights"].bool())

    maps = torch.cat([expected["predicted_center"], expected["predicted_offset"]])
    batch = CenterTargets(*(field[None] for field in targets))
    losses = model.instance_head.losses(maps[None], batch)
    actual = {
        "center": targets.center[None],
        "offset": targets.offset,
        "center_loss": losses["loss_center"],
        "offset_loss": losses["loss_offset"],
    }
    torch.testing.assert_close(actual, {k: expected[k] for k in actual}, rtol=1e-4, atol=1e-7)

"""An imported checkpoint computes what the official network computes."""

from types import SimpleNamespace

import pytest
import torch
from detectron2.structures import Boxes

from tests.parity.official import (
    assert_parameter_groups_match,
    assert_pixels_match,
    assert_samples_match,
    fixture,
    imported,
    load_arrays,
    to_official_ids,
    unpack_masks,
)
from udaplugins.modeling.layers import disable_tf32


@pytest.fixture(scope="module", params=["b0", "b5", pytest.param("b0-cuda", marks=pytest.mark.gpu)])
def predictor(request, tmp_path_factory):
    variant, *device = request.param.split("-")
    return imported("edaps", variant, tmp_path_factory.mktemp(variant), *device)


def record_outputs(predictor, size):
    """Run the predictor on a file, and record each module's output."""
    model, outputs = predictor.model, {}
    modules = {
        "encoder": model.backbone,
        "logits": model.sem_seg_head.predictor,
        "pyramid": model.instance_head.fpn,
        "rpn": model.instance_head.proposal_generator.rpn_head,
        "proposals": model.instance_head.proposal_generator,
    }
    handles = [
        module.register_forward_hook(
            lambda _, __, output, name=name: outputs.update({name: output})
        )
        for name, module in modules.items()
    ]
    handles.append(
        model.backbone.register_forward_pre_hook(lambda _, x: outputs.update(input=x[0]))
    )
    output = predictor(fixture(f"image_{size}.png"))
    for handle in handles:
        handle.remove()
    expected = load_arrays(f"edaps_{predictor.cfg.MODEL.MIT.VARIANT}_{size}.npz")
    return SimpleNamespace(**outputs, output=output, expected=expected)


@pytest.fixture(scope="module")
def run(predictor):
    return record_outputs(predictor, "256x512")


def match_rows(boxes, expected):
    """Near-equal scores can swap order, so rows are matched by their boxes."""
    assert len(boxes) == len(expected)
    distances, rows = (expected[:, None] - boxes).abs().amax(dim=2).min(dim=1)
    assert distances.max() <= 0.01
    return rows


@pytest.mark.parametrize("size", ["256x512", "203x333"])
def test_encoder_and_semantic_head_equal_official(predictor, size):
    run = record_outputs(predictor, size)
    assert_samples_match(run.input[0], run.expected, "input")
    for stage, feature in enumerate(run.encoder.values(), 1):
        assert_samples_match(feature[0], run.expected, f"encoder{stage}")
    assert_samples_match(run.logits[0], run.expected, "semantic_logits")
    assert_pixels_match(run.output["sem_seg"].argmax(0), run.expected["semantic"])


def test_pyramid_and_rpn_equal_official(run):
    assert list(run.pyramid) == ["p2", "p3", "p4", "p5", "p6"]
    for name, level in run.pyramid.items():
        assert_samples_match(level[0], run.expected, name)
    logits, deltas = (torch.cat([x[0].permute(1, 2, 0).flatten() for x in o]) for o in run.rpn)
    assert_samples_match(logits, run.expected, "rpn_logits")
    assert_samples_match(deltas.view(-1, 4), run.expected, "rpn_deltas")


def test_proposals_equal_official(run):
    proposals = run.proposals[0][0].to("cpu")
    rows = match_rows(proposals.proposal_boxes.tensor, run.expected["proposal_boxes"])
    scores = proposals.objectness_logits.sigmoid()[rows]
    torch.testing.assert_close(scores, run.expected["proposal_scores"], atol=1e-3, rtol=0)


@torch.no_grad()
@disable_tf32()
def test_roi_heads_equal_official_on_fixed_boxes(predictor, run):
    heads = predictor.model.instance_head.roi_heads
    levels = [run.pyramid[name] for name in heads.box_in_features]
    boxes = [Boxes(run.expected["probe_boxes"]).to(predictor.model.device)]
    logits, deltas = heads.box_predictor(heads.box_head(heads.box_pooler(levels, boxes)))
    torch.testing.assert_close(logits.cpu(), run.expected["probe_class_logits"], atol=1e-3, rtol=0)
    torch.testing.assert_close(deltas.cpu(), run.expected["probe_box_deltas"], atol=1e-3, rtol=0)
    masks = heads.mask_head.layers(heads.mask_pooler(levels, boxes))
    assert_samples_match(masks, run.expected, "probe_mask_logits")


def test_detections_equal_official(run):
    instances = run.output["instances"].to("cpu")
    instances = instances[match_rows(instances.pred_boxes.tensor, run.expected["boxes"])]
    torch.testing.assert_close(instances.scores, run.expected["scores"], atol=1e-3, rtol=0)
    assert torch.equal(instances.pred_classes, run.expected["classes"])
    masks = unpack_masks(run.expected["masks"], 512)
    assert_pixels_match(instances.pred_masks, masks)
    # Masks are mostly background, so their own pixels are counted too.
    assert (instances.pred_masks & masks).sum() >= 0.999 * (instances.pred_masks | masks).sum()


def test_panoptic_map_equals_official(predictor, run):
    assert any(segment["isthing"] for segment in run.output["panoptic_seg"][1])
    panoptic = to_official_ids(run.output["panoptic_seg"], predictor.classes)
    assert_pixels_match(panoptic, run.expected["panoptic"])


@pytest.mark.parametrize("predictor", ["b5"], indirect=True)
def test_parameter_groups_equal_official(predictor):
    assert_parameter_groups_match(predictor, "edaps")
    assert sum(parameter.numel() for parameter in predictor.model.parameters()) == 104_935_187


@pytest.mark.gpu
@pytest.mark.parametrize("predictor", ["b0-cuda"], indirect=True)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.04), ("fp16", 0.005)])
def test_reduced_precision_is_close_to_fp32(predictor, run, monkeypatch, precision, tolerance):
    monkeypatch.setattr(predictor.model, "precision", precision)
    for _ in range(4):  # The last two replay a CUDA graph.
        reduced = record_outputs(predictor, "256x512")
        for actual, expected in [
            (reduced.logits, run.logits),
            (reduced.pyramid["p2"], run.pyramid["p2"]),
        ]:
            assert 0 < (actual - expected).norm() <= tolerance * expected.norm()

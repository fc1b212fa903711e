import pytest
import torch

from tests.support import TOY_CLASSES
from udaplugins.modeling import AgreementFusion, MajorityVoteFusion
from udaplugins.structures import Detection

GRASS, CAT, SKY, DOG = torch.eye(4)
AGREEMENT = AgreementFusion(TOY_CLASSES, score_threshold=0.5, min_stuff_area=1)


def fuse_row(probabilities, detections, fusion=AGREEMENT):
    """Return the `panoptic_seg` of one row of pixels with (score, start, end) detections."""
    logits = torch.stack(probabilities).T[:, None].clamp(min=1e-9).log()
    detections = [
        Detection(1, score, [start, 0, end, 1], torch.ones(1, end - start).bool(), left=start)
        for score, start, end in detections
    ]
    prediction = fusion.fuse_detections(logits, logits.argmax(dim=0), detections)
    ids, segments = prediction.to_detectron2(fusion.classes, logits.device)["panoptic_seg"]
    assert [segment["id"] for segment in segments] == list(range(1, len(segments) + 1))
    assert [segment["area"] for segment in segments] == ids.flatten().bincount()[1:].tolist()
    return ids[0], segments


def get_names_and_scores(probabilities, detections, fusion=AGREEMENT):
    """Return each pixel's class name, and each thing's score."""
    ids, segments = fuse_row(probabilities, detections, fusion)
    names = ["void", *(TOY_CLASSES.names[TOY_CLASSES.class_id_of(s)] for s in segments)]
    return [names[i] for i in ids], [s["score"] for s in segments if s["isthing"]]


@pytest.mark.parametrize(("order", "areas"), [("score", [4, 2]), ("official", [2, 4])])
def test_majority_vote_fusion_resolves_overlaps_by_overlap_order(order, areas):
    fusion = MajorityVoteFusion(TOY_CLASSES, overlap_order=order)
    _, segments = fuse_row([DOG] * 6, [(0.99, 0, 4), (0.96, 2, 6)], fusion)
    segments.sort(key=lambda segment: segment["instance_id"])
    assert [segment["area"] for segment in segments] == areas
    assert [TOY_CLASSES.class_id_of(segment) for segment in segments] == [3, 3]


def test_agreement_fusion_keeps_low_score_detection_with_semantic_support():
    names, scores = get_names_and_scores([DOG, DOG, SKY], [(0.36, 0, 2)])
    assert (names, scores) == (["dog", "dog", "sky"], [pytest.approx(0.6)])


def test_agreement_fusion_drops_detection_without_semantic_support():
    names, scores = get_names_and_scores([CAT, GRASS, GRASS, GRASS, GRASS], [(0.99, 0, 5)])
    assert (names, scores) == (["void", *["grass"] * 4], [])


def test_agreement_fusion_drops_duplicate_detection():
    names, scores = get_names_and_scores([CAT] * 5, [(1.0, 0, 4), (0.9, 0, 5)])
    assert (names, scores) == (["cat"] * 5, [pytest.approx(1)])


def test_agreement_fusion_dilates_masks_only_through_thing_pixels():
    names, _ = get_names_and_scores([CAT, SKY, CAT, CAT, CAT, CAT, CAT], [(1.0, 2, 4)])
    assert names == ["void", "sky", *["cat"] * 4, "void"]


def test_agreement_fusion_keeps_stuff_pixels_inside_a_mask():
    names, _ = get_names_and_scores([CAT, CAT, SKY, SKY], [(1.0, 0, 3)])
    assert names == ["cat", "cat", "sky", "sky"]


def test_agreement_fusion_drops_stuff_below_the_stuff_threshold():
    uncertain = 0.4 * GRASS + 0.3 * SKY + 0.3 * CAT
    assert get_names_and_scores([uncertain, SKY, uncertain], []) == (["void", "sky", "void"], [])


def test_agreement_fusion_accepts_a_class_table_without_things():
    fusion = AgreementFusion(TOY_CLASSES.as_stuff(), min_stuff_area=1)
    assert get_names_and_scores([CAT, SKY], [], fusion) == (["cat", "sky"], [])

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Instances
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.evaluation.cases import CATEGORIES, generate_truth, perturb_truth
from tests.support import TOY_CLASSES, build_tiny_config, save_png, write_coco_directory
from udaplugins.data import open_dataset
from udaplugins.data.loaders import build_test_loader
from udaplugins.evaluation.build import Evaluators
from udaplugins.evaluation.mask_ap import CityscapesAPEvaluator, MaskAPEvaluator
from udaplugins.evaluation.mean_iou import MeanIoUEvaluator
from udaplugins.evaluation.panoptic_quality import PanopticQualityEvaluator
from udaplugins.evaluation.scoring import ScoredClasses
from udaplugins.evaluation.tables import format_score_table
from udaplugins.structures import (
    Category,
    ClassTable,
    Label,
    Prediction,
    Segment,
    convert_to_detections,
)

CLASSES = ScoredClasses.from_tables(TOY_CLASSES, TOY_CLASSES)
CLASS_IDS = {category["id"]: class_id for class_id, category in enumerate(CATEGORIES)}


def to_label(ids, segments):
    table = {
        s["id"]: Segment(CLASS_IDS[s["category_id"]], bool(s.get("iscrowd"))) for s in segments
    }
    return Label.from_ids(ids, table)


def generate_prediction(rng, ids, segments):
    """A model's output, with several overlapping detections for each object."""
    labels = [to_label(*perturb_truth(rng, ids, segments, CATEGORIES)) for _ in range(3)]
    detections = [
        (label.segment_map == number, TOY_CLASSES.things.index(segment.class_id))
        for label in labels
        for number, segment in enumerate(label.segments, 1)
        if segment.class_id in TOY_CLASSES.things
    ]
    masks = torch.from_numpy(np.stack([mask for mask, _ in detections]))
    instances = Instances(
        ids.shape,
        pred_masks=masks,
        pred_boxes=BitMasks(masks).get_bounding_boxes(),
        pred_classes=torch.tensor([thing_id for _, thing_id in detections]),
        scores=torch.from_numpy(rng.random(len(masks))),
    )
    semantic_map = torch.from_numpy(labels[0].to_semantic_map(0, ignore_crowds=False)).long()
    segment_map, segments = torch.from_numpy(labels[0].segment_map), labels[0].segments
    detections = convert_to_detections(instances, TOY_CLASSES)
    return Prediction(segment_map, segments, semantic_map, detections=detections)


def iterate_full_masks(prediction):
    for detection in prediction.detections:
        mask = np.zeros(prediction.segment_map.shape, bool)
        mask[detection.window] = detection.mask
        yield detection.class_id, mask, detection.score


def generate_run(seed, count=6, size=(48, 64)):
    rng = np.random.default_rng(seed)
    truths = [generate_truth(rng, size) for _ in range(count)]
    inputs = [{"label": to_label(*truth)} for truth in truths]
    return truths, inputs, [generate_prediction(rng, *truth) for truth in truths]


def compute_coco_precision(inputs, outputs):
    def create_entry(image_id, class_id, mask, **fields):
        encoded = rle.encode(np.asfortranarray(mask, np.uint8))
        return {"image_id": image_id, "category_id": class_id, "segmentation": encoded, **fields}

    objects, detections = [], []
    for i, (sample, output) in enumerate(zip(inputs, outputs, strict=True)):
        label = sample["label"]
        for number, (class_id, is_crowd, _) in enumerate(label.segments, 1):
            mask = label.segment_map == number
            objects.append(
                create_entry(i, class_id, mask, iscrowd=is_crowd, area=1, id=len(objects) + 1)
            )
        rows = iterate_full_masks(output)
        detections += [create_entry(i, c, mask, score=s) for c, mask, s in rows]
    truth = COCO()
    truth.dataset = {
        "images": [{"id": i, "height": 48, "width": 64} for i in range(len(inputs))],
        "annotations": objects,
        "categories": [{"id": class_id} for class_id in TOY_CLASSES.things],
    }
    truth.createIndex()
    reference = COCOeval(truth, truth.loadRes(detections), "segm")
    reference.evaluate()
    reference.accumulate()
    return 100 * reference.eval["precision"][:, :, :, 0, -1]  # (thresholds, recalls, classes)


@pytest.mark.parametrize("seed", range(8))
def test_mask_ap_equals_pycocotools(seed):
    _, inputs, outputs = generate_run(seed)
    evaluator = MaskAPEvaluator(CLASSES)
    evaluator.process(inputs, outputs)
    scores, precision = evaluator.evaluate()["segm"], compute_coco_precision(inputs, outputs)
    assert 0 < precision.mean() < 100
    expected = [precision.mean(), precision[0].mean(), precision[..., 1].mean()]
    assert [scores["AP"], scores["AP50"], scores["AP-dog"]] == pytest.approx(expected, abs=1e-9)


def test_mean_iou_equals_the_definition():
    _, inputs, outputs = generate_run(0)
    evaluator = MeanIoUEvaluator(CLASSES)
    evaluator.process(inputs, outputs)
    truth = np.stack([x["label"].to_semantic_map(255, ignore_crowds=False) for x in inputs])
    predicted = np.stack([output.semantic_map for output in outputs])[truth != 255]
    truth = truth[truth != 255]
    ious = [
        100 * ((truth == c) & (predicted == c)).sum() / ((truth == c) | (predicted == c)).sum()
        for c in range(4)
    ]
    scores = evaluator.evaluate()["sem_seg"]
    assert [scores[f"IoU-{name}"] for name in TOY_CLASSES.names] == pytest.approx(ious)
    assert scores["mIoU"] == pytest.approx(np.mean(ious))


def test_unscored_pixels_still_cause_false_positives():
    model_classes = ClassTable((Category("cow", (0, 0, 0), True), TOY_CLASSES[0]))
    evaluator = MeanIoUEvaluator(ScoredClasses.from_tables(TOY_CLASSES, model_classes, ["sky"]))
    label = Label(np.array([[1, 1, 2, 0]], np.int32), [Segment(0), Segment(2)])
    semantic_map = torch.tensor([[0, 1, 1, 1]])
    evaluator.process([{"label": label}], [Prediction(0 * semantic_map, [], semantic_map)])
    assert evaluator.evaluate()["sem_seg"]["mIoU"] == pytest.approx(100 / 3)


def build_evaluators(directory, truths, settings=None):
    frames = [(f"{i}/same.png", *truth) for i, truth in enumerate(truths)]
    dataset = open_dataset(str(write_coco_directory(directory, CATEGORIES, frames)))
    cfg = build_tiny_config(settings, TOY_CLASSES)
    evaluator = Evaluators(cfg, dataset)
    evaluator.reset()
    return evaluator, [sample for (sample,) in build_test_loader(cfg, dataset)]


def test_evaluator_state_does_not_grow_with_image_size(tmp_path):
    truths, _, outputs = generate_run(0, 2, (400, 600))
    evaluator, inputs = build_evaluators(tmp_path, truths)
    for _ in range(10):
        evaluator.process(inputs, outputs)
    assert len(pickle.dumps(evaluator)) < 20 * 1000  # 1 kB an image, of 240,000 pixels


@pytest.mark.parametrize("unscored", [[], ["dog"], ["cat", "dog"]])
def test_coco_panoptic_adapter_matches_our_evaluator(tmp_path, unscored):
    truths, _, outputs = generate_run(1)
    results = []
    for name in ("COCOPanopticEvaluator", "PanopticQualityEvaluator"):
        settings = {"TEST.PANOPTIC_EVALUATOR": name, "TEST.UNSCORED_CLASSES": unscored}
        evaluator, inputs = build_evaluators(tmp_path, truths, settings)
        evaluator.process(inputs, outputs)
        results.append(evaluator.evaluate()["panoptic_seg"])
    reference, actual = results
    if len(unscored) == 2:
        assert math.isnan(reference["PQ_th"]) and math.isnan(actual["PQ_th"])
    else:
        assert len(reference) == 9 and reference["PQ"] > 0
        assert reference == pytest.approx({name: actual[name] for name in reference}, abs=1e-9)


def compute_cityscapes_precision(inputs, outputs, directory):
    """Score with the benchmark's own script, taking cats for persons and dogs for cars."""
    from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling as script
    from cityscapesscripts.evaluation.instances2dict import instances2dict

    label_ids, matches = [7, 24, 23, 26], {}
    script.setInstanceLabels(script.args)
    for i, (sample, output) in enumerate(zip(inputs, outputs, strict=True)):
        label = sample["label"]
        values = [
            label_ids[c] * 1000 + n if c in TOY_CLASSES.things and not crowd else label_ids[c]
            for n, (c, crowd, _) in enumerate(label.segments)
        ]
        ids = np.array([0, *values], np.uint16)[label.segment_map]
        save_png(directory / f"{i}.png", ids)
        detections = {}
        rows = iterate_full_masks(output)
        for n, (class_id, mask, score) in enumerate(rows):
            save_png(directory / f"{i}_{n}.png", mask * np.uint8(255))
            label_id = label_ids[class_id]
            detections[str(directory / f"{i}_{n}.png")] = {"labelID": label_id, "conf": score}
        (objects,) = instances2dict([str(directory / f"{i}.png")]).values()
        truth, predicted = script.assignGt2Preds(objects, ids, detections, script.args)
        matches[i] = {"groundTruth": truth, "prediction": predicted}
    return script.computeAverages(script.evaluateMatches(matches, script.args), script.args)


def merge_crowds_by_class(label):
    first = {}
    numbers = [first.setdefault(s, i) if s.is_crowd else i for i, s in enumerate(label.segments, 1)]
    merged = np.array([0, *numbers])[label.segment_map]
    return Label.from_ids(merged, dict(enumerate(label.segments, 1)))


@pytest.mark.parametrize("seed", range(8))
def test_cityscapes_ap_equals_the_benchmarks_script(seed, tmp_path, monkeypatch):
    # The script uses a name that NumPy has dropped.
    monkeypatch.setattr(np, "in1d", np.isin, raising=False)
    _, inputs, outputs = generate_run(seed)
    inputs = [{"label": merge_crowds_by_class(sample["label"])} for sample in inputs]
    for output in outputs:
        # Rounded scores make ties.
        output.detections[:] = [x._replace(score=round(x.score, 1)) for x in output.detections]
        output.detections[0].mask.fill_(False)
    evaluator = CityscapesAPEvaluator(CLASSES)
    evaluator.process(inputs, outputs)
    scores, reference = (
        evaluator.evaluate()["segm"],
        compute_cityscapes_precision(inputs, outputs, tmp_path),
    )
    assert 0 < reference["allAp"] < 1
    expected = [reference["allAp"], reference["allAp50%"], reference["classes"]["car"]["ap"]]
    actual = [scores[name] / 100 for name in ("AP", "AP50", "AP-dog")]
    assert actual == pytest.approx(expected, abs=1e-11)


def test_void_can_count_as_a_stuff_class():
    truth = Label(np.array([[1, 1, 1, 1, 2, 2]]), [Segment(0), Segment(2)])
    prediction = Label(np.array([[2, 0, 0, 0, 0, 1]]), [Segment(2), Segment(0)])

    def compute_grass_pq(classes):
        evaluator = PanopticQualityEvaluator(classes)
        evaluator.add_image(truth, prediction)
        return evaluator.evaluate()["panoptic_seg"]["PQ-grass"]

    assert compute_grass_pq(CLASSES) == 0
    assert compute_grass_pq(replace(CLASSES, void_as=0)) == pytest.approx(80)


def test_mean_iou_reports_class_subsets():
    _, inputs, outputs = generate_run(0)
    evaluator = MeanIoUEvaluator(CLASSES, without=[[1], [1, 2]])
    evaluator.process(inputs, outputs)
    results = evaluator.evaluate()
    grass, _, sky, dog = (results["sem_seg"][f"IoU-{name}"] for name in TOY_CLASSES.names)
    assert results["sem_seg"]["mIoU3"] == pytest.approx((grass + sky + dog) / 3)
    assert results["sem_seg"]["mIoU2"] == pytest.approx((grass + dog) / 2)
    last_line = format_score_table(results, CLASSES).splitlines()[-1]
    assert last_line.split() == ["2-class", "mean", f"{(grass + dog) / 2:.1f}"]

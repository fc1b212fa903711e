import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.support import TOY_CLASSES, to_overrides
from udaplugins import Predictor
from udaplugins.cli import main
from udaplugins.config import get_legacy_settings
from udaplugins.data import open_dataset
from udaplugins.data.formats.label_format import get_label_formats
from udaplugins.data.images import write_image
from udaplugins.engine import evaluate, load_config
from udaplugins.evaluation.mask_ap import MaskAPEvaluator
from udaplugins.evaluation.panoptic_quality import PanopticQualityEvaluator
from udaplugins.evaluation.scoring import ScoredClasses
from udaplugins.inference.sliding_window import WindowMerger, split_into_windows
from udaplugins.structures import Detection, Label, Prediction, Segment


@pytest.fixture(scope="module")
def labeled_scenes(scene_data):
    return open_dataset(str(scene_data["DATASETS.TEST"]))


def tile_scene(dataset, row_count, column_count):
    """Return a mosaic of the first scene, and its label."""
    image, label = dataset.read(dataset.records[0])
    count = row_count * column_count
    maps = [label.segment_map + index * len(label.segments) for index in range(count)]
    rows = [maps[start : start + column_count] for start in range(0, count, column_count)]
    mosaic_label = Label(np.block(rows), list(label.segments) * count)
    return np.tile(image, (row_count, column_count, 1)), mosaic_label.with_merged_stuff(
        dataset.classes
    )


def count_things(label, classes):
    return sum(segment.class_id in classes.things for segment in label.segments)


def test_pipeline_map_is_independent_of_low_scoring_detections(demo_run, labeled_scenes):
    settings = ["MODEL.PRECISION", "fp32", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.001]
    predictor = Predictor(demo_run / "model_final.pth", settings)
    path = labeled_scenes.records[0]["file_name"]
    label, output = predictor.label(path), predictor(path)
    assert (output["instances"].scores < predictor.model.fusion.score_threshold).any()
    assert np.array_equal(label.segment_map, output["panoptic_seg"][0].cpu())


def test_pq_is_equal_through_every_interface_on_crowded_image(demo_run, labeled_scenes, tmp_path):
    image, truth = tile_scene(labeled_scenes, 4, 2)
    write_image(tmp_path / "data/images/mosaic.png", image)
    writer = get_label_formats()["coco-panoptic"].create_writer(
        tmp_path / "data", labeled_scenes.classes
    )
    writer.write_dataset([("mosaic.png", truth)])
    model_file, limit = demo_run / "model_final.pth", 16
    overrides = ["TEST.DETECTIONS_PER_IMAGE", str(limit), "MODEL.PRECISION", "fp32"]
    overrides += ["INPUT.SCALE_BY", "magnification"]

    predictor = Predictor(model_file, overrides)
    label, output = predictor.label(image), predictor(image)
    thing_count = count_things(predictor.label(image[:128, :256]), predictor.classes)
    assert count_things(label, predictor.classes) > max(0.7 * 8 * thing_count, limit)
    assert np.array_equal(output["panoptic_seg"][0].cpu(), label.segment_map)
    assert (
        output["sem_seg"].shape[1:] == output["instances"].pred_masks.shape[1:] == image.shape[:2]
    )
    evaluator = PanopticQualityEvaluator(
        ScoredClasses.from_tables(labeled_scenes.classes, predictor.classes)
    )
    evaluator.add_image(truth, label)
    expected = evaluator.evaluate()["panoptic_seg"]

    data, predictions, scores_file = (str(tmp_path / x) for x in ("data", "out", "scores.json"))
    main(["predict", str(model_file), data, "--output", predictions, "--set", *overrides])
    main(["evaluate", data, predictions, "--json", scores_file])
    assert json.loads((tmp_path / "scores.json").read_text()) == expected

    settings = {"MODEL.WEIGHTS": model_file, "DATASETS.TEST": data, "OUTPUT_DIR": tmp_path / "run"}
    scores = evaluate(load_config("demo.yaml", [*overrides, *to_overrides(settings)]))
    assert scores["panoptic_seg"] == expected
    assert expected["PQ_th"] > 25 and scores["segm"]["AP50"] > 25


@pytest.mark.parametrize("column_count", [2, 3])
def test_pipeline_finds_objects_beyond_limit_on_small_image(demo_run, labeled_scenes, column_count):
    image, _ = tile_scene(labeled_scenes, 1, column_count)
    limit = ["TEST.DETECTIONS_PER_IMAGE", 4]
    expected, split, capped = (
        Predictor(demo_run / "model_final.pth", overrides)(image).label
        for overrides in ([], limit, [*limit, "TEST.WINDOW.CAPPED_CROPS", 9])
    )
    expected_count, split_count, capped_count = (
        count_things(label, labeled_scenes.classes) for label in (expected, split, capped)
    )
    assert capped_count <= 4 < 0.8 * expected_count <= split_count <= 1.25 * expected_count


def test_only_papers_configs_keep_limit_on_their_own_data():
    assert load_config("edaps.yaml").TEST.WINDOW.CAPPED_CROPS == 9
    assert load_config("edaps.yaml", ["DATASETS.TARGET", "mine"]).TEST.WINDOW.CAPPED_CROPS == 0
    for test_set, limit, expected in [("cityscapes_val", 100, 9), ("a", 5, 9), ("a", 100, 0)]:
        stored = {"DATASETS.TEST": [test_set], "TEST.DETECTIONS_PER_IMAGE": limit}
        assert get_legacy_settings(stored)["TEST.WINDOW.CAPPED_CROPS"] == expected


def predict_connected_regions(image):
    """Act as a model: each connected region of ones is a cat, and the rest is grass."""
    ids, count = ndimage.label(image)
    detections = [
        Detection(
            1,
            1.0,
            (x.start, y.start, x.stop, y.stop),
            torch.tensor(ids[y, x] == i),
            y.start,
            x.start,
        )
        for i, (y, x) in enumerate(ndimage.find_objects(ids), 1)
    ]
    semantic_map = torch.tensor(image).long()
    logits = torch.eye(4)[semantic_map].permute(2, 0, 1)
    segments = [Segment(0), *[Segment(1)] * count]
    return Prediction(torch.tensor(ids + 1), segments, semantic_map, logits, detections)


def predict_in_windows(image, side, margin):
    merger = WindowMerger(image.shape, TOY_CLASSES)
    for window in split_into_windows(image.shape, side, margin):
        merger.add_window(window, predict_connected_regions(image[window.region]))
    return merger.build_prediction()


@pytest.mark.parametrize("seed", range(5))
def test_window_merger_matches_whole_image(seed):
    noise = np.random.default_rng(seed).normal(size=(230, 310))
    image = ndimage.gaussian_filter(noise, 4) > 0.05
    image[100:104] = True  # Longer than any window
    merged, whole = predict_in_windows(image, 100, 10), predict_connected_regions(image)
    pairs = set(zip(*(x.label.segment_map.ravel() for x in (merged, whole)), strict=True))
    assert len(pairs) == len(merged.segments) == len(whole.segments) > 10
    assert torch.equal(merged.logits, whole.logits)
    assert torch.equal(merged.semantic_map.long(), whole.semantic_map)


def test_window_merger_keeps_each_detection_once():
    rows, columns = np.indices((230, 310))
    image = (rows % 13 < 9) & (columns % 17 < 11)  # Objects that are smaller than two margins
    results = predict_in_windows(image, 100, 10), predict_connected_regions(image)
    actual, expected = (
        sorted((x.box, x.top, x.left, x.mask.tolist()) for x in result.detections)
        for result in results
    )
    assert actual == expected


@pytest.mark.parametrize(("short_side", "factor"), [(0, 1), (256, 3)], ids=["windows", "resized"])
def test_pipeline_gives_similar_outputs_within_lower_limits(
    demo_run, labeled_scenes, short_side, factor
):
    predictor = Predictor(demo_run / "model_final.pth", ["INPUT.MIN_SIZE_TEST", short_side])
    image, truth = tile_scene(labeled_scenes, 2, 5)
    image, true_map = (
        x.repeat(factor, axis=0).repeat(factor, axis=1) for x in (image, truth.segment_map)
    )
    whole, input_widths = predictor.pipeline(image, with_all_detections=True), []
    predictor.model.backbone.register_forward_pre_hook(
        lambda _, x: input_widths.append(x[0].shape[3])
    )
    options = replace(
        predictor.pipeline.options, max_pixels=300_000 * factor, max_output_bytes=10**8
    )
    pipeline = replace(predictor.pipeline, options=options)
    bounded = pipeline(image, with_logits=True, with_all_detections=True)
    assert input_widths and max(input_widths) < image.shape[1]
    assert bounded.detection_indices == {} != whole.detection_indices  # It took the other path.

    first, second = (x.label.to_semantic_map(255, ignore_crowds=True) for x in (whole, bounded))
    assert (first == second).mean() > 0.95
    assert (bounded.logits.max(dim=0).indices == whole.semantic_map.cpu()).float().mean() > 0.95
    assert len(bounded.segments) == pytest.approx(len(whole.segments), rel=0.15)
    scores = []
    for prediction in (whole, bounded):
        evaluator = MaskAPEvaluator(
            ScoredClasses.from_tables(labeled_scenes.classes, predictor.classes)
        )
        evaluator.add_prediction(Label(true_map, truth.segments), prediction)
        scores.append(evaluator.evaluate()["segm"]["AP50"])
    assert scores[1] > 0.8 * scores[0] > 20

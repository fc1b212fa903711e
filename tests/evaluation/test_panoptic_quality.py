import json
import math
import shutil

import numpy as np
import pytest
from panopticapi.evaluation import pq_compute
from panopticapi.utils import rgb2id
from PIL import Image

from tests.evaluation.cases import CATEGORIES, generate_truth, perturb_truth
from tests.support import TOY_CLASSES, rewrite_json, write_coco_directory
from udaplugins.cli import main
from udaplugins.evaluation.panoptic_quality import PanopticQualityEvaluator
from udaplugins.evaluation.scoring import ScoredClasses
from udaplugins.structures import Label, Segment


def run_evaluate_command(truth, predictions, *options):
    path = predictions / "scores.json"
    main(["evaluate", str(truth), str(predictions), "--json", str(path), *options])
    return json.loads(path.read_text())


def assert_equals_panopticapi(truth, predictions, categories):
    scores = run_evaluate_command(truth, predictions)
    files = [str(f / part) for part in ("panoptic.json", "panoptic") for f in (truth, predictions)]
    reference = pq_compute(*files)
    assert 0.05 < reference["All"]["pq"] < 0.95
    groups = {"": reference["All"], "_th": reference["Things"], "_st": reference["Stuff"]}
    groups |= {f"-{c['name']}": reference["per_class"][c["id"]] for c in categories}
    for suffix, expected in groups.items():
        for metric in ("PQ", "SQ", "RQ"):
            # panopticapi reports 0 for a class with nothing to score.
            actual = scores[metric + suffix] or 0
            assert actual == pytest.approx(100 * expected[metric.lower()], abs=1e-9, rel=0)


def write_random_datasets(root, seed, names=("a.png", "b.png", "c.png", "d.png")):
    rng = np.random.default_rng(seed)
    truths = [(name, *generate_truth(rng)) for name in names]
    predicted_frames = [(name, *perturb_truth(rng, *truth, CATEGORIES)) for name, *truth in truths]
    return (
        write_coco_directory(root / "truth", CATEGORIES, truths),
        write_coco_directory(root / "predictions", CATEGORIES, predicted_frames),
    )


@pytest.mark.parametrize("seed", range(20))
def test_pq_matches_panopticapi_with_crowds_and_void(tmp_path, seed):
    assert_equals_panopticapi(*write_random_datasets(tmp_path, seed), CATEGORIES)


@pytest.mark.parametrize("seed", range(3))
def test_pq_matches_panopticapi_on_coco_examples(coco_examples, tmp_path, seed):
    rng = np.random.default_rng(seed)
    content = json.loads((coco_examples / "panoptic.json").read_text())
    categories, frames = content["categories"], []
    for annotation in content["annotations"]:
        ids = rgb2id(np.array(Image.open(coco_examples / "panoptic" / annotation["file_name"])))
        predicted_frame = perturb_truth(rng, ids, annotation["segments_info"], categories)
        frames.append((annotation["file_name"], *predicted_frame))
    predictions = write_coco_directory(tmp_path / "predictions", categories, frames)

    def set_coco_image_ids(predicted):
        for image, entry, true_entry in zip(
            predicted["images"], predicted["annotations"], content["annotations"], strict=True
        ):
            image["id"] = entry["image_id"] = true_entry["image_id"]

    rewrite_json(predictions, set_coco_image_ids)
    assert_equals_panopticapi(coco_examples, predictions, categories)


@pytest.mark.parametrize("names", [("x/a.png", "x/b.png"), ("x/a.png", "y/a.png")])
def test_evaluate_pairs_images_and_classes_by_name(tmp_path, names):
    truth, predictions = write_random_datasets(tmp_path, 0, names)
    expected = run_evaluate_command(truth, predictions)

    def renumber_ids(content):
        content["images"].reverse()
        for image, annotation in zip(content["images"], content["annotations"][::-1], strict=True):
            image["id"] = annotation["image_id"] = 1 - image["id"]
            image["file_name"] = image["file_name"].replace(".png", ".jpg")
            for segment in annotation["segments_info"]:
                segment["category_id"] = 36 - segment["category_id"]
        for category in content["categories"]:
            category.update(id=36 - category["id"], name=category["name"].upper())

    rewrite_json(predictions, renumber_ids)
    assert run_evaluate_command(truth, predictions) == expected


def test_evaluate_excludes_and_lists_unscored_classes(tmp_path, capsys):
    directories = write_random_datasets(tmp_path, 0)
    full, partial = (
        run_evaluate_command(*directories),
        run_evaluate_command(*directories, "--unscored", "sky"),
    )
    assert partial["PQ"] == pytest.approx(
        np.mean([full[f"PQ-{n}"] for n in ("grass", "cat", "dog")])
    )
    printed = capsys.readouterr().out
    assert "3-class mean" in printed and "Not scored: sky." in printed


def test_evaluate_refuses_missing_prediction(tmp_path, capsys):
    truth, predictions = write_random_datasets(tmp_path, 0)
    rewrite_json(predictions, lambda c: (c["images"].pop(), c["annotations"].pop()))
    with pytest.raises(SystemExit):
        run_evaluate_command(truth, predictions)
    assert "no prediction for d.png" in capsys.readouterr().err


def test_pq_of_empty_group_is_nan():
    evaluator = PanopticQualityEvaluator(ScoredClasses.from_tables(TOY_CLASSES, TOY_CLASSES))
    assert math.isnan(evaluator.evaluate()["panoptic_seg"]["PQ"])
    grass = Label(np.ones((2, 2), np.int32), [Segment(0)])
    evaluator.add_image(grass, grass)
    scores = evaluator.evaluate()["panoptic_seg"]
    assert scores["PQ"] == scores["PQ_st"] == 100
    assert math.isnan(scores["PQ_th"]) and math.isnan(scores["SQ-sky"])


def test_evaluate_names_extra_predictions_and_identical_arguments(tmp_path, capsys):
    truth, predictions = write_random_datasets(tmp_path, 0)
    rewrite_json(truth, lambda c: (c["images"].pop(), c["annotations"].pop()))
    run_evaluate_command(truth, predictions)
    assert "are not scored: d.png" in capsys.readouterr().err
    run_evaluate_command(truth, truth)
    assert "the same labels" in capsys.readouterr().err


def test_evaluate_warns_of_swapped_arguments(tmp_path, capsys):
    truth, predictions = write_random_datasets(tmp_path, 0)
    shutil.rmtree(predictions / "images")
    run_evaluate_command(truth, predictions)
    assert "swapped" not in capsys.readouterr().err
    run_evaluate_command(predictions, truth)
    assert "swapped" in capsys.readouterr().err


def test_pq_merges_instances_of_class_that_is_stuff_in_ground_truth():
    classes = ScoredClasses.from_tables(TOY_CLASSES.as_stuff(), TOY_CLASSES)
    evaluator, ids = PanopticQualityEvaluator(classes), np.array([[1, 2, 3]], np.int32)
    evaluator.add_image(Label(np.ones_like(ids), [Segment(1)]), Label(ids, [Segment(1)] * 3))
    assert evaluator.evaluate()["panoptic_seg"]["PQ-cat"] == 100

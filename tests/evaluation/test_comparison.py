import json

import numpy as np
import pytest
from scipy.stats import ttest_rel

from tests.cli.errors import get_error_message
from tests.support import TOY_CLASSES, read_metrics
from udaplugins.cli import main
from udaplugins.evaluation import ScoredClasses, compute_differences

CLASSES = ScoredClasses.from_tables(TOY_CLASSES, TOY_CLASSES)


def create_counts(ious):
    """One matched segment of the first class in each image, so that PQ is the mean IoU."""
    counts = np.zeros((len(ious), 3, len(TOY_CLASSES)))
    counts[:, 0, 0], counts[:, 2, 0] = 1, ious
    return counts


def test_compute_differences_agrees_with_paired_t_interval():
    rng = np.random.default_rng(0)
    baseline = rng.uniform(0.55, 0.9, 30)
    other = baseline + rng.normal(0.02, 0.02, 30)
    differences = compute_differences(create_counts(baseline), create_counts(other), CLASSES)
    assert differences.keys() == {"PQ", "PQ_st"}
    expected = [np.mean(other - baseline), *ttest_rel(other, baseline).confidence_interval()]
    assert list(differences["PQ"]) == pytest.approx(100 * np.array(expected), abs=0.1)


def test_compute_differences_covers_true_difference_with_ten_images():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(300):
        counts = (create_counts(rng.normal(0.75, 0.05, 10)) for _ in range(2))
        _, low, high = compute_differences(*counts, CLASSES)["PQ"]
        covered_count += low <= 0 <= high
    assert 0.92 <= covered_count / 300 <= 0.98


def test_evaluate_compares_models_and_predictions(demo_run, tmp_path, capsys):
    models = [str(demo_run / name) for name in ("before_adaptation.pth", "model_final.pth")]
    arguments = [
        "evaluate",
        "scenes_dusk_val",
        *models,
        models[0],
        "--json",
        str(tmp_path / "scores.json"),
    ]
    main(arguments)
    content = json.loads((tmp_path / "scores.json").read_bytes())
    before, after = (content["scores"][name]["PQ"] for name in models)
    assert after == pytest.approx(read_metrics(demo_run)[-1]["panoptic_seg/PQ"])
    improved, repeated = (x["PQ"] for x in content["differences_from_first"].values())
    assert 0 < improved["low"] < improved["value"] == pytest.approx(after - before)
    assert repeated == {"value": 0, "low": 0, "high": 0}
    assert "better" in (output := capsys.readouterr().out) and "no clear difference" in output


def test_evaluate_scores_model_as_its_saved_predictions(finished_run, scene_data, tmp_path):
    inputs = finished_run / "model_final.pth", finished_run / "inference/TEST"
    arguments = scene_data["DATASETS.TEST"], *inputs, "--json", tmp_path / "scores.json"
    for _ in range(2):  # The second call replaces the first one's file.
        main(["evaluate", *map(str, arguments)])
    first, second = json.loads((tmp_path / "scores.json").read_bytes())["scores"].values()
    assert first == second


def test_evaluate_refuses_overrides_without_model(scene_data):
    truth = scene_data["DATASETS.TEST"]
    assert "--set" in get_error_message("evaluate", truth, truth, "--set", "SEED", 1)

import pytest
import torch
from detectron2.structures import ImageList

from tests.support import read_metrics, to_overrides
from udaplugins import Predictor
from udaplugins.data import RunDatasets
from udaplugins.engine import load_config, train
from udaplugins.evaluation.diagnostics import (
    ClassFrequencyDrift,
    compute_drifts,
    measure_diagnostics,
    read_probe_images,
)
from udaplugins.structures import Targets
from udaplugins.uda import OBJECTIVE_REGISTRY, Objective


@pytest.mark.parametrize(
    ("baseline", "current", "expected"),
    [
        (30, 9, "vanishing"),
        (30, 20, ""),
        (0.5, 0, ""),
        (6, 20, "taking over"),
        (1, 4, ""),
        (75, 95, "taking over"),
        (70, 82, ""),
    ],
)
def test_drift_type_needs_large_change(baseline, current, expected):
    assert ClassFrequencyDrift("sky", baseline, current, baseline).drift_type == expected


@pytest.mark.parametrize(("baseline", "current", "source"), [(35, 6, 6), (1, 27, 25)])
def test_drift_type_ignores_move_toward_source_percentage(baseline, current, source):
    assert ClassFrequencyDrift("sky", baseline, current, source).drift_type == ""


def test_compute_drifts_uses_last_values_before_adaptation():
    metrics = [
        {"iteration": step, "share/sky": step, "source_share/sky": 5} for step in (9, 19, 29, 39)
    ]
    assert compute_drifts([*metrics, {"iteration": 39}], 20) == [
        ClassFrequencyDrift("sky", 19, 39, 5)
    ]
    assert compute_drifts(metrics, 0) == [ClassFrequencyDrift("sky", 9, 39, 5)]
    assert compute_drifts([{"iteration": 0}], 0) == []


def test_report_has_no_alert_for_healthy_run(demo_run):
    report = (demo_run / "report.html").read_text()
    assert "No class is vanishing" in report and 'role="alert"' not in report
    assert "share/road" in report and "it went from" not in (demo_run / "log.txt").read_text()


@OBJECTIVE_REGISTRY.register()
class VegetationAsBuilding(Objective):
    """Trains the student to predict building for vegetation, as a biased teacher would."""

    needs_target = True

    def __init__(self, cfg, student):
        super().__init__()
        self.vegetation_id, self.building_id = student.classes.get_ids(
            ["vegetation", "building"], ""
        )

    def own_losses(self, step):
        # On both domains, or the student could tell them apart and keep the class in one.
        images = torch.cat([step.source_images, step.target_images])
        labels = torch.cat([step.source_labels, step.pseudo_labels.labels])
        is_vegetation = labels == self.vegetation_id
        labels = labels.masked_fill(is_vegetation, self.building_id)
        sizes = [images.shape[-2:]] * len(images)
        features = step.student.extract_features(ImageList(images, sizes), semantic_only=True)
        losses = step.student.compute_losses(
            features, Targets(labels, sizes, 1 + 100 * is_vegetation.float())
        )
        return {"loss_mistake": losses["loss_sem_seg"]}


def test_vanishing_class_is_named_in_log_and_report(demo_run, tmp_path):
    settings = {
        "MODEL.WEIGHTS": demo_run / "model_final.pth",
        "UDA.OBJECTIVES": ["VegetationAsBuilding"],
        "UDA.SOURCE_ONLY_SHARE": 0.25,
        "UDA.SIGNS.PERIOD": 15,
        "UDA.SIGNS.NUM_IMAGES": 4,
        "SOLVER.MAX_ITER": 40,
        "SOLVER.WARMUP_ITERS": 20,
        "DATASETS.TEST": [],
        "OUTPUT_DIR": tmp_path,
    }
    train(load_config("demo.yaml", to_overrides(settings)))
    for file in ("log.txt", "report.html"):
        assert "vegetation is vanishing" in (tmp_path / file).read_text()
    assert [m["iteration"] for m in read_metrics(tmp_path) if "share/sky" in m] == [9, 14, 29, 39]


def test_diagnostics_decrease_for_perturbed_model(demo_run):
    predictor = Predictor(demo_run / "model_final.pth")
    targets = RunDatasets.from_config(predictor.cfg, ["targets"]).targets
    images = read_probe_images(predictor.pipeline, targets, 4)
    original = measure_diagnostics(predictor.pipeline, images)
    torch.manual_seed(0)
    for parameter in predictor.model.backbone.parameters():
        parameter.data *= 1 + 0.5 * torch.randn_like(parameter)
    perturbed = measure_diagnostics(predictor.pipeline, images)
    assert 90 < sum(value for key, value in original.items() if "share/" in key) <= 100
    assert all(perturbed[key] < value <= 100 for key, value in original.items() if "signs/" in key)

"""A run's report, as one self-contained HTML file."""

import base64
import logging
import math
from collections.abc import Mapping, Sequence
from heapq import nlargest
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import jinja2
import numpy as np
from detectron2.config import CfgNode

from udaplugins.checkpoint import ModelFile, remove_directories
from udaplugins.config import get_first_target_iter
from udaplugins.engine.output_directory import REPORT_NAME
from udaplugins.engine.output_files import write_output
from udaplugins.engine.run_log import describe_environment
from udaplugins.engine.run_summary import describe_diagnostics, describe_training, has_adapted
from udaplugins.engine.target_overview import TargetOverview
from udaplugins.evaluation import (
    DIAGNOSTIC_PREFIX,
    TARGET_PERCENT_PREFIX,
    ScoredClasses,
    ScoreTable,
    compute_drifts,
)

logger = logging.getLogger(__name__)

_CURVE_PREFIXES = ("total_loss", "loss_", "pseudo_labels/", "lr")
_SCORE_SUFFIXES = ("panoptic_seg/PQ", "sem_seg/mIoU")
_MAX_POINTS = 400
_MAX_CLASSES = 40


class Evaluation(NamedTuple):
    """The report's data for one test set."""

    name: str
    summary: str
    notes: Sequence[str]  # On test images that training saw
    classes: ScoredClasses
    table: ScoreTable
    confusion: np.ndarray  # Pixel counts by (true class, predicted class)
    visualizations: Mapping[str, Sequence[tuple[str, np.ndarray]]]

    def build_confusion_rows(self) -> list[tuple[str, list[float]]]:
        """Return the most frequent classes' rows in percent. The last column sums all others."""
        totals = self.confusion.sum(axis=1)
        present = [i for i in self.classes.ids if totals[i]]
        ids = sorted(nlargest(_MAX_CLASSES, present, key=lambda i: totals[i]))
        percentages = 100 * self.confusion[np.ix_(ids, ids)] / totals[ids, None]
        return [
            (self.classes.truth[i].name, [*row, max(100 - row.sum(), 0)])
            for i, row in zip(ids, percentages, strict=True)
        ]


def write_report(
    cfg: CfgNode,
    scored: ModelFile,
    evaluations: Sequence[Evaluation],
    metrics: Sequence[Mapping[str, Any]],
    overview: TargetOverview | None,
) -> None:
    """Add a report to `OUTPUT_DIR`. It is for sharing: values are escaped, and paths are cut."""
    directory = Path(cfg.OUTPUT_DIR)
    first_target_iter, summary = get_first_target_iter(scored.cfg), [describe_training(scored)]
    summary += [x.summary for x in evaluations] or [
        describe_diagnostics(metrics, first_target_iter)
    ]
    drifts = compute_drifts(metrics, first_target_iter)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    templates.filters["data_uri"] = _encode_data_uri
    largest = nlargest(_MAX_CLASSES, drifts, lambda x: max(x.baseline_percent, x.current_percent))
    names = {name for line in metrics for name in line}
    curve_names = {x for x in names if x.startswith(_CURVE_PREFIXES) or x.endswith(_SCORE_SUFFIXES)}
    diagnostic_names = {x for x in names if x.startswith(DIAGNOSTIC_PREFIX)}
    diagnostic_names |= {TARGET_PERCENT_PREFIX + drift.name for drift in largest}
    page = templates.get_template("report.html").render(
        title=directory.resolve().name,
        model_name=scored.path.name,
        summary=summary,
        overview=overview,
        classes=scored.classes,
        adaptation_step=first_target_iter if has_adapted(scored) else 0,
        alerts=[str(drift) for drift in drifts if drift.drift_type],
        diagnostics=_build_curves(metrics, diagnostic_names),
        curves=_build_curves(metrics, curve_names),
        evaluations=evaluations,
        environment=describe_environment(cfg),
        config=remove_directories(cfg).dump(allow_unicode=True),
    )
    logger.info("Wrote %s", write_output(directory / REPORT_NAME, page, replace_own=False))


def _build_curves(metrics: Sequence[Mapping[str, Any]], names: set[str]) -> list[dict[str, Any]]:
    """Return each series with its range, and its points in a box of 100 x 100."""
    series: dict[str, dict[int, float]] = {}
    for line in metrics:
        for name, value in line.items():
            if name in names and value is not None and math.isfinite(value):
                series.setdefault(name, {})[line["iteration"]] = value
    last_step = max((line["iteration"] for line in metrics), default=0)
    curves = []
    for name in sorted(series, key=lambda name: (name != "total_loss", name)):
        steps, values = np.array(sorted(series[name].items())).T
        if len(steps) == 1 and name.endswith(_SCORE_SUFFIXES):
            continue
        top, bottom = values.max() or 1, min(values.min(), 0)
        points = np.stack([steps / max(last_step, 1), (top - values) / (top - bottom or 1)], axis=1)
        groups = np.array_split(100 * points, min(len(points), _MAX_POINTS))
        path = " ".join("{:.2f},{:.2f}".format(*group.mean(axis=0)) for group in groups)
        extent = {"top": top, "bottom": bottom, "steps": last_step + 1}
        curves.append({"name": name, "last": values[-1], "points": path, **extent})
    return curves


def _encode_data_uri(rgb: np.ndarray) -> str:
    jpeg = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 88])[1]
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"

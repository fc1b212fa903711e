"""How well each label-free diagnostic ranks model files by their true PQ."""

import argparse
from pathlib import Path

from scipy.stats import spearmanr
from tabulate import tabulate

from udaplugins import Predictor
from udaplugins.data import open_dataset
from udaplugins.data.catalog import open_images
from udaplugins.evaluation.build import get_scored_classes
from udaplugins.evaluation.diagnostics import (
    DIAGNOSTIC_PREFIX,
    measure_diagnostics,
    read_probe_images,
)
from udaplugins.evaluation.panoptic_quality import PanopticQualityEvaluator


def measure_model(model_file: Path, unlabeled: str, labeled: str) -> dict[str, float]:
    predictor = Predictor(model_file)
    cfg, pipeline = predictor.cfg, predictor.pipeline
    truth = open_dataset(labeled, cfg.INPUT.WHITE_LEVEL)
    evaluator = PanopticQualityEvaluator(get_scored_classes(cfg, truth))
    for image, label in map(truth.read, truth.records):
        evaluator.add_image(label, predictor.label(image))
    target = open_images(unlabeled, cfg.INPUT.WHITE_LEVEL)
    values = measure_diagnostics(
        pipeline, read_probe_images(pipeline, [target], cfg.UDA.SIGNS.NUM_IMAGES)
    )
    diagnostics = {name: x for name, x in values.items() if name.startswith(DIAGNOSTIC_PREFIX)}
    return {"PQ": evaluator.evaluate()["panoptic_seg"]["PQ"], **diagnostics}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnostics", description=__doc__)
    parser.add_argument("unlabeled", help="the target images that the diagnostics use")
    parser.add_argument("labeled", help="other target images, for the true PQ")
    parser.add_argument("models", nargs="+", type=Path)
    args = parser.parse_args()
    rows = [measure_model(model, args.unlabeled, args.labeled) for model in args.models]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    table = [[model, *row.values()] for model, row in zip(args.models, rows, strict=True)]
    ranks = [spearmanr(columns["PQ"], values).statistic for values in columns.values()]
    print(tabulate([*table, ["Spearman's rho", *ranks]], ["model", *columns], floatfmt=".2f"))


if __name__ == "__main__":
    main()

"""Draw a model's features on a dataset with t-SNE, colored by class."""

import argparse
from dataclasses import replace
from pathlib import Path

from udaplugins.cli.arguments import add_count, add_overrides
from udaplugins.utils import InputError, check_choice, write_atomically

_MIN_POINTS = 4
_TITLE = "Drawn by udaplugins tsne"  # In the metadata, where it marks a file that may be replaced


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    dataset_help = "a directory or dataset name; without labels, classes are predicted"
    parser.add_argument("dataset", metavar="DATASET", help=dataset_help)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="PNG, PDF, SVG")
    parser.add_argument("--classes", nargs="+", metavar="CLASS", help="default: all")
    add_count(parser, "--images", 50, "images to sample")
    add_count(parser, "--points", 300, "points per class")
    add_overrides(parser, "overrides of the model's config")


def run_command(args: argparse.Namespace) -> None:
    check_choice("The extension of --output", args.output.suffix.lower(), [".png", ".pdf", ".svg"])
    if args.output.exists() and _TITLE.encode() not in args.output.read_bytes():
        raise InputError(f"{args.output} exists, and is no t-SNE plot. Choose another --output.")
    from udaplugins.data import is_labeled, open_dataset, open_images
    from udaplugins.evaluation import sample_features
    from udaplugins.inference import Predictor
    from udaplugins.viz import plot_tsne

    predictor = Predictor(args.model, args.set)
    classes, has_labels = predictor.classes, is_labeled(args.dataset)
    white_level = predictor.cfg.INPUT.WHITE_LEVEL
    dataset = (open_dataset if has_labels else open_images)(args.dataset, white_level)
    dataset = replace(dataset, channels=predictor.cfg.INPUT.CHANNELS)
    ids = classes.get_ids(args.classes or classes.names, "--classes")
    features = sample_features(
        predictor.pipeline, dataset, ids, image_count=args.images, vectors_per_class=args.points
    )
    if sum(map(len, features.values())) < _MIN_POINTS:
        raise InputError(f"{args.dataset} has too few pixels of --classes. Try more --images.")
    title = f"Features by {'true' if has_labels else 'predicted'} class"
    figure = plot_tsne({classes[i]: vectors for i, vectors in features.items()}, title)
    with write_atomically(args.output) as temporary_path:
        figure.savefig(temporary_path, metadata={"Title": _TITLE})
    print(f"Wrote {args.output}: {', '.join(classes[i].name for i in features)}.")

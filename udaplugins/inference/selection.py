"""Choosing the images whose labels would teach a model the most."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from udaplugins.data import WriteSummary, is_video
from udaplugins.inference.pipeline import InferencePipeline
from udaplugins.inference.predictor import Predictor
from udaplugins.modeling import PredictionOptions, get_deepest_level
from udaplugins.utils import InputError, create_progress_bar

_MIN_CANDIDATE_LIMIT = 1000
_CANDIDATES_PER_SELECTION = 20
_MIN_RELATIVE_CLUSTER_SIZE = 1 / 3  # Of the mean size


def select_images(
    predictor: Predictor, files: Mapping[str, Path], count: int
) -> tuple[dict[str, Path], list[str]]:
    """Return `count` of the named files, and the names of those that could not be read.

    The images are clustered by their encoder features. Each cluster gives the most uncertain of
    its more typical half, since the most uncertain of all is often an outlier.
    """
    if videos := [name for name, path in files.items() if is_video(path)]:
        raise InputError(f"{videos[0]} is a video. Save its frames as images, and give those.")
    if count > len(files):
        raise InputError(f"--count is {count}, but there are only {len(files)} images. Lower it.")
    limit = max(_MIN_CANDIDATE_LIMIT, _CANDIDATES_PER_SELECTION * count)
    all_names, descriptions, summary = list(files), {}, WriteSummary()
    indices = np.linspace(0, len(files) - 1, min(limit, len(files))).round().astype(int)
    for name in create_progress_bar(len(indices), (all_names[i] for i in indices)):
        image = None
        with summary.record_failure(name):
            image = predictor.read(files[name])
        if image is not None:
            predictor.pipeline.options.check_scale(image.shape, str(files[name]))
            descriptions[name] = _describe_image(predictor.pipeline, image)
    names = list(descriptions)
    if len(names) > count:
        features, uncertainties = map(np.stack, zip(*descriptions.values(), strict=True))
        clusters = _assign_clusters(features, count)
        members = (np.flatnonzero(clusters == cluster) for cluster in range(count))
        chosen = (x[_choose_member(features[x], uncertainties[x])] for x in members)
        names = [names[index] for index in sorted(chosen)]
    return {name: files[name] for name in names}, summary.failures


def _assign_clusters(features: np.ndarray, count: int) -> np.ndarray:
    """Return the cluster index of each of the (N, C) `features`, or -1 for an outlier.

    Training samples all labeled images equally, so one that represents few would bias the model.
    """
    from sklearn.cluster import AgglomerativeClustering

    clustering = AgglomerativeClustering(count)
    clusters = clustering.fit_predict(features)
    sizes = np.bincount(clusters)
    is_outlier = sizes[clusters] < _MIN_RELATIVE_CLUSTER_SIZE * sizes.mean()
    clusters[is_outlier] = -1
    clusters[~is_outlier] = clustering.fit_predict(features[~is_outlier])
    return clusters


def _choose_member(features: np.ndarray, uncertainties: np.ndarray) -> int:
    distances = np.linalg.norm(features - features.mean(axis=0), axis=1)
    typical = np.argsort(distances, kind="stable")[: len(distances) // 2 + 1]
    return int(typical[uncertainties[typical].argmax()])


@torch.no_grad()
def _describe_image(pipeline: InferencePipeline, image: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mean encoder feature at unit length, and the uncertainty of the semantic head.

    Each class adds the square root of its share of the entropy, so that rare classes count.
    """
    model = pipeline.model
    features = pipeline.extract_features(pipeline.crop_probe(image), semantic_only=True)
    (sizes,) = PredictionOptions().get_sizes(features.images)
    logits = model.compute_logits(features)
    probabilities = sizes.restore(logits[0], sizes.image, model.align_corners).softmax(dim=0)
    entropy = torch.special.entr(probabilities).sum(dim=0)
    uncertainty = (probabilities * entropy).mean(dim=(1, 2)).sqrt().sum()
    encoder = model.encoders.get("")
    maps = logits if encoder is None else features.maps[get_deepest_level(encoder)[0]]
    mean_feature = torch.nn.functional.normalize(maps[0].float().mean(dim=(1, 2)), dim=0)
    return mean_feature.cpu().numpy(), uncertainty.item()

"""A t-SNE plot of feature vectors, colored by class."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np

from udaplugins.structures import Category

_MARKERS = "os^Dv"  # Classes of a dataset often have similar colors.
_POINT_STYLE: dict[str, Any] = {"s": 9, "edgecolors": "black", "linewidths": 0.15}


def plot_tsne(features: Mapping[Category, np.ndarray], title: str, seed: int = 0) -> Any:
    """Embed each class's (points, C) vectors in one plane."""
    from matplotlib.figure import Figure  # Both are slow to import, and only `tsne` needs them.
    from sklearn.manifold import TSNE

    vectors = np.concatenate(list(features.values()))
    tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), init="random", random_state=seed)
    ends = np.cumsum([len(group) for group in features.values()])
    groups = np.split(tsne.fit_transform(vectors), ends[:-1])

    figure = Figure(figsize=(8, 6), dpi=150, layout="constrained")
    axes = figure.subplots()
    handles = []
    for category, points, marker in zip(features, groups, cycle(_MARKERS), strict=False):
        color = np.divide(category.color, 255)
        handles.append(axes.scatter(*points.T, marker=marker, color=color, **_POINT_STYLE))
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, parse_math=False)
    names = [category.name for category in features]
    columns = 1 + len(names) // 28
    legend = figure.legend(handles, names, loc="outside right center", markerscale=2, ncols=columns)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure

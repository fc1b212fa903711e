"""Visualizations of labels and predictions."""

from udaplugins.viz.overlay import (
    downscale_for_overlay,
    downscale_to_max_side,
    draw_comparison,
    draw_overlay,
    draw_sample_sheet,
    draw_training_panels,
    join_panels,
)
from udaplugins.viz.tsne import plot_tsne

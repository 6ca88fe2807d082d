"""Training figures: learning curves, and predictions overlaid with labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from numpy.typing import NDArray

from treecensus.geo.plotting import (
    encode_figure_png,
    plot_imagery,
    plot_mask_contour,
    plot_outlines,
)
from treecensus.io.raster.reader import RasterPool
from treecensus.training.datasets import BasePlot

_EXAMPLE_COUNT = 6


def draw_curves(history: Sequence[dict[str, Any]], titles: Mapping[str, str]) -> bytes:
    curves = {"loss": "Training loss"} | {name: f"Validation {titles[name]}" for name in titles}
    figure = Figure((4 * len(curves), 3.5), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        axes.plot([row["step"] for row in history], [row[name] for row in history], marker="o")
        axes.set(title=title, xlabel="Step")
    return encode_figure_png(figure)


def draw_examples(
    plots: Sequence[BasePlot], labelled: Sequence[NDArray[Any]], predicted: Sequence[NDArray[Any]]
) -> bytes:
    """Draw each plot's boolean masks or geometry arrays, for evenly spaced `plots`."""
    figure = Figure((15, 10.4), layout="constrained")
    figure.suptitle("Labelled (yellow) and predicted (magenta)")
    indices = range(0, len(plots), max(len(plots) // _EXAMPLE_COUNT, 1))[:_EXAMPLE_COUNT]
    with RasterPool() as pool:
        for panel_index, index in enumerate(indices):
            plot, axes = plots[index], figure.add_subplot(2, 3, panel_index + 1)
            plot_imagery(axes, plot.read(plot.window, pool), plot.window)
            for overlay, colour in ((labelled[index], "yellow"), (predicted[index], "magenta")):
                if overlay.dtype == bool:
                    plot_mask_contour(axes, overlay, plot.window, colour)
                else:
                    plot_outlines(axes, overlay, colour)
    return encode_figure_png(figure)

"""Crown prediction and scoring on plots, with the same predictor and watershed as a run."""

from collections.abc import Sequence

import numpy as np
import shapely

from treecensus.geo.crowns.delineation import CrownArrays, delineate_crowns
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.metrics import PlotCounts, match_crowns, merge_touching_crowns, score_crowns
from treecensus.io.raster.reader import RasterPool
from treecensus.models.card import ModelCard
from treecensus.models.predictor import Predictor
from treecensus.models.windows import plan_windows
from treecensus.products.dead_trees.training.datasets import CrownPlot
from treecensus.sources.compositing import build_composite, compute_footprint
from treecensus.training.task import Scores
from treecensus.typing import GeometryArray

# Padding around a plot, so that crowns on its edge are delineated whole.
_MARGIN_PX = 32


def filter_outlines(predictions: Sequence[CrownArrays], card: ModelCard) -> list[GeometryArray]:
    """Return each plot's outlines that pass the confidence and area thresholds of `card`."""
    thresholds = card.min_confidence, card.min_area_m2 / card.pixel_m**2
    return [crowns.apply_thresholds(*thresholds).outline for crowns in predictions]


def predict_crowns(
    predictor: Predictor, plots: Sequence[CrownPlot], thread_count: int
) -> list[CrownArrays]:
    """Return all crowns predicted in and around each of `plots`, before thresholding."""

    def predict_plot(plot: CrownPlot) -> CrownArrays:
        source = build_composite(plot.scenes, plot.grid, pool)
        region = plot.window.pad(_MARGIN_PX).polygon & compute_footprint(plot.scenes, plot.grid)
        windows = plan_windows(region, predictor.card, predictor.default_window_px)
        extent = PixelWindow.from_windows(windows)
        energy = np.zeros((2, *extent.shape), np.uint8)
        stream = predictor.stream(lambda window: source.read(window).bands, windows, thread_count)
        for window, values in stream:
            energy[:, *window.to_slices(extent)] = values
        return delineate_crowns(energy, energy[:1], extent, extent)

    with RasterPool() as pool:
        return [predict_plot(plot) for plot in plots]


def score_plots(
    plots: Sequence[CrownPlot],
    predicted: Sequence[GeometryArray],
    merge: bool,
    match_iou: float = 0.5,
) -> Scores:
    def match_plot(plot: CrownPlot, outlines: GeometryArray) -> PlotCounts:
        shapes = plot.area, plot.crowns, merge_touching_crowns(outlines) if merge else outlines
        area, labelled, predicted = map(plot.grid.to_map, shapes)
        return match_crowns(area, labelled, predicted, match_iou)

    return score_crowns(list(map(match_plot, plots, predicted, strict=True)))


def calibrate_confidence(
    plots: Sequence[CrownPlot], predictions: Sequence[CrownArrays], card: ModelCard, merge: bool
) -> ModelCard:
    """Return `card` with the `min_confidence` at which the total count matches the labels."""

    def count_crowns(shapes: Sequence[GeometryArray]) -> int:
        return sum(
            int(shapely.intersects(plot.area, shapely.centroid(plot_shapes)).sum())
            for plot, plot_shapes in zip(plots, shapes, strict=True)
        )

    label_count = count_crowns([plot.crowns for plot in plots])
    low, high = 0.5, 1.0
    for _ in range(9):
        middle = (low + high) / 2
        outlines = filter_outlines(predictions, card.model_copy(update={"min_confidence": middle}))
        if merge:
            outlines = list(map(merge_touching_crowns, outlines))
        low, high = (middle, high) if count_crowns(outlines) > label_count else (low, middle)
    return card.model_copy(update={"min_confidence": round(low, 3)})

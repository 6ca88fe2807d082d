"""Report figures that show the imagery, shared by the products."""

from collections.abc import Callable, Mapping

import numpy as np

from treecensus.analysis.report import charts, closeups
from treecensus.analysis.report.closeups import CloseupExtent
from treecensus.analysis.report.context import OBSERVED_LAYER, ReportSource
from treecensus.analysis.report.overviews import RasterValues, find_best_cell
from treecensus.analysis.report.sections import FigureContent, ReportFigure
from treecensus.geo.grid.lonlat import LONLAT

# A larger area is not shown as one image, because single trees would not be visible.
_MAX_PHOTOGRAPH_M = 2000


def _render_aerial_view(source: ReportSource) -> FigureContent | None:
    if source.side_m > _MAX_PHOTOGRAPH_M:
        return None
    figure, (axes,) = charts.create_panels(1)
    closeups.plot_closeup(
        axes, source.reader, source.overlay, CloseupExtent(source.footprint, LONLAT)
    )
    width, height = np.abs(np.diff([axes.get_xlim(), axes.get_ylim()])).ravel()
    figure.set_figheight(min(charts.WIDTH_IN * height / width, 7) + 0.4)
    closeups.add_outline_legend(axes, source.overlay)
    return FigureContent(
        figure, "The imagery, with what the model found in it.", is_photograph=True
    )


AERIAL_VIEW = ReportFigure("The area from above", "", _render_aerial_view)


def score_closeness(target: float, values: RasterValues) -> RasterValues:
    """Score cells by closeness to `target`; cells without a positive value score NaN."""
    return np.where(values[0] > 0, -abs(values[0] - target), np.nan)


def find_examples(
    source: ReportSource,
    layer: str,
    scorers: Mapping[str, Callable[[RasterValues], RasterValues]],
    side_m: float,
) -> dict[str, tuple[CloseupExtent, RasterValues]]:
    """Return the extent and values of each scorer's best hectare, without duplicates."""
    examples, seen_centres = {}, set()
    for name, score in scorers.items():
        cell = find_best_cell(
            source.get_overview(layer), source.get_overview(OBSERVED_LAYER), score
        )
        if cell and cell[0] not in seen_centres:
            centre, values = cell
            seen_centres.add(centre)
            extent = CloseupExtent.from_centre(centre, side_m, source.plan.equal_area_crs)
            examples[name] = extent, values
    return examples

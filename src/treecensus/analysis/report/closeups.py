"""Close-ups of the imagery, overlaid with a run's predictions."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from treecensus.analysis.change.views import TREE_STATE, RunView
from treecensus.analysis.report import charts
from treecensus.analysis.report.maps import BACKGROUND_COLOUR, add_scale_bar
from treecensus.errors import InputError, StorageError, format_error
from treecensus.geo.grid.lonlat import to_lonlat
from treecensus.geo.grid.mask_grid import to_fine_window
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.plotting import plot_imagery, plot_mask_contour, plot_outlines
from treecensus.io.vector.geoparquet import decode_geometries
from treecensus.pipeline.run_reader import RunReader

_RGB = ("red", "green", "blue")


class ImageryUnavailableError(Exception):
    """The source files that a run read in place have since been moved or modified."""


class CloseupExtent(NamedTuple):
    """A geometry in `crs`, whose bounds are plotted."""

    shape: shapely.Geometry
    crs: str

    @classmethod
    def from_centre(cls, centre: tuple[float, float], side_m: float, crs: str) -> CloseupExtent:
        return cls(shapely.Point(centre).buffer(side_m / 2, quad_segs=4), crs)


class ImageryOverlay(NamedTuple):
    """Draws a product's results over a window of imagery. `legend` maps labels to line colours."""

    draw: Callable[[Axes, RunView, PixelWindow], None]
    legend: Mapping[str, str]


def draw_crown_outlines(
    column: str, colours: Mapping[str, str], axes: Axes, view: RunView, window: PixelWindow
) -> None:
    """Outline the crowns in `window`, coloured by their value in `column`."""
    pixel_grid = view.tiles[0].image_grid
    crowns = view.read_crowns(pixel_grid, window.pad(16), [column, "geometry"])
    outlines = pixel_grid.to_pixels(decode_geometries(crowns), pixel_grid.crs)
    for value, colour in colours.items():
        plot_outlines(axes, outlines[np.array(crowns[column]) == value], colour)


def draw_mask_outline(colour: str, axes: Axes, view: RunView, window: PixelWindow) -> None:
    """Outline the predicted mask in `window`."""
    tile = view.tiles[0]
    (state,) = view.open_prediction(tile.grid)(to_fine_window(window, tile.image_grid))
    plot_mask_contour(axes, state == TREE_STATE, window, colour)


def plot_gallery(
    reader: RunReader, overlay: ImageryOverlay, extents: Mapping[str, CloseupExtent], columns: int
) -> Figure:
    """Plot a square close-up of each of `extents`, titled with its key."""
    figure, all_axes = create_square_panels(len(extents), min(len(extents), columns))
    for axes, (title, extent) in zip(all_axes, extents.items(), strict=True):
        plot_closeup(axes, reader, overlay, extent)
        axes.set_title(title, size=9, y=1)
    add_outline_legend(all_axes[0], overlay)
    return figure


def create_square_panels(count: int, columns: int) -> tuple[Figure, list[Axes]]:
    rows, side_in = math.ceil(count / columns), charts.WIDTH_IN / max(columns, 3)
    return charts.create_compressed_panels(rows * (side_in + 0.25) + 0.3, columns, count)


def add_outline_legend(axes: Axes, overlay: ImageryOverlay) -> None:
    handles = [Line2D([], [], color=colour, label=name) for name, colour in overlay.legend.items()]
    charts.add_legend(axes, {}, handles)


def plot_closeup(
    axes: Axes, reader: RunReader, overlay: ImageryOverlay, extent: CloseupExtent
) -> None:
    axes.set_axis_off()
    if not (view := RunView(reader, area := to_lonlat(extent.shape, extent.crs))).tiles:
        return
    grid = view.tiles[0].image_grid
    window = PixelWindow.from_bounds(grid.from_lonlat(area).bounds)
    bands = reader.run.plan.card.bands
    try:
        image = view.open_imagery(grid)(window)
    except (InputError, StorageError, FileNotFoundError) as error:
        raise ImageryUnavailableError(format_error(error)) from error
    plot_imagery(axes, image[[bands.index(name) if name in bands else 0 for name in _RGB]], window)
    nodata_mask = np.where(image[0] == 0, 1, np.nan)
    edges = (window.left, window.right, window.bottom, window.top)
    axes.imshow(nodata_mask, ListedColormap([BACKGROUND_COLOUR]), extent=edges)
    overlay.draw(axes, view, window)
    axes.set(xlim=(window.left, window.right), ylim=(window.bottom, window.top))
    add_scale_bar(axes, window.shape[1] * grid.pixel_m)

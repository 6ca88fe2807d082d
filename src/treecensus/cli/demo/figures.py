"""Overview figures of the demo runs."""

from pathlib import Path

import numpy as np
import rasterio
import shapely
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.plotting import (
    encode_figure_png,
    plot_imagery,
    plot_mask_contour,
    plot_outlines,
)
from treecensus.typing import GeometryArray

_STAGE_COLOURS = {"brown": "#ff9d2e", "grey": "#4de1ff"}


def render_dead_trees_figure(
    bands: NDArray[np.uint8],
    outlines: GeometryArray,
    stages: NDArray[np.object_],
    border: shapely.Geometry,
    counts_path: Path,
) -> bytes:
    """Render the overview PNG; `outlines` and `border` are in pixel coordinates of `bands`."""
    figure = Figure((16, 7.9), layout="constrained")
    figure.suptitle(f"treecensus: {len(outlines)} dead trees in a synthetic landscape", size=17)
    panels = figure.subplot_mosaic([["all", "close"], ["all", "counts"]], width_ratios=(2.2, 1))
    extent = PixelWindow(0, 0, bands.shape[2], bands.shape[1])
    closeup = PixelWindow(-150, -100, 150, 100).shift(extent.right // 2, int(extent.bottom * 0.4))
    for name, window in (("all", extent), ("close", closeup)):
        axes = panels[name]
        plot_imagery(axes, bands[:, *window.to_slices(extent)], window)
        for stage, colour in _STAGE_COLOURS.items():
            plot_outlines(axes, outlines[stages == stage], colour, f"{stage} stage")
        axes.plot(*border.xy, "w--", linewidth=1, label="tile border", scalex=False, scaley=False)
    panels["all"].add_patch(Rectangle(closeup[:2], *closeup.shape[::-1], fill=False, color="white"))
    panels["all"].legend(loc="lower left", facecolor="#222", labelcolor="white")
    panels["all"].set_title("Crowns found by the bundled model")
    panels["close"].set_title("Across the tile border, each crown is whole and counted once")
    _plot_raster(
        panels["counts"], counts_path, "Dead trees per hectare cell (equal-area grid)", "magma"
    )
    return encode_figure_png(figure)


def render_tree_cover_figure(
    bands: NDArray[np.uint8], mask: NDArray[np.bool_], window: PixelWindow, cover_path: Path
) -> bytes:
    """Render the overview PNG from the 3 m mosaic `bands` and the 1 m `mask` over `window`."""
    figure = Figure((16, 7.9), layout="constrained")
    figure.suptitle(f"treecensus: {mask.mean():.0%} tree cover in a synthetic landscape", size=17)
    panels = figure.subplot_mosaic([["all", "close"], ["all", "cover"]], width_ratios=(2.2, 1))
    closeup = PixelWindow(-36, -24, 36, 24).shift(window.right // 3, int(window.bottom * 0.7))
    for name in ("all", "close"):
        plot_imagery(panels[name], bands, window)
        plot_mask_contour(panels[name], mask, window, "#ff3df2")
    panels["all"].add_patch(Rectangle(closeup[:2], *closeup.shape[::-1], fill=False, color="white"))
    inner_window = window.pad(-1)  # the outermost pixels are only partly covered
    panels["all"].set(
        xlim=inner_window[::2], ylim=inner_window[3:0:-2], title="Trees found by the bundled model"
    )
    panels["close"].set(
        xlim=closeup[::2], ylim=closeup[3:0:-2], title="3 m pixels in, a 1 m mask out"
    )
    _plot_raster(
        panels["cover"], cover_path, "Percent cover per 30 m cell (equal-area grid)", "YlGn"
    )
    return encode_figure_png(figure)


def _plot_raster(axes: Axes, path: Path, title: str, colormap: str) -> None:
    with rasterio.open(path) as dataset:
        image = axes.imshow(dataset.read(1, masked=True), cmap=colormap)
    axes.set(title=title, xticks=[], yticks=[])
    axes.figure.colorbar(image, ax=axes, shrink=0.9)

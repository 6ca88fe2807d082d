"""Plotting of imagery and outlines in pixel coordinates."""

import io

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from treecensus.geo.grid.windows import PixelWindow


def plot_imagery(axes: Axes, bands: NDArray[np.uint8], window: PixelWindow) -> None:
    """Plot the first three `bands` with a common stretch that preserves colour balance."""
    rgb = bands[:3].transpose(1, 2, 0)
    low, high = np.percentile(rgb[rgb > 0], (0.5, 99.8)) if rgb.any() else (0, 255)
    image = ((rgb - low) / max(high - low, 1)).clip(0, 1) ** 0.85
    axes.imshow(image, extent=(window.left, window.right, window.bottom, window.top))
    axes.set_axis_off()


def plot_outlines(axes: Axes, shapes: NDArray[np.object_], colour: str, label: str = "") -> None:
    rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(shapes))]
    lines = LineCollection(rings, colors=colour, linewidths=1.0, label=label)
    axes.add_collection(lines, autolim=False)


def plot_mask_contour(
    axes: Axes, mask: NDArray[np.bool_], window: PixelWindow, colour: str
) -> None:
    """Plot the contour of `mask`, which covers `window` at any resolution."""
    if mask.any() and not mask.all():
        extent = (window.left, window.right, window.bottom, window.top)
        axes.contour(mask, [0.5], colors=colour, linewidths=0.9, extent=extent, origin="upper")


def encode_figure_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()

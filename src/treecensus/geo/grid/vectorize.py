"""Vectorization of masks, with one rectangle per horizontal run of pixels."""

import numpy as np
import shapely
from numpy.typing import NDArray

from treecensus.geo.grid.windows import PixelWindow
from treecensus.typing import GeometryArray


def vectorize_runs(mask: NDArray[np.bool_], window: PixelWindow) -> GeometryArray:
    """Return disjoint rectangles, in pixel coordinates, that make up `mask` over `window`."""
    if mask.all():
        return np.array([window.polygon])
    rows, columns = np.nonzero(np.diff(mask, prepend=False, append=False))
    top, edges = rows[::2] + window.top, columns + window.left
    rectangles: GeometryArray = shapely.box(edges[::2], top, edges[1::2], top + 1)
    return rectangles


def compute_masked_areas(
    shapes: GeometryArray, mask: NDArray[np.bool_], window: PixelWindow
) -> NDArray[np.float64]:
    """Return the area of `mask` that each of `shapes` covers, in fractional pixels."""
    runs = vectorize_runs(mask, window)
    if len(runs) > 1:
        shapes = shapely.intersection(shapes, window.polygon)
    shape_indices, run_indices = shapely.STRtree(runs).query(shapes, "intersects")
    areas = shapely.area(shapely.intersection(shapes[shape_indices], runs[run_indices]))
    return np.bincount(shape_indices, areas, len(shapes)).astype(float)

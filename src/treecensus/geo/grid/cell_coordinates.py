"""Coordinates of grid cells in another CRS."""

import numpy as np

from treecensus.geo.grid.lonlat import get_transformer, parse_crs
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.typing import FloatArray

# Between knots at this spacing, a CRS transformation is linear to within centimetres.
_KNOT_SPACING_M, _MAX_STEP = 1000, 64


def compute_cell_centres(
    grid: PixelGrid, window: PixelWindow, crs: str
) -> tuple[FloatArray, FloatArray]:
    """Return the x and y of each cell centre of `window` in `crs`.

    Coordinates are interpolated between fixed knots, so they do not depend on `window`.
    """
    is_projected = not parse_crs(grid.crs).is_geographic
    step = int(np.clip(_KNOT_SPACING_M / abs(grid.pixel_m), 1, _MAX_STEP)) if is_projected else 1
    outer = PixelWindow.from_bounds(window, step)
    knots = (np.arange(first, last + 1, step) + 0.5 for first, last in (outer[::2], outer[1::2]))
    x, y = get_transformer(grid.crs, crs).transform(*grid.to_xy(*np.meshgrid(*knots)))
    columns, dx = np.divmod(np.arange(window.left, window.right) - outer.left, step)
    rows, dy = np.divmod(np.arange(window.top, window.bottom) - outer.top, step)

    def interpolate_knots(values: FloatArray) -> FloatArray:
        row_values = values[:, columns] + np.diff(values)[:, columns] * (dx / step)
        return row_values[rows] + np.diff(row_values, axis=0)[rows] * (dy / step)[:, None]

    # Coordinates outside the domain of the CRS are infinite.
    with np.errstate(invalid="ignore"):
        if parse_crs(crs).is_geographic and (np.abs(x).max() > 180 or np.ptp(x) > 180):
            # Unwrap longitudes across the antimeridian before interpolating.
            return (interpolate_knots(x % 360) + 180) % 360 - 180, interpolate_knots(y)
        return interpolate_knots(x), interpolate_knots(y)

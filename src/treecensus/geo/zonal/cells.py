"""Square cells in a run's equal-area CRS, and the area of a mask per cell."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from treecensus.geo.grid.lonlat import get_transformer, parse_crs
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.typing import FloatArray

# Every cell size is a multiple of this, so pixels are binned once for all of them.
BASE_M = 10
# Within a square block of this size, the reprojection is affine to within 0.2 pixels.
AFFINE_BLOCK_PX = 2048
CELL_FIELDS = [("column", "i4"), ("row", "i4")]
OBSERVED_DTYPE = np.dtype([*CELL_FIELDS, ("cell_m", "i2"), ("area_m2", "f8")])
# Structured array of cells or cell fragments, with at least CELL_FIELDS.
Records = NDArray[np.void]
_UTM_SCALE = 0.9996


class CellBinner:
    """Assigns the pixels of a window to cells of BASE_M by pixel centre.

    A pixel's cell is the same for every window within one aligned block of AFFINE_BLOCK_PX.
    """

    def __init__(self, window: PixelWindow, grid: PixelGrid, crs: str) -> None:
        block_index = np.add(window[:2], window[2:]) // 2 // AFFINE_BLOCK_PX
        centre_px = block_index * AFFINE_BLOCK_PX + AFFINE_BLOCK_PX // 2
        probes = centre_px + 0.5 + np.array([(0, 0), (1, 0), (0, 1)])
        x, y = get_transformer(grid.crs, crs).transform(*grid.to_xy(*probes.T))
        centre, right, below = np.column_stack([x, -y]) / BASE_M
        self._jacobian = np.array([right - centre, below - centre])
        self._offset_px = window[:2] - centre_px
        corners = np.array([window[:2], window[2:], window[::3], window[2:0:-1]]) - centre_px
        cell_corners = centre + corners @ self._jacobian
        self._centre = centre
        self.cell_window = PixelWindow.from_bounds(
            (*cell_corners.min(0), *cell_corners.max(0))
        ).pad(1)
        # Ellipsoidal area, which differs from the UTM area by up to 0.2 %.
        self.pixel_m2 = abs(float(np.linalg.det(self._jacobian))) * BASE_M**2

    def sum_values(self, values: NDArray[Any]) -> NDArray[Any]:
        sums = np.zeros(self.cell_window.shape, np.int32 if values.dtype == bool else float)
        left, top = self.cell_window[:2]
        _accumulate_cells(values, self._offset_px, self._centre, self._jacobian, left, top, sums)
        return sums

    def sum_area_m2(self, mask: NDArray[np.bool_]) -> FloatArray:
        areas: FloatArray = self.sum_values(mask) * self.pixel_m2
        return areas

    def to_records(
        self, dtype: np.dtype[Any], cell_m: int, sums: Mapping[str, FloatArray], /, **labels: int
    ) -> Records:
        """Return one record per cell of `cell_m` where the first array of `sums` is nonzero."""
        window, values = coarsen_sums(
            self.cell_window, np.array(list(sums.values())), cell_m // BASE_M
        )
        rows, columns = np.nonzero(values[0])
        records = np.zeros(len(rows), dtype)
        records["column"], records["row"] = columns + window.left, rows + window.top
        for name, value in (*zip(sums, values[:, rows, columns], strict=True), *labels.items()):
            records[name] = value
        return records


def bin_observed_area(
    mask: NDArray[np.bool_],
    window: PixelWindow,
    grid: PixelGrid,
    crs: str,
    sizes_m: tuple[int, ...],
) -> Records:
    """Return the area of `mask` per cell, for each cell size in `sizes_m`."""
    binner = CellBinner(window, grid, crs)
    sums = {"area_m2": binner.sum_area_m2(mask)}
    return np.concatenate(
        [binner.to_records(OBSERVED_DTYPE, size, sums, cell_m=size) for size in sizes_m]
    )


@njit(cache=True, nogil=True)
def _accumulate_cells(
    values: NDArray[Any],
    offset_px: NDArray[np.int64],
    centre: FloatArray,
    jacobian: FloatArray,
    left: int,
    top: int,
    sums: NDArray[Any],
) -> None:
    # Fixed-point arithmetic, so that rounding does not depend on the window origin.
    scale = 2**32
    x_step, y_step = int(jacobian[0, 0] * scale), int(jacobian[0, 1] * scale)
    x_origin, y_origin = offset_px[0] * x_step - left * scale, offset_px[0] * y_step - top * scale
    for row in range(values.shape[0]):
        row_offset = offset_px[1] + row
        x = int((centre[0] + row_offset * jacobian[1, 0]) * scale) + x_origin
        y = int((centre[1] + row_offset * jacobian[1, 1]) * scale) + y_origin
        for column in range(values.shape[1]):
            if values[row, column]:
                cell_row = np.uint64((y + column * y_step) >> 32)
                cell_column = np.uint64((x + column * x_step) >> 32)
                sums[cell_row, cell_column] += values[row, column]


def coarsen_sums(
    window: PixelWindow, values: NDArray[Any], factor: int
) -> tuple[PixelWindow, NDArray[Any]]:
    """Sum the last two axes of `values` over `window` into cells `factor` times as wide."""
    aligned_window = PixelWindow.from_bounds(window, factor)
    for axis, start, origin, end in (
        (-2, aligned_window.top, *window[1::2]),
        (-1, aligned_window.left, *window[::2]),
    ):
        values = np.add.reduceat(values, (np.arange(start, end, factor) - origin).clip(min=0), axis)
    return PixelWindow(*(edge // factor for edge in aligned_window)), values


def to_flat_index(records: Records, window: PixelWindow, factor: int = 1) -> NDArray[np.intp]:
    """Return each record's flat index in `window`, whose cells are `factor` times as wide."""
    rows, columns = (records[name].astype(np.intp) for name in ("row", "column"))
    if factor > 1:
        rows, columns = rows // factor, columns // factor
    return (rows - window.top) * window.shape[1] + (columns - window.left)


def sum_by_cell(
    index: NDArray[np.intp], window: PixelWindow, values: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Sum `values` per cell, or count the indices if `values` is None."""
    return np.bincount(index, values, window.pixel_count).reshape(window.shape)


def compute_utm_area_factor(
    utm_crs: str, longitude: FloatArray, latitude: FloatArray
) -> FloatArray:
    """Return the ratio of ellipsoidal area to UTM area, accurate to 0.005 %."""
    meridian = int(str(parse_crs(utm_crs).utm_zone)[:-1]) * 6 - 183
    meridian_offset = np.cos(np.radians(latitude)) * np.sin(np.radians(longitude - meridian))
    factor: FloatArray = (1 - meridian_offset**2) / _UTM_SCALE**2
    return factor

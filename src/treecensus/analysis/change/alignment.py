"""Co-registration of a tile's years, with one shift per cell."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.analysis.change.config import ChangeConfig
from treecensus.analysis.change.registration import ShiftCorrelator
from treecensus.analysis.change.views import WindowReader
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow, find_grid_cells
from treecensus.runtime import prefetch_map
from treecensus.typing import ByteArray, FloatArray

_WINDOW_CELLS = 16
# Shifts are measured this many cells beyond the compared region.
_MARGIN_CELLS = 1.5


class Coregistration:
    """Per-cell shifts of each year onto the latest year that it can be registered with.

    Points, shifts and distances are in pixels of `grid`, with which the cells are aligned.
    """

    def __init__(
        self,
        imagery: Sequence[WindowReader],
        image_grid: PixelGrid,
        grid: PixelGrid,
        region: Geometry,
        options: ChangeConfig,
    ) -> None:
        self._imagery, self._pixel_m = imagery, grid.pixel_m
        self._correlator = ShiftCorrelator(image_grid.pixel_m, options.max_shift_m)
        self._cell_px = round(self._correlator.cell_px * image_grid.pixel_m / grid.pixel_m)
        self._max_shift_px = options.max_shift_m / grid.pixel_m
        cells = shapely.transform(region, lambda points: points / self._cell_px)
        cells = cells.simplify(0.25).buffer(_MARGIN_CELLS, join_style="mitre", mitre_limit=1.5)
        self._extent = PixelWindow.from_bounds(cells.bounds)
        shape = (len(imagery), *self._extent.shape)
        self._shifts = np.zeros((*shape, 2), np.float32)
        # The index of each year's reference year minus its own index; 0 if it is not shifted.
        self._reference_offsets = np.zeros(shape, np.int8)
        windows = [
            PixelWindow.from_bounds((cells & window.polygon).bounds)
            for window in find_grid_cells(cells, _WINDOW_CELLS)
        ]
        list(prefetch_map(self._measure_shifts, windows, options.thread_count))

    def get_shifts(self, year: int, points: FloatArray) -> FloatArray:
        shifts: FloatArray = self._shifts[year, *self._find_cells(points)].astype(float)
        return shifts

    def compute_relative_shifts(self, year: int, other_year: int, points: FloatArray) -> FloatArray:
        return self.get_shifts(year, points) - self.get_shifts(other_year, points)

    def is_registered(self, year: int, other_year: int, points: FloatArray) -> NDArray[np.bool_]:
        cells = self._find_cells(points)
        offset, other_offset = (self._reference_offsets[i, *cells] for i in (year, other_year))
        has_same_reference: NDArray[np.bool_] = offset - other_offset == other_year - year
        return has_same_reference

    def estimate_residual_px(self, year: int, other_year: int, points: FloatArray) -> FloatArray:
        """Estimate the remaining misregistration between `year` and `other_year`.

        It is the largest difference from the shifts of neighbouring cells, as at an image seam.
        """
        shifts = self.compute_relative_shifts(year, other_year, points)
        residual_px = np.zeros(len(points))
        for offset in product((-self._cell_px, 0, self._cell_px), repeat=2):
            neighbours = points + offset
            difference = self.compute_relative_shifts(year, other_year, neighbours) - shifts
            is_registered = self.is_registered(year, other_year, neighbours)
            difference_px = np.linalg.norm(difference, axis=1) * is_registered
            residual_px = np.maximum(residual_px, difference_px)
        return np.where(
            self.is_registered(year, other_year, points), residual_px, self._max_shift_px
        )

    def read_aligned(self, year: int, reader: WindowReader, window: PixelWindow) -> ByteArray:
        """Read `window` of a year's raster, co-registered to the nearest pixel."""
        cells = list(window.iter_cells(self._cell_px))
        offsets = self.get_shifts(year, np.array(cells)[:, :2]).round().astype(int)
        source = reader(padded_window := window.pad(int(np.abs(offsets).max())))
        if padded_window == window:
            return source
        result = np.empty((len(source), *window.shape), np.uint8)
        for cell, (dx, dy) in zip(cells, offsets.tolist(), strict=True):
            overlap = cell.intersect(window)
            source_slices = overlap.shift(-dx, -dy).to_slices(padded_window)
            result[:, *overlap.to_slices(window)] = source[:, *source_slices]
        return result

    def _find_cells(self, points: FloatArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        cells = (points // self._cell_px).astype(int) - self._extent[:2]
        columns, rows = cells.clip(0, np.array(self._extent.shape[::-1]) - 1).T
        return rows, columns

    def _measure_shifts(self, cells: PixelWindow) -> None:
        correlator, slices = self._correlator, cells.to_slices(self._extent)
        window = PixelWindow(*(edge * correlator.cell_px for edge in cells)).pad(
            correlator.margin_px
        )
        textures = [correlator.compute_texture(read(window)) for read in self._imagery]
        shifts, offsets = self._shifts[:, *slices], self._reference_offsets[:, *slices]
        observed_years = [year for year, texture in enumerate(textures) if texture.is_valid.any()]
        for year in reversed(observed_years):
            # Prefer the nearest year, which is most similar; later years fill its gaps.
            for other_year in (other_year for other_year in observed_years if other_year > year):
                if offsets[year].all():
                    break
                shift_m, is_reliable = correlator.estimate_shifts(
                    textures[other_year], textures[year]
                )
                is_new = is_reliable & (offsets[year] == 0)
                total_shifts = shifts[other_year] + (shift_m / self._pixel_m).round(2)
                shifts[year][is_new] = total_shifts[is_new]
                offsets[year][is_new] = offsets[other_year][is_new] + other_year - year

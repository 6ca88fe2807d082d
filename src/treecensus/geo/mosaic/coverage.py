"""Tracking of a mosaic's target area and its clear coverage, in cells of about 30 m."""

from copy import copy
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.windows import PixelWindow
from treecensus.typing import BoolArray

# Landsat's pixel size, so that scene cells are comparable with reference pixels.
CELL_M = 30


class CoverageGrid:
    """Cell masks over `window`. Coverage counts `land_mask`; `target_mask` adds the margin."""

    def __init__(self, grid: PixelGrid, land_px: Geometry, margin_px: int = 0) -> None:
        self.grid, self.cell_px = grid, max(round(CELL_M / grid.pixel_m), 1)
        self.cell_grid = grid.coarsen(self.cell_px)
        # Buffered below, so that every cell that intersects land has its centre inside.
        self.outline = shapely.transform(land_px, lambda xy: xy / self.cell_px)
        land_polygon, target_polygon = (
            self.outline.buffer(0.5 + margin / self.cell_px, join_style="mitre", mitre_limit=1.5)
            for margin in (0, margin_px)
        )
        self.window = PixelWindow.from_bounds(target_polygon.bounds)
        self.land_mask = rasterize_mask(land_polygon, self.window)
        self.target_mask = rasterize_mask(target_polygon, self.window)
        self.clear_mask = np.zeros(self.window.shape, bool)
        # Cells that are clear and outside any cloud fringe.
        self.fringe_free_mask = self.clear_mask.copy()
        self.land_cell_count = max(int(np.count_nonzero(self.land_mask)), 1)

    @property
    def cell_km2(self) -> float:
        return self.cell_grid.pixel_m**2 / 1e6

    @property
    def gap_mask(self) -> BoolArray:
        return self.target_mask & ~self.clear_mask

    def to_cell_resolution(self) -> CoverageGrid:
        """Return a copy with empty clear masks, for imagery with one pixel per cell."""
        coverage = copy(self)
        coverage.grid, coverage.cell_px = self.cell_grid, 1
        coverage.clear_mask, coverage.fringe_free_mask = np.zeros((2, *self.window.shape), bool)
        return coverage

    def compute_missing_pct(self, gap_mask: BoolArray) -> float:
        return 100 * int(np.count_nonzero(gap_mask & self.land_mask)) / self.land_cell_count

    def rasterize_cells(self, geometry: Geometry) -> tuple[PixelWindow, BoolArray]:
        """Return a window and the mask of its cells centred in `geometry` (in cell units)."""
        window = PixelWindow.from_bounds(geometry.bounds if geometry.area else (0, 0, 0, 0))
        if not (window := window.intersect(self.window)).pixel_count:
            return PixelWindow(*self.window[:2], *self.window[:2]), np.zeros((0, 0), bool)
        return window, rasterize_mask(geometry, window)

    def crop(self, values: NDArray[Any], window: PixelWindow) -> NDArray[Any]:
        """Return the view of `window` in `values`, an array that covers `self.window`."""
        return values[..., *window.to_slices(self.window)]

"""Mask of the pixels that a tile owns: the intersection of tile, AOI and land-cover mask."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry

from treecensus.geo.grid.mask_grid import to_fine_grid
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow, find_grid_cells, split_into_windows
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.multifile import MultiFileRaster
from treecensus.typing import BoolArray, FloatArray

# The land mask's cells are finer than any land-cover map.
_LAND_CELL_M = 5
LAND_MASK_FORMAT = RasterFormat(("mapped",), "uint8", 255, "NEAREST")


def compute_land_cell_px(grid: PixelGrid) -> int:
    return max(round(_LAND_CELL_M / grid.pixel_m), 1)


class PaddedWindow(NamedTuple):
    """A `core` window, whose results are computed from the pixels of `padded`."""

    core: PixelWindow
    padded: PixelWindow


def plan_padded_windows(region: Geometry, cell_px: int, margin_px: int = 0) -> list[PaddedWindow]:
    """Cover `region` with cores cropped to it, each within one cell of a fixed grid."""
    windows = []
    # Clip by block first, since a masked tile has a complex outline and many cells.
    for block in find_grid_cells(region, 16 * cell_px):
        block_region = region & block.pad(margin_px).polygon
        for cell in find_grid_cells(block_region & block.polygon, cell_px):
            cell_region = block_region & cell.pad(margin_px).polygon
            for core in split_into_windows(cell_region & cell.polygon, cell_px):
                padded_region = cell_region & core.pad(margin_px).polygon
                windows.append(PaddedWindow(core, PixelWindow.from_bounds(padded_region.bounds)))
    return windows


class TileMask:
    def __init__(
        self,
        tile: str,
        grid: PixelGrid,
        aoi_wkb: str | None,
        land_mask: MultiFileRaster | None = None,
    ) -> None:
        self.tile, self.grid, self._land_mask = Tile.parse(tile), grid, land_mask
        self._aoi = shapely.from_wkb(aoi_wkb) if aoi_wkb else None
        self._cell_px = compute_land_cell_px(grid)

    def to_one_metre(self) -> TileMask:
        """Return the same mask on the 1 m grid nested in `grid`."""
        fine_mask = TileMask(self.tile.name, to_fine_grid(self.grid), None, self._land_mask)
        fine_mask._aoi, fine_mask._cell_px = self._aoi, self._cell_px * round(self.grid.pixel_m)
        return fine_mask

    @cached_property
    def tile_px(self) -> Geometry:
        return self.grid.from_lonlat(self.tile.polygon)

    @cached_property
    def outline_px(self) -> Geometry:
        """The intersection of the tile and the AOI, before land-cover masking."""
        return self.tile_px & self.grid.from_lonlat(self._aoi) if self._aoi else self.tile_px

    def read_mask(self, window: PixelWindow) -> BoolArray:
        """Return True for the pixels of `window` whose centres the tile owns."""
        is_inside = rasterize_mask(self.outline_px, window)
        return is_inside & self._read_land_mask(window) if self._land_mask else is_inside

    def is_in_tile(self, longitude: FloatArray, latitude: FloatArray) -> BoolArray:
        west, south = np.floor(longitude), np.floor(latitude)
        is_inside: BoolArray = (west == self.tile.west) & (south == self.tile.south)
        return is_inside

    def is_near_border(
        self, points_px: FloatArray, distance_px: float, window: PixelWindow
    ) -> BoolArray:
        """Return whether each point is within `distance_px` of the tile edge, on either side."""
        edge = shapely.clip_by_rect(self.tile_px.boundary, *window.pad(math.ceil(distance_px)))
        is_near: BoolArray = shapely.distance(edge, shapely.points(points_px)) <= distance_px
        return is_near

    def is_in_run(
        self,
        longitude: FloatArray,
        latitude: FloatArray,
        points_px: FloatArray,
        window: PixelWindow,
    ) -> BoolArray:
        """Return whether each point of `window` is in the AOI and unmasked, in any tile."""
        is_inside = np.ones(len(longitude), bool)
        if self._aoi:
            # Copy the AOI, because a prepared geometry is not thread-safe.
            aoi = shapely.transform(self._aoi, lambda xy: xy)
            is_inside &= shapely.intersects_xy(aoi, longitude, latitude)
        if self._land_mask:
            columns, rows = (np.floor(points_px).astype(int) - window[:2]).T
            is_inside &= self._read_land_mask(window)[rows, columns]
        return is_inside

    def _read_land_mask(self, window: PixelWindow) -> BoolArray:
        assert self._land_mask is not None
        cell_px = self._cell_px
        aligned_window = PixelWindow.from_bounds(window, cell_px)
        cell_window = PixelWindow(*(edge // cell_px for edge in aligned_window))
        cells = self._land_mask.read(cell_window)[0] == 1
        is_mapped: BoolArray = cells.repeat(cell_px, 0).repeat(cell_px, 1)
        return is_mapped[window.to_slices(aligned_window)]

"""Sample points in each tile's mapped area, at which coarse rasters are read."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow

Array = NDArray[Any]
_POINTS_PER_SIDE = 20


class TileSamplePoints:
    """A grid of points in each of `tile_areas`, indexed consecutively across tiles."""

    def __init__(self, tile_areas: Mapping[Tile, Geometry]) -> None:
        self._tiles = list(tile_areas)
        grids = [_generate_points(area) for area in tile_areas.values()]
        self._lonlat = np.concatenate(grids)
        self.tile_offsets = np.cumsum([0, *map(len, grids)])
        self.count = len(self._lonlat)
        self._projected: dict[str, tuple[Array, Array]] = {}

    def locate_by_tile(
        self, grid: PixelGrid, extent: PixelWindow
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield (point indices, rows, columns) for each tile with points in `extent`."""
        if grid.crs not in self._projected:
            self._projected[grid.crs] = get_transformer(LONLAT, grid.crs).transform(*self._lonlat.T)
        with np.errstate(invalid="ignore"):
            columns, rows = grid.to_column_row(*self._projected[grid.crs])
        indices = np.flatnonzero(
            (columns >= 0) & (columns < extent.right) & (rows >= 0) & (rows < extent.bottom)
        )
        for tile_points in np.split(indices, np.unique(indices.searchsorted(self.tile_offsets))):
            if tile_points.size:
                yield tile_points, rows[tile_points].astype(int), columns[tile_points].astype(int)

    def check_coverage(self, is_covered: Array, description: str) -> None:
        tile_coverage = np.logical_or.reduceat(is_covered, self.tile_offsets[:-1])
        if missing_tiles := [tile.name for tile in compress(self._tiles, ~tile_coverage)]:
            raise InputError(
                f"{description} does not cover {len(missing_tiles)} of the tiles, such as "
                f"{', '.join(missing_tiles[:5])}. Add files that cover them, or set fixed `dates`."
            )


def _generate_points(area: Geometry) -> Array:
    west, south, east, north = area.bounds
    steps = (np.arange(_POINTS_PER_SIDE) + 0.5) / _POINTS_PER_SIDE
    x, y = np.meshgrid(west + steps * (east - west), south + steps * (north - south))
    is_inside = shapely.contains_xy(area, x, y)
    # Scattered plots can all fall between the grid's points.
    interior_points = shapely.get_coordinates(shapely.point_on_surface(shapely.get_parts(area)))
    grid_points = np.column_stack([x[is_inside], y[is_inside]])
    return np.vstack([grid_points, interior_points[: _POINTS_PER_SIDE**2]])

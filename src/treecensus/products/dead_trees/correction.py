"""Comparison of a run's crown count with local labels, for the correction of Eq. 3."""

import numpy as np
import shapely
from numpy.typing import NDArray

from treecensus.geo.grid.lonlat import LONLAT
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.cells import CellBinner
from treecensus.io.vector.geoparquet import decode_geometries, read_table


class LabelCounter:
    """Counts crowns only in labelled areas that were observed, so masks and gaps add no bias."""

    def __init__(self, labels: bytes, tile_id: str, grid: PixelGrid, crs: str) -> None:
        """Load the GeoParquet `labels` near the tile; `crs` is the run's equal-area CRS."""
        self._grid, self._crs = grid, crs
        table = read_table(labels)
        shapes, is_area = decode_geometries(table), table["role"].to_numpy() == "area"
        is_nearby = shapely.intersects(Tile.parse(tile_id).padded_polygon, shapes)
        self._area = grid.from_lonlat(shapely.union_all(shapes[is_nearby & is_area]))
        centroids = shapely.centroid(grid.to_pixels(shapes[is_nearby & ~is_area], LONLAT))
        self._centroids = shapely.get_coordinates(centroids)

    def count_window(
        self,
        window: PixelWindow,
        observed_mask: NDArray[np.bool_],
        predicted_centroids: NDArray[np.float64],
    ) -> dict[str, float]:
        """Return the labelled area and the labelled and predicted crown counts in `window`."""
        mask = observed_mask & rasterize_mask(self._area, window)

        def count_points(points: NDArray[np.float64]) -> int:
            points = points[((points >= window[:2]) & (points < window[2:])).all(axis=1)]
            columns, rows = (np.floor(points).astype(int) - window[:2]).T
            return int(mask[rows, columns].sum())

        area_m2 = int(mask.sum()) * CellBinner(window, self._grid, self._crs).pixel_m2
        return {
            "area_m2": area_m2,
            "labelled": count_points(self._centroids),
            "predicted": count_points(predicted_centroids),
        }

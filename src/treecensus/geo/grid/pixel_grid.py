"""Unbounded pixel grids.

Windows lie at fixed grid positions, so that results do not depend on the window boundaries.
"""

from typing import Any, NamedTuple

import numpy as np
import shapely
from affine import Affine
from pyproj import Geod
from shapely import Geometry

from treecensus.geo.grid.lonlat import (
    LONLAT,
    from_lonlat,
    get_transformer,
    reproject_geometry,
    to_lonlat,
)
from treecensus.geo.grid.windows import PixelWindow


class PixelGrid(NamedTuple):
    """A CRS and the six affine coefficients that map (column, row) to (x, y)."""

    crs: str
    coefficients: tuple[float, float, float, float, float, float]

    @classmethod
    def from_origin(cls, crs: str, pixel_m: float, x: float = 0, y: float = 0) -> PixelGrid:
        """Create a north-up grid of square pixels with its origin at (`x`, `y`)."""
        return cls(crs, (pixel_m, 0.0, x, 0.0, -pixel_m, y))

    @property
    def pixel_m(self) -> float:
        """Pixel size of a north-up grid in metres."""
        return self.coefficients[0]

    def get_transform(self, window: PixelWindow) -> Affine:
        """Return the geotransform of an array that covers `window`."""
        a, b, _, d, e, _ = self.coefficients
        x, y = self.to_xy(window.left, window.top)
        return Affine(a, b, x, d, e, y)

    def coarsen(self, factor: int) -> PixelGrid:
        a, b, x, d, e, y = self.coefficients
        return PixelGrid(self.crs, (a * factor, b * factor, x, d * factor, e * factor, y))

    def to_xy(self, column: Any, row: Any) -> tuple[Any, Any]:
        a, b, x, d, e, y = self.coefficients
        return a * column + b * row + x, d * column + e * row + y

    def to_column_row(self, x: Any, y: Any) -> tuple[Any, Any]:
        a, b, x0, d, e, y0 = self.coefficients
        x, y, determinant = x - x0, y - y0, a * e - b * d
        return (e * x - b * y) / determinant, (a * y - d * x) / determinant

    def to_map(self, geometry_px: Geometry) -> Geometry:
        return shapely.transform(geometry_px, self.to_xy, interleaved=False)

    def to_pixels(self, geometry: Geometry, crs: str) -> Geometry:
        projected = reproject_geometry(geometry, crs, self.crs)
        return shapely.transform(projected, self.to_column_row, interleaved=False)

    def to_lonlat(self, geometry_px: Geometry) -> Geometry:
        return to_lonlat(self.to_map(geometry_px), self.crs)

    def from_lonlat(self, area: Geometry) -> Geometry:
        return self.to_pixels(from_lonlat(area, self.crs), self.crs)

    def project_from_grid(self, geometry_px: Geometry, other: PixelGrid) -> Geometry:
        """Transform `geometry_px` from the pixel coordinates of `other` to those of this grid."""
        if other.crs != self.crs:
            geometry_px = shapely.segmentize(geometry_px, max(geometry_px.length / 256, 256))
        return self.to_pixels(other.to_map(geometry_px), other.crs)

    def find_offset(self, other: PixelGrid, window: PixelWindow) -> tuple[int, int] | None:
        """Return the integer (column, row) offset from `other` to this grid.

        Return None unless the pixels of both grids coincide throughout `window`.
        """
        if other.crs != self.crs:
            return None
        corners = shapely.get_coordinates(window.polygon)
        displacements = np.column_stack(self.to_column_row(*other.to_xy(*corners.T))) - corners
        offset = np.round(displacements[0])
        is_aligned = np.abs(displacements - offset).max() < 0.02
        return (int(offset[0]), int(offset[1])) if is_aligned else None

    def measure_pixel_size_m(self, window: PixelWindow) -> tuple[float, float]:
        """Return the geodesic width and height of the centre pixel of `window`, in any CRS."""
        column, row = (window.left + window.right) / 2, (window.top + window.bottom) / 2
        points = self.to_xy(column + np.array([1, 0, 0]), row + np.array([0, 0, 1]))
        lon, lat = get_transformer(self.crs, LONLAT).transform(*points)
        width, height = Geod(ellps="WGS84").line_lengths(lon, lat)
        return float(width), float(height)

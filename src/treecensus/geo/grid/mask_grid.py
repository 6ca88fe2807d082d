"""The 1 m grid of a tree mask, nested in an imagery grid with an integer pixel size in metres."""

import shapely
from shapely import Geometry

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow


def to_fine_grid(grid: PixelGrid) -> PixelGrid:
    return PixelGrid.from_origin(grid.crs, 1.0, *grid.to_xy(0, 0))


def to_fine_window(window: PixelWindow, grid: PixelGrid) -> PixelWindow:
    return PixelWindow(*(edge * round(grid.pixel_m) for edge in window))


def to_fine_geometry(geometry_px: Geometry, grid: PixelGrid) -> Geometry:
    return shapely.transform(geometry_px, lambda points: points * round(grid.pixel_m))

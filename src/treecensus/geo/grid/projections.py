"""Selection of a tile's working grid and a run's equal-area CRS."""

import math
from collections import defaultdict
from collections.abc import Iterable

import shapely
from shapely import Geometry

from treecensus.geo.grid.lonlat import compute_bbox, parse_crs
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.tiles import Tile

_CONTIGUOUS_US = shapely.box(-128, 23, -64, 51)
_EQUAL_AREA_METHODS = ("equal area", "equal earth", "sinusoidal", "mollweide")
# Half a UTM zone plus 1.5 tiles: the scale error stays within 0.3 %.
_MAX_DEGREES_FROM_MERIDIAN = 4.5


def select_working_grid(
    tile: Tile, sources: Iterable[tuple[PixelGrid, float]], pixel_m: float
) -> PixelGrid:
    """Return the grid on which most of the tile's imagery is copied rather than resampled.

    `sources` pairs each scene's grid with its area in `tile`. Imagery in an adjacent UTM zone keeps
    that zone, so a scene across a zone boundary has identical pixels on both sides.
    """
    areas: dict[PixelGrid, float] = defaultdict(float)
    for source, area in sources:
        if _is_near_utm(source.crs, tile):
            areas[_build_aligned_grid(source, pixel_m)] += area
    return max(
        sorted(areas), key=areas.__getitem__, default=PixelGrid.from_origin(tile.utm_crs, pixel_m)
    )


def _is_near_utm(crs: str, tile: Tile) -> bool:
    parsed_crs = parse_crs(crs)
    if not parsed_crs.utm_zone or parsed_crs.axis_info[0].unit_name != "metre":
        return False
    meridian = int(parsed_crs.utm_zone[:-1]) * 6 - 183
    return abs((tile.west + 0.5 - meridian + 180) % 360 - 180) <= _MAX_DEGREES_FROM_MERIDIAN


def _build_aligned_grid(source: PixelGrid, pixel_m: float) -> PixelGrid:
    """Return a `pixel_m` grid, aligned with `source` if that is a multiple of its pixel size."""
    width, skew_x, x, skew_y, height, y = source.coefficients
    is_square = not skew_x and not skew_y and math.isclose(width, -height, rel_tol=1e-5)
    factor = round(pixel_m / abs(width)) if is_square else 0
    if not math.isclose(factor * width, pixel_m, rel_tol=1e-5):
        return PixelGrid.from_origin(source.crs, pixel_m)
    phases = (round(math.remainder(edge, pixel_m / factor), 3) + 0.0 for edge in (x, y))
    half_pixel = round(pixel_m / factor / 2, 3)
    # Phases of plus and minus half a pixel define the same grid; normalize to the positive one.
    return PixelGrid.from_origin(
        source.crs, pixel_m, *(half_pixel if phase == -half_pixel else phase for phase in phases)
    )


def select_equal_area_crs(area: Geometry) -> str:
    """Return Albers (as in NLCD) for the contiguous US, else a local Lambert azimuthal CRS."""
    if _CONTIGUOUS_US.contains(area):
        return "EPSG:5070"
    west, south, east, north = compute_bbox(area)
    centre_lon = (west + (east - west) % 360 / 2 + 180) % 360 - 180
    # Round the origin, so that runs over similar areas share their cells.
    lon, lat = round(centre_lon, -1), round((south + north) / 2, -1)
    return f"+proj=laea +lat_0={lat:g} +lon_0={lon:g} +datum=WGS84 +units=m +no_defs"


def is_equal_area(crs: str) -> bool:
    parsed_crs = parse_crs(crs)
    operation = parsed_crs.coordinate_operation
    method = operation.method_name.lower() if operation else ""
    is_metric = parsed_crs.axis_info[0].unit_name == "metre"
    return is_metric and any(name in method for name in _EQUAL_AREA_METHODS)

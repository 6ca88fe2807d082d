"""Parsing of the area of interest from a bounding box or a file."""

import math
import re

import shapely
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import to_lonlat
from treecensus.geo.grid.tiles import check_tile_count
from treecensus.io.vector.polygons import VectorLimits, read_polygons

AREA_LIMITS = VectorLimits(bytes=2**30, features=1_000_000, vertices=10_000_000)


def read_area(text: str) -> Geometry:
    """Return the AOI in longitude and latitude. A bbox with west > east crosses 180°."""
    fields = re.split(r"[,;\s]+", text.replace("\N{MINUS SIGN}", "-").strip("[]() "))
    try:
        numbers = [float(field) for field in fields]
    except ValueError:
        # Defer repair until rings that cross the antimeridian have been unwrapped.
        polygons = read_polygons(text, "area", repair=False, limits=AREA_LIMITS)
        area = to_lonlat(polygons.shapes, polygons.crs)
    else:
        area = _parse_bbox(numbers, text)
    if not area.area:
        raise InputError(f"The area {text} is empty, or lies outside the valid range of its CRS.")
    check_tile_count(math.ceil(area.area))  # A tile covers at most one square degree.
    return area


def _parse_bbox(numbers: list[float], text: str) -> Geometry:
    if len(numbers) != 4:
        raise InputError(f"The area {text} must be four numbers, west,south,east,north, or a file.")
    west, south, east, north = numbers
    if not (abs(south) <= 90 and abs(north) <= 90):
        raise InputError(
            f"The area {text} has a latitude beyond ±90°. The order is west,south,east,north in "
            "degrees, not metres: are longitude and latitude swapped?"
        )
    if not (abs(west) <= 180 and abs(east) <= 180):
        raise InputError(f"The area {text} has a longitude beyond ±180°.")
    if south >= north or west == east:
        raise InputError(f"The area {text} is empty. The order is west,south,east,north.")
    if west < east:
        return shapely.box(west, south, east, north)
    if west - east < 180:
        raise InputError(f"The area {text} has its west edge east of its east edge.")
    halves = shapely.box([west, -180], south, [180, east], north)
    return shapely.union_all(halves[shapely.area(halves) > 0])

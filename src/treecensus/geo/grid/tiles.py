"""The 1° x 1° tiles into which every run is partitioned."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, Self

import shapely
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, to_lonlat
from treecensus.geo.grid.windows import extract_polygons

# Global land coverage needs about 26,000 tiles.
MAX_TILES = 30_000
_MARGIN_DEGREES = 0.05


class Tile(NamedTuple):
    """A tile, identified by its south-west corner. It includes its south and west edges."""

    south: int
    west: int

    @classmethod
    def from_lonlat(cls, longitude: float, latitude: float) -> Self:
        return cls(math.floor(latitude), math.floor(longitude))

    @classmethod
    def parse(cls, name: str) -> Self:
        match = re.fullmatch(r"([NS])(\d\d)([EW])(\d\d\d)", name.upper())
        if not match:
            raise InputError(f"{name!r} is not a tile name such as N36W119.")
        south, west = int(match[2]), int(match[4])
        return cls(south if match[1] == "N" else -south, west if match[3] == "E" else -west)

    @property
    def name(self) -> str:
        south, west = self
        return f"{'S' if south < 0 else 'N'}{abs(south):02}{'W' if west < 0 else 'E'}{abs(west):03}"

    @property
    def polygon(self) -> Geometry:
        return shapely.box(self.west, self.south, self.west + 1, self.south + 1)

    @property
    def padded_polygon(self) -> Geometry:
        """The tile's polygon, padded by more than the margin that any step reads."""
        west, south = self.west - _MARGIN_DEGREES, self.south - _MARGIN_DEGREES
        side = 1 + 2 * _MARGIN_DEGREES
        return to_lonlat(shapely.box(west, south, west + side, south + side), LONLAT)

    @property
    def utm_zone(self) -> int:
        return (self.west + 180) // 6 + 1

    @property
    def utm_crs(self) -> str:
        return f"EPSG:{(32700 if self.south < 0 else 32600) + self.utm_zone}"


def check_tile_count(count: int) -> None:
    if count > MAX_TILES:
        raise InputError(
            f"The area spans at least {count:,} tiles of 1°; the limit is {MAX_TILES:,}. Pass a "
            "polygon of the land area as --aoi, or split the area into several runs."
        )


def find_intersecting_tiles(area: Geometry) -> list[Tile]:
    """Return the tiles whose interior intersects `area`, in longitude and latitude."""
    return list(split_into_tiles(area))


def split_into_tiles(area: Geometry) -> dict[Tile, Geometry]:
    """Return the part of `area` in each tile. Recursive bisection keeps long outlines cheap."""
    tile_parts = defaultdict(list)

    def bisect_polygon(part: Geometry) -> None:
        west, south = map(math.floor, part.bounds[:2])
        east, north = map(math.ceil, part.bounds[2:])
        if east - west > max(north - south, 1):
            midpoint = (west + east) // 2
            halves = [(west, south, midpoint, north), (midpoint, south, east, north)]
        elif north - south > 1:
            midpoint = (south + north) // 2
            halves = [(west, south, east, midpoint), (west, midpoint, east, north)]
        else:
            tile_parts[Tile(south, west)].append(part)
            return
        for half in halves:
            for subpart in extract_polygons(part & shapely.box(*half)):
                bisect_polygon(subpart)

    for polygon in extract_polygons(area):
        bisect_polygon(polygon)
    return {tile: shapely.MultiPolygon(tile_parts[tile]) for tile in sorted(tile_parts)}


def make_tile_clipper(area: Geometry) -> Callable[[Tile], Geometry]:
    """Return a function that clips `area` to a tile's padded polygon.

    If called in tile order, it clips each row of tiles only once.
    """

    @lru_cache(maxsize=1)
    def clip_row(south: int) -> Geometry:
        strip = shapely.box(-180, south - 2 * _MARGIN_DEGREES, 180, south + 1 + 2 * _MARGIN_DEGREES)
        return shapely.MultiPolygon(extract_polygons(area & strip))

    return lambda tile: shapely.MultiPolygon(
        extract_polygons(clip_row(tile.south) & tile.padded_polygon)
    )

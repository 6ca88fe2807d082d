"""Reprojection of geometries between longitude/latitude and other coordinate systems."""

from functools import lru_cache

import numpy as np
import shapely
from pyproj import CRS, Transformer
from shapely import Geometry
from shapely.affinity import translate

from treecensus.geo.grid.repair import repair_polygons
from treecensus.geo.grid.windows import extract_polygons

LONLAT = "EPSG:4326"
# A chord of this length deviates from a parallel by millimetres.
CHORD_DEGREES = 0.005


@lru_cache(maxsize=256)
def get_transformer(source: str, target: str) -> Transformer:
    return Transformer.from_crs(source, target, always_xy=True)


@lru_cache(maxsize=256)
def parse_crs(text: str) -> CRS:
    return CRS.from_user_input(text)


def reproject_geometry(geometry: Geometry, source: str, target: str) -> Geometry:
    """Transform the vertices of a geometry, or an array of them, from `source` to `target`."""
    if source == target:
        return geometry
    return shapely.transform(geometry, get_transformer(source, target).transform, interleaved=False)


def from_lonlat(geometry: Geometry, crs: str) -> Geometry:
    projected = reproject_geometry(shapely.segmentize(geometry, CHORD_DEGREES), LONLAT, crs)
    return repair_polygons(projected)


def to_lonlat(geometry: Geometry, crs: str) -> Geometry:
    """Reproject polygons to longitudes in [-180, 180], splitting them at the antimeridian."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    if not parse_crs(crs).is_geographic:
        # Straight edges become curves, so densify them. A 100 m chord deviates by under 1 mm.
        lengths = shapely.length(parts)
        parts = shapely.segmentize(parts, np.clip(lengths / 32, 100, 1000 + lengths / 1024))
    parts = reproject_geometry(parts, crs, LONLAT)
    west, _, east, _ = shapely.bounds(parts).T
    is_regular = (west >= -180) & (east <= np.minimum(west + 180, 180)) & (shapely.area(parts) > 0)
    is_regular &= shapely.is_valid(parts)
    split_parts = [
        part for polygon in parts[~is_regular] for part in _split_at_antimeridian(polygon)
    ]
    return shapely.disjoint_subset_union_all([*parts[is_regular], *split_parts])


def _split_at_antimeridian(polygon: Geometry) -> list[Geometry]:
    points = shapely.get_coordinates(polygon)
    if not np.isfinite(points).all():
        return []
    longitude_steps = np.abs(np.diff(points[:, 0]))
    if ((longitude_steps > 180) & (longitude_steps < 360)).any():
        points[points[:, 0] < 0, 0] += 360
        polygon = shapely.set_coordinates(polygon, points)
    polygon = repair_polygons(polygon)
    if (np.abs(points[:, 0]) <= 180).all():
        return extract_polygons(polygon)
    world = shapely.box(-180, -90, 180, 90)
    return [
        part
        for offset in (-360, 0, 360)
        for part in extract_polygons(translate(polygon, offset) & world)
    ]


def compute_bbox(geometry: Geometry) -> list[float]:
    """Return [west, south, east, north]; west > east if `geometry` crosses the antimeridian."""
    west, south, east, north = geometry.bounds
    spans = shapely.bounds(shapely.get_parts(geometry))[:, [0, 2]]
    eastern, western = spans[spans[:, 0] >= 0], spans[spans[:, 1] <= 0]
    if len(eastern) and len(western) and len(eastern) + len(western) == len(spans):
        start, stop = float(eastern.min()), float(western.max())
        if stop + 360 - start < east - west:
            west, east = start, stop
    return [west, south, east, north]

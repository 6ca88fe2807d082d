"""Repair of hand-digitized geometries into valid polygons."""

import numpy as np
import shapely
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.windows import extract_polygons
from treecensus.typing import GeometryArray

# Repair time grows with the number of crossings, which is quadratic for unordered vertices.
_MAX_CROSSINGS_PER_EDGE = 5
_SAMPLE_EDGES, _MIN_CROSSINGS = 1000, 40


def reduce_to_polygons(shapes: GeometryArray) -> GeometryArray:
    """Replace each geometry collection in `shapes` with its polygons, in place."""
    is_collection = shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
    for index in np.flatnonzero(is_collection):
        shapes[index] = shapely.MultiPolygon(extract_polygons(shapes[index]))
    return shapes


def repair_polygons[T: (Geometry, GeometryArray)](shapes: T) -> T:
    """Make `shapes` valid, keeping both halves of a bow-tie and the overlap of two parts."""
    valid_shapes: T = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
    return valid_shapes


def check_self_intersections(shapes: GeometryArray, description: str) -> None:
    """Reject rings with excessive self-intersections, estimated from a sample of edges."""
    rings = shapely.get_rings(shapely.get_parts(shapes))
    for ring in rings[shapely.get_num_coordinates(rings) > 100]:
        points = shapely.get_coordinates(ring)
        stride = len(points) // _SAMPLE_EDGES + 1
        starts = np.arange(0, len(points) - 1, stride)
        edges = shapely.linestrings(np.stack([points[starts], points[starts + 1]], axis=1))
        crossing_count = shapely.STRtree(edges).query(edges, "crosses").shape[1]
        max_crossings = _MAX_CROSSINGS_PER_EDGE * len(edges)
        if crossing_count >= _MIN_CROSSINGS and crossing_count * stride > max_crossings:
            raise InputError(
                f"The {description} has a polygon near {points[0, 0]:g}, {points[0, 1]:g} with "
                "too many self-intersections. Check whether its vertices are out of order."
            )

"""Polygon features with their CRS and attributes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treecensus.geo.grid.lonlat import reproject_geometry
from treecensus.typing import GeometryArray


class PolygonLayer(NamedTuple):
    """Valid, 2D, non-empty polygons or multipolygons, one per feature."""

    shapes: GeometryArray
    crs: str
    # Attribute columns, if requested, in the order of `shapes`.
    fields: Mapping[str, NDArray[Any]] = MappingProxyType({})

    def to_crs(self, crs: str) -> GeometryArray:
        projected: GeometryArray = reproject_geometry(self.shapes, self.crs, crs)
        return projected

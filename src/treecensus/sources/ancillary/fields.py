"""Normalization of the attributes and geometries of user-supplied vector features."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from treecensus.geo.grid.lonlat import LONLAT, parse_crs, reproject_geometry, to_lonlat
from treecensus.geo.shapes import PolygonLayer
from treecensus.io.tables.names import normalize_name
from treecensus.typing import GeometryArray

AttributeColumns = Mapping[str, NDArray[Any]]
# In metres or feet. A segment of this length deviates from its curve by centimetres at most.
_MAX_SEGMENT_LENGTH = 1000


def find_field(fields: AttributeColumns, *names: str) -> str | None:
    """Return the field that matches the first of `names`, ignoring case and punctuation."""
    normalized_names = {normalize_name(name): name for name in reversed(list(fields))}
    matches = (
        name if name in fields else normalized_names.get(normalize_name(name)) for name in names
    )
    return next(filter(None, matches), None)


def to_strings(values: NDArray[Any]) -> NDArray[np.object_]:
    """Convert `values` to trimmed strings, with "" for nulls and no ".0" on whole floats."""
    indices, unique_values = pd.factorize(values)
    texts = [
        f"{value:.15g}" if isinstance(value, float) else _normalize_text(str(value))
        for value in unique_values
    ]
    strings: NDArray[np.object_] = np.array([*texts, ""], object)[indices]
    return strings


def _normalize_text(text: str) -> str:
    """Collapse whitespace and normalize to NFC, since macOS writes decomposed accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def reproject_features(layer: PolygonLayer) -> GeometryArray:
    """Return one valid lon/lat geometry per feature, split at the antimeridian."""
    if parse_crs(layer.crs).is_geographic:
        dense_shapes = layer.shapes.copy()
    else:
        dense_shapes = shapely.segmentize(layer.shapes, _MAX_SEGMENT_LENGTH)
    shapes: GeometryArray = reproject_geometry(dense_shapes, layer.crs, LONLAT)
    west, _, east, _ = shapely.bounds(shapes).T
    is_valid = (west >= -180) & (east <= np.minimum(west + 180, 180)) & shapely.is_valid(shapes)
    for index in np.flatnonzero(~is_valid):
        shapes[index] = to_lonlat(layer.shapes[index], layer.crs)
    return shapes

"""Rasterization of geometries."""

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from rasterio.features import rasterize
from shapely import Geometry

from treecensus.geo.grid.windows import PixelWindow, extract_polygons


def rasterize_mask(geometry_px: Geometry, window: PixelWindow) -> NDArray[np.bool_]:
    """Return the mask of pixels in `window` whose centres lie inside `geometry_px`."""
    if geometry_px.contains(window.polygon):
        return np.ones(window.shape, bool)
    polygons = extract_polygons(shapely.clip_by_rect(geometry_px, *window.pad(1)))
    if not polygons:
        return np.zeros(window.shape, bool)
    # Scale by 2, because GDAL treats an identity transform as missing.
    scaled_polygons = shapely.transform(polygons, lambda points: 2 * (points - window[:2]))
    mask: NDArray[np.bool_] = (
        rasterize(scaled_polygons, window.shape, transform=Affine.scale(2), dtype="uint8") > 0
    )
    return mask

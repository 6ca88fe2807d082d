"""Clip geometries for scene orders: a few simple polygons around the required cells."""

from collections.abc import Iterator

import numpy as np
import shapely
from affine import Affine
from rasterio.features import shapes
from shapely import Geometry

from treecensus.geo.grid.aggregation import sum_blocks
from treecensus.geo.grid.windows import PixelWindow, extract_polygons
from treecensus.typing import BoolArray

# Planet's lower published limit is 500. The rest is reserved for densification on reprojection.
MAX_VERTICES = 450
# Clips overlap by this many cells, which avoids gaps between them and allows histogram matching.
OVERLAP_CELLS = 2
_MAX_COMPONENTS = 400


def iter_clip_candidates(
    required_mask: BoolArray, window: PixelWindow, footprint: Geometry
) -> Iterator[Geometry]:
    """Yield clips for `required_mask`, from tight (may omit small components) to loose."""
    from scipy import ndimage

    block_size, blocks = 1, required_mask
    while True:
        component_count = ndimage.label(blocks)[1]
        if component_count <= _MAX_COMPONENTS:
            clip = _remove_holes(
                _vectorize_blocks(blocks, window, block_size) & footprint, footprint
            )
            selected_polygons = _select_largest_polygons(clip)
            if selected_polygons:
                yield shapely.MultiPolygon(selected_polygons)
            if len(selected_polygons) == len(clip):
                return
        if blocks.size == 1:
            return
        block_size, blocks = 2 * block_size, sum_blocks(blocks, 2, np.uint8) > 0


def _vectorize_blocks(blocks: BoolArray, window: PixelWindow, block_size: int) -> Geometry:
    # Scale by 2, because GDAL treats an identity transform as missing.
    contours = shapes(blocks.view(np.uint8), blocks, transform=Affine.scale(2))
    polygons = [shapely.Polygon(outline["coordinates"][0]) for outline, _ in contours]
    grid_polygons = shapely.transform(polygons, lambda xy: xy * block_size / 2 + window[:2])
    simplified, distance = shapely.simplify(grid_polygons, block_size), block_size + OVERLAP_CELLS
    buffered = shapely.buffer(simplified, distance, join_style="mitre", mitre_limit=1.5)
    return shapely.union_all(buffered)


def _remove_holes(clip: Geometry, footprint: Geometry) -> list[Geometry]:
    """Fill holes, which Planet may reject; slit open those outside `footprint` instead."""
    shells = [shapely.Polygon(polygon.exterior) for polygon in extract_polygons(clip)]
    filled = shapely.union_all(shells) & footprint
    for hole in [ring for polygon in extract_polygons(filled) for ring in polygon.interiors]:
        x, y = shapely.Polygon(hole).point_on_surface().coords[0]
        filled -= shapely.box(x, footprint.bounds[1] - 1, x + 0.02, y)
    return [polygon for polygon in extract_polygons(filled.simplify(1e-3)) if polygon.area >= 1]


def _select_largest_polygons(polygons: list[Geometry]) -> list[Geometry]:
    """Return the largest `polygons` whose total vertex count is within `MAX_VERTICES`."""
    polygons = sorted(polygons, key=lambda polygon: -polygon.area)
    return polygons[: int((np.cumsum(shapely.get_num_coordinates(polygons)) <= MAX_VERTICES).sum())]

"""Compositing of scenes on a pixel grid."""

from collections.abc import Sequence

import shapely
from shapely import Geometry

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.projections import select_working_grid
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.mosaic.composite import SceneComposite
from treecensus.io.raster.reader import RasterPool
from treecensus.sources.scene import Scene


def choose_tile_grid(tile: Tile, scenes: Sequence[Scene], pixel_m: float) -> PixelGrid:
    grid_areas = ((scene.lattice, (scene.footprint & tile.polygon).area) for scene in scenes)
    return select_working_grid(tile, grid_areas, pixel_m)


def compute_footprint(scenes: Sequence[Scene], grid: PixelGrid) -> Geometry:
    """Return the region where `scenes` may contain data, in pixel coordinates of `grid`."""
    outlines = [grid.project_from_grid(scene.outline, scene.lattice) for scene in scenes]
    # Snap to 1/16 pixel, so that rounding leaves no slivers between adjacent files.
    return shapely.union_all(outlines, grid_size=1 / 16)


def build_composite(scenes: Sequence[Scene], grid: PixelGrid, pool: RasterPool) -> SceneComposite:
    layers = [scene.to_layer(pool) for scene in scenes]
    is_categorical = scenes[0].scale is None
    return SceneComposite(layers, grid, len(scenes[0].bands), is_categorical=is_categorical)

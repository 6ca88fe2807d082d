"""Rendering of layers as Web Mercator map tiles."""

import math
from functools import lru_cache
from io import BytesIO
from typing import Any

import morecantile
import numpy as np
import shapely
from PIL import Image
from scipy import ndimage

from treecensus.analysis.dashboard import get_sort_key, get_style
from treecensus.geo.grid.lonlat import get_transformer
from treecensus.io.raster.reader import RasterPool
from treecensus.pipeline.heartbeat import RUN_SCOPE
from treecensus.server.dashboard.layers import (
    IMAGERY_LAYER,
    find_tiles,
    get_dashboard_spec,
    list_layer_files,
    sample_points,
)
from treecensus.server.dashboard.monitor import ResourceNotFoundError, RunSnapshot
from treecensus.typing import Json

TILE_PX, MAX_ZOOM = 256, 21
CROWNS_MIN_ZOOM = 15
_MERCATOR = morecantile.tms.get("WebMercatorQuad")
# Below this zoom, a map tile would read too many per-tile rasters.
_TILE_RASTER_MIN_ZOOM = 9
# Imagery that was not copied to the store may lack overviews. Small runs are exempt.
_UNCOPIED_MIN_ZOOM = 13
# Byte values of 1 % and 25 % reflectance, the visible-light range of most land.
_STRETCH_MIN, _STRETCH_MAX = 25, 128
_RGB = ("red", "green", "blue")


def _compute_min_zoom(snapshot: RunSnapshot, layer: str) -> int:
    plan = snapshot.index.run.plan
    if layer == IMAGERY_LAYER and not plan.copy_imagery:
        return _UNCOPIED_MIN_ZOOM if plan.imagery_km2 > 25 else _TILE_RASTER_MIN_ZOOM
    if layer == IMAGERY_LAYER or layer in get_dashboard_spec(snapshot).tile_styles:
        return _TILE_RASTER_MIN_ZOOM
    # Choose the zoom at which a map tile reads at most about 30 files.
    file_count = len(list_layer_files(snapshot, RUN_SCOPE, layer))
    if file_count <= 30:
        return 0
    return math.ceil(math.log2(360 / math.sqrt(30 * len(plan.tiles) / file_count)))


def describe_layers(snapshot: RunSnapshot, *, with_imagery: bool) -> Json:
    """Describe a run's displayable layers, from its summary and its most advanced tile."""
    leading_tile = max(
        snapshot.tiles, key=lambda t: sum(bool(s.item_id) for s in snapshot.tiles[t].values())
    )
    items = snapshot.get_outputs(leading_tile) + snapshot.get_outputs(RUN_SCOPE)
    has_crowns = any("crowns" in item.json["assets"] for item in items)
    spec = get_dashboard_spec(snapshot)
    styles = {
        name: style for item in items for name in item.layers if (style := get_style(spec, name))
    }
    return {
        "imagery": _compute_min_zoom(snapshot, IMAGERY_LAYER) if items and with_imagery else None,
        "crowns": CROWNS_MIN_ZOOM if has_crowns else None,
        "crown_style": {"column": spec.crown_class_column, "colours": dict(spec.crown_colours)},
        "layers": [
            {"name": name, "min_zoom": _compute_min_zoom(snapshot, name)} | styles[name].legend
            for name in sorted(styles, key=lambda name: get_sort_key(spec, name))
        ],
    }


def render_tile(
    snapshot: RunSnapshot, pool: RasterPool, layer: str, z: int, x: int, y: int
) -> bytes | None:
    """Render map tile `z`/`x`/`y` of `layer` as a PNG, or return None if it has no data."""
    style = get_style(spec := get_dashboard_spec(snapshot), layer)
    if not (style or layer == IMAGERY_LAYER) or not (z <= MAX_ZOOM and max(x, y) < 2**z):
        raise ResourceNotFoundError(f"There is no tile {z}/{x}/{y} of a layer {layer}.")
    if z < _compute_min_zoom(snapshot, layer):
        return None
    tile = morecantile.Tile(x, y, z)
    is_grid = bool(style) and layer not in spec.tile_styles
    tile_ids = [RUN_SCOPE] if is_grid else find_tiles(snapshot, _MERCATOR.bounds(tile))
    files = [file for tile_id in tile_ids for file in list_layer_files(snapshot, tile_id, layer)]
    bands = tuple(style.bands) if style else _RGB
    values = sample_points(pool, files, lambda crs: _project_pixel_centres(tile, crs), bands, 384)
    if values is None:
        return None
    nodata_mask, values = np.isnan(values).all(axis=0), np.nan_to_num(values)
    if not style and snapshot.index.run.plan.is_reflectance:
        values = (values - _STRETCH_MIN) * (255 / (_STRETCH_MAX - _STRETCH_MIN))
    max_value = style.max_value if style else 255
    pixels = np.rint(values.clip(0, max_value) * (255 / max_value)).astype(np.uint8)
    if style and (colours := style.colormap):
        rgba = np.array(list(colours.values()), np.uint8)[pixels[0]]
    else:
        rgba = np.dstack([*pixels, np.full_like(pixels[0], 255)])
    rgba[nodata_mask, 3] = 0
    Image.fromarray(rgba).save(buffer := BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


@lru_cache(maxsize=32)
def _project_pixel_centres(tile: morecantile.Tile, crs: str) -> tuple[Any, Any]:
    """Project the pixel centres of `tile` to `crs`; above zoom 6, interpolate a 16 x 16 grid."""
    left, bottom, right, top = _MERCATOR.xy_bounds(tile)
    point_count, half_pixel = 16 if tile.z > 6 else TILE_PX, (right - left) / TILE_PX / 2
    xs = np.linspace(left + half_pixel, right - half_pixel, point_count)
    ys = np.linspace(top - half_pixel, bottom + half_pixel, point_count)
    points = get_transformer("EPSG:3857", crs).transform(*np.meshgrid(xs, ys))
    x, y = (np.nan_to_num(axis, posinf=1e12, neginf=-1e12) for axis in points)
    zoom = TILE_PX / point_count
    return ndimage.zoom(x, zoom, order=1), ndimage.zoom(y, zoom, order=1)


def get_footprint_bounds(snapshot: RunSnapshot, tile: str) -> list[float]:
    return list(shapely.geometry.shape(snapshot.index.get_tile_plan(tile).footprint).bounds)

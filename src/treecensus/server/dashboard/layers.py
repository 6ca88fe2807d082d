"""Sampling of a run's raster layers and crowns, located through its STAC items."""

import math
import posixpath
from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shapely
from numpy.typing import NDArray

from treecensus.analysis.dashboard import DashboardSpec
from treecensus.geo.grid.lonlat import LONLAT, get_transformer, reproject_geometry
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterAddress, RasterPool, to_rasterio_window
from treecensus.io.store import Store
from treecensus.io.vector.geoparquet import decode_geometries, read_table, set_geometries
from treecensus.pipeline.catalog.json_cache import CachedItem
from treecensus.pipeline.crown_tables import (
    BORDER_CHANGES,
    remove_dropped_crowns,
    select_added_crowns,
)
from treecensus.pipeline.heartbeat import RUN_SCOPE
from treecensus.pipeline.steps import mosaic
from treecensus.products.registry import get_product
from treecensus.server.dashboard.monitor import RunSnapshot
from treecensus.sources.registry import list_delivery_prefixes
from treecensus.typing import Json

IMAGERY_LAYER = "imagery"
MAX_CROWNS = 5000
BandValues = NDArray[np.float32]
Bounds = tuple[float, float, float, float]


class LayerFile(NamedTuple):
    """One raster file of a layer."""

    address: RasterAddress
    grid: PixelGrid
    shape: tuple[int, int]
    bands: dict[str, int]
    nodata: float | None
    # Factor that scales pixel values to 0-255.
    gain: float = 1


def get_asset_path(asset: Json, item_directory: str = "runs/name/part") -> str | None:
    """Return the store path of `asset`, or None if it is external or outside allowed prefixes."""
    path = posixpath.normpath(f"{item_directory}/{asset['href']}")
    is_internal = asset["href"].startswith(".") and "file:checksum" in asset
    prefixes = ("data/", f"{item_directory}/", *list_delivery_prefixes())
    return path if is_internal and path.startswith(prefixes) else None


def read_asset(store: Store, item: CachedItem, name: str) -> bytes:
    return store.read_required(str(get_asset_path(item.json["assets"][name])))


def read_manifest(snapshot: RunSnapshot, tile: str) -> mosaic.MosaicManifest:
    item = snapshot.get_item(tile, mosaic.NAME)
    assert item
    path = get_asset_path(item.json["assets"]["manifest"])
    return _load_manifest(snapshot.index.run.store, str(path))


@lru_cache(maxsize=64)
def _load_manifest(store: Store, path: str) -> mosaic.MosaicManifest:
    return mosaic.MosaicManifest.model_validate_json(store.read_required(path))


def get_dashboard_spec(snapshot: RunSnapshot) -> DashboardSpec:
    load_spec = get_product(snapshot.index.product.name).load_dashboard_spec
    return load_spec() if load_spec else DashboardSpec()


def list_layer_files(snapshot: RunSnapshot, tile_id: str, layer: str) -> list[LayerFile]:
    """List the files of `layer` for `tile_id`; where they overlap, the first takes precedence."""
    store, files = snapshot.index.run.store, []
    for item in snapshot.get_outputs(tile_id):
        files += _parse_layer_files(store, item.content, layer) if layer in item.layers else []
    if layer == IMAGERY_LAYER and not files and snapshot.get_item(tile_id, mosaic.NAME):
        manifest = read_manifest(snapshot, tile_id)
        return [
            LayerFile(s.address, s.lattice, s.extent.shape, s.bands, 0, 255 / (s.scale or 255))
            for s in ([] if manifest.is_copied else manifest.scenes)
        ]
    return files


@lru_cache(maxsize=256)
def _parse_layer_files(store: Store, content: bytes, layer: str) -> list[LayerFile]:
    return [
        LayerFile(
            RasterAddress(store.get_href(str(get_asset_path(asset)))),
            PixelGrid(asset["proj:code"] or asset["proj:wkt2"], tuple(asset["proj:transform"])),
            tuple(asset["proj:shape"]),
            {band["name"]: index for index, band in enumerate(asset["bands"], start=1)},
            float(asset["nodata"]),
        )
        for asset in CachedItem.from_bytes(content).json["assets"].values()
        if asset.get("treecensus:layer") == layer
    ]


def sample_points(
    pool: RasterPool,
    files: list[LayerFile],
    project: Callable[[str], tuple[Any, Any]],
    bands: tuple[str, ...] | None = None,
    max_size_px: int = 2048,
) -> BandValues | None:
    """Sample `files` at points, by band; NaN where unobserved, None if no file covers a point.

    `project` returns the point coordinates in a CRS. Windows larger than `max_size_px` are read
    from overviews.
    """
    samples, project_cached = None, lru_cache(project)
    for layer_file in files:
        x, y = project_cached(layer_file.grid.crs)
        extent = PixelWindow(0, 0, layer_file.shape[1], layer_file.shape[0])
        with np.errstate(invalid="ignore"):
            corners = layer_file.grid.to_column_row(
                *np.meshgrid([x.min(), x.max()], [y.min(), y.max()])
            )
            if any(c.max() < 0 or c.min() > n for c, n in zip(corners, extent[2:], strict=True)):
                continue
            columns, rows = layer_file.grid.to_column_row(x, y)
        mask = (columns >= 0) & (columns < extent.right) & (rows >= 0) & (rows < extent.bottom)
        if samples is not None:
            mask &= np.isnan(samples[0])
        if not mask.any():
            continue
        columns, rows = columns[mask].astype(int), rows[mask].astype(int)
        window = PixelWindow(
            int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1
        )
        height, width = (
            math.ceil(n / max(max(window.shape) / max_size_px, 1)) for n in window.shape
        )
        indexes = [layer_file.bands[band] for band in bands] if bands else [1]
        read_window = methodcaller(
            "read", indexes, window=to_rasterio_window(window), out_shape=(height, width)
        )
        rows = (rows - window.top) * height // window.shape[0]
        columns = (columns - window.left) * width // window.shape[1]
        values = pool.apply(layer_file.address, read_window)[:, rows, columns]
        if samples is None:
            samples = np.full((len(indexes), *mask.shape), np.nan, np.float32)
        samples[:, mask] = np.where(
            (values == layer_file.nodata).all(0), np.nan, values * layer_file.gain
        )
    return samples


def make_projector(longitudes: Any, latitudes: Any) -> Callable[[str], tuple[Any, Any]]:
    return lambda crs: get_transformer(LONLAT, crs).transform(longitudes, latitudes)


def find_tiles(snapshot: RunSnapshot, bounds: Bounds) -> list[str]:
    west, south, east, north = bounds
    tiles = map(Tile.parse, snapshot.tiles)
    return [t.name for t in tiles if west - 1 < t.west <= east and south - 1 < t.south <= north]


def query_crowns(snapshot: RunSnapshot, bounds: Bounds) -> Json:
    """Return the crowns in `bounds` as GeoJSON, merged across tile borders once summarized."""
    features: list[Json] = []
    for table, crs in _read_crown_tables(snapshot, bounds):
        table = table.slice(0, MAX_CROWNS + 1 - len(features))
        shapes = reproject_geometry(decode_geometries(table), crs, LONLAT)
        rows = set_geometries(table, shapes).drop_columns("geometry").to_pylist()
        features += [
            {"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": row}
            for shape, row in zip(shapes, rows, strict=True)
        ]
        if len(features) > MAX_CROWNS:
            return {"type": "FeatureCollection", "features": [], "too_many": True}
    return {"type": "FeatureCollection", "features": features}


def _read_crown_tables(snapshot: RunSnapshot, bounds: Bounds) -> Iterator[tuple[pa.Table, str]]:
    store, (west, south, east, north) = snapshot.index.run.store, bounds
    x, y = pc.field("longitude"), pc.field("latitude")
    in_bounds = (x >= west) & (x <= east) & (y >= south) & (y <= north)
    summary, changes = snapshot.get_item(RUN_SCOPE, snapshot.index.summary_step), None
    if summary and BORDER_CHANGES in summary.json["assets"]:
        changes = read_table(read_asset(store, summary, BORDER_CHANGES)).filter(in_bounds)
        yield select_added_crowns(changes).drop_columns("owned"), LONLAT
    for tile in find_tiles(snapshot, bounds):
        for item in snapshot.get_outputs(tile):
            if asset := item.json["assets"].get("crowns"):
                with store.open(str(get_asset_path(asset))) as file:
                    crowns = pq.read_table(file, filters=in_bounds)
                if changes:
                    crowns = remove_dropped_crowns(crowns, changes, tile)
                yield crowns, item.results["crs"]

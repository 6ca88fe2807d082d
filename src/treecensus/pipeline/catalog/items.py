"""Conversion of catalog entries to STAC 1.1 items.

Links and stored assets have relative hrefs, so that a store is relocatable.
"""

import json
import math
import posixpath
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

import numpy as np
import shapely
from shapely import Geometry

from treecensus.geo.grid.lonlat import compute_bbox, parse_crs
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow, extract_polygons
from treecensus.io.store import Store
from treecensus.pipeline.catalog.entries import Asset, CatalogEntry, Overrides
from treecensus.pipeline.catalog.layout import ROOT_CATALOG, RunPaths, read_json
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.typing import Json

STAC_VERSION = "1.1.0"
JSON_TYPE = "application/json"
ITEM_TYPE = "application/geo+json"
# The extension that each field prefix belongs to.
_EXTENSIONS = {
    "file": "file/v2.1.0",
    "mlm": "mlm/v1.5.2",
    "processing": "processing/v1.2.0",
    "proj": "projection/v2.0.0",
    "table": "table/v1.2.0",
}
_MAX_VERTICES = 2000
_ORIGINAL_PREFIX = "original-"


def publish_item(
    store: Store,
    run: RunPaths,
    product: str,
    entry: CatalogEntry,
    sources: Iterable[tuple[str, str]] = (),
) -> None:
    """Write `entry` as an item of `run`. `sources` are (collection, ID) pairs."""
    path = run.get_item_path(entry.collection, entry.id)
    links = [
        build_link("root", ROOT_CATALOG, path),
        build_link("parent", run.get_collection_path(entry.collection), path),
        build_link("collection", run.get_collection_path(entry.collection), path),
        *(
            build_link("derived_from", run.get_item_path(*source), path, ITEM_TYPE)
            for source in sources
        ),
        *([{"rel": "via", "href": entry.origin, "type": ITEM_TYPE}] if entry.origin else []),
    ]
    start, end = format_timestamp(entry.start), format_timestamp(entry.end)
    properties = {
        "datetime": start if start == end else None,
        "start_datetime": start,
        "end_datetime": end,
        "treecensus:run": run.name,
        "treecensus:product": product,
        **entry.properties,
    }
    assets = {name: to_stac_asset(asset, path) for name, asset in entry.assets.items()}
    item = {
        "type": "Feature",
        "stac_version": STAC_VERSION,
        "stac_extensions": list_extensions(properties, *assets.values()),
        "id": entry.id,
        "collection": run.get_collection_id(entry.collection),
        "bbox": compute_bbox(shapely.geometry.shape(entry.geometry)),
        "geometry": entry.geometry,
        "properties": properties,
        "assets": assets,
        "links": links,
    }
    if overrides := entry.overrides.get(entry.collection, {}).get(entry.id):
        store.write(path, encode_json(override_assets(item, path, overrides)))
    # Committing a tile again must not undo the overrides of the run's summary.
    elif encode_json(restore_assets(read_json(store, path))) != encode_json(item):
        store.overwrite(path, encode_json(item))


def restore_assets(item: Json) -> Json:
    """Return `item` as its step committed it, without overrides."""
    assets = item.get("assets", {})
    originals = {
        name: assets.get(_ORIGINAL_PREFIX + name, asset)
        for name, asset in assets.items()
        if not name.startswith(_ORIGINAL_PREFIX)
    }
    return item | {"assets": originals} if assets else item


def override_assets(item: Json, path: str, overrides: Mapping[str, Asset]) -> Json:
    """Return `item` with exactly `overrides`; a replaced asset is kept as `original-NAME`."""
    assets = restore_assets(item)["assets"]
    for name, asset in overrides.items():
        assets = assets | {name: to_stac_asset(asset, path), _ORIGINAL_PREFIX + name: assets[name]}
    return item | {"assets": assets}


def update_item(store: Store, run: RunPaths, part: str, item_id: str, overrides: Overrides) -> Json:
    """Read the item `item_id`, and rewrite it if its overrides differ from `overrides`."""
    item = json.loads(store.read_required(path := run.get_item_path(part, item_id)))
    updated = override_assets(item, path, overrides.get(part, {}).get(item_id, {}))
    if updated != item:
        store.overwrite(path, encode_json(updated))
    return updated


def apply_overrides(store: Store, run: RunPaths, overrides: Overrides) -> None:
    ids = ((part, item_id) for part, items in overrides.items() for item_id in items)
    list(prefetch_map(lambda pair: update_item(store, run, *pair, overrides), ids, REQUEST_THREADS))


def encode_json(document: Json) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode()


def format_timestamp(timestamp: datetime) -> str:
    return timestamp.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def to_relative_href(target: str, source: str) -> str:
    path = posixpath.relpath(f"/{target}", posixpath.dirname(f"/{source}"))
    return path if path.startswith("../") else f"./{path}"


def build_link(rel: str, target: str, source: str, media_type: str = JSON_TYPE) -> Json:
    return {"rel": rel, "href": to_relative_href(target, source), "type": media_type}


def list_extensions(*groups: Json) -> list[str]:
    prefixes = {name.partition(":")[0] for group in groups for name in group}
    return [
        f"https://stac-extensions.github.io/{extension}/schema.json"
        for prefix, extension in _EXTENSIONS.items()
        if prefix in prefixes
    ]


def to_stac_asset(asset: Asset, source: str) -> Json:
    fields: Json = {
        "href": to_relative_href(asset.path, source) if asset.checksum else asset.path,
        "type": asset.media_type,
        "title": asset.title,
        "roles": list(asset.roles),
        "file:checksum": asset.checksum,
        "file:size": asset.size,
    }
    fields = {name: value for name, value in fields.items() if value is not None} | asset.fields
    if part := asset.part:
        fields |= build_projection_fields(part.lattice, part.box) | {
            "treecensus:layer": part.layer,
            "bands": [{"name": name} for name in part.form.bands],
            "data_type": part.form.dtype,
            # STAC spells the non-finite values as the strings "nan", "inf" and "-inf".
            "nodata": nodata if math.isfinite(nodata := part.form.nodata) else str(nodata),
        }
    return fields


def build_projection_fields(grid: PixelGrid, window: PixelWindow) -> Json:
    return build_crs_fields(grid.crs) | {
        "proj:shape": list(window.shape),
        "proj:transform": list(grid.get_transform(window))[:6],
    }


def build_crs_fields(crs: str) -> Json:
    if crs.startswith("EPSG:"):
        return {"proj:code": crs}
    return {"proj:code": None, "proj:wkt2": parse_crs(crs).to_wkt()}


def to_simplified_geojson(area: Geometry) -> Json:
    """Return `area` as GeoJSON, buffered and simplified if it exceeds `_MAX_VERTICES`."""
    if shapely.get_num_geometries(area) > _MAX_VERTICES / 4:
        area = _coarsen_to_cells(area)
    # With a smaller tolerance, an outline spanning the whole area would exceed the limit.
    tolerance = max(area.envelope.length / 4 / _MAX_VERTICES, 1e-4)
    is_detailed = shapely.get_num_coordinates(area) > 10 * _MAX_VERTICES
    simplified = area if is_detailed else shapely.simplify(area, 1e-6)
    while shapely.get_num_coordinates(simplified) > _MAX_VERTICES:
        area = area.simplify(tolerance / 2)  # Buffering a detailed coastline takes gigabytes.
        simplified = area.buffer(2 * tolerance, join_style="mitre").simplify(tolerance)
        simplified, tolerance = simplified & shapely.box(-180, -90, 180, 90), tolerance * 4
    polygons = extract_polygons(simplified) or [area.envelope]
    shape = polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)
    geometry: Json = json.loads(shapely.to_geojson(shapely.orient_polygons(shape)))
    return geometry


def _coarsen_to_cells(area: Geometry) -> Geometry:
    """Return the union of the coarse grid cells that cover the parts of `area`."""
    cell_size, bounds = area.envelope.length / 256, shapely.bounds(shapely.get_parts(area))
    corners = np.hstack([np.floor(bounds[:, :2] / cell_size), np.ceil(bounds[:, 2:] / cell_size)])
    cells = shapely.union_all(shapely.box(*(np.unique(corners, axis=0) * cell_size).T))
    return cells & shapely.box(-180, -90, 180, 90)

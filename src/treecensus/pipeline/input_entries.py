"""A run's inputs as catalog entries: scenes, ancillary layers and the model."""

import re
from datetime import UTC, datetime, time
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
import shapely
from shapely import Geometry

from treecensus.geo.grid.lonlat import LONLAT, to_lonlat
from treecensus.io.store import Store, compute_cache_key, compute_multihash
from treecensus.models.card import ModelCard
from treecensus.pipeline.ancillary import AOI, AncillaryLayer
from treecensus.pipeline.catalog.entries import Asset, CatalogEntry
from treecensus.pipeline.catalog.items import build_projection_fields, to_simplified_geojson
from treecensus.pipeline.catalog.layout import get_data_directory
from treecensus.pipeline.plan import Plan, TilePlan
from treecensus.sources.scene import Scene
from treecensus.typing import Json

if TYPE_CHECKING:
    from treecensus.io.vector.labels import CrownLabels

SCENES, ANCILLARY, MODEL = "scenes", "ancillary", "model"
_GEOTIFF = "image/tiff; application=geotiff"
_MEDIA_TYPES = {".tif": _GEOTIFF, ".tiff": _GEOTIFF, ".jp2": "image/jp2", ".vrt": "application/xml"}


def compute_scene_id(scene: Scene) -> str:
    """Return a filename-safe ID that is unique to the scene's content and read settings."""
    safe_name = re.sub(r"[^A-Za-z0-9_-]+", "_", scene.name)[:100]
    return f"{safe_name}-{compute_cache_key(scene.model_dump_json())[:10]}"


def get_asset_item_id(kind: str, asset: Asset) -> str:
    return f"{kind}-{str(asset.checksum)[4:20]}"


def get_acquisition_period(scene: Scene) -> tuple[datetime, datetime, str]:
    """Return a scene's (start, end, precision), using the file time since STAC requires a time."""
    if scene.date:
        day = datetime.combine(scene.date, time(), UTC)
        return day, day, "day"
    if scene.year:
        year_end = datetime(scene.year, 12, 31, 23, 59, 59, tzinfo=UTC)
        return datetime(scene.year, 1, 1, tzinfo=UTC), year_end, "year"
    file_time = scene.modified or datetime.fromtimestamp(0, UTC)
    return file_time, file_time, "file-time"


def build_scene_entry(scene: Scene, collection: str) -> CatalogEntry:
    start, end, date_precision = get_acquisition_period(scene)
    return CatalogEntry(
        id=compute_scene_id(scene),
        collection=collection,
        geometry=to_simplified_geojson(scene.footprint),
        start=start,
        end=end,
        assets={"image": _build_scene_asset(scene)},
        origin=scene.origin,
        properties={
            "title": scene.name,
            "treecensus:date_known_to": date_precision,
            "treecensus:parameters": scene.model_dump(
                include={"identity", "access", "bands", "scale"}
            ),
        },
    )


def list_tile_scenes(tile: TilePlan) -> list[tuple[str, Scene]]:
    """Return each input scene of `tile` with the name of its collection."""
    groups = {SCENES: tile.scenes, ANCILLARY: tile.ancillary_scenes}
    return [(collection, scene) for collection, scenes in groups.items() for scene in scenes]


def _build_scene_asset(scene: Scene) -> Asset:
    media_type = _MEDIA_TYPES.get(PurePosixPath(scene.href).suffix.lower())
    fields = build_projection_fields(scene.lattice, scene.extent)
    return Asset(path=scene.href, media_type=media_type, fields=fields)


def store_layer(
    store: Store,
    name: str,
    layer: AncillaryLayer,
    mapped_geometry: Json,
    start: datetime,
    end: datetime,
) -> CatalogEntry:
    """Write `layer` to the store and return its entry, with an asset per raster tile."""
    asset = _store_asset(
        store, layer.content, ANCILLARY, f"{name}.{layer.suffix}", layer.media_type
    )
    tiles = {
        f"tile-{number:04}": _build_scene_asset(scene)
        for number, scene in enumerate(layer.scenes, start=1)
    }
    return CatalogEntry(
        id=get_asset_item_id(name, asset),
        collection=ANCILLARY,
        geometry=to_simplified_geojson(layer.area) if layer.area else mapped_geometry,
        start=start,
        end=end,
        assets={name: asset, **tiles},
        # Strip the query string, which may contain a signature.
        properties={"title": f"{name}: {layer.source.partition('?')[0].rpartition('/')[2]}"},
    )


def list_stored_inputs(plan: Plan, *names: str) -> list[tuple[str, str]]:
    """Return the (collection, ID) of the AOI and of each of `names` that `plan` has.

    `names` are ancillary layers or `labels`.
    """
    assets = {**plan.layers, "labels": plan.labels}
    return [
        (ANCILLARY, get_asset_item_id(name, asset))
        for name in (AOI, *names)
        if (asset := assets.get(name))
    ]


def store_model(store: Store, content: bytes, card: ModelCard, area: Geometry) -> CatalogEntry:
    """Copy the model to the store, so that all workers read the same file; return its entry."""
    asset = _store_asset(store, content, MODEL, "model.safetensors", "application/octet-stream")
    bands = [{"name": band} for band in card.bands]
    fields = {"mlm:artifact_type": "safetensors.torch.save_file", "bands": bands}
    asset = asset.model_copy(update={"roles": ("mlm:model", "mlm:weights"), "fields": fields})
    created = datetime.fromisoformat(card.created).replace(tzinfo=UTC)
    return CatalogEntry(
        id=get_asset_item_id(MODEL, asset),
        collection=MODEL,
        geometry=to_simplified_geojson(area),
        start=created,
        end=created,
        assets={"model": asset},
        properties=_build_mlm_properties(card)
        | {"bands": bands, "treecensus:card": card.model_dump(mode="json")},
    )


def store_labels(store: Store, labels: CrownLabels, start: datetime, end: datetime) -> CatalogEntry:
    """Store `labels` as GeoParquet, with a `role` of crown or area, and return their entry."""
    import pyarrow as pa

    from treecensus.io.vector.geoparquet import MEDIA_TYPE, serialize_table, set_geometries

    crowns, area = labels.crowns.to_crs(LONLAT), to_lonlat(labels.areas.shapes, labels.areas.crs)
    areas = shapely.get_parts(area)
    roles = pa.table({"role": ["crown"] * len(crowns) + ["area"] * len(areas)})
    table = set_geometries(roles, np.concatenate([crowns, areas]))
    asset = _store_asset(
        store, serialize_table(table, LONLAT), "labels", "labels.parquet", MEDIA_TYPE
    )
    return CatalogEntry(
        id=get_asset_item_id("labels", asset),
        collection=ANCILLARY,
        geometry=to_simplified_geojson(area),
        start=start,
        end=end,
        assets={"labels": asset},
        properties={"title": "Labels for bias correction"},
    )


def _store_asset(store: Store, content: bytes, kind: str, name: str, media_type: str) -> Asset:
    checksum = compute_multihash(content)
    path = f"{get_data_directory(kind, checksum[4:20])}/{name}"
    store.write(path, content)
    return Asset(path=path, media_type=media_type, checksum=checksum, size=len(content))


def _build_mlm_properties(card: ModelCard) -> Json:
    def describe_tensor(channels: int, axis: str, data_type: str) -> Json:
        order = ["batch", axis, "height", "width"]
        return {"shape": [-1, channels, -1, -1], "dim_order": order, "data_type": data_type}

    input_fields = {"name": "image", "bands": list(card.bands)}
    architecture = card.architecture
    output_fields: Json = {"name": architecture.output_name, "tasks": [architecture.tasks[0]]}
    output_fields["result"] = describe_tensor(architecture.logit_count, "levels", "float32")
    return {
        "description": f"{card.training_data} {card.limits}".strip() or card.name,
        "gsd": card.pixel_m,
        "mlm:name": card.name,
        "mlm:architecture": architecture.description,
        "mlm:framework": "PyTorch",
        "mlm:tasks": list(architecture.tasks),
        "mlm:input": [input_fields | {"input": describe_tensor(len(card.bands), "bands", "uint8")}],
        "mlm:output": [output_fields],
    }

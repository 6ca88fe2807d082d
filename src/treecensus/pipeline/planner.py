"""Plan construction; all input is validated here, before any write or inference."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import shapely
from pyproj import Geod
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import to_lonlat
from treecensus.geo.grid.projections import select_equal_area_crs
from treecensus.geo.grid.tiles import Tile, find_intersecting_tiles, make_tile_clipper
from treecensus.io.store import Store, compute_cache_key, compute_multihash, is_local
from treecensus.pipeline import input_entries, satellite_planning
from treecensus.pipeline.ancillary import AncillaryCollector
from treecensus.pipeline.catalog.collections import publish_root
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.catalog.items import publish_item, to_simplified_geojson
from treecensus.pipeline.catalog.layout import RunPaths, check_store_format
from treecensus.pipeline.config import RunConfig, SatelliteRunConfig
from treecensus.pipeline.imagery_plan import (
    MIN_SQUARE_DEGREES,
    ImageryPlan,
    complete_tile_plans,
    plan_imagery,
)
from treecensus.pipeline.legacy_identities import LegacyIdentities
from treecensus.pipeline.plan import Plan, Run, TilePlan, serialize_tile_plans
from treecensus.pipeline.step import ProductPipeline
from treecensus.runtime import REQUEST_THREADS, count_usable_cores, prefetch_map
from treecensus.sources.ancillary.landcover import LandCover, find_landcover
from treecensus.sources.compositing import choose_tile_grid

if TYPE_CHECKING:
    from treecensus.io.vector.labels import CrownLabels

log = logging.getLogger(__name__)
MAX_SCENES_PER_TILE = 65_535  # scene numbers are stored as uint16
# About 2 km: more than the margin that any window reads beyond the mapped area.
_CONTEXT_DEGREES = 0.02


def make_plan(product: ProductPipeline, config: RunConfig) -> Run:
    store = Store(config.store)
    check_store_format(store)
    weights, card = product.read_configured_model(config)
    aoi = _read_aoi(config.aoi)
    imagery_plan = plan_imagery(product, config, card, aoi)
    legacy = LegacyIdentities(store)
    scenes, mapped_area = legacy.restore_scenes(imagery_plan.scenes), imagery_plan.mapped_area
    imagery_plan = imagery_plan._replace(scenes=scenes)
    labels = _read_labels(config, mapped_area)
    ancillary = AncillaryCollector(mapped_area, imagery_plan.last_date)
    product.collect_layers(config, ancillary)
    ancillary.replace_scenes(legacy.restore_scenes)
    if config.aoi:
        ancillary.add_aoi(config.aoi, aoi)
    if landcover := find_landcover(config, mapped_area):
        landcover = LandCover(scenes=legacy.restore_scenes(landcover.scenes), keep=landcover.keep)
    tiles = list(_plan_tiles(imagery_plan, aoi, landcover))
    cost = complete_tile_plans(config, imagery_plan, tiles, store)

    publish_root(store)
    legacy.save_aliases()
    time_range = min(tile.start for tile in tiles), max(tile.end for tile in tiles)
    model_entry = input_entries.store_model(store, weights, card, mapped_area)
    labels_entry = input_entries.store_labels(store, labels, *time_range) if labels else None
    layer_entries = {
        name: input_entries.store_layer(store, name, layer, model_entry.geometry, *time_range)
        for name, layer in ancillary.layers.items()
    }
    entries = [
        input_entries.build_scene_entry(scene, collection)
        for tile in tiles
        for collection, scene in input_entries.list_tile_scenes(tile)
    ]
    entries += [model_entry, *filter(None, [labels_entry]), *layer_entries.values()]
    input_ids = _publish_inputs(store, config.name, product.name, entries)

    tiles_jsonl, byte_ranges = serialize_tile_plans(tiles)
    years = {scene.year for scene in scenes} or {tile.start.year for tile in tiles}
    extent = mapped_area if aoi is None else aoi
    areas_m2 = {t.tile: _compute_area_m2(shapely.geometry.shape(t.footprint)) for t in tiles}
    scene_count = cost.scene_count if imagery_plan.search else len(input_ids[input_entries.SCENES])
    plan = Plan(
        name=config.name,
        product=product.name,
        step_versions=product.step_versions,
        method=config.model_dump(mode="json", exclude=set(SatelliteRunConfig.model_fields)),
        precision=config.compute.precision,
        copy_imagery=config.copy_imagery or not _can_read_in_place(imagery_plan, store),
        year=config.year or (years.pop() if len(years) == 1 else None),
        card=card,
        model=model_entry.assets["model"],
        labels=labels_entry.assets["labels"] if labels_entry else None,
        layers={name: entry.assets[name] for name, entry in layer_entries.items()},
        rules=ancillary.rules,
        equal_area_crs=config.equal_area_crs or select_equal_area_crs(extent),
        tiles_key=compute_multihash(tiles_jsonl),
        tiles=byte_ranges,
        tile_pixels={t: round(area / imagery_plan.pixel_m**2) for t, area in areas_m2.items()},
        tiles_without_imagery=_find_tiles_without_imagery(aoi, imagery_plan),
        imagery_km2=round(_compute_area_m2(mapped_area) / 1e6, 4),
        is_reflectance=imagery_plan.is_reflectance,
        expected_scenes=scene_count,
        order_km2=cost.area_km2,
        until=product.resolve_last_step(config.until),
        source=imagery_plan.source_reference,
        search=imagery_plan.search,
        budget_km2=imagery_plan.budget_km2,
        inputs=input_ids,
    )
    run = Run(store, compute_cache_key(plan.model_dump_json()), plan, config.compute)
    run.save(tiles_jsonl)
    return run


def _publish_inputs(
    store: Store, run_name: str, product_name: str, entries: list[CatalogEntry]
) -> dict[str, list[str]]:
    """Write one STAC item per distinct entry, and return the item IDs by collection."""
    unique_entries, paths = {entry.id: entry for entry in entries}.values(), RunPaths(run_name)
    # On a local disk, additional threads only contend for the GIL.
    thread_count = count_usable_cores() if store.is_local else REQUEST_THREADS
    publish_entry = partial(publish_item, store, paths, product_name)
    list(prefetch_map(publish_entry, unique_entries, thread_count))
    return {
        collection: [entry.id for entry in unique_entries if entry.collection == collection]
        for collection in (input_entries.SCENES, input_entries.ANCILLARY, input_entries.MODEL)
    }


def _find_tiles_without_imagery(aoi: Geometry | None, imagery_plan: ImageryPlan) -> list[str]:
    aoi_tiles = find_intersecting_tiles(aoi) if aoi else []
    if tile_ids := [tile.name for tile in aoi_tiles if tile not in imagery_plan.tile_areas]:
        log.warning("%d tiles of the AOI have no imagery and remain unobserved", len(tile_ids))
    return tile_ids


def _compute_area_m2(area: Geometry) -> float:
    return float(Geod(ellps="WGS84").geometry_area_perimeter(shapely.orient_polygons(area))[0])


def _can_read_in_place(imagery_plan: ImageryPlan, store: Store) -> bool:
    are_scenes_fast = all(is_local(s.href) and not s.is_striped for s in imagery_plan.scenes)
    return store.is_local and not imagery_plan.search and are_scenes_fast


def _read_aoi(aoi: str | None) -> Geometry | None:
    if aoi is None:
        return None
    from treecensus.io.vector.aoi import read_area

    return read_area(aoi)


def _read_labels(config: RunConfig, mapped_area: Geometry) -> CrownLabels | None:
    if config.labels is None:
        return None
    from treecensus.io.vector.labels import read_labels

    labels = read_labels(config.labels, config.areas)
    if (to_lonlat(labels.areas.shapes, labels.areas.crs) & mapped_area).area < MIN_SQUARE_DEGREES:
        raise InputError(
            f"The labelled areas of {config.labels} do not overlap this run's imagery. Bias "
            "correction requires labels from the run's region."
        )
    return labels


def _plan_tiles(
    imagery_plan: ImageryPlan, aoi: Geometry | None, landcover: LandCover | None
) -> Iterator[TilePlan]:
    scenes, windows = imagery_plan.scenes, imagery_plan.windows
    footprints = shapely.STRtree([scene.footprint for scene in scenes])
    shapely.prepare(aoi)
    clip_to_tile = make_tile_clipper(aoi)
    for tile, tile_area in imagery_plan.tile_areas.items():
        # Buffering a detailed coastline is slow.
        simplified_area = tile_area.simplify(_CONTEXT_DEGREES / 20)
        context_area = to_lonlat(simplified_area.buffer(_CONTEXT_DEGREES, quad_segs=1), "EPSG:4326")
        scene_indices = sorted(footprints.query(context_area, "intersects"))
        tile_scenes = [scenes[index] for index in scene_indices]
        if len(tile_scenes) > MAX_SCENES_PER_TILE:
            raise InputError(
                f"{tile.name} has {len(tile_scenes):,} scenes; the limit is "
                f"{MAX_SCENES_PER_TILE:,}."
            )
        periods = [input_entries.get_acquisition_period(scene)[:2] for scene in tile_scenes]
        periods = periods or [satellite_planning.to_datetime_range(windows[tile])]
        yield TilePlan(
            tile=tile.name,
            lattice=choose_tile_grid(tile, tile_scenes, imagery_plan.pixel_m),
            area=_clip_aoi(tile, aoi, clip_to_tile),
            scenes=tile_scenes,
            landcover=landcover and landcover.filter_by_area(context_area),
            footprint=to_simplified_geojson(tile_area),
            start=min(start for start, _ in periods),
            end=max(end for _, end in periods),
            window=windows.get(tile),
        )


def _clip_aoi(
    tile: Tile, aoi: Geometry | None, clip_to_tile: Callable[[Tile], Geometry]
) -> str | None:
    if aoi is None or aoi.contains(tile.padded_polygon):
        return None
    return str(clip_to_tile(tile).normalize().wkb_hex)

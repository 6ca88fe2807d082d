"""Imagery planning: the source scenes, and the area that they cover in each tile."""

from datetime import date
from typing import NamedTuple

import shapely
from shapely import Geometry

from treecensus.config import load_config
from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import compute_bbox
from treecensus.geo.grid.tiles import Tile, check_tile_count, split_into_tiles
from treecensus.geo.grid.windows import extract_polygons
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.store import Store
from treecensus.models.card import ModelCard
from treecensus.pipeline import input_entries, satellite_planning
from treecensus.pipeline.config import RunConfig, SatelliteRunConfig
from treecensus.pipeline.plan import TilePlan
from treecensus.pipeline.step import ProductPipeline
from treecensus.sources.base import ImagerySource, OrderCost, SourceReference
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.radiometry import check_value_encoding, detect_value_encoding
from treecensus.sources.registry import find_source
from treecensus.sources.scene import Scene
from treecensus.sources.search import SceneSearch, build_local_search

# Tiles with less than about one pixel of imagery are dropped.
MIN_SQUARE_DEGREES = 1e-11


class ImageryPlan(NamedTuple):
    # Empty if each tile searches for its own scenes.
    scenes: list[Scene]
    mapped_area: Geometry
    tile_areas: dict[Tile, Geometry]
    pixel_m: float
    is_reflectance: bool
    source: ImagerySource
    source_reference: SourceReference | None
    # Only for satellite imagery: the search parameters, and each tile's date window.
    search: SceneSearch | None
    windows: dict[Tile, DateWindow]
    budget_km2: float | None

    @property
    def last_date(self) -> date | None:
        """The latest acquisition date, or the end of its year; None if neither is known."""
        dates = [
            input_entries.get_acquisition_period(scene)[1].date()
            for scene in self.scenes
            if scene.date or scene.year
        ]
        return max(dates or [window.last for window in self.windows.values()], default=None)


def plan_imagery(
    product: ProductPipeline, config: RunConfig, card: ModelCard, aoi: Geometry | None
) -> ImageryPlan:
    satellite = config if isinstance(config, SatelliteRunConfig) else None
    source_name, source = find_source(config.imagery, include_satellites=bool(satellite))
    options = load_config(source.options_type, None, config.source_options).model_dump(mode="json")
    reference = SourceReference(name=source_name, options=options) if source_name else None
    input_spec = InputSpec(
        card.bands, card.pixel_m, accepts_any_resolution=bool(satellite) and not config.model
    )
    result = source.search(config, aoi, input_spec)
    scenes, search = ([], result) if isinstance(result, SceneSearch) else (result, None)
    if not (scenes or search):
        raise InputError(f"The source {config.imagery} has no scenes for aoi={config.aoi}.")
    is_reflectance = not scenes or any(scene.is_reflectance for scene in scenes)
    product.check_default_model(config, is_reflectance)
    if product.has_inference(config.until):
        check_value_encoding(card, detect_value_encoding(scenes))
    mapped_area = _compute_mapped_area(config, aoi, scenes)
    tile_areas = {
        tile: area
        for tile, area in split_into_tiles(mapped_area).items()
        if area.area >= MIN_SQUARE_DEGREES
    }
    check_tile_count(len(tile_areas))
    pixel_m, windows = card.pixel_m, {}
    if satellite and (search := search or build_local_search(satellite, scenes)):
        windows = satellite_planning.compute_date_windows(satellite, tile_areas, scenes)
        dates = satellite_planning.check_scene_dates(search, scenes, windows)
        pixel_m = source.choose_pixel_size(search, scenes, mapped_area, dates, input_spec)
    # A budget that no source can spend must not change the plan's key.
    budget_km2 = satellite.budget_km2 if satellite and (search or reference) else None
    return ImageryPlan(
        scenes,
        mapped_area,
        tile_areas,
        pixel_m,
        is_reflectance,
        source,
        reference,
        search,
        windows,
        budget_km2,
    )


def complete_tile_plans(
    config: RunConfig, imagery_plan: ImageryPlan, tiles: list[TilePlan], store: Store
) -> OrderCost:
    """Assign reference scenes and budget allowances to `tiles`, and return their expected cost."""
    source, search = imagery_plan.source, imagery_plan.search
    if search and search.reference == "files":
        assert isinstance(config, SatelliteRunConfig)
        satellite_planning.assign_reference_scenes(config, search, tiles)
    requests = (
        tile.build_request(config.name, imagery_plan.source_reference, search) for tile in tiles
    )
    costs = {request.tile_id: source.estimate_cost(request) for request in requests}
    if (budget_km2 := imagery_plan.budget_km2) is not None:
        allocations = source.allocate_budget(budget_km2, costs, search, store, config.name)
        for tile in tiles:
            tile.allowance_km2, tile.top_ups = allocations.get(tile.tile, (None, 0))
    scene_count, area_km2 = map(sum, zip(*costs.values(), strict=True))
    # Adjacent tiles share listed scenes, which are counted once.
    listed_count = len({scene.href for tile in tiles for scene in tile.scenes})
    return OrderCost(listed_count or scene_count, round(area_km2, 1))


def _compute_mapped_area(config: RunConfig, aoi: Geometry | None, scenes: list[Scene]) -> Geometry:
    """Return the part of `aoi` that `scenes` cover, or all of it if tiles search for scenes."""
    if not scenes:
        if aoi is None or aoi.area < MIN_SQUARE_DEGREES:
            raise InputError(
                f"The source {config.imagery} requires an area of interest: set --aoi."
            )
        return aoi
    footprint = shapely.union_all([scene.footprint for scene in scenes])
    mapped_area = (
        footprint if aoi is None else shapely.MultiPolygon(extract_polygons(footprint & aoi))
    )
    if mapped_area.area < MIN_SQUARE_DEGREES:
        west, south, east, north = compute_bbox(footprint)
        raise InputError(
            f"There is no imagery in the area {config.aoi}. The imagery lies within "
            f"{west:.4f},{south:.4f},{east:.4f},{north:.4f} (west,south,east,north)."
        )
    return mapped_area

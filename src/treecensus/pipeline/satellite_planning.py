"""Satellite-specific planning: each tile's date window and reference scenes.

Nothing here searches tile by tile or orders imagery, so a continent is planned in seconds.
"""

import datetime as dt
import logging
from collections.abc import Mapping, Sequence

import shapely
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.mosaic.seasons import DateWindow, get_default_window
from treecensus.pipeline.config import SatelliteRunConfig
from treecensus.pipeline.plan import TilePlan
from treecensus.sources.files.scenes import read_reference_scenes
from treecensus.sources.scene import Scene
from treecensus.sources.search import SceneSearch, get_date_range

log = logging.getLogger(__name__)


def compute_date_windows(
    config: SatelliteRunConfig, tile_areas: Mapping[Tile, Geometry], scenes: Sequence[Scene]
) -> dict[Tile, DateWindow]:
    if config.dates:
        return dict.fromkeys(tile_areas, config.dates)
    if config.phenology:
        from treecensus.sources.ancillary.phenology import compute_phenology_windows

        assert config.year
        return compute_phenology_windows(
            tile_areas, config.year, config.phenology, config.forest_type
        )
    if scenes:
        return dict.fromkeys(tile_areas, get_date_range(scenes))
    if not config.year or config.budget_km2:
        raise InputError(
            f"The source {config.imagery} requires dates: set --dates 2019-10-01/2019-11-15, or "
            "--year with --phenology for a date window per tile."
        )
    log.warning("Without --dates or --phenology, the date window in the tropics is the whole year")
    return {tile: get_default_window(config.year, tile.south + 0.5) for tile in tile_areas}


def check_scene_dates(
    search: SceneSearch, scenes: Sequence[Scene], windows: Mapping[Tile, DateWindow]
) -> DateWindow:
    """Return the widest date window of any tile; raise if all of `scenes` are outside it."""
    first_dates, last_dates = zip(*windows.values(), strict=True)
    window = DateWindow(min(first_dates), max(last_dates)).widen(search.placement.max_widen_days)
    if scenes and not any(scene.date and window.contains(scene.date) for scene in scenes):
        raise InputError(
            f"No scene is dated {window.first} to {window.last}, the widest date window. The "
            f"scenes are from {get_date_range(scenes)}."
        )
    return window


def assign_reference_scenes(
    config: SatelliteRunConfig, search: SceneSearch, tiles: list[TilePlan]
) -> None:
    scenes = read_reference_scenes(config, search.bands)
    footprints = shapely.STRtree([scene.footprint for scene in scenes])
    for tile in tiles:
        indices = footprints.query(shapely.geometry.shape(tile.footprint), "intersects")
        tile.reference = [scenes[index] for index in sorted(indices)]
    if not any(tile.reference for tile in tiles):
        raise InputError(
            f"The reference {config.reference} does not overlap the AOI. Use another --reference."
        )


def to_datetime_range(window: DateWindow) -> tuple[dt.datetime, dt.datetime]:
    return (
        dt.datetime.combine(window.first, dt.time(), dt.UTC),
        dt.datetime.combine(window.last, dt.time(23, 59, 59), dt.UTC),
    )

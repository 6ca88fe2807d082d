"""Validation and collection of the ancillary layers of a dead-trees run."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT
from treecensus.io.raster.reader import RasterPool
from treecensus.pipeline.ancillary import AncillaryCollector
from treecensus.products.dead_trees.config import (
    CLASS_CODE_RANGE,
    UNITS_PER_HA,
    DeadTreesAnalysisConfig,
    DeadTreesConfig,
    DeadTreesRules,
)
from treecensus.sources.ancillary.hansen import LOSS_LAYER, find_hansen_scenes
from treecensus.sources.ancillary.rasters import MapSampler, find_map_scenes

if TYPE_CHECKING:
    from treecensus.products.dead_trees.damage import RecordFilter

log = logging.getLogger(__name__)
AGENT_LEVELS_PATH = Path(__file__).with_name("agent_levels.csv")
# The paper uses records from 2012 to 2020.
_LOOKBACK_YEARS = 8


def collect_layers(config: DeadTreesConfig, ancillary: AncillaryCollector) -> None:
    analysis = config.analysis
    rules = DeadTreesRules(drought_types=analysis.drought_types or ())
    if config.zones:
        ancillary.add_zones(config.zones, config.zone_field)
    if analysis.forest_types:
        scenes = find_map_scenes(analysis.forest_types, "map of forest types")
        ancillary.add_map("forest_types", analysis.forest_types, scenes)
    if analysis.forest_type_names:
        ancillary.add_legend("forest_type_names", analysis.forest_type_names)
    if analysis.live_trees and analysis.live_trees_per:
        scenes = find_map_scenes(analysis.live_trees, "live-tree map")
        ancillary.add_map("live_trees", analysis.live_trees, scenes)
        rules.live_units_per_ha = UNITS_PER_HA[analysis.live_trees_per]
    if analysis.hansen:
        scenes = find_hansen_scenes(analysis.hansen, LOSS_LAYER)
        ancillary.add_map("hansen", analysis.hansen, scenes)
        rules.last_year = ancillary.resolve_last_year(analysis.last_year, "hansen")
    if analysis.has_agents:
        _add_agents(analysis, ancillary, rules)
    ancillary.rules = rules.model_dump()


def _add_agents(
    analysis: DeadTreesAnalysisConfig, ancillary: AncillaryCollector, rules: DeadTreesRules
) -> None:
    from treecensus.products.dead_trees.agents import AgentHierarchy, split_agents
    from treecensus.products.dead_trees.damage import read_agent_levels, read_fires, read_surveys

    url = analysis.agent_levels or str(AGENT_LEVELS_PATH)
    ancillary.add_table("agent_levels", url, levels := read_agent_levels(url))
    if analysis.surveys:
        surveys = read_surveys(
            analysis.surveys, _build_record_filter(analysis, ancillary, "surveys")
        )
        ancillary.add_table("surveys", analysis.surveys, surveys)
        agents = {
            agent for text in surveys["agents"].unique().to_pylist() for agent in split_agents(text)
        }
        hierarchy = AgentHierarchy(levels.to_pandas())
        if unknown_agents := sorted(agent for agent in agents if not hierarchy.get_groups(agent)):
            log.warning(
                "%d damage agents are not in the agent levels table, so each forms its own group: "
                "%s",
                len(unknown_agents),
                ", ".join(unknown_agents[:10]),
            )
    if analysis.fires:
        fires = read_fires(analysis.fires, _build_record_filter(analysis, ancillary, "fires"))
        ancillary.add_table("fires", analysis.fires, fires)
    if analysis.survey_points:
        rules.drought_types = _add_drought_types(analysis, ancillary)


def _add_drought_types(
    analysis: DeadTreesAnalysisConfig, ancillary: AncillaryCollector
) -> tuple[int, ...]:
    """Add the survey points and return the drought-prone forest types, shared by all tiles."""
    import pyarrow as pa

    from treecensus.geo.zonal.class_sums import to_class_codes
    from treecensus.products.dead_trees.agents import find_drought_prone_types
    from treecensus.products.dead_trees.damage import read_drought_points

    url = str(analysis.survey_points)
    points = read_drought_points(url, _build_record_filter(analysis, ancillary, "survey_points"))
    with RasterPool() as pool:
        sampler = MapSampler(ancillary.layers["forest_types"].scenes, pool, CLASS_CODE_RANGE)
        forest_types = sampler.sample_points(points[:, 0], points[:, 1], LONLAT)
    rows = find_drought_prone_types(
        to_class_codes(forest_types), analysis.drought_min_pct, analysis.drought_min_points
    )
    table = pa.Table.from_pandas(rows, preserve_index=False).replace_schema_metadata()
    ancillary.add_table("survey_points", url, table)
    if not rows["is_prone"].any():
        log.warning(
            "%s has too few drought points in the area to classify any forest type as "
            "drought-prone",
            url,
        )
    return tuple(rows["forest_type"][rows["is_prone"]].tolist())


def _build_record_filter(
    analysis: DeadTreesAnalysisConfig, ancillary: AncillaryCollector, setting: str
) -> RecordFilter:
    from treecensus.products.dead_trees.damage import RecordFilter

    last_year = ancillary.resolve_last_year(analysis.last_year, setting)
    if (first_year := analysis.first_year or last_year - _LOOKBACK_YEARS) > last_year:
        raise InputError(
            f"`analysis.first_year` ({first_year}) is after the last year ({last_year})."
        )
    # A fire that started after the last acquisition cannot have killed the mapped trees.
    last_day = None if analysis.last_year else ancillary.last_date
    return RecordFilter(ancillary.buffered_area, first_year, last_year, last_day)

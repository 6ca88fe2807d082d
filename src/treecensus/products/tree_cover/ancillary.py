"""Validation and collection of the ancillary layers of a tree-cover run."""

from treecensus.errors import InputError
from treecensus.pipeline.ancillary import AncillaryCollector
from treecensus.products.tree_cover.config import TreeCoverConfig, TreeCoverRules
from treecensus.sources.ancillary.hansen import COVER_LAYER, find_hansen_scenes
from treecensus.sources.ancillary.landcover import (
    NAMED_MAPS,
    NLCD_CODES,
    WORLDCOVER_CODES,
    find_landcover,
)
from treecensus.sources.ancillary.rasters import find_map_scenes


def collect_layers(config: TreeCoverConfig, ancillary: AncillaryCollector) -> None:
    analysis = config.analysis
    ancillary.rules = analysis.model_dump(include=set(TreeCoverRules.model_fields) - {"last_year"})
    if config.zones:
        ancillary.add_zones(config.zones, config.zone_field, analysis.region_field)
    for name, description in (("canopy_height", "canopy height map"), ("other_cover", "cover map")):
        if source := getattr(analysis, name):
            ancillary.add_map(name, source, find_map_scenes(source, description))
    if analysis.rainfall:
        from treecensus.products.tree_cover.rainfall import find_rainfall_scenes

        ancillary.add_map("rainfall", analysis.rainfall, find_rainfall_scenes(analysis.rainfall))
    if analysis.landcover:
        _add_landcover(config, analysis.landcover, ancillary)
    if analysis.landcover_names:
        ancillary.add_legend("landcover_names", analysis.landcover_names)
    if analysis.hansen:
        scenes = find_hansen_scenes(analysis.hansen, COVER_LAYER)
        ancillary.add_map("hansen", analysis.hansen, scenes)
        ancillary.rules["last_year"] = ancillary.resolve_last_year(analysis.last_year, "hansen")
    if analysis.reported:
        from treecensus.products.tree_cover.reported_areas import read_reported_areas

        year = analysis.last_year or (ancillary.last_date.year if ancillary.last_date else None)
        zone_names = ancillary.zones.names[1:] if ancillary.zones else []
        table = read_reported_areas(analysis.reported, zone_names, year)
        ancillary.add_table("reported", analysis.reported, table)


def _add_landcover(config: TreeCoverConfig, source: str, ancillary: AncillaryCollector) -> None:
    if source.lower() in NAMED_MAPS:
        landcover_config = config.model_copy(update={"landcover": source})
        if named_map := find_landcover(landcover_config, ancillary.mapped_area):
            ancillary.add_map("landcover", source, named_map.scenes)
        return
    codes = {0.0}
    ancillary.add_map("landcover", source, find_map_scenes(source, "land cover", codes))
    has_known_legend = any(codes - {0} <= legend for legend in (WORLDCOVER_CODES, NLCD_CODES))
    if not has_known_legend and "cropland_codes" not in config.analysis.model_fields_set:
        raise InputError(
            f"The land-cover map {source} has codes such as {sorted(codes - {0})[:8]}, which "
            "match neither WorldCover nor NLCD. List its cropland codes in "
            "`analysis.cropland_codes`."
        )

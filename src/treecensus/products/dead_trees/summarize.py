"""The summarize step: reconcile tile borders, then grid and tabulate the whole run."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import itemgetter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.metrics import M2_PER_HA, compute_mean_error_per_ha
from treecensus.geo.zonal.cells import BASE_M, Records, compute_utm_area_factor
from treecensus.geo.zonal.class_sums import concat_with_defaults, sum_by_keys, sum_frames
from treecensus.pipeline.ancillary import AncillaryReader
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.crown_tables import (
    get_tile_crs,
    read_reconciled_crowns,
    save_border_changes,
)
from treecensus.pipeline.step import StepResults
from treecensus.pipeline.steps.blocks import BlockSpillStore, map_blocks
from treecensus.pipeline.steps.summary import (
    SummaryParameters,
    get_tile_name,
    read_tile_dataframes,
    save_statistics,
    save_totals,
)
from treecensus.products.dead_trees.agents import AgentHierarchy
from treecensus.products.dead_trees.grids import MortalityGridWriter
from treecensus.products.dead_trees.mortality import CROWN_DTYPE
from treecensus.products.dead_trees.tables import (
    KEY_DEFAULTS,
    SUM_COLUMNS,
    MortalityTableBuilder,
    build_distribution_table,
    build_group_size_table,
)
from treecensus.products.dead_trees.zonal import ZONAL_SUMS, classify_layer_values

log = logging.getLogger(__name__)
_COLUMNS = ["id", "longitude", "latitude", "area_m2", "eccentricity", "stage"]
_LAYER_COLUMNS = ("zone", "agents", "forest_type", "loss_year", "live_trees_per_ha")
_COLUMN_DEFAULTS = KEY_DEFAULTS | dict.fromkeys(SUM_COLUMNS, 0.0)


def summarize_run(parameters: SummaryParameters, context: StepContext) -> StepResults:
    crs, tiles = parameters.equal_area_crs, context.upstream
    layers, changes = AncillaryReader(parameters.layers, context), save_border_changes(context, crs)
    zones, error_per_ha = layers.read_zones(), _compute_mean_error(tiles)
    spill_store = BlockSpillStore(context.scratch_directory / "crowns", CROWN_DTYPE, BASE_M)
    tile_sums = dict(
        _spill_crowns(context, changes, crs, zones.names if zones else [], spill_store)
    )
    totals = {
        get_tile_name(tile): tile_sums[tile.id][list(SUM_COLUMNS)].sum().to_dict()
        | {"observed_m2": tile.properties["treecensus:results"]["observed_m2"]}
        for tile in tiles
    }
    grids = MortalityGridWriter(context, spill_store, crs, error_per_ha)
    sums = _merge_sums([*tile_sums.values(), *read_tile_dataframes(context, ZONAL_SUMS)])
    builder = MortalityTableBuilder(sums, zones, error_per_ha, "live_trees" in layers)
    for name, title, frame in _build_tables(builder, grids, layers):
        save_statistics(context, name, frame, title)
    return save_totals(
        context, parameters, totals, lambda total_sums: _compute_totals(total_sums, error_per_ha)
    )


def _spill_crowns(
    context: StepContext,
    changes: pa.Table,
    crs: str,
    zones: list[str],
    spill_store: BlockSpillStore,
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Add the final crowns to `spill_store` and yield each tile's ID and sums."""
    columns = _COLUMNS + [name for name in _LAYER_COLUMNS if name in changes.column_names]
    zone_names = pa.array(zones, pa.string())

    def measure_batch(batch: tuple[CatalogEntry, pa.Table]) -> tuple[str, Records, pd.DataFrame]:
        tile, table = batch
        return tile.id, *_measure_crowns(table, get_tile_crs(tile), crs, zone_names)

    batches = (
        (tile, table)
        for tile in context.upstream
        for table, _ in read_reconciled_crowns(context.store, tile, changes, columns)
    )
    for tile_id, results in groupby(map_blocks(context, measure_batch, batches), itemgetter(0)):
        frames = []
        for _, crowns, rows in results:
            spill_store.add(crowns)
            frames.append(rows)
        yield tile_id, _merge_sums([pd.concat(frames)])


def _merge_sums(frames: list[pd.DataFrame]) -> pd.DataFrame:
    return sum_frames([concat_with_defaults(frames, _COLUMN_DEFAULTS)], list(KEY_DEFAULTS))


def _measure_crowns(
    table: pa.Table, utm_crs: str, crs: str, zone_names: pa.Array
) -> tuple[Records, pd.DataFrame]:
    """Return the crowns in `table` as records for gridding, and as sums by class."""
    values = {name: table[name] for name in _LAYER_COLUMNS if name in table.column_names}
    if "zone" in values:
        values["zone"] = pc.index_in(table["zone"], zone_names)
    if "agents" in values:
        values["agents"] = pc.index_in(table["agents"], agents := table["agents"].unique())
    values = {name: column.to_numpy() for name, column in values.items()}
    zone_index = values.get("zone", np.zeros(len(table), int))
    classes = {"zone": zone_index, **classify_layer_values(values)}
    crowns = np.zeros(len(table), CROWN_DTYPE)
    lonlat = table["longitude"].to_numpy(), table["latitude"].to_numpy()
    x, y = get_transformer(LONLAT, crs).transform(*lonlat)
    crowns["column"], crowns["row"] = np.floor(x / BASE_M), np.floor(-y / BASE_M)
    crowns["area_m2"], crowns["eccentricity"] = table["area_m2"], table["eccentricity"]
    dead_m2 = table["area_m2"].to_numpy() * compute_utm_area_factor(utm_crs, *lonlat)
    crowns["geodesic_m2"], crowns["missed"] = dead_m2, classes.get("loss") == 0
    crowns["brown"] = pc.equal(table["stage"], "brown").to_numpy()
    sums = {"dead_trees": np.ones(len(table)), "brown": crowns["brown"], "dead_m2": dead_m2}
    rows = sum_by_keys(classes, sums)
    if "agents" in values:
        rows["agents"] = agents.to_numpy(zero_copy_only=False)[rows["agents"]]
    return crowns, rows


def _build_tables(
    builder: MortalityTableBuilder, grids: MortalityGridWriter, layers: AncillaryReader
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    names = layers.read_legend("forest_type_names")
    yield "zones", "Dead trees by zone", builder.build_zone_table()
    sizes = build_group_size_table(grids.group_sizes, "hansen" in layers)
    yield "group-sizes", "Dead trees by how many share a 30 m cell", sizes
    yield "hotspot-scale", "What the colours of the hotspot map span", grids.hotspot_scale
    if "forest_types" in layers:
        yield "forest-types", "Dead trees by forest type", builder.build_forest_type_table(names)
    if "agent_levels" in layers:
        hierarchy = AgentHierarchy(layers.read_table("agent_levels").to_pandas())
        yield (
            "agents",
            "Dead trees by their likely damage agents",
            builder.build_agent_table(hierarchy),
        )
    if "survey_points" in layers:
        points = layers.read_table("survey_points").to_pandas()
        drought_types = builder.build_drought_type_table(points, names)
        yield "drought-types", "The forest types under the survey's drought points", drought_types
    if "hansen" in layers:
        yield (
            "hansen",
            "Dead trees with and without Hansen's forest loss",
            builder.build_loss_table(),
        )
    if "live_trees" in layers:
        yield (
            "mortality",
            "Dead trees against the map of live ones",
            builder.build_mortality_table(),
        )
        distribution = build_distribution_table(
            grids.distribution, names if "forest_types" in layers else None
        )
        yield "mortality-spread", "Percentiles of the mortality in 240 m cells", distribution


def _compute_mean_error(tiles: list[CatalogEntry]) -> float | None:
    label_counts: Counter[str] = Counter()
    for tile in tiles:
        label_counts.update(tile.properties["treecensus:results"].get("label_check", {}))
    if label_counts["area_m2"]:
        return compute_mean_error_per_ha(
            label_counts["labelled"], label_counts["predicted"], label_counts["area_m2"]
        )
    if label_counts:
        log.warning("None of the labelled areas was observed, so counts are not corrected")
    return None


def _compute_totals(sums: Mapping[str, float], error_per_ha: float | None) -> StepResults:
    crown_count, observed_ha = round(sums["dead_trees"]), sums["observed_m2"] / M2_PER_HA
    totals = {
        "observed_ha": round(observed_ha, 4),
        "dead_trees": crown_count,
        "dead_trees_per_ha": round(crown_count / observed_ha, 4) if observed_ha else None,
        "brown_stage": round(sums["brown"]),
        "grey_stage": crown_count - round(sums["brown"]),
        "dead_canopy_ha": round(sums["dead_m2"] / M2_PER_HA, 4),
    }
    if error_per_ha is not None:
        totals["mean_error_per_ha"] = round(error_per_ha, 4)
        totals["dead_trees_corrected"] = round(crown_count + error_per_ha * observed_ha, 1)
    return totals

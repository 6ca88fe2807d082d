"""The summarize step: merge the tiles' cell sums into maps and their zonal sums into tables."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.cells import to_flat_index
from treecensus.geo.zonal.class_sums import NO_CLASS, concat_with_defaults, sum_frames
from treecensus.io.raster.cog import RasterFormat
from treecensus.pipeline.ancillary import AncillaryReader
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.crown_tables import read_reconciled_crowns, save_border_changes
from treecensus.pipeline.step import StepResults
from treecensus.pipeline.steps.blocks import BlockSpillStore, PartialSums, map_blocks
from treecensus.pipeline.steps.summary import (
    NODATA,
    SummaryParameters,
    get_tile_name,
    make_grid_format,
    read_tile_dataframes,
    save_statistics,
    save_totals,
)
from treecensus.products.tree_cover.classification import (
    CELL_SIZES_M,
    CLASS_CELL_M,
    HECTARE_M,
    classify_cover,
    compute_cover_pct,
)
from treecensus.products.tree_cover.config import TreeCoverRules
from treecensus.products.tree_cover.hectare_tables import HECTARE_FRAGMENT_DTYPE, HectareAggregator
from treecensus.products.tree_cover.tables import (
    CELL_FRAGMENT_DTYPE,
    KEY_COLUMNS,
    SUM_COLUMNS,
    CoverTableBuilder,
    aggregate_fragments,
)
from treecensus.products.tree_cover.zonal import (
    DEFERRED_CELLS,
    DEFERRED_HECTARES,
    HEIGHT_BAND,
    ZONAL_SUMS,
    build_fao_classifier,
)
from treecensus.sources.ancillary.legends import find_landcover_legend

_CLASS_MAPS = ("cover-class-30m", "fao-class-30m")
_Rasters = list[NDArray[Any]]
_NamedTable = tuple[str, str, pd.DataFrame]


def summarize_run(parameters: SummaryParameters, context: StepContext) -> StepResults:
    crs = parameters.equal_area_crs
    tiles = context.upstream
    rules = TreeCoverRules(**parameters.rules)
    layers = AncillaryReader(parameters.layers, context)
    changes = save_border_changes(context, crs) if "crowns" in tiles[0].assets else None
    deferred_cells = _spill_tile_frames(context, DEFERRED_CELLS, CELL_FRAGMENT_DTYPE, CLASS_CELL_M)
    frames = []
    for cell_m in CELL_SIZES_M:
        frames += _save_grids(context, cell_m, crs, rules, deferred_cells)
    frames += read_tile_dataframes(context, ZONAL_SUMS)
    defaults = dict.fromkeys(KEY_COLUMNS, 0) | dict.fromkeys(SUM_COLUMNS, 0.0)
    sums = sum_frames([concat_with_defaults(frames, defaults)], KEY_COLUMNS)
    heights_m = rules.heights_m if "canopy_height" in layers else ()
    rainfall_mm = rules.rainfall_zones_mm if "rainfall" in layers else ()
    zones = layers.read_zones()
    builder = CoverTableBuilder(
        sums, zones, rules.sparse_pct, rules.forest_pct, heights_m, rainfall_mm
    )
    unknown_ha = sums["observed_m2"][sums["land"] == NO_CLASS].sum() / M2_PER_HA
    hectare_tables = _build_hectare_tables(
        context, crs, rules, layers, zones.region_names if zones else [], unknown_ha
    )
    for name, title, frame in (*_build_tables(builder, rules, layers), *hectare_tables):
        save_statistics(context, name, frame, title)
    totals = {get_tile_name(tile): _sum_tile(context, tile, changes) for tile in tiles}
    return save_totals(context, parameters, totals, _compute_totals)


def _spill_tile_frames(
    context: StepContext, name: str, dtype: np.dtype[Any], cell_m: int
) -> BlockSpillStore:
    spill_store = BlockSpillStore(context.scratch_directory / name, dtype, cell_m)
    for frame in read_tile_dataframes(context, name):
        spill_store.add(frame.to_records(index=False).astype(dtype))
    return spill_store


def _save_grids(
    context: StepContext,
    cell_m: int,
    crs: str,
    rules: TreeCoverRules,
    deferred_cells: BlockSpillStore,
) -> list[pd.DataFrame]:
    """Save the grids for `cell_m`; at 30 m, add class maps and return the deferred cells' sums."""
    cell_sums = PartialSums.from_tiles(context, cell_m, [HEIGHT_BAND])
    fao, frames = build_fao_classifier(rules), []
    names = [f"{name}-{cell_m}m" for name in ("cover-pct", "observed-area")]
    layers = {name: make_grid_format(name) for name in names}
    if has_classes := cell_m == CLASS_CELL_M:
        layers |= {
            name: RasterFormat((name,), "uint8", UNOBSERVED, "NEAREST") for name in _CLASS_MAPS
        }

    def merge_block(window: PixelWindow) -> tuple[_Rasters, list[pd.DataFrame]]:
        padded_window = window.pad(fao.halo_cells * has_classes)
        sums, core_slices = cell_sums.read(padded_window), window.to_slices(padded_window)
        observed_m2 = sums["observed_m2"][core_slices]
        tree_pct = compute_cover_pct(sums["tree_m2"], sums["observed_m2"])
        maps = [
            np.where(observed_m2 > 0, values, NODATA)
            for values in (tree_pct[core_slices], observed_m2)
        ]
        if not has_classes:
            return maps, []
        heights = sums[HEIGHT_BAND][core_slices] if HEIGHT_BAND in sums else 0
        classes = classify_cover(tree_pct[core_slices], rules.sparse_pct, rules.forest_pct, heights)
        fao_classes = fao.classify_cells(tree_pct)[core_slices]
        fragments = deferred_cells.read(window)
        cell_index = to_flat_index(fragments, window)
        rows = aggregate_fragments(
            fragments, classes.ravel()[cell_index], fao_classes.ravel()[cell_index]
        )
        return [*maps, classes, fao_classes], [rows]

    def generate_blocks(windows: list[PixelWindow]) -> Iterator[_Rasters]:
        blocks = map_blocks(context, merge_block, windows)
        for maps, rows in context.track_progress(blocks, len(windows)) if has_classes else blocks:
            frames.extend(rows)
            yield [values[None] for values in maps]

    context.save_rasters(
        layers, PixelGrid.from_origin(crs, cell_m), cell_sums.get_windows(), generate_blocks
    )
    return frames


def _build_tables(
    builder: CoverTableBuilder, rules: TreeCoverRules, layers: AncillaryReader
) -> Iterator[_NamedTable]:
    yield "zones", "Tree cover, and trees outside forests, by zone", builder.build_zone_table()
    yield "cover-classes", "Tree cover by the class of its 30 m cell", builder.build_class_table()
    reported_areas = layers.read_table("reported").to_pandas() if "reported" in layers else None
    yield (
        "fao",
        "Forest and other wooded land as FAO defines them",
        builder.build_fao_table(reported_areas),
    )
    if "rainfall" in layers:
        yield "rainfall-zones", "Tree cover by rainfall zone", builder.build_rainfall_zone_table()
        rainfall_table = builder.build_rainfall_table(rules.rainfall_step_mm, "hansen" in layers)
        yield "rainfall", "Tree cover along the rainfall gradient", rainfall_table
    if "landcover" in layers:
        codes = {*builder.sums["land"]} - {NO_CLASS}
        names = layers.read_legend("landcover_names") or find_landcover_legend(codes)
        yield "land-cover", "Tree cover by land cover", builder.build_land_cover_table(names)
    if "hansen" in layers:
        yield "hansen", "Tree cover beside Hansen's", builder.build_hansen_table()


def _build_hectare_tables(
    context: StepContext,
    crs: str,
    rules: TreeCoverRules,
    layers: AncillaryReader,
    regions: list[str],
    unknown_ha: float,
) -> Iterator[_NamedTable]:
    if not (has_rainfall := "rainfall" in layers) and "landcover" not in layers:
        return
    aggregator = HectareAggregator(rules.rainfall_step_mm, rules.sample_cells)
    readers = (read_tile_dataframes(context, name) for name in aggregator.frames)
    for frames in zip(*readers, strict=True):
        aggregator.merge_frames(dict(zip(aggregator.frames, frames, strict=True)))
    deferred_hectares = _spill_tile_frames(
        context, DEFERRED_HECTARES, HECTARE_FRAGMENT_DTYPE, HECTARE_M
    )
    for window in deferred_hectares.get_windows():
        aggregator.add_fragments(deferred_hectares.read(window))
    if has_rainfall:
        yield (
            "cover-sample",
            "Random hectares: their cover and rainfall",
            aggregator.build_sample_table(crs),
        )
        density = aggregator.build_density_table("other_cover" in layers)
        yield "cover-density", "The joint distribution of cover and rainfall", density
    if "landcover" in layers:
        yield (
            "cropland",
            "Trees on cropland",
            aggregator.build_cropland_table(regions, has_rainfall, unknown_ha),
        )


def _sum_tile(context: StepContext, tile: CatalogEntry, changes: pa.Table | None) -> Counter[str]:
    results = tile.properties["treecensus:results"]
    sums = Counter({name: results[name] for name in ("tree_m2", "observed_m2")})
    if changes is not None:
        for table, _ in read_reconciled_crowns(context.store, tile, changes, ["id", "trees"]):
            sums.update(crowns=len(table), trees=table["trees"].to_numpy().sum())
    return sums


def _compute_totals(sums: Mapping[str, float]) -> StepResults:
    tree_m2, observed_m2 = sums["tree_m2"], sums["observed_m2"]
    totals = {
        "observed_ha": round(observed_m2 / M2_PER_HA, 4),
        "tree_cover_ha": round(tree_m2 / M2_PER_HA, 4),
        "tree_cover_pct": round(100 * tree_m2 / observed_m2, 4) if observed_m2 else None,
    }
    if "crowns" in sums:
        totals |= {"crowns": sums["crowns"], "scattered_trees": round(sums["trees"])}
    return totals

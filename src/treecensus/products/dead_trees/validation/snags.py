"""Validation of dead crown counts against a snag density raster (Cheng et al. 2024)."""

import numpy as np
import pandas as pd

from treecensus.analysis.validation.agreement import compute_count_agreement
from treecensus.analysis.validation.references import resolve_imagery_year
from treecensus.analysis.validation.results import ResultTables
from treecensus.analysis.validation.sampling_frame import split_raster_windows
from treecensus.errors import InputError
from treecensus.geo.grid.aggregation import sum_blocks
from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.overlay import PolygonOverlay
from treecensus.geo.zonal.row_labels import ALL
from treecensus.pipeline.run_reader import RunReader
from treecensus.products.dead_trees.validation.config import SnagValidationConfig
from treecensus.products.dead_trees.validation.field_data import read_fire_overlay
from treecensus.sources.ancillary.rasters import MapSampler, filter_scenes_by_area, find_map_scenes

_UNIT_AREA_M2 = {"per-ha": M2_PER_HA, "per-acre": 4046.8564224}
# 30 m cells are compared in the paper's 240 m blocks, since position error dominates one cell.
_BLOCK_CELLS = 8
# Values outside this range are treated as undeclared nodata.
_VALID_DENSITY_RANGE = (0, 5000)


def validate_snags(reader: RunReader, source: str, options: SnagValidationConfig) -> ResultTables:
    scenes = find_map_scenes(source, "snag map")
    density = MapSampler(scenes, reader.pool, _VALID_DENSITY_RANGE)
    count_raster, area_raster = (
        reader.results.open_grid(f"{name}-30m", reader.pool) for name in ("count", "observed-area")
    )
    if count_raster is None or area_raster is None:
        raise InputError(f"The run {reader.run.plan.name} observed no land.")
    fire_overlay = PolygonOverlay(np.empty(0, object), [])
    if options.fires and options.survey_year:
        footprints = np.array([scene.footprint for scene in scenes])
        imagery_year = resolve_imagery_year(reader, footprints, options.year)
        first_year, last_year = sorted((imagery_year, options.survey_year))
        fire_overlay = read_fire_overlay(reader, options.fires, first_year + 1, last_year)
    blocks, grid = [np.empty((5, 0))], area_raster.grid
    for window in split_raster_windows(area_raster, _BLOCK_CELLS):
        search_area = grid.to_lonlat(window.pad(1).polygon)
        if not filter_scenes_by_area(scenes, search_area):
            continue
        observed_m2 = area_raster.read(window)[0].astype(float)
        per_unit = density.sample_grid_mean(grid, window, 3, observed_m2 > 0)
        per_m2 = per_unit / _UNIT_AREA_M2[options.unit]
        is_unburned = fire_overlay.project_to_grid(grid, search_area).rasterize_window(window) == 0
        bands = [observed_m2, per_m2 * observed_m2, count_raster.read(window)[0]]
        cells = np.where(~np.isnan(per_m2) & is_unburned, bands, 0)
        sums = sum_blocks(cells, _BLOCK_CELLS, float)
        rows, columns = np.nonzero(sums[0])
        centres = (np.array([columns, rows]).T + 0.5) * _BLOCK_CELLS + window[:2]
        lonlat = get_transformer(grid.crs, LONLAT).transform(*grid.to_xy(*centres.T))
        blocks.append(np.vstack([*lonlat, sums[:, rows, columns]]))
    longitude, latitude, area_m2, reference_counts, mapped_counts = np.hstack(blocks)
    if not len(area_m2):
        raise InputError(
            f"{source} has no values on land that the run {reader.run.plan.name} observed."
        )
    details = {"longitude": longitude, "latitude": latitude, "area_ha": area_m2 / M2_PER_HA}
    details |= {"reference": reference_counts, "mapped": mapped_counts}
    metrics = compute_count_agreement(area_m2, reference_counts, mapped_counts)
    return ResultTables(pd.DataFrame([{"by": ALL, "group": ALL, **metrics}]), pd.DataFrame(details))

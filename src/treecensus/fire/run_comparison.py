"""Comparison of a georeferenced stem map with a dead-trees run, published to the catalog."""

import logging
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from pyproj.exceptions import CRSError

from treecensus.errors import InputError
from treecensus.fire.command_config import CompareJobConfig
from treecensus.fire.comparison import CrownComparison, compare_crowns, compute_plot_outlines
from treecensus.fire.headers import LENGTH_UNITS
from treecensus.fire.models import Models
from treecensus.fire.outcomes import read_outcomes
from treecensus.fire.prediction import append_result_columns, predict_mortality
from treecensus.fire.stemmap import read_plot_names
from treecensus.fire.table import StemTable
from treecensus.geo.grid.lonlat import LONLAT, get_transformer, parse_crs, to_lonlat
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store, compute_cache_key, compute_multihash, to_absolute_url
from treecensus.io.vector.geoparquet import decode_geometries
from treecensus.io.vector.polygons import read_layers
from treecensus.pipeline.catalog.collections import publish_run
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.catalog.items import publish_item, to_simplified_geojson
from treecensus.pipeline.catalog.layout import RunPaths, get_data_directory
from treecensus.pipeline.completeness import Completeness
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.plan import Run
from treecensus.pipeline.run_reader import RunReader
from treecensus.products.registry import get_product
from treecensus.typing import FloatArray

log = logging.getLogger(__name__)
MORTALITY_LAYER = "expected-mortality"
# The cell size of the run's finest count grid.
_CELL_M = 30
_WINDOW_CELLS = 256
_BANDS = ("expected-deaths", "trees", "expected-mortality-pct", "expected-deaths-above-floor")
_RASTER_FORMAT = RasterFormat(_BANDS, "float32", -9999, "AVERAGE")
# An upper bound on the crown radius.
_MAX_CROWN_RADIUS_M = 60


@dataclass(frozen=True)
class RunComparison:
    """The result of `compare`; `trees` is the input plus results, `item` the STAC item URL."""

    comparison: CrownComparison
    trees: pd.DataFrame
    item: str
    completeness: Completeness


def compare_with_run(
    trees: pd.DataFrame, model: str | Models, job: CompareJobConfig
) -> RunComparison:
    run = Run.open(job.store, job.name)
    with RasterPool() as pool:
        reader = RunReader(get_product(run.plan.product), run, pool)
        return _compare_and_publish(trees, model, job, reader)


def _compare_and_publish(
    trees: pd.DataFrame, model: str | Models, job: CompareJobConfig, reader: RunReader
) -> RunComparison:
    if "stage" not in reader.crown_columns:
        raise InputError(f"The run {job.name} maps {reader.product.name}, and has no dead crowns.")
    table = StemTable(trees, job)
    stems = predict_mortality(table, model, job.form)
    stems["longitude"], stems["latitude"] = _read_lonlat(table, job.crs)
    stems["dead"] = read_outcomes(table)["dead"] if table.has_columns("status") else np.nan
    stems["plot"] = read_plot_names(table)
    stems = stems[table.check_rows()]
    lon, lat = stems["longitude"].to_numpy(), stems["latitude"].to_numpy()
    local_crs = f"+proj=aeqd +lon_0={lon[0]:.3f} +lat_0={lat[0]:.3f} +datum=WGS84"
    x, y = get_transformer(LONLAT, local_crs).transform(lon, lat)
    stems = stems.assign(x=x, y=y, seen=reader.is_observed(lon, lat))
    if not stems["seen"].any():
        raise InputError(
            f"The run {job.name} observed none of the trees; the first is at longitude "
            f"{lon[0]:.4f}, latitude {lat[0]:.4f}. Check the coordinates and --crs."
        )
    if unobserved_count := (~stems["seen"]).sum():
        log.warning(
            "%d trees are outside the run's observed area and are excluded from the comparison",
            unobserved_count,
        )
    plots, plot_stems = _assign_plots(stems, local_crs, job.plots)
    buffered_plots = shapely.buffer(list(plots.values()), job.buffer_m + _MAX_CROWN_RADIUS_M)
    area = to_lonlat(shapely.union_all(buffered_plots), local_crs)
    crowns = decode_geometries(reader.read_crowns(area, ["geometry"], local_crs))
    tiles = [t for t in reader.results.tiles if area.intersects(shapely.geometry.shape(t.geometry))]
    comparison = compare_crowns(plot_stems, plots, crowns, job)
    results = plot_stems[["p_mortality", "seen"]].assign(near_crown=comparison.near_crown)
    results = results.reindex(np.arange(len(table))).assign(flags=table.format_row_errors())
    item_url = _publish_mortality_item(stems, local_crs, reader, tiles, comparison, job)
    return RunComparison(
        comparison, append_result_columns(trees, results), item_url, reader.results.completeness
    )


def _read_lonlat(table: StemTable, crs: str | None) -> tuple[FloatArray, FloatArray]:
    names = ("x_m", "y_m") if crs else ("longitude", "latitude")
    if not table.has_columns(*names):
        raise InputError("The table needs longitude and latitude, or x and y with their --crs.")
    for name in names:
        table.reject_rows(np.isnan(table.read_values(name)), name, "is empty")
    if not crs:
        return table.read_values(names[0]), table.read_values(names[1])
    try:
        unit_m = parse_crs(crs).axis_info[0].unit_conversion_factor
    except CRSError:
        raise InputError(
            f"--crs {crs} is not a coordinate system. Expected a code such as EPSG:26911."
        ) from None
    coordinates = []
    for name in names:
        # Values without a unit are in the CRS unit, as are feet if the CRS uses US survey feet.
        column_unit_m = LENGTH_UNITS.get(table.columns[name][0].header.unit or "")
        is_crs_unit = column_unit_m is None or abs(column_unit_m / unit_m - 1) < 1e-4
        coordinates.append(
            table.read_values(name) / ((column_unit_m or 1) if is_crs_unit else unit_m)
        )
    lon, lat = get_transformer(crs, LONLAT).transform(coordinates[0], coordinates[1])
    table.reject_rows(~(np.abs(lat) <= 90), "y_m", f"is not a valid coordinate in {crs}")
    return lon, lat


def _assign_plots(
    stems: pd.DataFrame, local_crs: str, url: str | None
) -> tuple[dict[str, shapely.Geometry], pd.DataFrame]:
    """Return the plot outlines and the stems with their `plot`; plots in `url` are numbered."""
    if url is None:
        return compute_plot_outlines(stems), stems
    layers = read_layers(url, "file of plots").values()
    shapes = np.concatenate([layer.to_crs(local_crs) for layer in layers])
    rows, plot_index = shapely.STRtree(shapes).query_nearest(
        shapely.points(stems[["x", "y"]]), max_distance=1, all_matches=False
    )
    if not len(rows):
        raise InputError(f"No tree is inside any plot of {url}.")
    names = np.full(len(stems), "", object)
    names[rows] = (plot_index + 1).astype(str)
    if outside_count := len(stems) - len(rows):
        log.warning(
            "%d trees are outside all plots of %s and are excluded from the comparison",
            outside_count,
            url,
        )
    return {str(index + 1): shape for index, shape in enumerate(shapes)}, stems.assign(plot=names)


def _publish_mortality_item(
    stems: pd.DataFrame,
    local_crs: str,
    reader: RunReader,
    tiles: list[CatalogEntry],
    comparison: CrownComparison,
    job: CompareJobConfig,
) -> str:
    """Publish one item per table in a separate collection, which a rerun does not modify."""
    run, summary = reader.run, reader.results.summary
    store, paths = run.store, RunPaths(f"{job.name}-fire")
    if store.exists(paths.pointer_path):
        raise InputError(
            f"Cannot write the results to {paths.name}: a run with that name already exists."
        )
    grid = PixelGrid.from_origin(run.plan.equal_area_crs, _CELL_M)
    cells = _aggregate_cells(stems, local_crs, grid, job.min_dbh_cm)
    parameters = job.model_dump(mode="json", include={"form", "min_dbh_cm", "buffer_m"})
    totals = comparison.plots.drop(columns=["plot", "expected_sd"]).sum(min_count=1).dropna()
    cells_hash = compute_multihash(cells.reset_index().to_numpy().tobytes())
    prefix = get_data_directory(MORTALITY_LAYER, compute_cache_key(grid, cells_hash))
    with (
        tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory,
        RasterPool() as pool,
    ):
        context = StepContext(
            store, prefix, Path(scratch_directory), [], run.compute, pool, lambda *_: None
        )
        _save_grid(context, cells, grid)
    label = re.sub(r"[^A-Za-z0-9]+", "-", Store.split_url(job.trees)[1])[:40].strip("-") or "trees"
    hull = shapely.convex_hull(shapely.multipoints(stems[["x", "y"]])).buffer(1, quad_segs=1)
    entry = CatalogEntry(
        id=f"{label}-{compute_cache_key(to_absolute_url(job.trees), job.sheet)[:8]}",
        collection=MORTALITY_LAYER,
        geometry=to_simplified_geojson(to_lonlat(hull, local_crs)),
        start=min(tile.start for tile in tiles or [summary]),
        end=max(tile.end for tile in tiles or [summary]),
        assets=context.assets,
        properties={
            "processing:software": {"treecensus": version("treecensus")},
            "treecensus:parameters": parameters | {"model": Store.split_url(job.model)[1]},
            "treecensus:results": totals.to_dict(),
            **reader.results.completeness.properties,
        },
    )
    log.info("The imagery is from %s to %s", entry.start.date(), entry.end.date())
    publish_item(store, paths, "fire", entry, [(f"../{job.name}/{summary.collection}", summary.id)])
    filenames = store.list_sizes(paths.get_part_directory(MORTALITY_LAYER)).keys()
    names = sorted(filenames - {"collection.json"})
    ids = [name.removesuffix(".json") for name in names if name.endswith(".json")]
    item_path = paths.get_item_path(MORTALITY_LAYER, entry.id)
    # The checksum updates the collection when an item changes but keeps its ID.
    checksum = compute_multihash(store.read_required(item_path))
    properties = {"treecensus:product": "fire", "treecensus:latest": checksum}
    publish_run(store, paths, {MORTALITY_LAYER: ids}, properties)
    return store.get_href(item_path)


def _aggregate_cells(
    stems: pd.DataFrame, local_crs: str, grid: PixelGrid, min_dbh_cm: float
) -> pd.DataFrame:
    """Return the band values, indexed by (column, row), of the cells that contain a stem."""
    x, y = get_transformer(local_crs, grid.crs).transform(*stems[["x", "y"]].to_numpy().T)
    p, is_large = stems["p_mortality"].to_numpy(), stems["dbh_cm"].to_numpy() >= min_dbh_cm
    bands = pd.DataFrame(dict(zip(_BANDS, (p, 1.0, 100 * p, p * is_large), strict=True)))
    cells = bands.groupby(list(np.floor(grid.to_column_row(x, y)).astype(int))).sum()
    cells[_BANDS[2]] /= cells["trees"]
    return cells


def _save_grid(context: StepContext, cells: pd.DataFrame, grid: PixelGrid) -> None:
    cell_indices = np.array(cells.index.tolist())
    groups = pd.DataFrame(cell_indices // _WINDOW_CELLS).groupby([0, 1]).indices.values()
    window_rows = {
        PixelWindow(
            *cell_indices[rows].min(axis=0).tolist(), *(cell_indices[rows].max(axis=0) + 1).tolist()
        ): rows
        for rows in groups
    }

    def render_windows(windows: list[PixelWindow]) -> Iterator[list[NDArray[np.float32]]]:
        for window in windows:
            values = np.full((len(_BANDS), *window.shape), _RASTER_FORMAT.nodata, np.float32)
            columns, rows = (cell_indices[window_rows[window]] - window[:2]).T
            values[:, rows, columns] = cells.iloc[window_rows[window]].to_numpy().T
            yield [values]

    context.save_rasters({MORTALITY_LAYER: _RASTER_FORMAT}, grid, list(window_rows), render_windows)

"""Public API for comparing runs of different years."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from treecensus.analysis.change.cell_statistics import ChangeScope, merge_statistics
from treecensus.analysis.change.comparison import TRACK_SCHEMA, YearComparison
from treecensus.analysis.change.config import ChangeConfig
from treecensus.analysis.change.outputs import ChangeOutputWriter
from treecensus.analysis.change.results import (
    MANIFEST_FILENAME,
    ChangeResult,
    ComparedRun,
    list_replaceable_files,
)
from treecensus.analysis.change.runs import YearRun, open_years
from treecensus.config import list_input_urls, load_config
from treecensus.errors import InputError
from treecensus.geo.zonal.overlay import PolygonOverlay
from treecensus.geo.zonal.row_labels import ALL
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.io.vector.export import TableStream, write_table_stream
from treecensus.io.vector.geoparquet import TableWriter, read_batches
from treecensus.pipeline.completeness import select_least_complete
from treecensus.pipeline.context import ProgressCallback
from treecensus.pipeline.output_protection import create_output_writer
from treecensus.products.registry import get_product, open_run
from treecensus.runtime import isolate_call
from treecensus.sources.ancillary.zones import Zones, read_zones
from treecensus.typing import PathOrUrl

# Above this, a GeoPackage takes longer to write than to compute, and is too slow to open.
MAX_GEOPACKAGE_ROWS = 5_000_000
# The statistics of this many windows are buffered in memory.
_MAX_BUFFERED_WINDOWS = 128
_TABLE_FILES = (
    "series.csv",
    "series.parquet",
    "changes.csv",
    "changes.parquet",
    "hectares.parquet",
)
_CROWN_FILES = ("crowns.parquet", "crowns.gpkg")


@isolate_call
def measure_change(
    out: PathOrUrl,
    store: PathOrUrl | Sequence[PathOrUrl],
    names: Sequence[str],
    config: PathOrUrl | None = None,
    *,
    on_progress: ProgressCallback = lambda *_: None,
    overwrite: bool = False,
    **settings: Any,
) -> ChangeResult:
    """Compare runs of one product on jointly observed land, writing to the directory `out`.

    `store` is one store for all runs, or a list with one per run. `on_progress` is called with the
    completed and total tile counts. Warns if a run is partial.
    """
    options = load_config(ChangeConfig, config, settings)
    locations = [store] if isinstance(store, str | PathLike) else store
    stores = [fspath(location) for location in locations]
    target = Store(fspath(out))
    with (
        RasterPool() as pool,
        tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory,
    ):
        years = open_years(
            stores, [names] if isinstance(names, str) else names, options, open_run, pool
        )
        product = get_product(years[0].plan.product)
        runs, inputs = [year.reader.run for year in years], list_input_urls(options, config)
        writer = create_output_writer(
            "change", runs, inputs, overwrite=overwrite, layers=["crowns"]
        )
        scope = ChangeScope(
            spec=product.load_required(product.load_change_spec, "change"),
            year_count=len(years),
            has_counts=all(year.reader.crown_columns for year in years),
            has_shifts=options.needs_coregistration,
            has_tracks=options.crowns,
        )
        states = [year.reader.results.completeness for year in years]
        outputs = ChangeOutputWriter(
            years, scope, Path(scratch_directory), select_least_complete(states)
        )
        previous_files = list_replaceable_files(target)
        files = [MANIFEST_FILENAME, *_TABLE_FILES, *outputs.list_rasters()]
        files += _CROWN_FILES if options.crowns else ()
        writer.check(map(target.get_href, sorted({*files, *previous_files})))
        (directory := Path(scratch_directory, "out")).mkdir()
        result = _write_results(years, options, scope, outputs, directory, on_progress)
        result.save(directory, target, writer, previous_files=previous_files)
    for state in states:
        state.warn_if_partial()
    return result


def _write_results(
    years: Sequence[YearRun],
    options: ChangeConfig,
    scope: ChangeScope,
    writer: ChangeOutputWriter,
    directory: Path,
    on_progress: ProgressCallback,
) -> ChangeResult:
    zones, completeness = _resolve_zones(years, options), writer.completeness
    overlay = zones.overlay if zones else PolygonOverlay(np.array([], object), [])
    _compare_tiles(YearComparison(years, scope, overlay, options), writer, directory, on_progress)
    tables = writer.build_tables(zones.names if zones else [])
    if not tables["changes"]["compared_ha"].any():
        raise _build_no_overlap_error(years)
    for name, table in tables.items():
        (directory / f"{name}.csv").write_bytes(completeness.encode_csv(table))
        (directory / f"{name}.parquet").write_bytes(completeness.encode_parquet(table))
    writer.write_hectares(directory / "hectares.parquet")
    writer.write_rasters(directory, options.thread_count)
    overall_rows = {
        name: json.loads(table[table["zone"] == ALL].drop(columns="zone").to_json(orient="records"))
        for name, table in tables.items()
    }
    return ChangeResult(
        product=years[0].plan.product,
        crs=years[-1].plan.equal_area_crs,
        boxes=writer.windows,
        runs=list(map(_describe_run, years)),
        settings=options,
        files=sorted(path.name for path in directory.iterdir()),
        **completeness.fields,
        **overall_rows,
    )


def _resolve_zones(years: Sequence[YearRun], options: ChangeConfig) -> Zones | None:
    """Return `options.zones`, or else the zones of the latest run that has any."""
    if options.zones:
        return read_zones(options.zones, options.zone_field)
    return next(filter(None, (year.reader.results.read_zones() for year in reversed(years))), None)


def _compare_tiles(
    comparison: YearComparison,
    outputs: ChangeOutputWriter,
    directory: Path,
    on_progress: ProgressCallback,
) -> None:
    years, crs, path = comparison.years, comparison.crs, directory / "crowns.parquet"
    tile_counts = Counter(name for year in years for name in year.reader.tile_names)
    if max(tile_counts.values()) == 1:
        raise _build_no_overlap_error(years)
    tags = outputs.completeness.tags
    with (
        TableWriter(path, TRACK_SCHEMA, crs, tags)
        if comparison.scope.has_tracks
        else nullcontext() as writer
    ):
        for done_count, tile_name in enumerate(sorted(tile_counts), start=1):
            buffer = []
            for result in comparison.compare_tile(tile_name):
                buffer.append(result.cell_statistics)
                if writer and result.track_tables:
                    writer.write(pa.concat_tables(result.track_tables))
                if len(buffer) == _MAX_BUFFERED_WINDOWS:
                    outputs.add_statistics(merge_statistics(buffer))
                    buffer.clear()
            outputs.add_statistics(merge_statistics(buffer))
            on_progress(done_count, len(tile_counts))
    if writer and writer.row_count <= MAX_GEOPACKAGE_ROWS:
        with path.open("rb") as source:
            batches = ((table, crs) for table in read_batches(source, TRACK_SCHEMA.names))
            stream = TableStream(TRACK_SCHEMA, batches, crs)
            write_table_stream(stream, path.with_suffix(".gpkg"), "crowns", tags)


def _describe_run(year: YearRun) -> ComparedRun:
    return ComparedRun(
        name=year.name,
        store=year.reader.run.store.url,
        year=year.plan.year,
        model=year.plan.card.name,
        map_version=year.reader.map_version,
        missing_tiles=year.reader.results.missing_tiles,
    )


def _build_no_overlap_error(years: Sequence[YearRun]) -> InputError:
    names = ", ".join(year.name for year in years)
    return InputError(
        f"The observed areas of the runs {names} do not overlap, so nothing can be compared."
    )

"""Export of a comparison's cell statistics as tables and rasters."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from treecensus.analysis.change.cell_statistics import (
    CELL_M,
    STATISTICS_SCHEMA,
    ChangeAggregator,
    ChangeScope,
    MetricColumns,
    list_intervals,
    merge_statistics,
)
from treecensus.analysis.change.runs import YearRun
from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow, group_windows
from treecensus.geo.zonal.row_labels import ALL
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.multifile import MAX_PART_PX
from treecensus.io.vector.geoparquet import TableWriter
from treecensus.pipeline.completeness import Completeness
from treecensus.pipeline.export_rasters import RasterLayer, write_geotiff
from treecensus.pipeline.steps.blocks import BlockSpillStore
from treecensus.pipeline.steps.summary import NODATA

_BLOCK_CELLS = 256
_RECORD_DTYPE = np.dtype(
    [(field.name, field.type.to_pandas_dtype()) for field in STATISTICS_SCHEMA]
)
_TOTAL_KEYS = ("zone", "seen", "measure", "subject")
_DECIMALS = 4
_DIRECTION_NODATA = 255


class ChangeDirection(IntEnum):
    """The classes of `direction.tif`."""

    LESS = 1
    SAME = 2
    MORE = 3
    NOT_OBSERVED_BEFORE = 4
    NOT_OBSERVED_AFTER = 5


class ChangeOutputWriter:
    def __init__(
        self,
        years: Sequence[YearRun],
        scope: ChangeScope,
        scratch_directory: Path,
        completeness: Completeness,
    ) -> None:
        self.completeness = completeness
        self._years, self._scope = years, scope
        self._spill_store = BlockSpillStore(
            scratch_directory / "cells", _RECORD_DTYPE, CELL_M, _BLOCK_CELLS * CELL_M, compress=True
        )
        self._grid = PixelGrid.from_origin(years[-1].plan.equal_area_crs, CELL_M)
        self._totals = merge_statistics([], _TOTAL_KEYS)
        self._extents: dict[PixelWindow, PixelWindow] = {}
        self._year_pairs = [(years[a], years[b]) for a, b in list_intervals(len(years))]

    def add_statistics(self, statistics: pa.Table) -> None:
        self._spill_store.add(np.rec.fromarrays(statistics.columns, _RECORD_DTYPE))
        self._totals = merge_statistics([self._totals, statistics], _TOTAL_KEYS)

    def build_tables(self, zone_names: Sequence[str]) -> dict[str, pd.DataFrame]:
        """Build rows for the whole area, then per zone; `zone_names` is indexed by zone."""
        totals, names = self._totals, [ALL]
        group = np.zeros(len(totals), np.int64)
        if zone_names:
            # Land outside all zones has index 0 and is listed last.
            order = (totals["zone"].to_numpy() - 1) % len(zone_names)
            present_zones, zone_index = np.unique(order, return_inverse=True)
            names += [zone_names[(index + 1) % len(zone_names)] for index in present_zones]
            totals = pa.concat_tables([totals, totals])
            group = np.concatenate([group, zone_index + 1])
        aggregator = ChangeAggregator(self._scope, totals, group, len(names))
        series = self._build_series_rows(aggregator, {"zone": names})
        changes: list[dict[str, Any]] = [
            {"zone": names, "from_run": before.name, "to_run": after.name}
            | {"from_year": before.plan.year, "to_year": after.plan.year}
            | aggregator.summarize_interval(index)
            for index, (before, after) in enumerate(self._year_pairs)
        ]
        return {
            name: _build_dataframe(rows).sort_index(kind="stable").reset_index(drop=True)
            for name, rows in (("series", series), ("changes", changes))
        }

    def write_hectares(self, path: Path) -> None:
        windows = self._spill_store.get_windows()
        blocks = (PixelWindow.from_bounds(window, _BLOCK_CELLS) for window in windows)
        tables = map(self._build_hectare_table, blocks)
        first_table = next(tables)
        with TableWriter(path, first_table.schema, tags=self.completeness.tags) as writer:
            writer.write(first_table)
            for table in tables:
                writer.write(table)

    @property
    def windows(self) -> list[PixelWindow]:
        """A few windows that enclose the cells written by `write_hectares`."""
        return list(
            map(PixelWindow.from_windows, group_windows(list(self._extents.values()), MAX_PART_PX))
        )

    def list_rasters(self) -> list[str]:
        """List the names of the files that `write_rasters` writes."""
        return [f"{name}.tif" for layers in self._get_raster_columns() for name in layers]

    def write_rasters(self, directory: Path, thread_count: int) -> None:
        """Write the rasters; call `write_hectares` first, which records the data extents."""
        runs = [year.name for year in self._years]
        intervals = [f"{before.name} to {after.name}" for before, after in self._year_pairs]
        year_layers, interval_layers = self._get_raster_columns()
        for layers, bands, summarize in (
            (year_layers, runs, ChangeAggregator.summarize_year),
            (interval_layers, intervals, self._summarize_interval),
        ):
            for name, column in layers.items():
                raster_format = RasterFormat(tuple(bands), "float32", NODATA, "AVERAGE")
                if column == "direction":
                    raster_format = RasterFormat(
                        tuple(bands), "uint8", _DIRECTION_NODATA, "NEAREST"
                    )
                read = partial(self._read_window, raster_format, summarize, column)
                raster = RasterLayer(self._grid, raster_format, list(self._extents.values()), read)
                write_geotiff(
                    raster, directory / f"{name}.tif", self.completeness.tags, thread_count
                )

    def _get_raster_columns(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the source column by raster name, for the year and the interval rasters."""
        spec = self._scope.spec
        metrics = {"cover-pct": f"{spec.cover_name}_pct"}
        metrics |= {"count": spec.count_name} if self._scope.has_counts else {}
        year_columns = metrics | {"observed-ha": "observed_ha"}
        interval_columns = {
            f"{name}-change": f"{column}_change" for name, column in metrics.items()
        }
        interval_columns |= {"compared-ha": "compared_ha", "direction": "direction"}
        columns = [spec.new_status_name, "gone"] if self._scope.has_tracks else []
        columns += ["shift_east_m", "shift_north_m"] if self._scope.has_shifts else []
        interval_columns |= {column.replace("_", "-"): column for column in columns}
        return year_columns, interval_columns

    def _build_series_rows(
        self, aggregator: ChangeAggregator, labels: dict[str, Any]
    ) -> list[dict[str, Any]]:
        return [
            labels | {"run": year.name, "year": year.plan.year} | aggregator.summarize_year(index)
            for index, year in enumerate(self._years)
        ]

    def _summarize_interval(self, aggregator: ChangeAggregator, interval: int) -> MetricColumns:
        columns, spec = aggregator.summarize_interval(interval), self._scope.spec
        change, is_compared = columns[f"{spec.primary_metric}_change"], columns["compared_ha"] > 0
        unobserved_ha = {
            ChangeDirection.NOT_OBSERVED_BEFORE: columns["not_observed_before_ha"],
            ChangeDirection.NOT_OBSERVED_AFTER: columns["not_observed_after_ha"],
        }
        # A cell takes the class that covers most of its land.
        rules = {
            direction: (area_ha > columns["compared_ha"])
            & (area_ha == np.maximum(*unobserved_ha.values()))
            for direction, area_ha in unobserved_ha.items()
        }
        rules |= {
            ChangeDirection.LESS: change <= -spec.min_change,
            ChangeDirection.MORE: change >= spec.min_change,
            ChangeDirection.SAME: is_compared,
        }
        for name in spec.status_names if self._scope.has_tracks else ():
            columns[name] = np.where(is_compared, columns[name], np.nan)
        return columns | {"direction": np.select(list(rules.values()), list(rules), np.nan)}

    def _aggregate_block(
        self, block: PixelWindow
    ) -> tuple[ChangeAggregator, NDArray[np.int64], NDArray[np.int64]]:
        """Return an aggregator over the non-empty cells of `block`, and their columns and rows."""
        records = self._spill_store.read(block)
        rows = pa.table(
            [records[name] for name in STATISTICS_SCHEMA.names], schema=STATISTICS_SCHEMA
        )
        column_offsets = rows["column"].to_numpy() - block.left
        row_offsets = rows["row"].to_numpy() - block.top
        cells, group = np.unique(row_offsets * _BLOCK_CELLS + column_offsets, return_inverse=True)
        row_offsets, column_offsets = np.divmod(cells, _BLOCK_CELLS)
        aggregator = ChangeAggregator(self._scope, rows, group, len(cells))
        return aggregator, column_offsets + block.left, row_offsets + block.top

    def _build_hectare_table(self, block: PixelWindow) -> pa.Table:
        aggregator, columns, rows = self._aggregate_block(block)
        self._extents[block] = PixelWindow.from_bounds(
            [int(edge) for edge in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]
        )
        x, y = self._grid.to_xy(columns + 0.5, rows + 0.5)
        longitude, latitude = get_transformer(self._grid.crs, LONLAT).transform(x, y)
        frame = _build_dataframe(self._build_series_rows(aggregator, {"x": x, "y": y}))
        frame.insert(2, "longitude", np.tile(longitude, len(self._years)))
        frame.insert(3, "latitude", np.tile(latitude, len(self._years)))
        return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()

    def _read_window(
        self,
        raster_format: RasterFormat,
        summarize: Callable[[ChangeAggregator, int], MetricColumns],
        column_name: str,
        window: PixelWindow,
    ) -> NDArray[np.generic]:
        aligned_window = PixelWindow.from_bounds(window, _BLOCK_CELLS)
        shape = (len(raster_format.bands), *aligned_window.shape)
        values = np.full(shape, raster_format.nodata, raster_format.dtype)
        for block in filter(self._extents.__contains__, window.iter_cells(_BLOCK_CELLS)):
            aggregator, columns, rows = self._aggregate_block(block)
            for index, band in enumerate(values):
                cell_values = np.nan_to_num(
                    summarize(aggregator, index)[column_name], nan=raster_format.nodata
                )
                band[rows - aligned_window.top, columns - aligned_window.left] = cell_values
        return values[:, *window.to_slices(aligned_window)]


def _build_dataframe(parts: Sequence[dict[str, Any]]) -> pd.DataFrame:
    frame = pd.concat(map(pd.DataFrame, parts)).round(_DECIMALS)
    return frame.astype({name: "Int32" for name in frame if name.endswith("year")})

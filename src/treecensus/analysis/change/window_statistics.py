"""Accumulation of one window's cell statistics."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from treecensus.analysis.change.alignment import Coregistration
from treecensus.analysis.change.cell_statistics import (
    CELL_M,
    CellStatistic,
    build_statistic_rows,
    list_intervals,
    merge_statistics,
)
from treecensus.analysis.change.views import TREE_STATE
from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.cells import bin_observed_area
from treecensus.geo.zonal.overlay import PolygonOverlay
from treecensus.typing import BoolArray, ByteArray, FloatArray

_SHIFT_SAMPLE_M = 20


class CellAccumulator:
    """Accumulates statistics from `states`, each year's co-registered raster over `window`.

    Points are in pixels of `grid`.
    """

    def __init__(
        self,
        states: Sequence[ByteArray],
        window: PixelWindow,
        grid: PixelGrid,
        zones: PolygonOverlay,
        crs: str,
    ) -> None:
        self._states, self._window, self._grid, self._crs = states, window, grid, crs
        self._zones, self._zone_raster = zones, zones.rasterize_window(window)
        self._rows: list[pa.Table] = []

    @property
    def statistics(self) -> pa.Table:
        return merge_statistics(self._rows)

    def add_land(self, core: PixelWindow, tile_mask: BoolArray, *, with_cover: bool) -> None:
        """Add the area in `tile_mask` that any year observed, and each year's cover on it."""
        for zone, zone_window, in_zone in self._zones.split_window(core):
            states = [state[zone_window.to_slices(self._window)] for state in self._states]
            owned_mask = tile_mask[zone_window.to_slices(core)]
            zone_mask = owned_mask if in_zone is None else owned_mask & in_zone
            for year_bits, land in _partition_by_years(zone_mask, states):
                masks = {(CellStatistic.LAND_M2, 0): land}
                for year, state in enumerate(states if with_cover else ()):
                    masks[CellStatistic.COVER_M2, year] = land & (state == TREE_STATE)
                for (statistic, year), mask in masks.items():
                    cells = bin_observed_area(mask, zone_window, self._grid, self._crs, (CELL_M,))
                    keys, area_m2 = (cells["column"], cells["row"], zone), cells["area_m2"]
                    rows = build_statistic_rows(keys, year_bits, statistic, year, area_m2)
                    self._rows.append(rows)

    def add_crowns(
        self, year: int, points: FloatArray, values: dict[CellStatistic, FloatArray]
    ) -> None:
        """Add crown `values` to the cells that contain the centroids `points`."""
        year_bits = self._sample_year_bits(points) | 1 << year
        cell_keys = self._compute_cell_keys(points)
        self._rows += [
            build_statistic_rows(cell_keys, year_bits, statistic, year, value)
            for statistic, value in values.items()
        ]

    def add_track_statuses(
        self, interval: int, points: FloatArray, statuses: NDArray[np.int64]
    ) -> None:
        cell_keys = self._compute_cell_keys(points)
        statistics = CellStatistic.TRACK_STATUS + statuses
        self._rows.append(build_statistic_rows(cell_keys, 0, statistics, interval, 1))

    def add_shifts(
        self, core: PixelWindow, tile_mask: BoolArray, alignment: Coregistration
    ) -> None:
        """Add shifts sampled on a fixed grid, where both years of an interval are observed."""
        step = round(_SHIFT_SAMPLE_M / self._grid.pixel_m)
        offset = np.array([-core.left % step, -core.top % step])
        samples = np.argwhere(tile_mask[offset[1] :: step, offset[0] :: step])[:, ::-1]
        sample_points = samples * step + offset + core[:2] + 0.5
        year_bits = self._sample_year_bits(sample_points)
        for interval, (earlier, later) in enumerate(list_intervals(len(self._states))):
            points = sample_points[(year_bits >> earlier) & (year_bits >> later) & 1 == 1]
            is_registered = alignment.is_registered(earlier, later, points)
            shift_px = alignment.compute_relative_shifts(earlier, later, points)
            east_m, south_m = shift_px.T * is_registered * self._grid.pixel_m
            values = {
                CellStatistic.SAMPLES: 1,
                CellStatistic.REGISTERED: is_registered,
                CellStatistic.EAST_M: east_m,
                CellStatistic.NORTH_M: -south_m,
                CellStatistic.SQUARED_M2: east_m**2 + south_m**2,
            }
            cell_keys = self._compute_cell_keys(points)
            self._rows += [
                build_statistic_rows(cell_keys, 0, statistic, interval, value)
                for statistic, value in values.items()
            ]

    def _find_pixels(self, points: FloatArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        columns, rows = (np.floor(points).astype(int) - self._window[:2]).T
        return rows, columns

    def _sample_year_bits(self, points: FloatArray) -> NDArray[np.int64]:
        pixels, year_bits = self._find_pixels(points), np.zeros(len(points), np.int64)
        for year, state in enumerate(self._states):
            year_bits |= (state[pixels] > 0).astype(np.int64) << year
        return year_bits

    def _compute_cell_keys(self, points: FloatArray) -> tuple[Any, Any, Any]:
        # Transform via longitude and latitude, to match how the runs' own grids are computed.
        lonlat = get_transformer(self._grid.crs, LONLAT).transform(*self._grid.to_xy(*points.T))
        x, y = get_transformer(LONLAT, self._crs).transform(*lonlat)
        return x // CELL_M, -y // CELL_M, self._zone_raster[self._find_pixels(points)]


def _partition_by_years(
    land: BoolArray, states: Sequence[ByteArray]
) -> Iterator[tuple[int, BoolArray]]:
    """Partition `land` by the years that observed it, yielding (year bitmask, mask)."""
    partitions = {0: land}
    for year, state in enumerate(states):
        is_observed = state > 0
        partitions = {
            year_bits: part
            for previous_bits, mask in partitions.items()
            for year_bits, part in (
                (previous_bits | 1 << year, mask & is_observed),
                (previous_bits, mask & ~is_observed),
            )
            if part.any()
        }
    return ((year_bits, part) for year_bits, part in partitions.items() if year_bits)

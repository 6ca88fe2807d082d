"""The sampling frame: a run's grid cells by zone and stratum, read window by window."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from treecensus.analysis.validation.spec import SamplingSpec
from treecensus.analysis.validation.strata import CellTotals, SamplingScheme, StratumMembers
from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.pipeline.export_rasters import RasterLayer
from treecensus.pipeline.run_reader import RunReader, get_centroids
from treecensus.runtime import prefetch_map
from treecensus.sources.ancillary.zones import Zones
from treecensus.typing import FloatArray, IntArray

_WINDOW_CELLS = 512
# Above this area, points are stratified on 100 m cells, which is ten times faster.
_MAX_FINE_KM2 = 1_000_000


class StratumTotals(NamedTuple):
    """Totals per stratum, indexed by `zone * len(scheme.strata) + stratum`."""

    sizes: FloatArray
    mapped_m2: FloatArray
    trees: FloatArray


def select_point_cell_m(reader: RunReader) -> int:
    return 30 if reader.run.plan.imagery_km2 <= _MAX_FINE_KM2 else 100


def split_raster_windows(raster: RasterLayer | None, step: int = 1) -> list[PixelWindow]:
    """Return disjoint windows, aligned to `step`, that cover the stored cells of `raster`."""
    overlaps = defaultdict(list)
    for window in raster.windows if raster else ():
        for cell in window.iter_cells(_WINDOW_CELLS):
            overlaps[cell].append(window.intersect(cell))
    return [
        PixelWindow.from_bounds(PixelWindow.from_windows(overlaps[cell]), step)
        for cell in sorted(overlaps)
    ]


class SamplingFrame:
    """A run's grid cells by stratum; a cell belongs to the zone that contains its centre."""

    def __init__(
        self,
        reader: RunReader,
        spec: SamplingSpec,
        scheme: SamplingScheme,
        cell_m: int,
        zones: Zones | None,
    ) -> None:
        self.reader, self._spec, self.scheme, self._zones = reader, spec, scheme, zones
        self.grid = PixelGrid.from_origin(reader.run.plan.equal_area_crs, cell_m)
        self.stratum_count = len(scheme.strata) * (len(zones.names) if zones else 1)
        open_raster = reader.results.open_grid
        self._observed_raster = open_raster(f"observed-area-{cell_m}m", reader.pool)
        self.uses_mask = bool(spec.cover_grid) and not scheme.is_finite
        self._cover_raster = (
            open_raster(f"{spec.cover_grid}-{cell_m}m", reader.pool) if self.uses_mask else None
        )
        self._windows = split_raster_windows(self._observed_raster)
        # Per window, set by `compute_totals`: the strata present and their sizes in it.
        self._window_strata: list[tuple[IntArray, FloatArray]] = []

    def compute_totals(self) -> StratumTotals:
        totals, self._window_strata = np.zeros((3, self.stratum_count)), []
        for strata, *values in self._iter_members(self._windows):
            sums = np.array(
                [np.bincount(strata.ravel(), v.ravel(), self.stratum_count) for v in values]
            )
            totals += sums
            present_strata = np.flatnonzero(sums[0])
            self._window_strata.append((present_strata, sums[0, present_strata]))
        return StratumTotals(*totals)

    def locate_cells(self, strata: IntArray, offsets: FloatArray) -> dict[str, NDArray[np.generic]]:
        """Find the cells at `offsets` within `strata`, and their mapped area and count.

        Call `compute_totals` first.
        """
        cell_indices = np.zeros((len(strata), 2), int)
        mapped_m2, count = np.zeros((2, len(strata)))
        window_units = self._group_by_window(strata, offsets)
        for window, members in zip(
            window_units, self._iter_members(list(window_units)), strict=True
        ):
            for stratum, (units, unit_offsets) in window_units[window].items():
                stratum_cells = np.flatnonzero((members.strata == stratum) & (members.sizes > 0))
                cell_ends = members.sizes.flat[stratum_cells].cumsum()[:-1]
                positions = stratum_cells[cell_ends.searchsorted(unit_offsets, "right")]
                rows, columns = np.divmod(positions % window.pixel_count, window.shape[1])
                cell_indices[units] = np.column_stack([columns, rows]) + window[:2]
                mapped_m2[units] = members.mapped_m2.flat[positions]
                count[units] = members.trees.flat[positions]
        return {
            "column": cell_indices[:, 0],
            "row": cell_indices[:, 1],
            "mapped_m2": mapped_m2,
            "mapped_count": count,
        }

    def find_zones(self, columns: IntArray, rows: IntArray) -> IntArray:
        """Rasterize the zones as `compute_totals` does, so both agree on boundary cells."""
        cells = zip(columns.tolist(), rows.tolist(), strict=True)
        return np.array(
            [self._rasterize_zones(PixelWindow(c, r, c + 1, r + 1))[0, 0] for c, r in cells], int
        )

    def _group_by_window(
        self, strata: IntArray, offsets: FloatArray
    ) -> Mapping[PixelWindow, Mapping[int, tuple[IntArray, FloatArray]]]:
        window_units: dict[PixelWindow, dict[int, tuple[IntArray, FloatArray]]] = defaultdict(dict)
        window_indices = np.repeat(
            np.arange(len(self._window_strata)),
            [len(present_strata) for present_strata, _ in self._window_strata],
        )
        present_strata, sizes = map(np.concatenate, zip(*self._window_strata, strict=True))
        for stratum in np.unique(strata):
            in_stratum, units = present_strata == stratum, np.flatnonzero(strata == stratum)
            starts = sizes[in_stratum].cumsum() - sizes[in_stratum]
            unit_positions = starts.searchsorted(offsets[units], "right") - 1
            for position in np.unique(unit_positions):
                selected_units = units[unit_positions == position]
                window = self._windows[window_indices[in_stratum][position]]
                unit_offsets = offsets[selected_units] - starts[position]
                window_units[window][stratum] = selected_units, unit_offsets
        return window_units

    def _iter_members(self, windows: list[PixelWindow]) -> Iterator[StratumMembers]:
        def read_members(window: PixelWindow) -> StratumMembers:
            # A cell's stratum depends on its neighbours.
            members = self.scheme.assign_strata(self._read_cells(window.pad(1)))
            return StratumMembers._make(part[:, 1:-1, 1:-1] for part in members)

        thread_count = self.reader.run.compute.thread_count
        for window, members in zip(
            windows, prefetch_map(read_members, windows, thread_count), strict=True
        ):
            zone_offset = self._rasterize_zones(window) * len(self.scheme.strata)
            yield members._replace(strata=members.strata + zone_offset)

    def _rasterize_zones(self, window: PixelWindow) -> NDArray[np.int32]:
        if not self._zones:
            return np.zeros((1, 1), np.int32)
        overlay = self._zones.overlay.project_to_grid(self.grid, self._compute_search_area(window))
        return overlay.rasterize_window(window)

    def _compute_search_area(self, window: PixelWindow) -> shapely.Geometry:
        return self.grid.to_lonlat(window.pad(1).polygon)

    def _read_cells(self, window: PixelWindow) -> CellTotals:
        assert self._observed_raster is not None
        observed_m2 = self._observed_raster.read(window)[0].clip(min=0).astype(float)
        if self._cover_raster:
            tree_m2 = observed_m2 * self._cover_raster.read(window)[0].clip(min=0) / 100
            return CellTotals(observed_m2, tree_m2, tree_m2)
        columns = ["area_m2", *filter(None, [self._spec.count_column])]
        crowns = self.reader.read_crowns(self._compute_search_area(window), columns)
        x, y = get_transformer(LONLAT, self.grid.crs).transform(*get_centroids(crowns))
        cell_indices = (
            np.floor(np.column_stack(self.grid.to_column_row(x, y))).astype(int) - window[:2]
        )
        in_window = ((cell_indices >= 0) & (cell_indices < window.shape[::-1])).all(axis=1)
        flat_index = cell_indices[in_window] @ (1, window.shape[1])
        weights = (crowns[name].to_numpy()[in_window] for name in columns)
        mapped_m2, count, *_ = (
            np.bincount(flat_index, weight, window.pixel_count).reshape(window.shape)
            * (observed_m2 > 0)
            for weight in (*weights, None)
        )
        return CellTotals(observed_m2, mapped_m2, count)

"""Comparison of the years within one tile, window by window."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from treecensus.analysis.change.alignment import Coregistration
from treecensus.analysis.change.cell_statistics import CellStatistic, ChangeScope, list_intervals
from treecensus.analysis.change.config import ChangeConfig
from treecensus.analysis.change.crown_tracking import WindowTracks
from treecensus.analysis.change.runs import YearRun
from treecensus.analysis.change.tracks import NO_CROWN
from treecensus.analysis.change.views import RunView, get_centres, is_in_window, upsample_reader
from treecensus.analysis.change.window_statistics import CellAccumulator
from treecensus.geo.grid.lonlat import reproject_geometry
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow, find_grid_cells, split_into_windows
from treecensus.geo.zonal.overlay import PolygonOverlay
from treecensus.pipeline.run_reader import TileReader
from treecensus.runtime import prefetch_map
from treecensus.typing import ByteArray

_WINDOW_PX, _BLOCK_PX = 2048, 8192
# Crowns up to this distance outside a window can be linked into its tracks.
_LINKING_MARGIN_M = 120
TRACK_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("track", "tile", "from_run", "to_run", "fate")),
        *((name, pa.string()) for name in ("id_before", "id_after")),
        *((name, pa.float64()) for name in ("confidence_before", "confidence_after", "area_m2")),
        ("geometry", pa.binary()),
    ]
)


class WindowChangeResult(NamedTuple):
    """A window's cell statistics, and its `TRACK_SCHEMA` rows in the equal-area CRS."""

    cell_statistics: pa.Table
    track_tables: list[pa.Table]


class YearComparison(NamedTuple):
    """The inputs of a comparison; `zones` are in longitude and latitude."""

    years: Sequence[YearRun]
    scope: ChangeScope
    zones: PolygonOverlay
    options: ChangeConfig

    @property
    def crs(self) -> str:
        return self.years[-1].plan.equal_area_crs

    def compare_tile(self, tile_name: str) -> Iterator[WindowChangeResult]:
        views = [RunView(year.reader, Tile.parse(tile_name).padded_polygon) for year in self.years]
        mapped_tiles = [tile for view in views for tile in view.tiles if tile.name == tile_name]
        if not mapped_tiles:
            return iter(())
        return _TileComparison(self, views, mapped_tiles).compare_windows()


class _TileComparison:
    """Compares one tile on the pixel grid of the latest year that has it.

    A pixel belongs to the tile that contains its co-registered centre, and a crown to the tile that
    delineated it.
    """

    def __init__(
        self, comparison: YearComparison, views: list[RunView], mapped_tiles: list[TileReader]
    ) -> None:
        self._comparison, self._views, self._tile_name = comparison, views, mapped_tiles[-1].name
        options, tile = comparison.options, Tile.parse(self._tile_name)
        self._grid = grid = mapped_tiles[-1].grid
        self._tile_polygon = grid.from_lonlat(tile.polygon)
        self._zones = comparison.zones.project_to_grid(grid, tile.padded_polygon)
        region = shapely.union_all([grid.project_from_grid(t.region, t.grid) for t in mapped_tiles])
        max_shift_px = options.max_shift_m / grid.pixel_m
        self._region = region.buffer(max_shift_px, join_style="mitre", mitre_limit=1.5)
        self._margin_px = round(_LINKING_MARGIN_M / grid.pixel_m) if options.crowns else 0
        self._readers = [
            view.open_prediction(grid, with_confidence=options.crowns) for view in views
        ]
        self._alignment = None
        if options.needs_coregistration:
            image_grid = mapped_tiles[-1].image_grid
            imagery = [view.open_imagery(image_grid) for view in views]
            self._imagery = [upsample_reader(read, image_grid, grid) for read in imagery]
            self._alignment = Coregistration(imagery, image_grid, grid, self._region, options)

    def compare_windows(self) -> Iterator[WindowChangeResult]:
        return prefetch_map(
            self._compare_window, self._iter_windows(), self._comparison.options.thread_count
        )

    def _iter_windows(self) -> Iterator[tuple[PixelWindow, list[pa.Table]]]:
        """Yield each window with every year's nearby crowns, if counts are in scope."""
        scope, margin_px = self._comparison.scope, self._margin_px
        columns = ["tile", "area_m2", *filter(None, [scope.spec.trees_column])]
        columns += ["geometry"] * scope.has_tracks
        for block in find_grid_cells(self._region, _BLOCK_PX):
            cores = split_into_windows(self._region & block.polygon, _WINDOW_PX)
            views = self._views if scope.has_counts and cores else []
            window = PixelWindow.from_windows(cores or [block]).pad(margin_px)
            crowns = [view.read_crowns(self._grid, window, columns) for view in views]
            for core in cores:
                padded_core = core.pad(margin_px)
                yield core, [table.filter(is_in_window(table, padded_core)) for table in crowns]

    def _compare_window(
        self, window_input: tuple[PixelWindow, list[pa.Table]]
    ) -> WindowChangeResult:
        (core, crowns), alignment, scope = window_input, self._alignment, self._comparison.scope
        owned_masks = [self._mask_owned_crowns(core, table) for table in crowns]
        centres = [
            get_centres(table)[mask] for table, mask in zip(crowns, owned_masks, strict=True)
        ]
        if alignment:
            centres = [xy + alignment.get_shifts(year, xy) for year, xy in enumerate(centres)]
        corners = np.concatenate([*centres, np.reshape(core, (2, 2))])
        window = PixelWindow.from_bounds((*corners.min(axis=0), *corners.max(axis=0))).pad(1)
        tracks = None
        if alignment and scope.has_tracks:
            tracks = WindowTracks(
                crowns, owned_masks, alignment, self._comparison.options, self._grid
            )
            window = PixelWindow.from_windows([window, tracks.search_window]) if tracks else window
        predictions = [
            alignment.read_aligned(year, read, window) if alignment else read(window)
            for year, read in enumerate(self._readers)
        ]
        states = [bands[0] for bands in predictions]
        tile_mask = rasterize_mask(self._tile_polygon, core)
        accumulator = CellAccumulator(states, window, self._grid, self._zones, self._comparison.crs)
        accumulator.add_land(core, tile_mask, with_cover=scope.spec.cover_is_mask)
        for year, (table, mask) in enumerate(zip(crowns, owned_masks, strict=True)):
            column = scope.spec.trees_column
            counts = table[column].to_numpy()[mask] if column else np.ones(mask.sum())
            values = {CellStatistic.COUNT: counts}
            if not scope.spec.cover_is_mask:
                values[CellStatistic.COVER_M2] = table["area_m2"].to_numpy()[mask]
            accumulator.add_crowns(year, centres[year], values)
        if alignment:
            accumulator.add_shifts(core, tile_mask, alignment)
        track_tables = []
        if tracks:
            track_tables = list(self._iter_track_tables(tracks, predictions, window, accumulator))
        return WindowChangeResult(accumulator.statistics, track_tables)

    def _mask_owned_crowns(self, core: PixelWindow, crowns: pa.Table) -> NDArray[np.bool_]:
        in_tile: NDArray[np.bool_] = crowns["tile"].to_numpy() == self._tile_name
        return in_tile & is_in_window(crowns, core)

    def _iter_track_tables(
        self,
        tracks: WindowTracks,
        predictions: Sequence[ByteArray],
        window: PixelWindow,
        accumulator: CellAccumulator,
    ) -> Iterator[pa.Table]:
        """Yield each interval's `TRACK_SCHEMA` rows, and add their counts to `accumulator`."""
        evidence = tracks.compute_evidence(predictions, window)
        grid, comparison = self._grid, self._comparison
        outlines = reproject_geometry(grid.to_map(tracks.outlines), grid.crs, comparison.crs)
        shared_columns = {name: tracks.latest_crowns[name] for name in ("tile", "area_m2")}
        shared_columns |= {
            "track": tracks.latest_crowns["id"],
            "geometry": shapely.to_wkb(outlines),
        }
        for interval, pair in enumerate(list_intervals(len(predictions))):
            columns = tracks.classify_interval(evidence, *pair, self._imagery)
            is_listed = (status := columns["fate"]) != NO_CROWN
            accumulator.add_track_statuses(interval, tracks.centres[is_listed], status[is_listed])
            columns["fate"] = np.array(comparison.scope.spec.status_names)[status]
            for side, year in zip(("from_run", "to_run"), pair, strict=True):
                columns[side] = [comparison.years[year].name] * len(tracks)
            yield pa.table(shared_columns | columns, schema=TRACK_SCHEMA).filter(is_listed)

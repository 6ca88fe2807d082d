"""Dead-tree grids of the summary step, and the statistics that need complete cells."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.class_sums import (
    NO_CLASS,
    compute_percentiles,
    concat_with_defaults,
    sum_by_keys,
    to_class_codes,
)
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.multifile import MultiFileRaster
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.steps.blocks import BandArrays, BlockSpillStore, PartialSums, map_blocks
from treecensus.pipeline.steps.summary import NODATA, make_grid_format
from treecensus.products.dead_trees.mortality import (
    CELL_SIZES_M,
    CROWN_DTYPE,
    GROUP_CELL_M,
    HECTARE_M,
    HOTSPOT_LAYERS,
    MORTALITY_CELL_M,
    aggregate_group_sizes,
    compute_mortality_maps,
    render_hotspots,
)
from treecensus.products.dead_trees.tables import DISTRIBUTION_DEFAULTS
from treecensus.products.dead_trees.zonal import TYPE_BAND

_CHANNELS = ("red", "green", "blue")
_HOTSPOT_FORMAT = RasterFormat(HOTSPOT_LAYERS, "uint8", 0, "AVERAGE")
_STRETCH_PCTS = 2, 98
_DUMMY_WINDOW = PixelWindow(0, 0, 1, 1)
_NO_CROWNS = np.empty(0, CROWN_DTYPE)
_Rasters = list[NDArray[Any]]


class MortalityGridWriter:
    """Saves all grids and collects `group_sizes`, `distribution` and `hotspot_scale`."""

    def __init__(
        self, context: StepContext, crowns: BlockSpillStore, crs: str, error_per_ha: float | None
    ) -> None:
        self._context, self._crowns = context, crowns
        self._crs, self._error_per_ha = crs, error_per_ha
        cell_sums = {
            size: PartialSums.from_tiles(context, size, [TYPE_BAND]) for size in CELL_SIZES_M
        }
        # A crown reassigned across a tile border may lie in a cell that no tile observed.
        windows = {
            size: cell_sums[size].get_windows(crowns.get_windows(size)) for size in CELL_SIZES_M
        }
        self._done_count, self._total_count = 0, sum(map(len, windows.values()))
        frames = {size: self._save_grids(cell_sums[size], windows[size]) for size in CELL_SIZES_M}
        empty_frame = aggregate_group_sizes(_NO_CROWNS, _DUMMY_WINDOW, np.zeros((1, 1)))
        self.group_sizes = pd.concat([empty_frame, *frames[GROUP_CELL_M]])
        self.distribution = concat_with_defaults(frames[MORTALITY_CELL_M], DISTRIBUTION_DEFAULTS)
        self.hotspot_scale = _compute_hotspot_scale(frames[HECTARE_M])
        self._save_hotspots(windows[HECTARE_M])

    def _save_grids(self, cell_sums: PartialSums, windows: list[PixelWindow]) -> list[pd.DataFrame]:
        cell_m, frames = cell_sums.cell_m, []

        def compute_block(window: PixelWindow) -> tuple[_Rasters, list[pd.DataFrame]]:
            crowns, sums = self._crowns.read(window, cell_m), cell_sums.read(window)
            maps = compute_mortality_maps(crowns, window, cell_m, sums, self._error_per_ha)
            block_frames = []
            if cell_m == GROUP_CELL_M:
                block_frames = [aggregate_group_sizes(crowns, window, sums["observed_m2"])]
            elif cell_m == HECTARE_M:
                block_frames = list(_count_values(maps))
            elif "mortality-pct" in maps:
                block_frames = [_build_mortality_histogram(maps, sums)]
            rasters = (np.where(np.isnan(values), NODATA, values) for values in maps.values())
            return [values.astype("f4")[None] for values in rasters], block_frames

        def generate_blocks(block_windows: list[PixelWindow]) -> Iterator[_Rasters]:
            for rasters, block_frames in map_blocks(self._context, compute_block, block_windows):
                frames.extend(block_frames)
                self._done_count += 1
                self._context.on_progress(self._done_count, self._total_count)
                yield rasters

        empty_maps = compute_mortality_maps(
            _NO_CROWNS, _DUMMY_WINDOW, cell_m, cell_sums.read(_DUMMY_WINDOW), self._error_per_ha
        )
        layers = {f"{name}-{cell_m}m": make_grid_format(f"{name}-{cell_m}m") for name in empty_maps}
        self._context.save_rasters(
            layers, PixelGrid.from_origin(self._crs, cell_m), windows, generate_blocks
        )
        return frames

    def _save_hotspots(self, windows: list[PixelWindow]) -> None:
        """Render hotspots from the saved grids, since the stretch needs global percentiles."""
        context, limits = self._context, self.hotspot_scale[["low", "high"]].to_numpy().tolist()
        parts = [
            (asset.part, context.store.get_href(asset.path))
            for asset in context.assets.values()
            if asset.part
        ]
        rasters = [
            MultiFileRaster(
                [(part.box, href) for part, href in parts if part.layer == name],
                make_grid_format(name),
                context.pool,
            )
            for name in self.hotspot_scale["layer"]
        ]

        def render_block(window: PixelWindow) -> _Rasters:
            maps = (raster.read(window)[0] for raster in rasters)
            maps_with_nan = [np.where(values == NODATA, np.nan, values) for values in maps]
            return [render_hotspots(maps_with_nan, limits)]

        layers = {"hotspots-100m": _HOTSPOT_FORMAT}
        grid = PixelGrid.from_origin(self._crs, HECTARE_M)
        context.save_rasters(layers, grid, windows, partial(map_blocks, context, render_block))


def _count_values(maps: BandArrays) -> Iterator[pd.DataFrame]:
    """Yield value counts per layer, which give exact percentiles in little memory."""
    for band, name in enumerate(HOTSPOT_LAYERS):
        has_value = ~np.isnan(maps[name])
        bits = maps[name][has_value].astype(np.float32).view(np.int32)
        sums = {"cells": np.ones(len(bits)), "observed_m2": maps["observed-area"][has_value]}
        yield sum_by_keys({"bits": bits}, sums).assign(band=band)


def _compute_hotspot_scale(counts: list[pd.DataFrame]) -> pd.DataFrame:
    histogram = concat_with_defaults(
        counts, {"band": 0, "bits": 0, "cells": 0.0, "observed_m2": 0.0}
    )
    rows = []
    for band, (colour, name) in enumerate(zip(_CHANNELS, HOTSPOT_LAYERS, strict=True)):
        band_rows = histogram[histogram["band"] == band]
        values = band_rows["bits"].to_numpy(np.int32).view(np.float32)
        limits = compute_percentiles(values, band_rows["cells"], _STRETCH_PCTS)
        sums = int(band_rows["cells"].sum()), band_rows["observed_m2"].sum() / M2_PER_HA
        rows.append([colour, f"{name}-{HECTARE_M}m", *limits, *sums])
    return pd.DataFrame(rows, None, ["colour", "layer", "low", "high", "cells", "observed_ha"])


def _build_mortality_histogram(maps: BandArrays, sums: BandArrays) -> pd.DataFrame:
    is_observed = sums["observed_m2"] > 0
    # The percentage is unbounded in a barely observed cell that contains a dead tree.
    millipercent = np.rint(1000 * maps["mortality-pct"][is_observed]).clip(max=2**30)
    keys = {"millipercent": to_class_codes(millipercent)}
    if TYPE_BAND in sums:
        keys["forest_type"] = sums[TYPE_BAND][is_observed].astype(int) + NO_CLASS
    areas = sums["observed_m2"][is_observed]
    return sum_by_keys(keys, {"cells": np.ones(len(areas)), "observed_m2": areas})

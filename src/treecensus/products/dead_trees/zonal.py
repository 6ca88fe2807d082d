"""Zonal statistics of a tile's observed area and crowns over the ancillary layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from treecensus.geo.grid.lonlat import LONLAT
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.cells import (
    CELL_FIELDS,
    CellBinner,
    Records,
    coarsen_sums,
    sum_by_cell,
    to_flat_index,
)
from treecensus.geo.zonal.class_sums import NO_CLASS, sum_by_keys, to_class_codes
from treecensus.geo.zonal.overlay import PolygonOverlay
from treecensus.io.vector.geoparquet import decode_geometries
from treecensus.pipeline.ancillary import AncillaryReader
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.steps.blocks import BandArrays, BlockSpillStore, PartialSums, map_blocks
from treecensus.pipeline.steps.summary import save_dataframe
from treecensus.pipeline.steps.tile_mask import TileMask
from treecensus.products.dead_trees.agents import AgentAttribution
from treecensus.products.dead_trees.config import CLASS_CODE_RANGE, DeadTreesPostprocessParameters
from treecensus.products.dead_trees.mortality import (
    CELL_SIZES_M,
    ECCENTRICITY_CELL_M,
    GROUP_CELL_M,
    HECTARE_M,
    MORTALITY_CELL_M,
)
from treecensus.sources.ancillary.hansen import LOSS_LAYER, HansenSampler, SampleFunction

ZONAL_SUMS = "land"
# Band of a tile's cell sums that stores the forest type code plus 1; 0 is nodata.
TYPE_BAND = "forest_type"
# The intersection of a cell with one zone.
FRAGMENT_DTYPE = np.dtype([*CELL_FIELDS, ("zone", "i4"), ("observed_m2", "f8")])
_FRAGMENT_CELLS_M = GROUP_CELL_M, HECTARE_M
# Valid tree densities in any supported unit. Larger values are fill values.
_LIVE_TREE_RANGE = 0, 1e6


class DeadTreesZonalAccumulator:
    """Samples zones per pixel and the other layers at the centre of each 30 m cell.

    Crowns sample every layer at their centroid. Only `measure_window` is thread-safe.
    """

    def __init__(
        self, parameters: DeadTreesPostprocessParameters, context: StepContext, tile_mask: TileMask
    ) -> None:
        self._context, self._rules, self._crs = context, parameters.rules, parameters.equal_area_crs
        self._pixel_grid = tile_mask.grid
        self._cell_grid = PixelGrid.from_origin(self._crs, GROUP_CELL_M)
        layers = AncillaryReader(parameters.layers, context)
        padded_area = tile_mask.tile.padded_polygon
        self._zones = zones = layers.read_zones()
        self._zones_px = PolygonOverlay.create_empty()
        if zones:
            self._zones_px = zones.overlay.project_to_grid(self._pixel_grid, padded_area)
        area = tile_mask.tile.polygon
        self._forest_types = layers.open_map("forest_types", area, valid_range=CLASS_CODE_RANGE)
        self._live_trees = layers.open_map("live_trees", area, valid_range=_LIVE_TREE_RANGE)
        self._hansen = None
        if "hansen" in layers:
            scenes = layers.read_scenes("hansen", area)
            self._hansen = HansenSampler(scenes, context.pool, LOSS_LAYER, self._rules.last_year)
        self._attribution = (
            AgentAttribution([], []) if "fires" in layers or self._rules.drought_types else None
        )
        self._overlays = dict.fromkeys(("surveys", "fires"), PolygonOverlay.create_empty())
        for name in filter(layers.__contains__, self._overlays):
            rows = layers.read_table(name, padded_area).sort_by("rank")
            years = rows["year"].to_pylist()
            if name == "surveys":
                self._attribution = AgentAttribution(rows["agents"].to_pylist(), years)
            values = years if name == "fires" else np.arange(len(rows)) + 1
            self._overlays[name] = PolygonOverlay(decode_geometries(rows), values)
        self._cell_overlays = {
            name: overlay.project_to_grid(self._cell_grid, padded_area)
            for name, overlay in self._overlays.items()
        }
        self._spill_stores = [
            BlockSpillStore(context.scratch_directory / f"fragments-{size}", FRAGMENT_DTYPE, size)
            for size in _FRAGMENT_CELLS_M
        ]

    def annotate_crowns(self, crowns: pa.Table) -> pa.Table:
        """Return `crowns` with one column per layer inserted before the geometry column."""
        x, y = (crowns[name].to_numpy() for name in ("longitude", "latitude"))
        layer_values = self._sample_layers(
            lambda name: self._overlays[name].sample_points(x, y),
            lambda layer: layer.sample_points(x, y, LONLAT),
        )
        columns = {}
        if self._zones:
            zone_index = self._zones.overlay.sample_points(x, y)
            columns["zone"] = pa.array(self._zones.names).take(zone_index)
        if self._attribution:
            columns["agents"] = pa.array(self._attribution.labels).take(layer_values.pop("agents"))
        for name, values in layer_values.items():
            dtype = pa.float32() if name == "live_trees_per_ha" else pa.int32()
            columns[name] = pa.array(values, from_pandas=True).cast(dtype, safe=False)
        for name, column in columns.items():
            crowns = crowns.add_column(crowns.num_columns - 1, name, column)
        return crowns

    def measure_window(
        self, observed_mask: NDArray[np.bool_], window: PixelWindow
    ) -> list[Records]:
        """Return the cell fragments of `window`, for `add_fragments`."""
        fragments: list[list[Records]] = [[] for _ in _FRAGMENT_CELLS_M]
        for zone, subwindow, zone_mask in self._zones_px.split_window(window):
            mask = observed_mask
            if zone_mask is not None:
                mask = observed_mask[subwindow.to_slices(window)] & zone_mask
            binner = CellBinner(subwindow, self._pixel_grid, self._crs)
            sums = {"observed_m2": binner.sum_area_m2(mask)}
            for records, cell_m in zip(fragments, _FRAGMENT_CELLS_M, strict=True):
                records.append(binner.to_records(FRAGMENT_DTYPE, cell_m, sums, zone=zone))
        return [np.concatenate(records) for records in fragments]

    def add_fragments(self, fragments: list[Records]) -> None:
        for spill_store, records in zip(self._spill_stores, fragments, strict=True):
            spill_store.add(records)

    def save_sums(self) -> float:
        """Save the tile's cell sums and zonal sums, and return the observed area in m²."""
        cell_sums = {cell_m: PartialSums(cell_m) for cell_m in CELL_SIZES_M}
        cell_store, hectare_store = self._spill_stores
        frames = []
        blocks = map_blocks(self._context, self._aggregate_block, cell_store.get_windows())
        for rows, grids in blocks:
            frames.append(rows)
            for cell_m, (window, sums) in grids.items():
                cell_sums[cell_m].add(window, sums)
        for window in hectare_store.get_windows():
            fragments = hectare_store.read(window)
            cell_index = to_flat_index(fragments, window)
            observed_m2 = sum_by_cell(cell_index, window, fragments["observed_m2"])
            cell_sums[HECTARE_M].add(window, {"observed_m2": observed_m2})
            window, observed_m2 = coarsen_sums(
                window, observed_m2, ECCENTRICITY_CELL_M // HECTARE_M
            )
            cell_sums[ECCENTRICITY_CELL_M].add(window, {"observed_m2": observed_m2})
        for grid_sums in cell_sums.values():
            grid_sums.save(self._context, self._crs)
        if frames:
            title = "The land observed, by its layers"
            save_dataframe(self._context, ZONAL_SUMS, pd.concat(frames), title)
        return float(sum(rows["observed_m2"].sum() for rows in frames))

    def _aggregate_block(
        self, window: PixelWindow
    ) -> tuple[pd.DataFrame, dict[int, tuple[PixelWindow, BandArrays]]]:
        fragments = self._spill_stores[0].read(window)
        cell_index = to_flat_index(fragments, window)
        area_m2 = np.ascontiguousarray(fragments["observed_m2"])
        grids = {"observed_m2": (observed_m2 := sum_by_cell(cell_index, window, area_m2))}
        layer_values = self._sample_layers(
            lambda name: self._cell_overlays[name].rasterize_window(window),
            lambda layer: layer.sample_grid(self._cell_grid, window, observed_m2 > 0),
        )
        fragment_values = {
            name: values.ravel()[cell_index] for name, values in layer_values.items()
        }
        sums = {"observed_m2": area_m2}
        if self._live_trees:
            per_m2 = layer_values["live_trees_per_ha"] / M2_PER_HA
            grids["live_m2"] = observed_m2 * ~np.isnan(per_m2)
            grids["live_trees"] = observed_m2 * np.nan_to_num(per_m2)
            sums["live_trees"] = area_m2 * np.nan_to_num(per_m2).ravel()[cell_index]
        classes = {"zone": fragments["zone"], **classify_layer_values(fragment_values)}
        rows = sum_by_keys(classes, sums)
        if self._attribution:
            rows["agents"] = np.array(self._attribution.labels, object)[rows["agents"]]
        coarse_window, values = coarsen_sums(
            window, np.array(list(grids.values())), MORTALITY_CELL_M // GROUP_CELL_M
        )
        coarse_grids = dict(zip(grids, values, strict=True))
        if self._live_trees and self._forest_types:
            coarse_grid = PixelGrid.from_origin(self._crs, MORTALITY_CELL_M)
            forest_types = self._forest_types.sample_grid(coarse_grid, coarse_window)
            coarse_grids[TYPE_BAND] = to_class_codes(forest_types) + 1
        return rows, {
            GROUP_CELL_M: (window, {"observed_m2": observed_m2}),
            MORTALITY_CELL_M: (coarse_window, coarse_grids),
        }

    def _sample_layers(
        self, sample_overlay: Callable[[str], NDArray[np.int32]], sample_map: SampleFunction
    ) -> BandArrays:
        """Sample every layer except zones, using `sample_overlay` and `sample_map`."""
        values: BandArrays = {}
        if self._forest_types:
            values["forest_type"] = sample_map(self._forest_types)
        if self._attribution:
            is_prone = np.isin(values.get("forest_type", NO_CLASS), self._rules.drought_types)
            values["agents"] = self._attribution.assign_codes(
                sample_overlay("surveys"), sample_overlay("fires"), is_prone
            )
        if self._hansen:
            values["loss_year"] = self._hansen.sample_loss_year(sample_map)
        if self._live_trees:
            values["live_trees_per_ha"] = (
                sample_map(self._live_trees) * self._rules.live_units_per_ha
            )
        return values


def classify_layer_values(values: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Convert layer `values` to the class codes by which area and crowns are aggregated."""
    classes = {"agents": values["agents"]} if "agents" in values else {}
    if "forest_type" in values:
        classes["forest_type"] = to_class_codes(values["forest_type"])
    if "loss_year" in values:
        classes["loss"] = to_class_codes(np.sign(values["loss_year"]))
    if "live_trees_per_ha" in values:
        classes["live"] = to_class_codes(0 * values["live_trees_per_ha"])
    return classes

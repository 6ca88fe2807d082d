"""Zonal statistics of a tile's tree cover over the ancillary layers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.cells import (
    BASE_M,
    CellBinner,
    Records,
    coarsen_sums,
    sum_by_cell,
    to_flat_index,
)
from treecensus.geo.zonal.class_sums import NO_CLASS, to_class_codes
from treecensus.geo.zonal.overlay import PolygonOverlay
from treecensus.pipeline.ancillary import AncillaryReader
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.steps.blocks import BandArrays, BlockSpillStore, PartialSums, map_blocks
from treecensus.pipeline.steps.summary import save_dataframe
from treecensus.pipeline.steps.tile_mask import TileMask
from treecensus.products.tree_cover.classification import (
    CELL_SIZES_M,
    CLASS_CELL_M,
    FAO_FOREST,
    HECTARE_M,
    FaoClassifier,
    classify_cover,
    compute_cover_pct,
)
from treecensus.products.tree_cover.config import TreeCoverPostprocessParameters, TreeCoverRules
from treecensus.products.tree_cover.hectare_tables import (
    CELL_ATTRIBUTES,
    HECTARE_FRAGMENT_DTYPE,
    HectareAggregator,
)
from treecensus.products.tree_cover.rainfall import RainfallSampler
from treecensus.products.tree_cover.tables import (
    CELL_FRAGMENT_DTYPE,
    aggregate_fragments,
    classify_rainfall,
)
from treecensus.sources.ancillary.hansen import COVER_LAYER, HansenSampler
from treecensus.typing import ByteArray

ZONAL_SUMS, DEFERRED_CELLS, DEFERRED_HECTARES = "land", "open-cells", "open-hectares"
# Band of a tile's cell sums that stores the height class; 0 is nodata.
HEIGHT_BAND = "height_class"
_SUM_COLUMNS = ("observed_m2", "tree_m2")
# Larger values are flags: water, snow and nodata in Potapov's map; water and fill in MODIS.
_VALID_RANGE = 0, 100
_CLASS_CODE_RANGE = 1, 2**24


class CoverFragments(NamedTuple):
    cells: Records
    hectares: Records


def build_fao_classifier(rules: TreeCoverRules) -> FaoClassifier:
    return FaoClassifier(rules.fao_forest_pct, rules.fao_wooded_pct, rules.fao_min_ha)


class TreeCoverZonalAccumulator:
    """Samples zones per pixel, land cover per 10 m cell and the other layers per 30 m cell.

    Cells whose class may depend on a neighbouring tile are deferred to the summary step. Only
    `measure_window` is thread-safe.
    """

    def __init__(
        self, parameters: TreeCoverPostprocessParameters, context: StepContext, tile_mask: TileMask
    ) -> None:
        self._context, self._rules, self._crs = context, parameters.rules, parameters.equal_area_crs
        self._pixel_grid = tile_mask.grid
        layers, area = AncillaryReader(parameters.layers, context), tile_mask.tile.polygon
        zones = layers.read_zones()
        self._regions = zones.region_indices if zones else [0]
        self._zones = PolygonOverlay.create_empty()
        if zones:
            padded_area = tile_mask.tile.padded_polygon
            self._zones = zones.overlay.project_to_grid(self._pixel_grid, padded_area)
        self._landcover = layers.open_map("landcover", area, valid_range=_CLASS_CODE_RANGE)
        self._height = layers.open_map("canopy_height", area, valid_range=_VALID_RANGE)
        self._other_cover = layers.open_map("other_cover", area, valid_range=_VALID_RANGE)
        self._rainfall = self._hansen = None
        if "rainfall" in layers:
            scenes = layers.read_scenes("rainfall", area)
            self._rainfall = RainfallSampler(scenes, context.pool, area)
        if "hansen" in layers:
            scenes, year = layers.read_scenes("hansen", area), self._rules.last_year or 0
            self._hansen = HansenSampler(scenes, context.pool, COVER_LAYER, year)
        self._cell_store = BlockSpillStore(
            context.scratch_directory / "cells", CELL_FRAGMENT_DTYPE, CLASS_CELL_M
        )
        self._hectare_store = BlockSpillStore(
            context.scratch_directory / "hectares", HECTARE_FRAGMENT_DTYPE, HECTARE_M
        )
        self._cell_sums = {cell_m: PartialSums(cell_m) for cell_m in CELL_SIZES_M}
        self._outline = PixelGrid.from_origin(self._crs, 1).from_lonlat(area)

    def measure_window(
        self, mask: ByteArray, window: PixelWindow, get_weights: Callable[[], NDArray[np.float64]]
    ) -> CoverFragments:
        """Return the cell fragments of `window`; `get_weights` returns tree fractions per pixel."""
        cell_records, hectare_records = [np.empty(0, CELL_FRAGMENT_DTYPE)], []
        for zone, subwindow, zone_mask in self._zones.split_window(window):
            zone_pixels = mask
            if zone_mask is not None:
                zone_pixels = mask[subwindow.to_slices(window)] | ~zone_mask * np.uint8(UNOBSERVED)
            is_observed, is_tree = zone_pixels <= 1, zone_pixels == 1
            binner = CellBinner(subwindow, self._pixel_grid, self._crs)
            sums = {
                "observed_m2": binner.sum_area_m2(is_observed),
                "tree_m2": binner.sum_area_m2(is_tree),
            }
            landcover = self._sample_landcover(binner, has_data := sums["observed_m2"] > 0)
            for code in pd.unique(landcover[has_data]) if self._landcover else [NO_CLASS]:
                class_sums = {name: values * (landcover == code) for name, values in sums.items()}
                records = binner.to_records(
                    CELL_FRAGMENT_DTYPE, CLASS_CELL_M, class_sums, zone=zone, land=code
                )
                cell_records.append(records)
            if (is_crop := np.isin(landcover, self._rules.cropland_codes)).any():
                sums["crop_m2"] = sums["observed_m2"] * is_crop
                sums["crop_tree_m2"] = sums["tree_m2"] * is_crop
                if sums["crop_tree_m2"].any():
                    weights = get_weights()[subwindow.to_slices(window)] * is_tree
                    sums["crop_trees"] = binner.sum_values(weights) * is_crop
            region = self._regions[zone]
            records = binner.to_records(HECTARE_FRAGMENT_DTYPE, HECTARE_M, sums, region=region)
            hectare_records.append(records)
        return CoverFragments(np.concatenate(cell_records), np.concatenate(hectare_records))

    def add_fragments(self, fragments: CoverFragments) -> None:
        self._cell_store.add(fragments.cells)
        self._hectare_store.add(fragments.hectares)

    def save_sums(self) -> dict[str, float]:
        """Save the tile's cell sums and zonal sums, and return its observed and tree area in m²."""
        context, windows = self._context, self._cell_store.get_windows()
        blocks = map_blocks(context, self._compute_grids, windows)
        for window, grids in zip(windows, blocks, strict=True):
            self._cell_sums[CLASS_CELL_M].add(window, grids)
        if windows:
            frames, deferred = zip(*map_blocks(context, self._classify_block, windows), strict=True)
            title = "The land observed, by class and layers"
            save_dataframe(context, ZONAL_SUMS, pd.concat(frames), title)
            title = "Cells whose class depends on a neighbour"
            save_dataframe(context, DEFERRED_CELLS, pd.DataFrame(np.concatenate(deferred)), title)
        totals = self._save_hectares()
        for cell_sums in self._cell_sums.values():
            cell_sums.save(context, self._crs)
        return totals

    def _sample_landcover(self, binner: CellBinner, mask: NDArray[np.bool_]) -> NDArray[np.int32]:
        if not self._landcover:
            return np.array(NO_CLASS, np.int32)
        grid = PixelGrid.from_origin(self._crs, BASE_M)
        return to_class_codes(self._landcover.sample_grid(grid, binner.cell_window, mask))

    def _compute_grids(self, window: PixelWindow) -> BandArrays:
        grids = _sum_fragments(self._cell_store.read(window), window)
        if self._height:
            grid = PixelGrid.from_origin(self._crs, CLASS_CELL_M)
            height_m = self._height.sample_grid_mean(grid, window, 3, grids["observed_m2"] > 0)
            classes = 1 + np.searchsorted(self._rules.heights_m, height_m, "right")
            grids[HEIGHT_BAND] = classes * ~np.isnan(height_m)
        return grids

    def _classify_block(self, window: PixelWindow) -> tuple[pd.DataFrame, Records]:
        """Return the sums of a block's classified cells and the fragments of its deferred cells."""
        rules, fao = self._rules, build_fao_classifier(self._rules)
        grid = PixelGrid.from_origin(self._crs, CLASS_CELL_M)
        padded_window, fragments = window.pad(fao.halo_cells), self._cell_store.read(window)
        sums = self._cell_sums[CLASS_CELL_M].read(padded_window)
        cell_index = to_flat_index(fragments, padded_window)
        tree_pct = compute_cover_pct(sums["tree_m2"], sums["observed_m2"])
        is_shared = self._build_edge_mask(padded_window, CLASS_CELL_M, 1)
        # Cells that are forest without the shared cells stay forest for any value of those.
        fao_classes = fao.classify_cells(np.where(is_shared, 0, tree_pct))
        is_near_edge = self._build_edge_mask(padded_window, CLASS_CELL_M, fao.halo_cells + 2)
        is_undecided = is_near_edge & (fao_classes != FAO_FOREST) & fao.has_wooded_cover(tree_pct)
        is_deferred = (is_shared | is_undecided).ravel()[cell_index]
        classes = classify_cover(
            tree_pct, rules.sparse_pct, rules.forest_pct, sums.get(HEIGHT_BAND, 0)
        )
        fragments["rain"], fragments["hansen_pct"] = NO_CLASS, np.nan
        if self._rainfall:
            rainfall_mm = self._rainfall.sample_grid(grid, padded_window)
            rainfall_class = classify_rainfall(
                rainfall_mm, rules.rainfall_step_mm, rules.rainfall_zones_mm
            )
            fragments["rain"] = rainfall_class.ravel()[cell_index]
        if self._hansen:
            hansen_pct = self._hansen.sample_cover_pct(
                lambda layer: layer.sample_grid(grid, padded_window, ~np.isnan(tree_pct))
            )
            fragments["hansen_pct"] = hansen_pct.ravel()[cell_index]
        deferred = fragments[is_deferred]
        if len(deferred):
            fragments, cell_index = fragments[~is_deferred], cell_index[~is_deferred]
        fragment_classes = classes.ravel()[cell_index], fao_classes.ravel()[cell_index]
        return aggregate_fragments(fragments, *fragment_classes), deferred

    def _save_hectares(self) -> dict[str, float]:
        totals, deferred = dict.fromkeys(_SUM_COLUMNS, 0.0), []
        windows, coarse_m = self._hectare_store.get_windows(), CELL_SIZES_M[-1]
        aggregator = HectareAggregator(self._rules.rainfall_step_mm, self._rules.sample_cells)
        blocks = map_blocks(self._context, self._annotate_hectares, windows)
        for window, fragments in zip(windows, blocks, strict=True):
            grids = _sum_fragments(fragments, window)
            totals = {name: totals[name] + float(grids[name].sum()) for name in _SUM_COLUMNS}
            self._cell_sums[HECTARE_M].add(window, grids)
            bands = np.array(list(grids.values()))
            coarse_window, sums = coarsen_sums(window, bands, coarse_m // HECTARE_M)
            self._cell_sums[coarse_m].add(coarse_window, dict(zip(grids, sums, strict=True)))
            if self._rainfall or self._landcover:
                edge_mask = self._build_edge_mask(window, HECTARE_M, 1)
                is_shared = edge_mask.ravel()[to_flat_index(fragments, window)]
                aggregator.add_fragments(fragments[~is_shared])
                deferred.append(fragments[is_shared])
        if deferred:
            for name, frame in aggregator.frames.items():
                save_dataframe(self._context, name, frame, f"The tile's whole hectares: {name}")
            title = "Hectares that a neighbour may share"
            save_dataframe(
                self._context, DEFERRED_HECTARES, pd.DataFrame(np.concatenate(deferred)), title
            )
        return totals

    def _annotate_hectares(self, window: PixelWindow) -> Records:
        fragments = self._hectare_store.read(window)
        grid = PixelGrid.from_origin(self._crs, HECTARE_M)
        cell_index = to_flat_index(fragments, window)
        for name in CELL_ATTRIBUTES:
            fragments[name] = np.nan
        if self._rainfall:
            fragments["rainfall_mm"] = self._rainfall.sample_grid(grid, window).ravel()[cell_index]
            for name, layer in (("height_m", self._height), ("other_cover_pct", self._other_cover)):
                if layer:
                    has_fragments = sum_by_cell(cell_index, window) > 0
                    means = layer.sample_grid_mean(grid, window, 3, has_fragments)
                    fragments[name] = means.ravel()[cell_index]
        return fragments

    def _build_edge_mask(
        self, window: PixelWindow, cell_m: int, distance_cells: int
    ) -> NDArray[np.bool_]:
        """Mask the cells centred outside the tile or within `distance_cells` of its edge."""
        outline_cells = shapely.transform(self._outline, lambda points: points / cell_m)
        return ~rasterize_mask(outline_cells.buffer(-distance_cells), window)


def _sum_fragments(fragments: Records, window: PixelWindow) -> BandArrays:
    cell_index = to_flat_index(fragments, window)
    return {name: sum_by_cell(cell_index, window, fragments[name]) for name in _SUM_COLUMNS}

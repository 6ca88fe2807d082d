"""Plots with a tree mask at 1 m, from outlines or canopy heights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import shapely
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.lonlat import to_lonlat
from treecensus.geo.grid.mask_grid import to_fine_geometry, to_fine_grid, to_fine_window
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.io.vector.labels import read_areas, read_labels
from treecensus.products.tree_cover.heights import CanopyHeightReader, threshold_heights
from treecensus.products.tree_cover.training.config import CoverDatasetConfig
from treecensus.sources.input_spec import InputSpec
from treecensus.training.datasets import (
    BasePlot,
    ShapeIndex,
    load_scenes,
    require_plots,
    split_areas,
)
from treecensus.typing import ByteArray

log = logging.getLogger(__name__)
# At 3 m, close to the 50 ha of the paper's plots.
_PLOT_PX, _MIN_PLOT_PX = 256, 32
# Plots are kept in memory, at up to 20 bytes per m².
MAX_KM2 = 500
_CACHE_MARGIN_PX = 64


@dataclass(frozen=True)
class CoverPlot(BasePlot):
    """`truth` covers `window` at 1 m: 1 tree, 0 background, 255 unknown or outside the plot."""

    truth: ByteArray
    _cache: list[ByteArray] = field(default_factory=list, compare=False)

    def read(self, window: PixelWindow, pool: RasterPool) -> ByteArray:
        """Read `window` through a cache, since resampling costs more than each validation."""
        cached_window = self.window.pad(_CACHE_MARGIN_PX)
        if window.intersect(cached_window) != window:
            return super().read(window, pool)
        if not self._cache:
            self._cache.append(super().read(cached_window, pool))
        return self._cache[0][:, *window.to_slices(cached_window)].copy()

    @property
    def has_positives(self) -> bool:
        return bool((self.truth == 1).any())

    @property
    def labelled_m2(self) -> int:
        return int((self.truth != UNOBSERVED).sum())

    @property
    def label_bytes(self) -> bytes:
        return self.truth.tobytes()


def load_cover_plots(
    options: CoverDatasetConfig, input_spec: InputSpec, min_count: int = 1
) -> list[CoverPlot]:
    """Load the plots, halving their size until there are `min_count`, to allow a split."""
    scenes = load_scenes(options, input_spec)
    with RasterPool() as pool:
        areas, read_truth = _open_ground_truth(options, pool)
        size_px = _PLOT_PX
        while len(parts := list(split_areas(areas, scenes, input_spec, size_px))) < min_count:
            if (size_px := size_px // 2) < _MIN_PLOT_PX:
                break
        area_km2 = sum(area.area for _, area, _ in parts) * input_spec.pixel_m**2 / 1e6
        if area_km2 > MAX_KM2:
            raise InputError(
                f"The labelled area is {area_km2:,.0f} km²; the limit is {MAX_KM2} km². Select a "
                "subset with --areas."
            )
        plots = []
        for grid, area, nearby_scenes in parts:
            window = to_fine_window(PixelWindow.from_bounds(area.bounds), grid)
            truth = read_truth(to_fine_grid(grid), window)
            truth[~rasterize_mask(to_fine_geometry(area, grid), window)] = UNOBSERVED
            if (truth != UNOBSERVED).any():
                plots.append(CoverPlot(grid, area, nearby_scenes, truth))
    require_plots(plots, str(options.labels or options.chm), options.imagery)
    labelled_m2 = sum(plot.labelled_m2 for plot in plots)
    cover_pct = 100 * sum((plot.truth == 1).sum() for plot in plots) / labelled_m2
    log.info("%d plots, %.1f ha, %.1f %% tree cover", len(plots), labelled_m2 / 1e4, cover_pct)
    return plots


def _open_ground_truth(
    options: CoverDatasetConfig, pool: RasterPool
) -> tuple[list[Geometry], Callable[[PixelGrid, PixelWindow], ByteArray]]:
    """Return the labelled areas in longitude and latitude, and a reader of the tree mask."""
    if options.labels:
        labels = read_labels(options.labels, options.areas)
        areas, read_truth = labels.areas, partial(_rasterize_outlines, ShapeIndex(labels.crowns))
        return [to_lonlat(area, areas.crs) for area in areas.shapes], read_truth
    areas_flag = None if options.areas else "--areas"
    heights = CanopyHeightReader(str(options.chm), options.chm_unit, areas_flag, pool)

    def read_height_mask(grid: PixelGrid, window: PixelWindow) -> ByteArray:
        return threshold_heights(heights.read_heights_m(grid, window), options.min_height_m)

    if options.areas is None:
        return [scene.footprint for scene in heights.scenes], read_height_mask
    areas = read_areas(options.areas)
    return [to_lonlat(area, areas.crs) for area in areas.shapes], read_height_mask


def _rasterize_outlines(outlines: ShapeIndex, grid: PixelGrid, window: PixelWindow) -> ByteArray:
    shapes = shapely.make_valid(outlines.query_shapes(window.polygon, grid), method="structure")
    return rasterize_mask(shapely.union_all(shapes), window).astype(np.uint8)

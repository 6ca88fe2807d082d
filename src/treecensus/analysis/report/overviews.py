"""Reading grids at page resolution from their overviews, and searching them for cells."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.enums import Resampling
from rasterio.io import DatasetReader

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.reader import RasterAddress, RasterPool, to_rasterio_window
from treecensus.runtime import REQUEST_THREADS, prefetch_map

RasterValues = NDArray[np.float32]
MAX_SIDE_PX = 1200
# Radius of the full-resolution search around the best overview pixel.
_SEARCH_CELLS = 48


class OverviewSource(NamedTuple):
    """A `window` of a grid, stored in a file whose first cell is at `origin`."""

    window: PixelWindow
    href: str
    origin: tuple[int, int]


class Overview(NamedTuple):
    """(band, row, column) `values` over `window` of `grid`, with NaN for nodata.

    A pixel is `factor` cells wide. `read_cells` reads any window at full resolution.
    """

    values: RasterValues
    grid: PixelGrid
    window: PixelWindow
    factor: int
    read_cells: Callable[[PixelWindow], RasterValues]

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        left, top = self.grid.to_xy(*self.window[:2])
        right, bottom = self.grid.to_xy(*self.window[2:])
        return left, bottom, right, top

    @property
    def hull(self) -> shapely.Geometry:
        """Convex hull of the valid pixels."""
        is_valid = np.asarray(~np.isnan(self.values).all(axis=0))
        if not len(rows := np.flatnonzero(is_valid.any(axis=1))):
            return shapely.box(*self.bounds)
        left_offsets = is_valid[rows].argmax(axis=1)
        right_offsets = is_valid[rows, ::-1].argmax(axis=1)
        left, top = self.window[:2]
        spans = shapely.box(
            left + left_offsets, top + rows, self.window.right - right_offsets, top + rows + 1
        )
        return self.grid.to_map(shapely.multipolygons(spans).convex_hull)


def read_overview(
    sources: Sequence[OverviewSource],
    grid: PixelGrid,
    raster_format: RasterFormat,
    pool: RasterPool,
    is_categorical: bool = False,
) -> Overview:
    """Read the disjoint `sources` into one overview of at most about MAX_SIDE_PX per side."""
    extent = PixelWindow.from_windows(source.window for source in sources)
    factor = 2 ** max(math.ceil(math.log2(max(extent.shape) / MAX_SIDE_PX)), 0)
    resampling = Resampling.mode if is_categorical else Resampling.average

    def read_window(cell_window: PixelWindow, step: int) -> RasterValues:
        def read_source(source: OverviewSource) -> tuple[PixelWindow, NDArray[Any]]:
            overlap, (left, top) = source.window.intersect(cell_window), source.origin
            target = _downscale_window(overlap, step)
            file_window = to_rasterio_window(overlap.shift(-left, -top))

            def read_resampled(dataset: DatasetReader) -> Any:
                shape = (dataset.count, *target.shape)
                return dataset.read(window=file_window, out_shape=shape, resampling=resampling)

            return target, pool.apply(RasterAddress(source.href), read_resampled)

        output_window = _downscale_window(cell_window, step)
        values = np.full((len(raster_format.bands), *output_window.shape), np.nan, np.float32)
        overlapping_sources = [
            source for source in sources if source.window.intersect(cell_window).pixel_count
        ]
        for target, pixels in prefetch_map(read_source, overlapping_sources, REQUEST_THREADS):
            is_valid = pixels != raster_format.nodata
            np.copyto(values[:, *target.to_slices(output_window)], pixels, where=is_valid)
        return values

    coarse_grid, cell_window = grid.coarsen(factor), _downscale_window(extent, factor)
    values = read_window(extent, factor)
    return Overview(values, coarse_grid, cell_window, factor, lambda cells: read_window(cells, 1))


def find_best_cell(
    overview: Overview, observed_area: Overview, score: Callable[[RasterValues], RasterValues]
) -> tuple[tuple[float, float], RasterValues] | None:
    """Return the centre and values of a high-scoring cell, preferring fully observed cells.

    `observed_area` is the observed area on the same grid.
    """
    if (coarse_index := _find_argmax(score(overview.values))) is None:
        return None
    column, row = (np.array(coarse_index) + overview.window[:2]) * overview.factor
    window = PixelWindow(int(column), int(row), int(column) + 1, int(row) + 1).pad(
        _SEARCH_CELLS + overview.factor
    )
    values, area = overview.read_cells(window), observed_area.read_cells(window)[0]
    scores, cell_m = score(values), overview.grid.pixel_m / overview.factor
    complete_scores = np.where(area > 0.97 * cell_m**2, scores, np.nan)
    if (cell_index := _find_argmax(complete_scores) or _find_argmax(scores)) is None:
        return None
    centre = overview.grid.to_xy(*(np.array(cell_index) + window[:2] + 0.5) / overview.factor)
    return centre, values[:, cell_index[1], cell_index[0]]


def _find_argmax(scores: RasterValues) -> tuple[int, int] | None:
    if np.isnan(scores).all():
        return None
    row, column = np.unravel_index(np.nanargmax(scores), scores.shape)
    return int(column), int(row)


def _downscale_window(window: PixelWindow, factor: int) -> PixelWindow:
    return PixelWindow(*(edge // factor for edge in PixelWindow.from_bounds(window, factor)))

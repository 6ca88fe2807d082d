"""Mean annual rainfall in mm, from one raster or from yearly or monthly files such as CHIRPS."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.ndimage import map_coordinates
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.cell_coordinates import compute_cell_centres
from treecensus.geo.grid.lonlat import LONLAT, parse_crs
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.sources.ancillary.rasters import (
    Float32Array,
    MapSampler,
    check_single_map,
    list_map_scenes,
)
from treecensus.sources.scene import Scene

# The wettest year on record had 26,461 mm.
_VALID_RANGE_MM = 0, 30_000
# The paper's cell size. Finer rasters are subsampled to about this, to bound memory per tile.
_MIN_PIXEL_M = 90
_PERIOD_PATTERN = re.compile(
    r"(?<!\d)(?P<year>(?:19|20)\d\d)(?:[._-]?(?P<month>0[1-9]|1[0-2])(?P<part>[._-]?\d\d?)?)?(?!\d)"
)
# (year, month), each 0 if the file name does not contain it.
_Period = tuple[int, int]


def find_rainfall_scenes(source: str) -> list[Scene]:
    periods = _group_by_period(scenes := list_map_scenes(source, "rainfall"))
    months = {month for _, month in periods}
    if 0 in months and len(months) > 1:
        raise InputError(
            f"The rainfall {source} mixes monthly and annual files. Provide only one type."
        )
    if 0 not in months and (missing_months := sorted(set(range(1, 13)) - months)):
        raise InputError(
            f"The rainfall {source} is monthly, but has no file for month {missing_months[0]}. "
            "Provide a directory with all twelve months, or a map of the annual mean."
        )
    for tiles in periods.values():
        check_single_map(tiles, "rainfall")
    return scenes


def _group_by_period(scenes: Sequence[Scene]) -> dict[_Period, list[Scene]]:
    periods = defaultdict(list)
    for scene in scenes:
        match = _PERIOD_PATTERN.search(scene.name)
        if match and match["part"]:
            raise InputError(
                f"The file name of the rainfall {scene.href} indicates part of a month. Provide "
                "monthly or annual files, or a map of the annual mean."
            )
        periods[(int(match["year"]), int(match["month"] or 0)) if match else (0, 0)].append(scene)
    return periods


class RainfallSampler:
    """Mean annual rainfall over `area`, cached in memory since it may span hundreds of files."""

    def __init__(self, scenes: Sequence[Scene], pool: RasterPool, area: Geometry) -> None:
        self._centre_lon = area.centroid.x
        self._grid, self._window = PixelGrid.from_origin(LONLAT, 1), PixelWindow(0, 0, 1, 1)
        self._annual_mm = np.full((1, 1), np.nan)
        if scenes:
            first_scene = scenes[0]
            pixel_m = min(first_scene.lattice.measure_pixel_size_m(first_scene.extent))
            self._grid = first_scene.lattice.coarsen(math.ceil(_MIN_PIXEL_M / pixel_m))
            outline = shapely.segmentize(area.envelope.buffer(0.02), 0.1)
            bounds_px = self._grid.to_pixels(outline, LONLAT).bounds
            self._window = PixelWindow.from_bounds(bounds_px).pad(2)
            self._annual_mm = self._compute_annual_mean(_group_by_period(scenes), pool)

    def sample_grid(self, grid: PixelGrid, window: PixelWindow) -> Float32Array:
        """Interpolate bilinearly among valid pixels; return NaN within nodata pixels."""
        x, y = compute_cell_centres(grid, window, self._grid.crs)
        if parse_crs(self._grid.crs).is_geographic and abs(self._centre_lon) > 170:
            x = (x - self._centre_lon + 180) % 360 - 180 + self._centre_lon
        columns, rows = self._grid.to_column_row(x, y)
        coordinates = np.array([rows - self._window.top, columns - self._window.left]) - 0.5
        has_value = ~np.isnan(self._annual_mm)
        rainfall_mm = map_coordinates(
            np.nan_to_num(self._annual_mm), coordinates, order=1, mode="nearest"
        )
        if not has_value.all():
            weight, nearest_weight = (
                map_coordinates(has_value * 1.0, coordinates, order=order, mode="nearest")
                for order in (1, 0)
            )
            rainfall_mm /= np.where(nearest_weight > 0, weight, np.nan)
        values: Float32Array = rainfall_mm.astype(np.float32)
        return values

    def _compute_annual_mean(
        self, periods: dict[_Period, list[Scene]], pool: RasterPool
    ) -> NDArray[np.float64]:
        """Sum each month's mean over the years, so that incomplete years cause no bias."""

        def read_period(scenes: list[Scene]) -> Float32Array:
            return MapSampler(scenes, pool, _VALID_RANGE_MM).sample_grid(self._grid, self._window)

        sums: dict[int, NDArray[np.float64]] = defaultdict(
            lambda: np.zeros((2, *self._window.shape))
        )
        rasters = prefetch_map(read_period, periods.values(), REQUEST_THREADS)
        for (_, month), rainfall_mm in zip(periods, rasters, strict=True):
            sums[month] += [np.nan_to_num(rainfall_mm), ~np.isnan(rainfall_mm)]
        months = [sums[month] for month in ((0,) if 0 in sums else range(1, 13))]
        means = [total / np.where(count > 0, count, np.nan) for total, count in months]
        annual_mm: NDArray[np.float64] = np.sum(means, axis=0)
        return annual_mm

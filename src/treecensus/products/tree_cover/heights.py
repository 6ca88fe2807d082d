"""Tree masks from a canopy height model and a height threshold."""

from functools import partial
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.io import DatasetReader

from treecensus.errors import InputError
from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.lonlat import parse_crs
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterPool, read_warped
from treecensus.sources.files.scenes import read_scenes
from treecensus.sources.headers import RasterHeader
from treecensus.typing import ByteArray

_METRES_PER_UNIT = {"m": 1.0, "dm": 0.1, "cm": 0.01, "ft": 0.3048}
_UNIT_ALIASES = {"foot": "ft", "feet": "ft", "us survey foot": "ft", "ftus": "ft"}
# Plausible range: the tallest trees, and the largest terrain model errors.
_MAX_HEIGHT_M, _MIN_HEIGHT_M = 120, -20
_MAX_PIXEL_M = 5


class CanopyHeightReader:
    """Reads canopy heights. `areas_flag` names the survey area option if it was not set."""

    def __init__(
        self, source: str, unit: str | None, areas_flag: str | None, pool: RasterPool
    ) -> None:
        self._unit, self._areas_flag, self._pool = unit, areas_flag, pool
        self.scenes = read_scenes(source, "canopy height model", self._check_header)
        self._index = shapely.STRtree([scene.footprint for scene in self.scenes])

    def read_heights_m(self, grid: PixelGrid, window: PixelWindow) -> NDArray[np.float32]:
        """Return the heights in `window`, with NaN where no file has data."""
        mosaic = np.full(window.shape, np.nan, np.float32)
        for index in sorted(self._index.query(grid.to_lonlat(window.polygon), "intersects")):
            scene = self.scenes[index]
            address = scene.address._replace(georeferenced=True)
            height_m = self._pool.apply(address, partial(self._read_dataset, grid, window))
            is_valid = np.isnan(mosaic) & (height_m > _MIN_HEIGHT_M)
            if (height_m[is_valid] > _MAX_HEIGHT_M).sum() > 0.02 * is_valid.sum():
                raise InputError(
                    f"{scene.href} has heights of up to {height_m[is_valid].max():,.0f} m. If "
                    "they are not in metres, set `chm_unit`; if they are above sea level, "
                    "subtract the terrain; if that value means no data, set it as the file's "
                    "nodata value."
                )
            is_valid &= height_m <= _MAX_HEIGHT_M
            mosaic[is_valid] = height_m[is_valid]
        return mosaic

    def _read_dataset(
        self, grid: PixelGrid, window: PixelWindow, dataset: DatasetReader
    ) -> NDArray[np.float32]:
        # Nearest neighbour, because averaging would widen tall trees and shrink short ones.
        values: NDArray[np.float32] = read_warped(dataset, grid, window) * dataset.scales[0]
        values += dataset.offsets[0]
        if dataset.nodata == 0:
            values = np.nan_to_num(values)
        file_unit = (dataset.units[0] or "m").lower()
        unit = self._unit or _UNIT_ALIASES.get(file_unit, file_unit)
        return values * _METRES_PER_UNIT.get(unit, 1)

    def _check_header(self, href: str, header: RasterHeader) -> dict[str, Any]:
        if len(header.color_interps) != 1:
            raise InputError(f"The canopy height model {href} must have one band of heights.")
        if (size_m := max(header.grid.measure_pixel_size_m(header.extent))) > _MAX_PIXEL_M:
            raise InputError(
                f"The pixels of {href} are {size_m:.3g} m wide, too coarse to resolve individual "
                f"trees; the limit is {_MAX_PIXEL_M} m."
            )
        in_feet = "foot" in parse_crs(header.grid.crs).axis_info[0].unit_name.lower()
        if in_feet and self._unit is None:
            raise InputError(f"The CRS of {href} is in feet. Set `chm_unit` to `ft` or `m`.")
        if header.nodata == 0 and self._areas_flag:
            raise InputError(
                f"{href} has 0 as its nodata value, so bare ground is indistinguishable from "
                f"unsurveyed land. Specify the surveyed area with {self._areas_flag}."
            )
        return {"bands": {"height": 1}, "scale": None}


def threshold_heights(height_m: NDArray[np.float32], min_height_m: float) -> ByteArray:
    """Return 1 where `height_m` >= `min_height_m`, 0 below it, and 255 where it is NaN."""
    return np.where(np.isnan(height_m), UNOBSERVED, height_m >= min_height_m).astype(np.uint8)

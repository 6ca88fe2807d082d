"""Rasters stored as several files, so that cost scales with pixel count rather than extent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.reader import RasterAddress, RasterPool, to_rasterio_window

# Bounds scratch disk usage: four bands of this size are 1 GiB uncompressed.
MAX_PART_PX = 16384


class MultiFileRaster:
    """Reads arbitrary windows from files that cover disjoint windows of one grid."""

    def __init__(
        self,
        parts: Sequence[tuple[PixelWindow, str]],
        raster_format: RasterFormat,
        pool: RasterPool,
    ) -> None:
        self._parts, self._format, self._pool = parts, raster_format, pool

    def read(self, window: PixelWindow) -> NDArray[Any]:
        """Return the (band, row, column) values of `window`, with nodata outside the files."""
        shape = len(self._format.bands), *window.shape
        values = np.full(shape, self._format.nodata, self._format.dtype)
        for extent, href in self._parts:
            if (overlap := extent.intersect(window)).pixel_count:
                file_window = overlap.shift(-extent.left, -extent.top)
                self._read_into(values[:, *overlap.to_slices(window)], href, file_window)
        return values

    def _read_into(self, target: NDArray[Any], href: str, file_window: PixelWindow) -> None:
        self._pool.apply(
            RasterAddress(href),
            lambda dataset: dataset.read(window=to_rasterio_window(file_window), out=target),
        )

"""The layers of MODIS MCD12Q2, sampled from NASA's HDF4 files, for which rasterio has no driver."""

import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treecensus.errors import InputError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.store import is_local, read_input
from treecensus.sources.ancillary.points import Array, TileSamplePoints
from treecensus.sources.files.listing import SourceFile

LAYER_PATTERN = re.compile(
    r"senescence|mid[\W_]?greendown|dormancy|evi[\W_]?amplitude|qa[\W_]?overall"
)
_SINUSOIDAL_CRS = "+proj=sinu +R=6371007.181 +units=m +no_defs"
_MAX_HDF_READ_SIDE_PX = 400
# The HDF4 library keeps global state.
_hdf_lock = threading.Lock()


class LayerSamples(NamedTuple):
    """The values of one layer of one cycle, at the points that one file covers."""

    layer: str
    # A key shared by the layers of one cycle, independent of file and band naming.
    cycle: str
    point_indices: Array
    values: Array


def sample_hdf(file: SourceFile, points: TileSamplePoints) -> list[LayerSamples]:
    from pyhdf.error import HDF4Error
    from pyhdf.SD import SD

    with tempfile.TemporaryDirectory() as directory:
        path = file.href
        if not is_local(path):  # pyhdf opens only local files.
            Path(path := f"{directory}/copy.hdf").write_bytes(read_input(file.href, "phenology"))
        with _hdf_lock:
            try:
                hdf = SD(path)
                try:
                    return list(_iter_hdf_samples(hdf, file.name, points))
                finally:
                    hdf.end()
            except (HDF4Error, KeyError, ValueError) as error:
                raise InputError(
                    f"{file.href} is not a valid MCD12Q2 file in HDF4 format: {error}"
                ) from None


def _iter_hdf_samples(hdf: Any, name: str, points: TileSamplePoints) -> Iterator[LayerSamples]:
    metadata = dict(re.findall(r"(\w+)=\(?([-+\d.,eE]+)", hdf.attributes()["StructMetadata.0"]))
    (left, top), (right, bottom) = (
        map(float, metadata[corner].split(","))
        for corner in ("UpperLeftPointMtrs", "LowerRightMtrs")
    )
    extent = PixelWindow(0, 0, int(metadata["XDim"]), int(metadata["YDim"]))
    pixel_width, pixel_height = (right - left) / extent.right, (bottom - top) / extent.bottom
    grid = PixelGrid(_SINUSOIDAL_CRS, (pixel_width, 0.0, left, 0.0, pixel_height, top))
    tile_points: list[Any] = list(zip(*points.locate_by_tile(grid, extent), strict=True))
    point_indices, rows, columns = map(np.concatenate, tile_points or [[np.zeros(0, int)]] * 3)
    for layer in filter(lambda layer: LAYER_PATTERN.fullmatch(layer.lower()), hdf.datasets()):
        values = np.zeros((2, 0))
        if point_indices.size:
            values = _read_hdf_values(hdf.select(layer), rows, columns)
        layer_name = layer.lower().replace("_", "")
        for cycle, row in enumerate(values):
            yield LayerSamples(layer_name, f"{name}/{cycle}", point_indices, row)


def _read_hdf_values(dataset: Any, rows: Array, columns: Array) -> Array:
    """Read each cycle's values near the points, with a stride on wide reads as pyhdf is slow."""
    step = int(max(np.ptp(rows), np.ptp(columns))) // _MAX_HDF_READ_SIDE_PX + 1
    indices = [(axis - axis.min()) // step for axis in (rows, columns)]
    counts = [int(axis_indices.max()) + 1 for axis_indices in indices]
    shape, starts = dataset.info()[2], [int(rows.min()), int(columns.min())]
    # NASA puts the cycles last, and converters may put them first.
    axis = int(np.argmin(shape))
    start, count, stride = (
        [*spatial[:axis], cycles, *spatial[axis:]]
        for spatial, cycles in ((starts, 0), (counts, shape[axis]), ([step, step], 1))
    )
    return np.asarray(np.moveaxis(dataset.get(start, count, stride), axis, 0)[:, *indices])

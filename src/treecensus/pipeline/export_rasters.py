"""Merging the parts of a raster layer, from one or more tiles, into one GeoTIFF."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow, find_grid_cells, split_into_windows
from treecensus.geo.mosaic.composite import SceneComposite, SceneLayer
from treecensus.geo.mosaic.seasons import EPOCH
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.multifile import MAX_PART_PX
from treecensus.io.raster.pyramid import PyramidWriter
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.steps.mosaic import MosaicReader
from treecensus.runtime import prefetch_map
from treecensus.typing import BoolArray, ByteArray

# A multiple of the TIFF block size, so that no block is compressed twice.
_WINDOW_PX = 1024
# At 1 m, a square of 1,400 km, whose block index alone takes 120 MB.
MAX_PIXELS = 2 * 10**12


class RasterLayer(NamedTuple):
    """A raster that has data only within `windows`."""

    grid: PixelGrid
    raster_format: RasterFormat
    windows: list[PixelWindow]
    read: Callable[[PixelWindow], NDArray[Any]]

    @property
    def outline(self) -> Geometry:
        return shapely.union_all([window.polygon for window in self.windows])

    @classmethod
    def from_entry(
        cls, entry: CatalogEntry, layer: str, store: Store, pool: RasterPool
    ) -> Self | None:
        if not (parts := [part for part, _ in entry.get_parts(layer)]):
            return None
        raster = entry.open_raster(layer, parts[0].form, store, pool)
        return cls(parts[0].lattice, parts[0].form, [part.box for part in parts], raster.read)


def iter_mosaic_rasters(mosaic: MosaicReader, bands: tuple[str, ...]) -> Iterator[RasterLayer]:
    """Yield the tile's pixels as the model receives them, whether or not they were copied."""
    if windows := split_into_windows(mosaic.region & mosaic.tile_mask.outline_px, MAX_PART_PX):
        raster_format = RasterFormat(bands, "uint8", 0, "AVERAGE")
        yield RasterLayer(
            mosaic.grid, raster_format, windows, lambda window: mosaic.read(window).bands
        )


def iter_date_rasters(mosaic: MosaicReader) -> Iterator[RasterLayer]:
    """Yield each pixel's scene date as two digits from 1 to 255, since merging needs uint8."""
    days = np.array([0, *(((scene.date or EPOCH) - EPOCH).days for scene in mosaic.scenes)])
    digits = ((np.array(np.divmod(days, 255)) + 1) * (days > 0)).astype(np.uint8)
    for raster in iter_mosaic_rasters(mosaic, ("high", "low")):
        raster_format = raster.raster_format._replace(overviews="NEAREST")
        yield raster._replace(
            raster_format=raster_format, read=lambda window: digits[:, mosaic.read(window).scene]
        )


def decode_dates(digit_raster: RasterLayer) -> RasterLayer:
    def read_days(window: PixelWindow) -> NDArray[np.uint16]:
        high, low = digit_raster.read(window).astype(np.uint16)
        return np.where(high > 0, (high - 1) * 255 + low - 1, 0)[None]

    return digit_raster._replace(
        raster_format=RasterFormat(("days_since_1970",), "uint16", 0, "NEAREST"), read=read_days
    )


def rescale_raster(raster: RasterLayer, scale: float) -> RasterLayer:
    """Convert uint8 values back to the units of their source files."""
    raster_format = raster.raster_format._replace(dtype="float32")
    return raster._replace(
        raster_format=raster_format,
        read=lambda window: raster.read(window) * np.float32(scale / 255),
    )


def find_valid_pixels(values: NDArray[Any], raster_format: RasterFormat) -> BoolArray:
    """Return the mask of `values` that are neither nodata nor NaN."""
    is_valid: BoolArray = values != raster_format.nodata
    return is_valid & ~np.isnan(values) if values.dtype.kind == "f" else is_valid


def _encode_as_bytes(raster: RasterLayer) -> RasterLayer:
    """Return `raster` as a validity band followed by one band per byte of each of its bands."""
    item_size = np.dtype(raster.raster_format.dtype).itemsize

    def read_bytes(window: PixelWindow) -> ByteArray:
        values = raster.read(window)
        byte_bands = np.moveaxis(np.stack(list(values), axis=-1).view(np.uint8), -1, 0)
        return np.concatenate([find_valid_pixels(values[:1], raster.raster_format), byte_bands])

    byte_format = RasterFormat(
        ("valid", *raster.raster_format.bands * item_size), "uint8", 0, "NEAREST"
    )
    return raster._replace(raster_format=byte_format, read=read_bytes)


def _decode_from_bytes(raster: RasterLayer, raster_format: RasterFormat) -> RasterLayer:
    """Invert `_encode_as_bytes`."""

    def read_values(window: PixelWindow) -> NDArray[Any]:
        is_valid, *byte_bands = raster.read(window)
        values = np.moveaxis(np.stack(byte_bands, axis=-1).view(raster_format.dtype), -1, 0)
        return np.where(is_valid, values, raster_format.nodata).astype(raster_format.dtype)

    return raster._replace(raster_format=raster_format, read=read_values)


def merge_rasters(rasters: Sequence[RasterLayer], equal_area_crs: str) -> RasterLayer:
    """Merge `rasters` on the grid of the largest, or in `equal_area_crs` if their CRSs differ."""
    if len(rasters) == 1:
        return rasters[0]
    if rasters[0].raster_format.dtype != "uint8":
        # `SceneComposite` accepts only bytes. Nearest-neighbour resampling keeps each value intact.
        encoded = merge_rasters(list(map(_encode_as_bytes, rasters)), equal_area_crs)
        return _decode_from_bytes(encoded, rasters[0].raster_format)
    grid, raster_format, *_ = max(
        rasters, key=lambda raster: sum(window.pixel_count for window in raster.windows)
    )
    if any(raster.grid.crs != grid.crs for raster in rasters):
        grid = PixelGrid.from_origin(equal_area_crs, grid.pixel_m)
    # uint8 subtraction wraps around, which maps nodata to 0, the composite's nodata value.
    nodata = np.uint8(raster_format.nodata)

    def build_layer(raster: RasterLayer, window: PixelWindow) -> SceneLayer:
        return SceneLayer(raster.grid, window, lambda subwindow: raster.read(subwindow) - nodata)

    layers = [build_layer(raster, window) for raster in rasters for window in raster.windows]
    composite = SceneComposite(
        layers, grid, len(raster_format.bands), is_categorical=raster_format.overviews == "NEAREST"
    )
    windows = [
        PixelWindow.from_bounds(grid.project_from_grid(layer.extent.polygon, layer.grid).bounds)
        for layer in layers
    ]
    return RasterLayer(
        grid, raster_format, windows, lambda window: composite.read(window).bands + nodata
    )


def write_geotiff(raster: RasterLayer, path: Path, tags: dict[str, str], thread_count: int) -> None:
    extent = PixelWindow.from_windows(raster.windows)
    if extent.pixel_count > MAX_PIXELS:
        raise InputError(
            f"{path.name} would span {extent.pixel_count:,} pixels; the limit is {MAX_PIXELS:,}. "
            "Select tiles with --tile, or read the per-tile files listed in the catalog."
        )
    shifted_outline = shapely.transform(raster.outline, lambda points: points - extent[:2])
    windows = [
        cell.shift(*extent[:2]).intersect(extent)
        for cell in find_grid_cells(shifted_outline, _WINDOW_PX)
    ]
    # Unless the file is sparse, empty blocks cost time and space in proportion to `extent`.
    is_sparse = extent.pixel_count > max(2**28, 8 * sum(window.pixel_count for window in windows))
    # Every GIS reads DEFLATE, but not all read the store's ZSTD.
    raster_format = raster.raster_format._replace(compression="DEFLATE")
    writer = PyramidWriter(path, raster.grid, extent, raster_format, tags, windows)
    list(prefetch_map(lambda w: writer.write(w, raster.read(w)), windows, thread_count))
    writer.finish(sparse=is_sparse)

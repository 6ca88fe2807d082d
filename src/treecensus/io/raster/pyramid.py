"""Single-pass COG writer that compresses and downsamples blocks in the calling threads.

GDAL's COG driver only copies a complete file and rereads it for overviews, which stalls the
producer. Here GDAL only generates the raster's metadata tags.
"""

import threading
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from rasterio.io import MemoryFile

from treecensus.geo.grid.aggregation import sum_blocks
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster import bigtiff
from treecensus.io.raster.bigtiff import BLOCK_PX
from treecensus.io.raster.cog import RasterFormat

RasterArray = NDArray[Any]
# A pyramid level, and a window of that level relative to the raster's origin.
BlockKey = tuple[int, PixelWindow]
_COMPRESSION_CODES = {"ZSTD": 50000, "DEFLATE": 8}


class PyramidWriter:
    """Writes each of the disjoint `windows` exactly once; the rest of `extent` is nodata.

    A block stays in memory until its last window is written, so windows should arrive in spatial
    order. Overviews use `AVERAGE` resampling if the format specifies it, otherwise nearest
    neighbour.
    """

    def __init__(
        self,
        path: Path,
        grid: PixelGrid,
        extent: PixelWindow,
        raster_format: RasterFormat,
        tags: Mapping[str, str],
        windows: Iterable[PixelWindow],
    ) -> None:
        self._path, self._extent, self._format = path, extent, raster_format
        self._nodata = np.dtype(raster_format.dtype).type(raster_format.nodata)
        self._levels = [self._to_local_window(extent)]
        while max(self._levels[-1]) > BLOCK_PX:
            self._levels.append(_halve_window(self._levels[-1]))
        # The number of writes that each block still needs.
        self._pending_counts: Counter[BlockKey] = Counter()
        level_windows = [self._to_local_window(window) for window in windows]
        for level in range(len(self._levels)):
            blocks = Counter(block for part in level_windows for block in part.iter_cells(BLOCK_PX))
            self._pending_counts.update({(level, block): count for block, count in blocks.items()})
            level_windows = [_halve_window(block) for block in blocks]
        self._partial_blocks: dict[BlockKey, RasterArray] = {}
        self._is_average = raster_format.overviews == "AVERAGE"
        self._has_predictor = self._is_average and self._nodata.dtype.kind == "u"
        codec_tags = {
            bigtiff.COMPRESSION: _COMPRESSION_CODES[raster_format.compression],
            bigtiff.PREDICTOR: 1 + self._has_predictor,
        }
        self._tags = _encode_metadata(grid, extent, raster_format, tags)
        self._tags |= bigtiff.encode_short_tags(codec_tags)
        self._spill_path, self._lock = path.with_name(f"{path.name}.blocks"), threading.Lock()
        self._spill_path.touch()
        # The offset and length of each block in the spill file.
        self._spill_index: dict[BlockKey, tuple[int, int]] = {}

    def write(self, window: PixelWindow, values: RasterArray) -> None:
        """Write the (band, row, column) `values` of `window`. Thread-safe."""
        encoded_blocks = dict(self._add_window(0, self._to_local_window(window), values))
        with self._lock, self._spill_path.open("ab") as spill_file:
            for block, content in encoded_blocks.items():
                self._spill_index[block] = spill_file.tell(), spill_file.write(content)

    def finish(self, *, sparse: bool = False) -> Path:
        """Write the file. If `sparse`, omit the blocks that no window intersects."""
        assert not any(self._pending_counts.values()), "each window must be written exactly once"
        # Empty blocks are written explicitly, because some readers reject sparse files.
        empty_block = self._encode_block(self._make_empty_block())

        def iter_blocks(level: int) -> Iterator[tuple[PixelWindow, bytes]]:
            if sparse:
                blocks = [block for index, block in self._spill_index if index == level]
                blocks.sort(key=lambda window: (window.top, window.left))
            else:
                blocks = list(self._levels[level].iter_cells(BLOCK_PX))
            for window in blocks:
                start, length = self._spill_index.get((level, window), (0, 0))
                spill_file.seek(start)
                yield window, spill_file.read(length) or empty_block

        # Deflate is chosen for compatibility, so it gets classic TIFF too. Up to 2 GiB of pixels,
        # even incompressible and with overviews, stay below that format's limit of 4 GiB.
        pixel_bytes = self._extent.pixel_count * len(self._format.bands) * self._nodata.itemsize
        is_bigtiff = self._format.compression != "DEFLATE" or pixel_bytes > 2**31
        shapes = [window.shape for window in self._levels]
        with self._spill_path.open("rb") as spill_file:
            bigtiff.write_cog(self._path, self._tags, shapes, iter_blocks, is_bigtiff=is_bigtiff)
        self._spill_path.unlink()
        return self._path

    def _to_local_window(self, window: PixelWindow) -> PixelWindow:
        return window.shift(-self._extent.left, -self._extent.top)

    def _make_empty_block(self) -> RasterArray:
        return np.full((len(self._format.bands), BLOCK_PX, BLOCK_PX), self._nodata)

    def _add_window(
        self, level: int, window: PixelWindow, values: RasterArray
    ) -> Iterator[tuple[BlockKey, bytes]]:
        """Yield the encoded blocks that `values` completes, at `level` and all coarser levels."""
        for cell in window.iter_cells(BLOCK_PX):
            overlap = cell.intersect(window)
            block_values = self._merge_into_block(
                (level, cell), overlap, values[:, *overlap.to_slices(window)]
            )
            if block_values is not None:
                yield (level, cell), self._encode_block(block_values)
                if level + 1 < len(self._levels):
                    overview = block_values[:, ::2, ::2]
                    if self._is_average:
                        overview = _downsample_mean(block_values, self._nodata)
                    yield from self._add_window(level + 1, _halve_window(cell), overview)

    def _merge_into_block(
        self, block: BlockKey, window: PixelWindow, values: RasterArray
    ) -> RasterArray | None:
        """Add `values` to `block`; return the block's array once complete, otherwise None."""
        if window == block[1]:
            self._pending_counts[block] -= 1
            return values.astype(self._nodata.dtype, copy=False)
        with self._lock:
            if block not in self._partial_blocks:
                self._partial_blocks[block] = self._make_empty_block()
        self._partial_blocks[block][:, *window.to_slices(block[1])] = values
        with self._lock:
            self._pending_counts[block] -= 1
            return None if self._pending_counts[block] else self._partial_blocks.pop(block)

    def _encode_block(self, values: RasterArray) -> bytes:
        if self._has_predictor:  # horizontal differencing
            deltas = np.empty(values.shape, values.dtype)
            deltas[..., 0] = values[..., 0]
            np.subtract(values[..., 1:], values[..., :-1], out=deltas[..., 1:])
            values = deltas
        pixels = np.stack(list(values), axis=-1).ravel().view(np.uint8).data
        if self._format.compression == "ZSTD":
            return bytes(pa.Codec("zstd", 1).compress(pixels, asbytes=True))
        # On differences, run-length matching takes half the time and compresses as well.
        strategy = zlib.Z_RLE if self._has_predictor else zlib.Z_DEFAULT_STRATEGY
        compressor = zlib.compressobj(1, strategy=strategy)
        return compressor.compress(pixels) + compressor.flush()


def write_raster(
    path: Path,
    grid: PixelGrid,
    extent: PixelWindow,
    raster_format: RasterFormat,
    values: RasterArray,
) -> None:
    """Write the (band, row, column) `values` of `extent` as a COG."""
    writer = PyramidWriter(path, grid, extent, raster_format, {}, [extent])
    writer.write(extent, values)
    writer.finish()


def _encode_metadata(
    grid: PixelGrid, extent: PixelWindow, raster_format: RasterFormat, tags: Mapping[str, str]
) -> bigtiff.TiffTags:
    """Return the TIFF tags that GDAL writes for a one-pixel raster at the origin of `extent`."""
    with MemoryFile() as file:
        with file.open(
            driver="GTiff",
            height=1,
            width=1,
            count=len(raster_format.bands),
            dtype=raster_format.dtype,
            nodata=raster_format.nodata,
            crs=grid.crs,
            transform=grid.get_transform(extent),
            tiled=True,
            sparse_ok=True,
            bigtiff="YES",
            photometric="MINISBLACK",  # otherwise a fourth uint8 band is tagged as alpha
        ) as dataset:
            dataset.descriptions = raster_format.bands
            dataset.update_tags(**{f"TREECENSUS_{k.upper()}": v for k, v in tags.items()})
        return bigtiff.read_tags(file.read())


def list_aligned_windows(extent: PixelWindow, size_px: int) -> list[PixelWindow]:
    """Split `extent` from its origin; windows are block-aligned if `size_px` is."""
    local_windows = extent.shift(-extent.left, -extent.top).iter_cells(size_px)
    return [window.shift(extent.left, extent.top).intersect(extent) for window in local_windows]


def _halve_window(window: PixelWindow) -> PixelWindow:
    return PixelWindow(*(-(-edge // 2) for edge in window))


def _downsample_mean(values: RasterArray, nodata: Any) -> RasterArray:
    """Return the mean of each 2 x 2 pixel block, ignoring `nodata`."""
    is_valid = ~np.isnan(values) if np.isnan(nodata) else values != nodata
    if values.dtype == np.uint8 and is_valid.all():  # fast path for most of a mosaic
        return np.asarray((sum_blocks(values, 2, np.uint16) + 2) >> 2, np.uint8)
    sum_dtype = np.result_type(values, np.float32)
    counts = sum_blocks(is_valid, 2, np.uint8)
    means = sum_blocks(np.where(is_valid, values, 0), 2, sum_dtype) / np.maximum(counts, 1)
    means = means if values.dtype.kind == "f" else np.floor(means + 0.5)
    result: RasterArray = np.where(counts, means, nodata).astype(values.dtype)
    return result

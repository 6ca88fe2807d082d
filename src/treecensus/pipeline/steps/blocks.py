"""Block-wise processing of the cells of a run's equal-area grids.

Each tile saves its partial sums per cell as the raster `sums-<size>m`. The summary adds them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from compression import zstd
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.cells import Records
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.multifile import MultiFileRaster
from treecensus.pipeline.context import StepContext
from treecensus.runtime import prefetch_map

BandArrays = dict[str, NDArray[Any]]
_WindowReader = Callable[[PixelWindow], NDArray[Any]]
# A multiple of every cell size, so that no cell is split.
BLOCK_M = 30_000
# Processing one block takes about 100 MB of memory.
MAX_THREADS = 4
_NODATA = -1


def get_sums_layer_name(cell_m: int) -> str:
    return f"sums-{cell_m}m"


def map_blocks[B, T](
    context: StepContext, function: Callable[[B], T], blocks: Iterable[B]
) -> Iterator[T]:
    return prefetch_map(function, blocks, min(context.compute.thread_count, MAX_THREADS))


class BlockSpillStore:
    """Cell records, with a `column` and a `row`, spilled to disk in one file per block."""

    def __init__(
        self,
        path_prefix: Path,
        dtype: np.dtype[Any],
        cell_m: int,
        block_m: int = BLOCK_M,
        *,
        compress: bool = False,
    ) -> None:
        self._path_prefix, self._dtype = path_prefix, dtype
        self._cell_m, self._block_m = cell_m, block_m
        self._open: Callable[[str, Any], Any] = zstd.open if compress else open
        self._extents: dict[tuple[int, int], PixelWindow] = {}

    def add(self, records: Records) -> None:
        size = self._block_m // self._cell_m
        block_ids = (records["row"] // size).astype(np.int64) * 2**20 + records["column"] // size
        while len(records):
            in_first_block = block_ids == block_ids[0]
            self._append_to_block(records.compress(in_first_block))
            records, block_ids = records.compress(~in_first_block), block_ids[~in_first_block]

    def get_windows(self, cell_m: int | None = None) -> list[PixelWindow]:
        """Return the extent of each block's records, in cells of `cell_m` if it is given."""
        factor = (cell_m or self._cell_m) // self._cell_m
        windows = (
            PixelWindow.from_bounds(self._extents[block], factor) for block in sorted(self._extents)
        )
        return [PixelWindow(*(edge // factor for edge in window)) for window in windows]

    def read(self, window: PixelWindow, cell_m: int | None = None) -> Records:
        """Read the records of the block that contains `window`."""
        block = _get_block_index(window, cell_m or self._cell_m, self._block_m)
        if block not in self._extents:
            return np.empty(0, self._dtype)
        with self._open_block(block, "rb") as file:
            return np.frombuffer(bytearray(file.read()), self._dtype)

    def _append_to_block(self, records: Records) -> None:
        columns, rows = records["column"], records["row"]
        extent = PixelWindow(
            *map(int, (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
        )
        block = _get_block_index(extent, self._cell_m, self._block_m)
        self._extents[block] = PixelWindow.from_windows([extent, self._extents.get(block, extent)])
        with self._open_block(block, "ab") as file:
            file.write(records.tobytes())

    def _open_block(self, block: tuple[int, int], mode: str) -> Any:
        return self._open(f"{self._path_prefix}_{block[0]}_{block[1]}", mode)


class PartialSums:
    """Rasters of one cell size from several sources, summed where they overlap.

    Bands in `label_bands` have the same value in every source, and are not summed.
    """

    def __init__(self, cell_m: int, label_bands: Collection[str] = ()) -> None:
        self.cell_m, self._label_bands = cell_m, label_bands
        self._bands: tuple[str, ...] = ("observed_m2",)
        self._sources: dict[tuple[int, int], list[tuple[PixelWindow, _WindowReader]]] = {}

    @classmethod
    def from_tiles(
        cls, context: StepContext, cell_m: int, label_bands: Collection[str] = ()
    ) -> PartialSums:
        sums = cls(cell_m, label_bands)
        for tile in context.upstream:
            for part, asset in tile.get_parts(get_sums_layer_name(cell_m)):
                files = [(part.box, context.store.get_href(asset.path))]
                raster = MultiFileRaster(files, part.form, context.pool)
                sums._add_source(part.box, part.form.bands, raster.read)
        return sums

    def add(self, window: PixelWindow, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Add the non-negative `arrays` of one block, including `observed_m2`, in memory."""
        values = np.array(list(arrays.values()), np.float32)
        self._add_source(
            window, tuple(arrays), lambda subwindow: values[:, *subwindow.to_slices(window)]
        )

    def get_windows(self, extra_windows: Iterable[PixelWindow] = ()) -> list[PixelWindow]:
        """Return, per block, the window that encloses its sources and `extra_windows`."""
        block_windows = defaultdict(
            list, {key: [window for window, _ in sources] for key, sources in self._sources.items()}
        )
        for window in extra_windows:
            block_windows[_get_block_index(window, self.cell_m)].append(window)
        return [PixelWindow.from_windows(block_windows[block]) for block in sorted(block_windows)]

    def read(self, window: PixelWindow) -> BandArrays:
        """Read the summed bands of `window`, with 0 where no source has data."""
        sums = np.zeros((len(self._bands), *window.shape), np.float32)
        for block in window.iter_cells(BLOCK_M // self.cell_m):
            for extent, read_window in self._sources.get(_get_block_index(block, self.cell_m), ()):
                if (overlap := extent.intersect(window)).pixel_count:
                    targets, bands = sums[:, *overlap.to_slices(window)], read_window(overlap)
                    for name, target, values in zip(self._bands, targets, bands, strict=True):
                        merge = np.maximum if name in self._label_bands else np.add
                        merge(target, values.clip(min=0), out=target)
        return dict(zip(self._bands, sums, strict=True))

    def save(self, context: StepContext, crs: str) -> None:
        def stack_bands(window: PixelWindow) -> list[NDArray[Any]]:
            arrays = self.read(window)
            return [np.where(arrays["observed_m2"] > 0, list(arrays.values()), np.float32(_NODATA))]

        raster_format = RasterFormat(self._bands, "float32", _NODATA, "NEAREST")
        layers = {get_sums_layer_name(self.cell_m): raster_format}
        grid = PixelGrid.from_origin(crs, self.cell_m)
        context.save_rasters(layers, grid, self.get_windows(), partial(map, stack_bands))

    def _add_source(
        self, window: PixelWindow, bands: tuple[str, ...], read_window: _WindowReader
    ) -> None:
        self._bands = bands
        for block in window.iter_cells(BLOCK_M // self.cell_m):
            sources = self._sources.setdefault(_get_block_index(block, self.cell_m), [])
            sources.append((window.intersect(block), read_window))


def _get_block_index(window: PixelWindow, cell_m: int, block_m: int = BLOCK_M) -> tuple[int, int]:
    return window.top * cell_m // block_m, window.left * cell_m // block_m

"""Sampling of single-band ancillary rasters in any CRS and resolution, in one or more files."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.io import DatasetReader
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.cell_coordinates import compute_cell_centres
from treecensus.geo.grid.lonlat import LONLAT, get_transformer, parse_crs, reproject_geometry
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterPool, to_rasterio_window
from treecensus.sources.files.scenes import read_scenes
from treecensus.sources.headers import RasterHeader
from treecensus.sources.scene import Scene
from treecensus.typing import FloatArray

Float32Array = NDArray[np.float32]
_MAX_READ_PX = 2**24


def list_map_scenes(
    source: str, description: str, sampled_values: set[float] | None = None
) -> list[Scene]:
    """List the rasters under `source`, which may be of several variables or dates.

    A sample of their pixel values is added to `sampled_values`.
    """

    def get_scene_fields(href: str, header: RasterHeader) -> dict[str, Any]:
        if (band_count := len(header.color_interps)) != 1:
            raise InputError(f"The {description} {href} must have one band, got {band_count}.")
        if sampled_values is not None:
            values = set(np.nan_to_num(header.sample).ravel().tolist())
            sampled_values.update(values - {header.nodata})
        return {"bands": {"value": 1}, "scale": None}

    return read_scenes(source, description, get_scene_fields)


def find_map_scenes(
    source: str, description: str, sampled_values: set[float] | None = None
) -> list[Scene]:
    """List the tiles of one map; raise InputError if two files have the same extent."""
    check_single_map(scenes := list_map_scenes(source, description, sampled_values), description)
    return scenes


def check_single_map(scenes: Sequence[Scene], description: str) -> None:
    scenes_by_extent: dict[object, Scene] = {}
    for scene in scenes:
        first_scene = scenes_by_extent.setdefault((scene.lattice, scene.extent), scene)
        if first_scene is not scene:
            raise InputError(
                f"The {description} has two files with the same extent, {first_scene.href} and "
                f"{scene.href}. Specify a directory with the tiles of a single map."
            )


def filter_scenes_by_area(scenes: Sequence[Scene], area: Geometry) -> list[Scene]:
    """Return the scenes that may intersect the lon/lat `area`.

    The test is done in each scene's CRS, since a global map may have no valid lon/lat outline.
    """
    outlines = shapely.segmentize(shapely.envelope(shapely.get_parts(area)), 0.25)
    hrefs = set()
    for crs, scene_index in _index_by_crs(scenes).items():
        for bounds in shapely.bounds(reproject_geometry(outlines, LONLAT, crs)):
            hrefs |= {scene.href for scene, _ in scene_index.query_bounds(*bounds)}
    return [scene for scene in scenes if scene.href in hrefs]


class _SceneIndex(NamedTuple):
    """The scenes of one CRS, each with a longitude offset, and their bounds minus that offset."""

    scenes: list[tuple[Scene, int]]
    bounds: FloatArray

    def query_bounds(
        self, west: float, south: float, east: float, north: float
    ) -> list[tuple[Scene, int]]:
        low, high = self.bounds[:, :2], self.bounds[:, 2:]
        intersects = ((low <= (east, north)) & (high >= (west, south))).all(axis=1)
        return [self.scenes[index] for index in np.flatnonzero(intersects)]


def _index_by_crs(scenes: Sequence[Scene]) -> dict[str, _SceneIndex]:
    entries_by_crs = defaultdict(list)
    for scene in scenes:
        west, south, east, north = scene.lattice.to_map(scene.extent.polygon).bounds
        # Climate grids often run from 0 to 360°.
        wraps = east > 180.001 and parse_crs(scene.lattice.crs).is_geographic
        for lon_offset in (0, 360) if wraps else (0,):
            entries_by_crs[scene.lattice.crs].append(
                ((scene, lon_offset), (west - lon_offset, south, east - lon_offset, north))
            )
    return {
        crs: _SceneIndex([file for file, _ in entries], np.array([bounds for _, bounds in entries]))
        for crs, entries in entries_by_crs.items()
    }


class MapSampler:
    """Samples a map by nearest neighbour, with NaN for nodata.

    Values outside `valid_range` are treated as fill values, which many products do not tag.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        pool: RasterPool,
        valid_range: tuple[float, float] = (-np.inf, np.inf),
        *,
        zero_is_valid: bool = False,
    ) -> None:
        self._scene_indexes, self._pool = _index_by_crs(scenes), pool
        self._valid_range, self._zero_is_valid = valid_range, zero_is_valid

    def sample_points(self, x: FloatArray, y: FloatArray, crs: str) -> Float32Array:
        if not len(x):
            return np.empty(0, np.float32)
        return self._sample_scenes(
            len(x), lambda map_crs: get_transformer(crs, map_crs).transform(x, y)
        )

    def sample_grid(
        self, grid: PixelGrid, window: PixelWindow, mask: NDArray[np.bool_] | None = None
    ) -> Float32Array:
        """Sample the centre of each cell of `window`; cells outside `mask` are NaN and not read."""
        if mask is None or mask.all():
            values = self._sample_scenes(
                window.pixel_count,
                lambda map_crs: map(np.ravel, compute_cell_centres(grid, window, map_crs)),
            )
            return values.reshape(window.shape)
        values = np.full(window.shape, np.nan, np.float32)
        if point_count := int(np.count_nonzero(mask)):
            values[mask] = self._sample_scenes(
                point_count,
                lambda map_crs: (
                    axis[mask] for axis in compute_cell_centres(grid, window, map_crs)
                ),
            )
        return values

    def sample_grid_mean(
        self,
        grid: PixelGrid,
        window: PixelWindow,
        samples_per_side: int,
        mask: NDArray[np.bool_] | None = None,
    ) -> Float32Array:
        """Return the mean of the non-NaN values at `samples_per_side`² points in each cell."""
        factor = samples_per_side
        fine_grid = PixelGrid.from_origin(grid.crs, grid.pixel_m / factor, *grid.to_xy(0, 0))
        mask = None if mask is None else mask.repeat(factor, 0).repeat(factor, 1)
        values = self.sample_grid(fine_grid, PixelWindow(*(edge * factor for edge in window)), mask)
        total, count = np.zeros((2, *window.shape), np.float32)
        for row, column in np.ndindex(factor, factor):
            subsample = values[row::factor, column::factor]
            has_value = ~np.isnan(subsample)
            total += np.where(has_value, subsample, 0)
            count += has_value
        return np.where(count > 0, total / count.clip(min=1), np.nan).astype(np.float32)

    def _sample_scenes(self, point_count: int, project: Callable[[str], Any]) -> Float32Array:
        samples = np.full(point_count, np.nan, np.float32)
        low, high = self._valid_range
        for crs, scene_index in self._scene_indexes.items():
            x, y = project(crs)
            bounds = (ufunc.reduce(axis) for ufunc in (np.fmin, np.fmax) for axis in (x, y))
            for scene, lon_offset in scene_index.query_bounds(*bounds):
                with np.errstate(invalid="ignore"):
                    columns, rows = scene.lattice.to_column_row(x + lon_offset, y)
                height, width = scene.extent.shape
                is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
                pending = np.flatnonzero(is_inside & np.isnan(samples))
                groups = _group_points(pending, columns[pending], rows[pending])
                for indices, window, offsets in groups:
                    values = self._read_pixels(scene, window, offsets)
                    samples[indices] = np.where((values >= low) & (values <= high), values, np.nan)
        return samples

    def _read_pixels(
        self, scene: Scene, window: PixelWindow, offsets: NDArray[np.intp]
    ) -> Float32Array:
        def read_dataset(dataset: DatasetReader) -> Float32Array:
            file_window = to_rasterio_window(window)
            raw_values = dataset.read(1, window=file_window).ravel()[offsets]
            with np.errstate(over="ignore"):
                scaled_values = raw_values * dataset.scales[0] + dataset.offsets[0]
                values: Float32Array = scaled_values.astype(np.float32)
            if dataset.nodata is not None and not (self._zero_is_valid and dataset.nodata == 0):
                values[raw_values == dataset.nodata] = np.nan
            if "per_dataset" in {flag.name for flag in dataset.mask_flag_enums[0]}:
                values[dataset.read_masks(1, window=file_window).ravel()[offsets] == 0] = np.nan
            return values

        return self._pool.apply(scene.address, read_dataset)


def _group_points(
    indices: NDArray[np.intp], columns: NDArray[Any], rows: NDArray[Any]
) -> Iterator[tuple[NDArray[np.intp], PixelWindow, NDArray[np.intp]]]:
    """Yield (indices, window, flat offsets) for point groups within `_MAX_READ_PX`."""
    if not len(indices):
        return
    columns, rows = columns.astype(np.intp, copy=False), rows.astype(np.intp, copy=False)
    window = PixelWindow(
        int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1
    )
    if window.pixel_count <= _MAX_READ_PX:
        yield indices, window, (rows - window.top) * window.shape[1] + (columns - window.left)
        return
    if window.shape[0] > window.shape[1]:
        in_first_half = rows < (window.top + window.bottom) / 2
    else:
        in_first_half = columns < (window.left + window.right) / 2
    for half in (in_first_half, ~in_first_half):
        yield from _group_points(indices[half], columns[half], rows[half])

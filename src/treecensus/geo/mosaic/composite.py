"""Compositing of overlapping scenes, with each pixel taken from exactly one scene."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.enums import Resampling
from rasterio.warp import reproject

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.typing import ByteArray

# GDAL's warp output depends on the requested extent, so only these fixed cells are warped.
_WARP_CELL_PX = 256
# Scenes finer by this factor use smaller cells, or one cell would need hundreds of megabytes.
_FINE_RESOLUTION_RATIO = 8


class SceneLayer(NamedTuple):
    """A scene's grid, its extent on that grid, and a window reader that returns 0 for nodata."""

    grid: PixelGrid
    extent: PixelWindow
    read: Callable[[PixelWindow], ByteArray]
    # If set, only these windows of `extent` are read.
    data_windows: tuple[PixelWindow, ...] | None = None


class MosaicPatch(NamedTuple):
    """The bands of a window, and each pixel's source scene number (0 for none)."""

    bands: ByteArray
    scene: NDArray[np.uint16]

    @classmethod
    def create_empty(cls, band_count: int, window: PixelWindow) -> MosaicPatch:
        return cls(
            np.zeros((band_count, *window.shape), np.uint8), np.zeros(window.shape, np.uint16)
        )

    def crop(self, window: PixelWindow, outer: PixelWindow) -> MosaicPatch:
        rows, columns = window.to_slices(outer)
        return MosaicPatch(self.bands[:, rows, columns], self.scene[rows, columns])

    def fill_gaps(self, bands: ByteArray, scene: int | NDArray[np.uint16]) -> None:
        """Copy `bands` into the pixels that have no data yet."""
        fill_mask = (self.scene == 0) & (bands[0] > 0)
        if fill_mask.all():
            self.bands[:], self.scene[:] = bands, scene
        else:
            self.bands[:] += bands * fill_mask
            self.scene[:] += fill_mask * np.asarray(scene, np.uint16)


@dataclass
class _SceneGroup:
    """Scenes on a common grid, merged before warping to avoid seams."""

    grid: PixelGrid
    band_count: int
    # Each scene's number, layer, pixel offset, and one of its windows on this grid.
    members: list[tuple[int, SceneLayer, tuple[int, int], PixelWindow]] = field(
        default_factory=list
    )

    def add(self, scene_number: int, layer: SceneLayer, offset: tuple[int, int]) -> None:
        windows = layer.data_windows or (layer.extent,)
        self.members += [(scene_number, layer, offset, window.shift(*offset)) for window in windows]

    @cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree([member_window.polygon for *_, member_window in self.members])

    @cached_property
    def pixel_m(self) -> float:
        return max(self.grid.measure_pixel_size_m(self.members[0][-1]))

    def intersects(self, window: PixelWindow) -> bool:
        return bool(self._index.query(window.polygon).size)

    def read(self, window: PixelWindow) -> MosaicPatch:
        patch = MosaicPatch.create_empty(self.band_count, window)
        for index in sorted(self._index.query(window.polygon)):
            scene_number, layer, (columns, rows), member_window = self.members[index]
            overlap = member_window.intersect(window)
            if overlap.pixel_count and not (target := patch.crop(overlap, window)).scene.all():
                target.fill_gaps(layer.read(overlap.shift(-columns, -rows)), scene_number)
        return patch


class SceneComposite:
    """Scenes on a working grid. Grid-aligned scenes take priority, then earlier ones.

    Scenes are numbered from 1 unless `scene_numbers` is given.
    """

    def __init__(
        self,
        layers: Sequence[SceneLayer],
        grid: PixelGrid,
        band_count: int,
        *,
        is_categorical: bool = False,
        scene_numbers: Sequence[int] = (),
    ) -> None:
        self._grid, self._band_count, self._is_categorical = grid, band_count, is_categorical
        self._groups = [_SceneGroup(grid, band_count)]
        for scene_number, layer in zip(scene_numbers or count(1), layers, strict=False):
            for group in self._groups:
                if (offset := group.grid.find_offset(layer.grid, layer.extent)) is not None:
                    group.add(scene_number, layer, offset)
                    break
            else:
                self._groups.append(_SceneGroup(layer.grid, band_count))
                self._groups[-1].add(scene_number, layer, (0, 0))
        self._footprint_index = shapely.STRtree(
            [self._compute_footprint(group) for group in self._groups[1:]]
        )

    def read(self, window: PixelWindow) -> MosaicPatch:
        patch = self._groups[0].read(window)
        for index in sorted(self._footprint_index.query(window.polygon, "intersects")):
            group = self._groups[index + 1]
            for cell in window.iter_cells(self._get_warp_cell_px(group)):
                overlap = cell.intersect(window)
                target = patch.crop(overlap, window)
                if not target.scene.all() and (warped := self._warp_cell(group, cell)):
                    target.fill_gaps(*warped.crop(overlap, cell))
        return patch

    def _get_warp_cell_px(self, group: _SceneGroup) -> int:
        is_fine = (
            not self._is_categorical and group.pixel_m * _FINE_RESOLUTION_RATIO < self._grid.pixel_m
        )
        return _WARP_CELL_PX // 4 if is_fine else _WARP_CELL_PX

    def _compute_footprint(self, group: _SceneGroup) -> shapely.Geometry:
        if self._is_categorical:  # A continental map has no valid footprint in one UTM zone.
            return shapely.box(-1e12, -1e12, 1e12, 1e12)
        coverage = shapely.union_all([member_window.polygon for *_, member_window in group.members])
        return self._grid.project_from_grid(coverage, group.grid).buffer(2)

    def _warp_cell(self, group: _SceneGroup, cell: PixelWindow) -> MosaicPatch | None:
        source_polygon = group.grid.project_from_grid(cell.polygon, self._grid)
        if not np.isfinite(source_polygon.bounds).all():
            return None
        ratio = math.sqrt(source_polygon.area / cell.pixel_count)
        source_window = PixelWindow.from_bounds(source_polygon.bounds).pad(3 + math.ceil(2 * ratio))
        if not group.intersects(source_window):
            return None
        source, warped = group.read(source_window), MosaicPatch.create_empty(self._band_count, cell)
        is_shift_only = group.grid.crs == self._grid.crs and math.isclose(ratio, 1, rel_tol=1e-3)
        # A half-pixel shift is acceptable only for pixels of at most 1 m, the output resolution.
        is_shift_only &= self._grid.pixel_m <= 1
        interpolation = Resampling.average if ratio > 1.5 else Resampling.cubic
        resampling = Resampling.nearest if self._is_categorical or is_shift_only else interpolation
        for values, target, method in zip(
            source, warped, (resampling, Resampling.nearest), strict=True
        ):
            reproject(
                values,
                target,
                src_transform=group.grid.get_transform(source_window),
                src_crs=group.grid.crs,
                dst_transform=self._grid.get_transform(cell),
                dst_crs=self._grid.crs,
                src_nodata=0,
                dst_nodata=0,
                resampling=method,
            )
        # The nearest source pixel determines validity, so that resampling does not dilate a scene.
        warped.bands[:] = np.maximum(warped.bands, 1) * (warped.scene > 0)
        return warped

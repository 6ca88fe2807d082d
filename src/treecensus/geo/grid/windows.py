"""Pixel windows, and partitioning of a region into windows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple, Self

import shapely
from shapely import Geometry


class PixelWindow(NamedTuple):
    """Half-open ranges of columns [`left`, `right`) and rows [`top`, `bottom`) on a pixel grid."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def from_bounds(cls, bounds: Sequence[float], step: int = 1) -> Self:
        """Return the smallest window aligned to `step` that contains `bounds`, within 0.001 px."""
        minimums = (math.floor((edge + 1e-3) / step) * step for edge in bounds[:2])
        maximums = (math.ceil((edge - 1e-3) / step) * step for edge in bounds[2:])
        return cls(*minimums, *maximums)

    @classmethod
    def from_windows(cls, windows: Iterable[PixelWindow]) -> Self:
        left, top, right, bottom = zip(*windows, strict=True)
        return cls(min(left), min(top), max(right), max(bottom))

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def pixel_count(self) -> int:
        return max(self.bottom - self.top, 0) * max(self.right - self.left, 0)

    @property
    def polygon(self) -> Geometry:
        return shapely.box(*self)

    def pad(self, margin_px: int) -> PixelWindow:
        left, top, right, bottom = self
        return PixelWindow(left - margin_px, top - margin_px, right + margin_px, bottom + margin_px)

    def shift(self, columns: int, rows: int) -> PixelWindow:
        return PixelWindow(
            self.left + columns, self.top + rows, self.right + columns, self.bottom + rows
        )

    def intersect(self, other: PixelWindow) -> PixelWindow:
        """Return the intersection with `other`; its `pixel_count` is 0 if they are disjoint."""
        return PixelWindow(
            *map(max, self[:2], other[:2], strict=True),
            *map(min, self[2:], other[2:], strict=True),
        )

    def to_slices(self, outer: PixelWindow) -> tuple[slice, slice]:
        """Return the row and column slices of this window in an array that covers `outer`."""
        left, top, right, bottom = self.shift(-outer.left, -outer.top)
        return slice(top, bottom), slice(left, right)

    def iter_cells(self, size_px: int) -> Iterator[PixelWindow]:
        """Yield the cells of the fixed `size_px` grid that intersect this window."""
        left, top, right, bottom = PixelWindow.from_bounds(self, size_px)
        for row, column in product(range(top, bottom, size_px), range(left, right, size_px)):
            yield PixelWindow(column, row, column + size_px, row + size_px)


def find_grid_cells(region: Geometry, size_px: int) -> list[PixelWindow]:
    """Return the cells of the fixed `size_px` grid that intersect `region`, in row-major order."""
    cells: set[PixelWindow] = set()
    for polygon in extract_polygons(region):
        shapely.prepare(polygon)
        for cell in PixelWindow.from_bounds(polygon.bounds).iter_cells(size_px):
            if polygon.intersects(cell.polygon.buffer(-1e-3, quad_segs=1)):
                cells.add(cell)
    return sorted(cells, key=lambda cell: (cell.top, cell.left))


def split_into_windows(region: Geometry, size_px: int, step_px: int = 1) -> list[PixelWindow]:
    """Cover `region` tightly with disjoint windows of at most `size_px`, aligned to `step_px`."""
    shapely.prepare(region)
    windows = []
    for component in _find_component_windows(region, step_px):
        row_edges = _split_evenly(component.top, component.bottom, size_px, step_px)
        column_edges = _split_evenly(component.left, component.right, size_px, step_px)
        local_region = shapely.intersection(region, component.polygon)
        shapely.prepare(local_region)
        for (top, bottom), (left, right) in product(pairwise(row_edges), pairwise(column_edges)):
            window = PixelWindow(left, top, right, bottom)
            if local_region.contains(window.polygon):
                windows.append(window)
            elif local_region.intersects(window.polygon):
                windows += _find_component_windows(
                    shapely.intersection(local_region, window.polygon), step_px
                )
    return windows


def group_windows(windows: Sequence[PixelWindow], max_px: int) -> list[list[PixelWindow]]:
    """Partition `windows` into groups compact enough to share a file that is not mostly nodata."""
    if not windows:
        return []
    extent = PixelWindow.from_windows(windows)
    is_dense = extent.pixel_count <= max(3 * sum(window.pixel_count for window in windows), 512**2)
    if len(windows) == 1 or (is_dense and max(extent.shape) <= max_px):
        return [list(windows)]
    for axis in (1, 0) if extent.shape[0] > extent.shape[1] else (0, 1):
        if (split := _find_split_position(windows, axis)) is not None:
            halves = (
                [w for w in windows if w[axis] < split],
                [w for w in windows if w[axis] >= split],
            )
            return [group for half in halves for group in group_windows(half, max_px)]
    return [[window] for window in windows]


def extract_polygons(geometry: Geometry) -> list[Geometry]:
    """Return the polygons in `geometry`, dropping the lines and points that clipping produces."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return list(parts[shapely.area(parts) > 0])


def _find_split_position(windows: Sequence[PixelWindow], axis: int) -> int | None:
    """Return the most central position on `axis` that crosses no window, or None."""
    sorted_windows = sorted(windows, key=lambda window: window[axis])
    positions, max_end = [], sorted_windows[0][axis + 2]
    for window in sorted_windows[1:]:
        if window[axis] >= max_end:
            positions.append(window[axis])
        max_end = max(max_end, window[axis + 2])
    centre = (sorted_windows[0][axis] + max_end) / 2
    return min(positions, key=lambda position: abs(position - centre), default=None)


def _find_component_windows(region: Geometry, step_px: int) -> list[PixelWindow]:
    """Return disjoint bounding windows of the connected components of `region`."""
    polygons = extract_polygons(region)
    while True:
        windows = [PixelWindow.from_bounds(polygon.bounds, step_px) for polygon in polygons]
        windows = [window for window in windows if window.pixel_count]
        polygons = extract_polygons(shapely.union_all([window.polygon for window in windows]))
        if len(polygons) == len(windows):
            return sorted(windows, key=lambda window: (window.top, window.left))


def _split_evenly(start: int, stop: int, size_px: int, step_px: int) -> list[int]:
    step_count = (stop - start) // step_px
    count = math.ceil(step_count / max(size_px // step_px, 1))
    return [start + step_count * index // count * step_px for index in range(count + 1)]

"""Tracing of each crown's outer boundary into one valid polygon."""

import numpy as np
import shapely
from numba import njit
from numpy.typing import NDArray

from treecensus.geo.crowns.watershed import FlatIndices, LabelImage

# Diagonally adjacent pixels are joined by a neck of this width, because a valid ring cannot touch
# itself.
_NECK_PX = 0.05


def trace_outlines(
    labels: LabelImage, first_pixels: FlatIndices, pixel_count: int
) -> tuple[NDArray[np.object_], NDArray[np.float64]]:
    """Return polygons in (column, row) and their areas in pixels, both with holes filled.

    `first_pixels` has the flat index of each crown's first pixel in raster order.
    """
    points = np.empty((8 * pixel_count, 2))
    ends, areas = np.empty(len(first_pixels), np.int64), np.empty(len(first_pixels))
    _trace_boundaries(labels, first_pixels, points, ends, areas)
    ring_indices = np.repeat(np.arange(len(first_pixels)), np.diff(ends, prepend=0))
    rings = shapely.linearrings(points[: len(ring_indices)], indices=ring_indices)
    return shapely.polygons(rings), areas


@njit(cache=True, nogil=True)
def _trace_boundaries(
    labels: LabelImage,
    first_pixels: FlatIndices,
    points: NDArray[np.float64],
    ends: FlatIndices,
    areas: NDArray[np.float64],
) -> None:
    """Trace pixel edges with the crown on the right, starting at its top-left corner."""
    point_count = 0
    for index, first_pixel in enumerate(first_pixels):
        start_y, start_x = divmod(first_pixel, labels.shape[1])
        label = labels[start_y, start_x]
        x, y, dx, dy, area = start_x, start_y, 1, 0, 0
        while True:
            area += x * dy
            x, y = x + dx, y + dy
            is_left_inside = labels[y + (dy - dx - 1) // 2, x + (dx + dy - 1) // 2] == label
            is_right_inside = labels[y + (dy + dx - 1) // 2, x + (dx - dy - 1) // 2] == label
            if is_right_inside and not is_left_inside:
                continue
            inset = _NECK_PX if is_left_inside and not is_right_inside else 0.0
            points[point_count, 0], points[point_count, 1] = x - inset * dx, y - inset * dy
            point_count += 1
            dx, dy = (dy, -dx) if is_left_inside else (-dy, dx)
            if inset:
                points[point_count, 0], points[point_count, 1] = x + inset * dx, y + inset * dy
                point_count += 1
            if x == start_x and y == start_y:
                break
        ends[index], areas[index] = point_count, area

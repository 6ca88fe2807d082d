"""Sparse watershed of energy levels, which visits only crown pixels.

Equivalent to scikit-image's watershed of the negated levels at connectivity 2, seeded at the
regional maxima, except that ties are broken in raster order and so never depend on the window.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from treecensus.geo.codes import UNOBSERVED

LabelImage = NDArray[np.int32]
FlatIndices = NDArray[np.int64]
_NOT_A_PEAK = -1


def segment_watershed(levels: NDArray[np.uint8]) -> tuple[LabelImage, FlatIndices, int]:
    """Return the label image padded by one pixel, its nonzero flat indices, and the label count."""
    padded = np.pad(levels * (levels != UNOBSERVED), 1)
    width = padded.shape[1]
    neighbour_offsets = np.array(
        [-width, -1, 1, width, -width - 1, -width + 1, width - 1, width + 1]
    )
    flat_levels = padded.ravel()
    pixel_indices = np.flatnonzero(flat_levels != 0)
    labels = np.zeros(flat_levels.size, np.int32)
    count = _label_maxima(flat_levels, pixel_indices, neighbour_offsets, labels)
    queue_ends = np.bincount(flat_levels[pixel_indices], minlength=1).cumsum()
    _flood_labels(flat_levels, pixel_indices, neighbour_offsets, labels, queue_ends)
    return labels.reshape(padded.shape), pixel_indices, count


@njit(cache=True, nogil=True)
def _label_maxima(
    levels: NDArray[np.uint8],
    pixel_indices: FlatIndices,
    neighbour_offsets: FlatIndices,
    labels: LabelImage,
) -> int:
    """Label each plateau that has no higher neighbour, and return their count."""
    plateau = np.empty(len(pixel_indices), np.int64)
    count = 0
    for start in pixel_indices:
        if labels[start]:
            continue
        labels[start], plateau[0] = _NOT_A_PEAK, start
        size, head, is_peak = 1, 0, True
        while head < size:
            for offset in neighbour_offsets:
                neighbour = plateau[head] + offset
                if levels[neighbour] > levels[start]:
                    is_peak = False
                elif levels[neighbour] == levels[start] and not labels[neighbour]:
                    labels[neighbour], plateau[size] = _NOT_A_PEAK, neighbour
                    size += 1
            head += 1
        if is_peak:
            count += 1
            for index in range(size):
                labels[plateau[index]] = count
    return count


@njit(cache=True, nogil=True)
def _flood_labels(
    levels: NDArray[np.uint8],
    pixel_indices: FlatIndices,
    neighbour_offsets: FlatIndices,
    labels: LabelImage,
    ends: FlatIndices,
) -> None:
    """Propagate seed labels to lower levels, using one FIFO queue per level."""
    queue = np.empty(len(pixel_indices), np.int64)
    tails = ends.copy()  # level k's queue starts at ends[k - 1] and now ends at tails[k - 1]
    for pixel in pixel_indices:
        if labels[pixel] > 0:
            queue[tails[levels[pixel] - 1]] = pixel
            tails[levels[pixel] - 1] += 1
    for index in range(len(ends) - 2, -1, -1):
        head = ends[index]
        while head < tails[index]:
            for offset in neighbour_offsets:
                neighbour = queue[head] + offset
                if labels[neighbour] == _NOT_A_PEAK:
                    labels[neighbour] = labels[queue[head]]
                    queue[tails[levels[neighbour] - 1]] = neighbour
                    tails[levels[neighbour] - 1] += 1
            head += 1

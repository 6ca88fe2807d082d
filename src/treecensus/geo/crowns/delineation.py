"""Delineation and measurement of the crowns in one window of the energy raster."""

from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from treecensus.geo.crowns.outlines import trace_outlines
from treecensus.geo.crowns.watershed import segment_watershed
from treecensus.geo.grid.windows import PixelWindow
from treecensus.typing import FloatArray


class CrownArrays(NamedTuple):
    """Arrays with one entry per crown. Coordinates are grid columns and rows."""

    outline: NDArray[np.object_]
    area_px: FloatArray
    centroid: FloatArray
    first_pixel: NDArray[np.int64]
    eccentricity: FloatArray
    confidence: FloatArray
    colour: FloatArray

    def select(self, mask: NDArray[np.bool_]) -> CrownArrays:
        return CrownArrays._make(field[mask] for field in self)

    def apply_thresholds(self, min_confidence: float, min_area_px: float) -> CrownArrays:
        return self.select((self.confidence >= min_confidence) & (self.area_px >= min_area_px))


def delineate_crowns(
    energy: NDArray[np.uint8], image: NDArray[np.uint8], window: PixelWindow, core: PixelWindow
) -> CrownArrays:
    """Return the crowns with centroids in `core`; `energy` and `image` cover `window`.

    `colour` is the mean of each band over the crown eroded by one pixel, or over the whole crown if
    the erosion is empty.
    """
    labels, pixel_indices, count = segment_watershed(energy[0])
    flat_labels, width = labels.ravel(), labels.shape[1]
    crown_ids = flat_labels[pixel_indices] - 1
    rows, columns = np.divmod(pixel_indices - width - 1, width)
    sizes = np.bincount(crown_ids, minlength=count)

    def compute_means(values: NDArray[Any]) -> FloatArray:
        return np.bincount(crown_ids, values, count) / sizes

    first_indices = np.full(count, len(pixel_indices))
    np.minimum.at(first_indices, crown_ids, np.arange(len(pixel_indices)))
    # Use offsets from each crown's first pixel, so that rounding does not depend on the window.
    dx, dy = columns - columns[first_indices][crown_ids], rows - rows[first_indices][crown_ids]
    first_pixel = np.column_stack(
        [columns[first_indices] + window.left, rows[first_indices] + window.top]
    )
    centroid_offset = np.column_stack([compute_means(dx), compute_means(dy)])
    centroid = first_pixel + centroid_offset + 0.5

    is_interior = np.ones(len(pixel_indices), bool)
    for offset in (1, width - 1, width, width + 1):
        is_interior &= flat_labels[pixel_indices - offset] == crown_ids + 1
        is_interior &= flat_labels[pixel_indices + offset] == crown_ids + 1
    is_interior |= (compute_means(is_interior) == 0)[crown_ids]
    colour = np.column_stack([compute_means(band[rows, columns] * is_interior) for band in image])

    in_core = ((centroid >= core[:2]) & (centroid < core[2:])).all(axis=1)
    outline, area_px = trace_outlines(
        labels, pixel_indices[first_indices][in_core], len(pixel_indices)
    )
    dx, dy = dx - centroid_offset[crown_ids, 0], dy - centroid_offset[crown_ids, 1]
    return CrownArrays(
        outline=shapely.transform(outline, lambda points: points + np.array(window[:2]) - 1),
        area_px=area_px,
        centroid=centroid[in_core],
        first_pixel=first_pixel[in_core],
        eccentricity=_compute_eccentricity(
            compute_means(dx**2), compute_means(dy**2), compute_means(dx * dy)
        )[in_core],
        confidence=compute_means(energy[1, rows, columns])[in_core] / 100,
        colour=(colour / compute_means(is_interior)[:, None])[in_core],
    )


def _compute_eccentricity(xx: FloatArray, yy: FloatArray, xy: FloatArray) -> FloatArray:
    """Return the eccentricity of the ellipse with the given second moments (Eq. 9)."""
    eigenvalue_gap = np.hypot(xx - yy, 2 * xy)
    squared = 2 * eigenvalue_gap / np.maximum(xx + yy + eigenvalue_gap, 1e-12)
    eccentricity: FloatArray = np.sqrt(squared).clip(max=1)
    return eccentricity

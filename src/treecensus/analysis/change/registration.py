"""Per-cell estimation of the shift between two images of the same area."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft

from treecensus.geo.grid.aggregation import sum_blocks
from treecensus.typing import BoolArray

Float32Array = NDArray[np.float32]
# Finer imagery is downsampled to about this resolution: much faster, and nearly as accurate.
_SAMPLE_M = 1.2
_CELL_SAMPLES = 64
# Texture is a sample minus the mean of its 5 x 5 neighbourhood.
_KERNEL_SIZE = 5
# A peak is compared with the rest of its correlation surface, which needs a minimum size.
_MIN_SEARCH_SAMPLES = 8
_PEAK_RADIUS_SAMPLES = 2.5
# The noise ratio rejects unrelated images; the sidelobe ratio rejects orchard rows and roads.
_MIN_PEAK_TO_NOISE, _MIN_PEAK_TO_SIDELOBE = 6.0, 1.2
_MIN_OVERLAP_SAMPLES = 1024


class Texture(NamedTuple):
    """Local contrast of brightness and colour, with its validity mask."""

    contrast: Float32Array
    is_valid: BoolArray


class ShiftCorrelator:
    """Estimates one shift per cell by cross-correlating the cell and its eight neighbours."""

    def __init__(self, pixel_m: float, max_shift_m: float) -> None:
        self._factor = max(round(_SAMPLE_M / pixel_m), 1)
        self._sample_m, self._max_shift_m = self._factor * pixel_m, max_shift_m
        self._search_radius = max(math.ceil(max_shift_m / self._sample_m) + 1, _MIN_SEARCH_SAMPLES)
        self.cell_px = _CELL_SAMPLES * self._factor
        self.margin_px = self.cell_px + (self._search_radius + _KERNEL_SIZE // 2) * self._factor

    def compute_texture(self, bands: NDArray[np.uint8]) -> Texture:
        """Compute the texture of `bands`, which cover whole cells plus `margin_px`; 0 is nodata.

        Colour is the normalised difference of the last and first bands, usually NDVI, which is
        insensitive to shadows that differ between years.
        """
        first_band, last_band = (
            sum_blocks(bands[index], self._factor, np.int32) for index in (0, -1)
        )
        is_observed = sum_blocks(bands[0] > 0, self._factor, np.int32) == self._factor**2
        is_valid = _apply_box_filter(is_observed.astype(np.int16)) == _KERNEL_SIZE**2
        brightness = (first_band + last_band) * 8 // self._factor**2
        colour = 1600 * (last_band - first_band) // np.maximum(last_band + first_band, 1)
        interior = (slice(_KERNEL_SIZE // 2, -(_KERNEL_SIZE // 2)),) * 2
        # Clip so that bright objects such as roofs do not dominate faint texture.
        contrast = [
            (values[interior] - _apply_box_filter(values) // _KERNEL_SIZE**2).clip(-48, 48)
            * is_valid
            for values in (brightness, colour)
        ]
        return Texture(np.array(contrast, np.float32), is_valid)

    def estimate_shifts(self, fixed: Texture, moving: Texture) -> tuple[Float32Array, BoolArray]:
        """Return (right, down) shifts in m that align `moving` to `fixed`, and their validity."""
        interior = (..., *(slice(self._search_radius, -self._search_radius),) * 2)
        overlap = (fixed.is_valid & moving.is_valid)[interior]
        overlap_counts: NDArray[Any] = _view_cells(overlap, _CELL_SAMPLES).sum((-2, -1))
        surfaces = self._correlate_cells(
            fixed.contrast, moving.contrast[interior], overlap_counts > 0
        )
        shift_samples, is_reliable = _find_peaks(_pool_neighbours(surfaces))
        shift_m = shift_samples * np.float32(self._sample_m)
        is_reliable &= np.linalg.norm(shift_m, axis=-1) <= self._max_shift_m
        return shift_m, is_reliable & (_pool_neighbours(overlap_counts) >= _MIN_OVERLAP_SAMPLES)

    def _correlate_cells(
        self, fixed: Float32Array, moving: Float32Array, mask: BoolArray
    ) -> Float32Array:
        """Return correlation surfaces with axes (row, column, down shift, right shift)."""
        search_size = _CELL_SAMPLES + 2 * self._search_radius
        surface_size = 2 * self._search_radius + 1
        shape = (fft.next_fast_len(search_size, real=True),) * 2
        search_areas = _view_cells(fixed, search_size)
        templates = _view_cells(moving, _CELL_SAMPLES)
        surfaces = np.zeros((*mask.shape, surface_size, surface_size), np.float32)
        # One row at a time fits in the CPU cache.
        for row in np.flatnonzero(mask.any(axis=1)):
            area_fft, template_fft = (
                fft.rfft2(views[:, row, mask[row]], shape) for views in (search_areas, templates)
            )
            product = (area_fft * template_fft.conj()).sum(axis=0)
            surfaces[row, mask[row]] = fft.irfft2(product, shape)[:, :surface_size, :surface_size]
        return surfaces


def _apply_box_filter(values: NDArray[np.signedinteger]) -> NDArray[np.signedinteger]:
    """Sum over the kernel in integers, so that the result is independent of the window origin."""
    for _ in range(2):
        length = len(values) - _KERNEL_SIZE + 1
        values = sum(
            (values[offset : offset + length] for offset in range(1, _KERNEL_SIZE)), values[:length]
        ).T
    return values


def _view_cells(values: NDArray[np.generic], size: int) -> NDArray[np.generic]:
    views = sliding_window_view(values, (size, size), (-2, -1))
    return views[..., ::_CELL_SAMPLES, ::_CELL_SAMPLES, :, :]


def _pool_neighbours(cells: Float32Array) -> Float32Array:
    """Return the distance-weighted sum over the 3 x 3 neighbourhood of each interior cell."""
    rows = cells[:-2] + 1.5 * cells[1:-1] + cells[2:]
    sums: Float32Array = rows[:, :-2] + 1.5 * rows[:, 1:-1] + rows[:, 2:]
    return sums


def _find_peaks(surfaces: Float32Array) -> tuple[Float32Array, BoolArray]:
    """Return each peak's (right, down) offset from its surface's centre, and a reliability mask."""
    *cell_shape, size, _ = surfaces.shape
    stack = surfaces.reshape(-1, size, size)
    row, column = np.divmod(stack.reshape(len(stack), -1).argmax(axis=1), size)
    is_inside = (np.minimum(row, column) > 0) & (np.maximum(row, column) < size - 1)
    index, row, column = np.arange(len(stack)), row.clip(1, size - 2), column.clip(1, size - 2)
    peak, offsets = stack[index, row, column], np.arange(size)
    distance = np.hypot((offsets - row[:, None])[:, :, None], (offsets - column[:, None])[:, None])
    is_sidelobe = distance > _PEAK_RADIUS_SAMPLES
    is_reliable = is_inside & (peak > _MIN_PEAK_TO_NOISE * stack.std((1, 2), where=is_sidelobe))
    is_reliable &= peak > _MIN_PEAK_TO_SIDELOBE * stack.max((1, 2), where=is_sidelobe, initial=0)

    def interpolate_peak(before: Float32Array, after: Float32Array) -> Float32Array:
        """Return the vertex offset of the parabola through the peak and its two neighbours."""
        offset: Float32Array = (after - before) / np.maximum(4 * peak - 2 * (before + after), 1e-6)
        return offset

    positions = [
        column + interpolate_peak(stack[index, row, column - 1], stack[index, row, column + 1]),
        row + interpolate_peak(stack[index, row - 1, column], stack[index, row + 1, column]),
    ]
    shifts = (np.stack(positions, axis=-1) - size // 2).astype(np.float32)
    return shifts.reshape(*cell_shape, 2), is_reliable.reshape(cell_shape)

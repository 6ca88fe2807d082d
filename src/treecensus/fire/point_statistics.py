"""Ripley's K, the pair correlation g(r) and clumps, for many thinnings of one map at once.

A thinning is a subset of the points. Close pairs are found once, and each point has one bit per
thinning, so a bitwise AND gives the thinnings that contain a pair.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from treecensus.errors import InputError
from treecensus.fire.config import EdgeCorrection
from treecensus.fire.stemmap import PlotWindow
from treecensus.typing import BoolArray, FloatArray, IntArray

BitMasks = NDArray[np.uint64]
IndexPairs = NDArray[np.int32]
# About half of the candidate pairs are kept, at 8 bytes each.
MAX_CANDIDATE_PAIRS = 400_000_000
# The maximum edge-correction weight, as in spatstat.
_MAX_WEIGHT = 100.0
_CORRECTION_CODES = {"none": 0, "translation": 1, "isotropic": 2}
_LOOKUP_SLOTS = 4096
_count_trailing_zeros: Any = trailing_zeros


class PatternCurves(NamedTuple):
    """K and g, indexed by (thinning, distance); NaN for a thinning of fewer than two points."""

    k: FloatArray
    g: FloatArray


def compute_stoyan_half_width_m(point_count: float, window: PlotWindow) -> float:
    """Return spatstat's default Epanechnikov half-width; its `bw` is this divided by √5."""
    return 0.15 / math.sqrt(point_count / window.area_m2)


class NeighbourPairs:
    """The pairs of points within `radius_m` of each other."""

    def __init__(self, x: FloatArray, y: FloatArray, radius_m: float) -> None:
        # Points are sorted by x within strips of height `radius_m`, so a point's later neighbours
        # lie in two index ranges: one in its own strip and one in the next.
        strip_m = radius_m * (1 + 1e-6)
        stride = np.ptp(x) + 3 * strip_m
        keys = np.floor((y - y.min()) / strip_m) * stride + (x - x.min())
        self._order = order = np.argsort(keys)
        keys, self._x, self._y, self._radius_m = keys[order], x[order], y[order], radius_m
        ends = [keys + strip_m, keys + stride - strip_m, keys + stride + strip_m]
        runs = np.array([np.arange(1, len(x) + 1), *np.searchsorted(keys, ends)])
        candidate_count = int((runs[1::2] - runs[::2]).sum())
        if candidate_count > MAX_CANDIDATE_PAIRS:
            raise InputError(
                f"About {candidate_count // 2:,} pairs of trees are within {radius_m:.3g} m of "
                f"each other, and the limit is {MAX_CANDIDATE_PAIRS // 2:,}. Check that x and y "
                "are in metres, or use a smaller distance or window."
            )
        pairs = np.empty((candidate_count + 1, 2), np.int32)
        self._pairs = pairs[: _find_pairs(self._x, self._y, runs, radius_m, pairs)]

    def compute_curves(
        self,
        keep_mask: BoolArray,
        window: PlotWindow,
        r_m: FloatArray,
        half_width_m: float,
        correction: EdgeCorrection = "translation",
        divisor: str = "r",
    ) -> PatternCurves:
        """Compute K and g as in spatstat, for `keep_mask` of shape (points, thinnings).

        The Epanechnikov kernel is quadratic in distance, so three cumulative sums over the pairs
        give g exactly, without the binning of a density estimate.
        """
        assert r_m.max() + half_width_m <= self._radius_m * (1 + 1e-12)
        limits = np.array([r_m, r_m - half_width_m, r_m + half_width_m])
        edges = np.append(np.unique(limits), np.inf)
        slot_m = self._radius_m * (1 + 1e-6) / _LOOKUP_SLOTS
        slots = np.searchsorted(edges, (np.arange(_LOOKUP_SLOTS) - 0.5) * slot_m)
        sums = np.zeros((len(edges), keep_mask.shape[1], 4))
        points, bits = (self._x, self._y, self._pairs), self._pack_bits(keep_mask)
        bounds, correction_code = np.array(window, float), _CORRECTION_CODES[correction]
        _sum_pairs(
            *points, bits, bounds, correction_code, divisor == "d", edges, slots, slot_m, sums
        )
        sums_at_r, lower_sums, upper_sums = sums.cumsum(axis=0)[np.searchsorted(edges, limits)]
        _, weight, moment_1, moment_2 = (upper_sums - lower_sums).T
        spread = (moment_2 - 2 * r_m * moment_1 + r_m**2 * weight) / half_width_m**2
        density = 0.75 / half_width_m * (weight - spread).clip(min=0)
        n = np.count_nonzero(keep_mask, axis=0)[:, None].astype(float)
        scale = window.area_m2 / np.where(n > 1, n * (n - 1), np.nan)
        circumference = 2 * np.pi * (r_m if divisor == "r" else 1)
        return PatternCurves(scale * sums_at_r[..., 0].T, scale * density / circumference)

    def compute_clump_sizes(self, keep_mask: BoolArray) -> list[IntArray]:
        """Return, per thinning, the sizes of the connected components at `radius_m`."""
        clump_sizes: list[IntArray] = []
        for word in self._pack_bits(keep_mask).T:
            roots = np.tile(np.arange(len(word), dtype=np.int32), (64, 1))
            _link_pairs(self._pairs, word.copy(), roots)
            for point_roots in roots[: keep_mask.shape[1] - len(clump_sizes)]:
                is_kept = (word >> np.uint64(len(clump_sizes) % 64)) & np.uint64(1) > 0
                sizes = np.bincount(point_roots[is_kept])
                clump_sizes.append(sizes[sizes > 0])
        return clump_sizes

    def _pack_bits(self, keep_mask: BoolArray) -> BitMasks:
        bits = np.packbits(keep_mask, axis=1, bitorder="little")
        packed_bytes = np.zeros((len(bits), -(-bits.shape[1] // 8) * 8), np.uint8)
        packed_bytes[:, : bits.shape[1]] = bits
        return packed_bytes.view("<u8")[self._order]


@njit(cache=True, nogil=True)
def _find_pairs(
    x: FloatArray, y: FloatArray, runs: IntArray, radius_m: float, pairs: IndexPairs
) -> int:
    count = 0
    for i in range(len(x)):
        for run in (0, 2):
            for j in range(runs[run, i], runs[run + 1, i]):
                dx, dy = x[j] - x[i], y[j] - y[i]
                # Always write the pair and conditionally advance, to avoid an unpredictable branch.
                pairs[count, 0], pairs[count, 1] = i, j
                count += dx * dx + dy * dy <= radius_m * radius_m
    return count


@njit(cache=True, nogil=True)
def _compute_ripley_weight(x: float, y: float, d: float, window: FloatArray) -> float:
    """Return the reciprocal of the fraction of the circle of radius `d` inside `window`."""
    left, right, bottom, top = x - window[0], window[2] - x, y - window[1], window[3] - y
    if d <= min(left, right, bottom, top):
        return 1.0
    outside_angle = 0.0
    for dx in (left, right):
        for dy in (bottom, top):
            arcs = math.acos(min(dx / d, 1.0)) + math.acos(min(dy / d, 1.0))
            outside_angle += min(arcs, math.pi / 2)
    return 1 / max(1 - outside_angle / (2 * math.pi), 1 / _MAX_WEIGHT)


@njit(cache=True, nogil=True)
def _sum_pairs(
    x: FloatArray,
    y: FloatArray,
    pairs: IndexPairs,
    bits: BitMasks,
    window: FloatArray,
    correction: int,
    divide_by_distance: bool,
    edges: FloatArray,
    slots: IntArray,
    slot_m: float,
    sums: FloatArray,
) -> None:
    """Add each pair's weight (for K) and moments (for g) to `sums` at the first edge >= d."""
    width, height = window[2] - window[0], window[3] - window[1]
    for pair in range(len(pairs)):
        i, j = pairs[pair, 0], pairs[pair, 1]
        dx, dy = abs(x[i] - x[j]), abs(y[i] - y[j])
        d = math.sqrt(dx * dx + dy * dy)
        weight = 2.0
        if correction == 1:
            weight /= max((width - dx) * (height - dy) / (width * height), 1 / _MAX_WEIGHT)
        elif correction == 2:
            weight = _compute_ripley_weight(x[i], y[i], d, window)
            weight += _compute_ripley_weight(x[j], y[j], d, window)
        g_weight = weight
        if divide_by_distance:
            g_weight = weight / d if d > 0 else 0.0
        edge = slots[int(d / slot_m)]
        while edges[edge] < d:
            edge += 1
        for word in range(bits.shape[1]):
            shared_bits = bits[i, word] & bits[j, word]
            while shared_bits:
                thinning = 64 * word + int(np.int64(_count_trailing_zeros(shared_bits)))
                shared_bits &= shared_bits - np.uint64(1)
                sums[edge, thinning, 0] += weight
                sums[edge, thinning, 1] += g_weight
                sums[edge, thinning, 2] += g_weight * d
                sums[edge, thinning, 3] += g_weight * d * d


@njit(cache=True, nogil=True)
def _link_pairs(pairs: IndexPairs, bits: BitMasks, roots: IndexPairs) -> None:
    """Run union-find on 64 thinnings; each root ends as the lowest point index of its clump."""
    for pair in range(len(pairs)):
        shared_bits = bits[pairs[pair, 0]] & bits[pairs[pair, 1]]
        while shared_bits:
            thinning = int(np.int64(_count_trailing_zeros(shared_bits)))
            shared_bits &= shared_bits - np.uint64(1)
            a, b = roots[thinning, pairs[pair, 0]], roots[thinning, pairs[pair, 1]]
            # Rem's algorithm: the two paths are spliced during traversal.
            while a != b:
                a, b = max(a, b), min(a, b)
                parent = roots[thinning, a]
                roots[thinning, a] = min(parent, b)
                a = b if parent == a else parent
    for thinning in range(len(roots)):
        for point in range(roots.shape[1]):
            roots[thinning, point] = roots[thinning, roots[thinning, point]]

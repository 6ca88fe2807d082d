"""Stratification of a map for point samples and plot samples.

Omission errors concentrate near detections. Without separate strata for that area, each sampled
omission would have a very large weight.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from treecensus.typing import FloatArray, IntArray

_COUNT_EDGES = (3, 10, 30, 100)


class CellTotals(NamedTuple):
    """Per-cell totals in a window of a square grid. Crowns are assigned by centroid."""

    observed_m2: FloatArray
    # Area of the mapped class for points; crown area for plots.
    mapped_m2: FloatArray
    trees: FloatArray


class StratumMembers(NamedTuple):
    """Stratum, size and mapped totals of the parts of each cell, stacked on the first axis."""

    strata: IntArray
    sizes: FloatArray
    mapped_m2: FloatArray
    trees: FloatArray


class SamplingScheme(NamedTuple):
    """A stratification. `estimate_deviations` gives each stratum's prior error deviation."""

    units: str
    strata: tuple[str, ...]
    is_finite: bool
    assign_strata: Callable[[CellTotals], StratumMembers]
    estimate_deviations: Callable[[FloatArray, FloatArray], FloatArray]


def _classify_proximity(is_occupied: NDArray[np.bool_]) -> IntArray:
    """Return 2 for occupied cells, 1 for their eight neighbours and 0 elsewhere."""
    proximity: IntArray = is_occupied.astype(int) + ndimage.maximum_filter(
        is_occupied, 3, mode="constant"
    )
    return proximity


def _assign_point_strata(cells: CellTotals) -> StratumMembers:
    proximity = _classify_proximity(cells.mapped_m2 > 0)
    mapped_m2, zeros = cells.mapped_m2, np.zeros(proximity.shape)
    return StratumMembers(
        np.stack([proximity, np.full_like(proximity, 3)]),
        np.stack([(cells.observed_m2 - mapped_m2).clip(min=0), mapped_m2]),
        np.stack([zeros, mapped_m2]),
        np.stack([zeros, zeros]),
    )


def _assign_plot_strata(cells: CellTotals) -> StratumMembers:
    strata = _classify_proximity(cells.trees > 0) + np.digitize(cells.trees, _COUNT_EDGES)
    sizes = (cells.observed_m2 > 0).astype(float)
    return StratumMembers(strata[None], sizes[None], cells.mapped_m2[None], cells.trees[None])


def _estimate_point_deviations(sizes: FloatArray, mapped_m2: FloatArray) -> FloatArray:
    """Assume commission of 20 % and omission of 25 % of the mapped area."""
    error_rates = np.array([0.05, 0.05, 0.15, 0.2]) * mapped_m2.sum() / sizes.clip(min=1)
    error_rates = error_rates.clip(1e-4, 0.3)
    return np.asarray(np.sqrt(error_rates * (1 - error_rates)))


def _estimate_plot_deviations(sizes: FloatArray, count: FloatArray) -> FloatArray:
    """Assume that omissions occur in pairs and that the detection rate varies by 25 %."""
    means = count / sizes.clip(min=1)
    variances = 0.5 * means + (0.25 * means) ** 2
    variances[:2] = 2 * (np.array([0.03, 0.1]) * count.sum() / sizes[:2].clip(min=1)).clip(
        0.005, 0.5
    )
    return np.asarray(np.sqrt(variances))


POINTS = SamplingScheme(
    "points",
    ("far", "beside", "buffer", "mapped"),
    False,
    _assign_point_strata,
    _estimate_point_deviations,
)
PLOTS = SamplingScheme(
    "plots",
    ("far", "beside", "1 to 2", "3 to 9", "10 to 29", "30 to 99", "100 or more"),
    True,
    _assign_plot_strata,
    _estimate_plot_deviations,
)
SCHEMES = {scheme.units: scheme for scheme in (POINTS, PLOTS)}

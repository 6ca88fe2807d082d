"""Agreement between a map and reference data, in the metrics of Reiner et al. and Cheng et al."""

from itertools import pairwise, starmap

import numpy as np
import shapely
from numpy.typing import NDArray

from treecensus.geo.metrics import PlotCounts, divide_or_none, score_crowns
from treecensus.typing import BoolArray, FloatArray, GeometryArray

AgreementMetrics = dict[str, float | str | None]
# Minimum crown area that Reiner et al. found to be mapped reliably.
_RELIABLE_M2 = 30
_CROWN_EDGES_M2 = (10, 20, 30, 50, 100, 200)


def compute_count_agreement(
    area_m2: FloatArray, reference: FloatArray, mapped: FloatArray
) -> AgreementMetrics:
    """Compute Eqs. 1, 2, 3 and 5 of Cheng et al. over plots, and the R² of their densities."""
    zeros = np.zeros(len(area_m2))
    plot_counts = zip(area_m2, zeros, zeros, reference, mapped, zeros, strict=True)
    scores = score_crowns(list(starmap(PlotCounts, plot_counts)))
    return {
        "plots": scores["plots"],
        "area_ha": scores["area_ha"],
        "reference": reference.sum().item(),
        "mapped": mapped.sum().item(),
        "bias_pct": scores["bias_pct"],
        "direction": describe_bias_direction(scores["bias_pct"]),
        **{name: scores[name] for name in ("mae_per_ha", "me_per_ha", "rte")},
        "r2": compute_squared_correlation(reference / area_m2, mapped / area_m2),
    }


def build_size_masks(area_m2: FloatArray) -> dict[str, BoolArray]:
    """Return a mask per crown size class, and masks for either side of the paper's 30 m²."""
    edges = _CROWN_EDGES_M2
    return {
        f"under {edges[0]}": area_m2 < edges[0],
        **{
            f"{low} to {high}": (area_m2 >= low) & (area_m2 < high) for low, high in pairwise(edges)
        },
        f"{edges[-1]} or more": area_m2 >= edges[-1],
        f"under {_RELIABLE_M2}": area_m2 < _RELIABLE_M2,
        f"{_RELIABLE_M2} or more": area_m2 >= _RELIABLE_M2,
        "all": area_m2 >= 0,
    }


def flag_detected_trees(trees: GeometryArray, crowns: GeometryArray, buffer_m: float) -> BoolArray:
    """Flag field points that touch a buffered crown, and field crowns over half covered."""
    is_detected = np.zeros(len(trees), bool)
    tree_indices, crown_indices = shapely.STRtree(crowns).query(
        trees, "dwithin", distance=buffer_m + 1e-6
    )
    is_detected[tree_indices] = True
    for index in np.flatnonzero(is_detected & (shapely.area(trees) > 0)):
        matches = crown_indices[slice(*tree_indices.searchsorted([index, index + 1]))]
        buffered_union = shapely.union_all(shapely.buffer(crowns[matches], buffer_m))
        is_detected[index] = (trees[index] & buffered_union).area > trees[index].area / 2
    return is_detected


def count_centroids_in_plots(
    plots: GeometryArray, centroids: GeometryArray, buffer_m: float
) -> NDArray[np.int64]:
    plot_indices, _ = shapely.STRtree(centroids).query(plots, "dwithin", distance=buffer_m + 1e-6)
    return np.bincount(plot_indices, minlength=len(plots))


def compute_squared_correlation(x: FloatArray, y: FloatArray) -> float | None:
    """Return the squared correlation, or None for constant input or fewer than 3 points."""
    if len(x) < 3 or not (np.ptp(x) and np.ptp(y)):
        return None
    x, y = x - x.mean(), y - y.mean()
    return divide_or_none((x @ y) ** 2, (x @ x) * (y @ y))


def describe_bias_direction(bias_pct: float | None) -> str | None:
    """Describe the sign of `bias_pct` (observed minus predicted), which is easily misread."""
    labels = {1: "too low", 0: "equal", -1: "too high"}
    return None if bias_pct is None else labels[int(np.sign(bias_pct))]

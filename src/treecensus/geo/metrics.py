"""Metrics of predicted against labelled crowns: Eqs. 1 to 5 of Cheng et al. 2024."""

from collections.abc import Sequence
from typing import NamedTuple, SupportsFloat

import numpy as np
import shapely

from treecensus.typing import GeometryArray

M2_PER_HA = 10_000


class PlotCounts(NamedTuple):
    """Areas and crown counts of one labelled plot, from which the metrics are computed."""

    area_m2: float
    intersection_m2: float
    union_m2: float
    observed: int
    predicted: int
    matched: int


def merge_touching_crowns(crowns: GeometryArray) -> GeometryArray:
    """Merge each cluster of touching crowns into one shape, like labels traced from a mask."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows, columns = shapely.STRtree(crowns).query(crowns, "dwithin", distance=0.01)
    adjacency = coo_array((np.ones(len(rows)), (rows, columns)), shape=(len(crowns),) * 2)
    cluster_count, labels = connected_components(adjacency, directed=False)
    order = np.argsort(labels, kind="stable")
    groups = np.split(crowns[order], np.flatnonzero(np.diff(labels[order])) + 1)[:cluster_count]
    return np.array(
        [group[0] if len(group) == 1 else shapely.union_all(group) for group in groups], object
    )


def match_crowns(
    plot: shapely.Geometry,
    labelled: GeometryArray,
    predicted: GeometryArray,
    match_iou: float = 0.5,
) -> PlotCounts:
    """Match the crowns whose centroids are in `plot`. All coordinates are in metres."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    true_canopy, predicted_canopy = (
        shapely.union_all(crowns) & plot for crowns in (labelled, predicted)
    )
    intersection_m2 = (true_canopy & predicted_canopy).area
    labelled, predicted = (
        crowns[shapely.intersects(plot, shapely.centroid(crowns))]
        for crowns in (labelled, predicted)
    )
    label_index, prediction_index = shapely.STRtree(predicted).query(labelled, "intersects")
    overlap = shapely.area(shapely.intersection(labelled[label_index], predicted[prediction_index]))
    area_sum = shapely.area(labelled[label_index]) + shapely.area(predicted[prediction_index])
    is_match = overlap >= match_iou * (area_sum - overlap)
    pairs = coo_array(
        (overlap[is_match], (label_index[is_match], prediction_index[is_match])),
        (len(labelled), len(predicted)),
    )
    match_count = int((maximum_bipartite_matching(pairs.tocsr()) >= 0).sum())
    union_m2 = true_canopy.area + predicted_canopy.area - intersection_m2
    return PlotCounts(
        plot.area, intersection_m2, union_m2, len(labelled), len(predicted), match_count
    )


def score_crowns(plot_counts: Sequence[PlotCounts]) -> dict[str, float | None]:
    """Compute metrics over plots, None where undefined. Errors are observed minus predicted."""
    area, intersection, union, observed, predicted, matched = np.array(plot_counts, float).T
    error, hectares = observed - predicted, area / M2_PER_HA
    iou = divide_or_none(intersection.sum(), union.sum())
    background_iou = divide_or_none((area - union).sum(), (area - intersection).sum())
    return {
        "plots": len(plot_counts),
        "area_ha": float(hectares.sum()),
        "labelled": int(observed.sum()),
        "predicted": int(predicted.sum()),
        "iou": iou,
        "iou_plot_mean": divide_or_none(
            (intersection[union > 0] / union[union > 0]).sum(), (union > 0).sum()
        ),
        "miou": None if iou is None or background_iou is None else (iou + background_iou) / 2,
        "precision": divide_or_none(matched.sum(), predicted.sum()),
        "recall": divide_or_none(matched.sum(), observed.sum()),
        "mae_per_ha": float(np.mean(np.abs(error) / hectares)),
        "rte": divide_or_none(abs(error.sum()), observed.sum()),
        "me_per_ha": compute_mean_error_per_ha(observed.sum(), predicted.sum(), area.sum()),
        "bias_pct": divide_or_none(100 * error.sum(), observed.sum()),
    }


def compute_mean_error_per_ha(observed: float, predicted: float, area_m2: float) -> float:
    """Compute Eq. 3 with plots weighted by area, so that their corrected total is exact."""
    return float((observed - predicted) / area_m2 * M2_PER_HA)


def divide_or_none(numerator: SupportsFloat, denominator: SupportsFloat) -> float | None:
    return float(numerator) / float(denominator) if denominator else None

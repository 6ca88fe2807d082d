"""Metrics of a tree mask against ground truth, per plot as in Reiner et al. 2023."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from treecensus.geo.metrics import M2_PER_HA, divide_or_none

# Area in m² by true class (0, 1) and predicted probability (0 to 100 %).
CoverHistogram = NDArray[np.int64]


def build_cover_histogram(
    truth: NDArray[np.uint8], probability_pct: NDArray[np.uint8]
) -> CoverHistogram:
    """Count pixels by `truth` and `probability_pct`, excluding unknown or unobserved (255)."""
    is_valid = (truth <= 1) & (probability_pct <= 100)
    counts = np.bincount(truth[is_valid] * 101 + probability_pct[is_valid], minlength=202)
    return counts.reshape(2, 101)


def find_unbiased_threshold(histograms: Sequence[CoverHistogram]) -> int:
    """Return the threshold in percent at which predicted cover is closest to true cover."""
    total = np.sum(histograms, axis=0)
    predicted_m2 = total.sum(axis=0)[::-1].cumsum()[::-1]
    thresholds = np.array(sorted(range(5, 96), key=lambda threshold: abs(threshold - 50)))
    return int(thresholds[np.abs(predicted_m2[thresholds] - total[1].sum()).argmin()])


def score_cover(
    histograms: Sequence[CoverHistogram], threshold_pct: int
) -> dict[str, float | None]:
    """Compute cover metrics; biases (Eqs. 1 and 2) are positive if cover is underestimated."""
    nonempty_histograms = [histogram for histogram in histograms if histogram.any()]
    counts = np.array(nonempty_histograms, float).reshape(-1, 2, 101)
    area_m2, true_m2 = counts.sum((1, 2)), counts[:, 1].sum(1)
    predicted_m2 = counts[..., threshold_pct:].sum((1, 2))
    overlap_m2 = counts[:, 1, threshold_pct:].sum(1)
    error, cover = 100 * (true_m2 - predicted_m2) / area_m2, 100 * true_m2 / area_m2
    mse = divide_or_none((error**2).sum(), len(area_m2))
    residual_fraction = divide_or_none(
        (error**2).sum(), cover.var() * len(area_m2) if len(area_m2) else 0
    )
    return {
        "plots": len(area_m2),
        "area_ha": float(area_m2.sum() / M2_PER_HA),
        "labelled_cover_pct": divide_or_none(100 * true_m2.sum(), area_m2.sum()),
        "predicted_cover_pct": divide_or_none(100 * predicted_m2.sum(), area_m2.sum()),
        "iou": divide_or_none(overlap_m2.sum(), (true_m2 + predicted_m2 - overlap_m2).sum()),
        "precision": divide_or_none(overlap_m2.sum(), predicted_m2.sum()),
        "recall": divide_or_none(overlap_m2.sum(), true_m2.sum()),
        "cover_rmse": None if mse is None else mse**0.5,
        "cover_r2": None if residual_fraction is None else 1 - residual_fraction,
        "plot_bias_pct": divide_or_none(
            100 * (error[true_m2 > 0] / cover[true_m2 > 0]).sum(), (true_m2 > 0).sum()
        ),
        "bias_pct": divide_or_none(100 * (true_m2 - predicted_m2).sum(), true_m2.sum()),
    }

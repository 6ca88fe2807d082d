"""Histogram matching of a scene to a reference, and uint8 encoding of reflectance.

Reiner et al. 2023 match a scene's native pixels to Landsat's. That compresses 3 m values into the
narrower range of 30 m values and reduces the contrast of single crowns, which lie outside it. Here
both sides are co-located 30 m cells, and the curve is extrapolated linearly beyond their range.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treecensus.typing import ByteArray

MIN_MATCH_CELLS = 50
# Edges of the quantile bins whose means are the curve's knots. The extreme cells are excluded,
# because they contain undetected clouds and shadows.
_QUANTILE_EDGES = (0.01, 0.05, 0.15, 0.4, 0.6, 0.85, 0.95, 0.99)
_SLOPE_RANGE, _TAIL_SLOPE_RANGE = (0.5, 2.0), (0.8, 2.0)
# Over a reflectance range much narrower than this, a slope is noise and shrinks to the prior.
_SLOPE_REGULARIZATION = 0.003


def encode_reflectance(reflectance: NDArray[Any]) -> ByteArray:
    """Encode `reflectance` as 1 to 255. The square root gives dark values (trees) more levels."""
    levels = np.rint(255 * np.sqrt(np.maximum(reflectance, 0)))
    encoded: ByteArray = levels.clip(1, 255).astype(np.uint8)
    return encoded


def decode_reflectance(values: ByteArray) -> NDArray[np.float32]:
    return np.asarray(np.square(values * np.float32(1 / 255)))


class MatchingCurve(NamedTuple):
    """Increasing piecewise-linear map from a band's reflectance to the reference's."""

    source: tuple[float, ...]
    target: tuple[float, ...]

    def __call__(self, reflectance: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(np.interp(reflectance, self.source, self.target))


def fit_curve(scene: NDArray[Any], reference: NDArray[Any]) -> MatchingCurve:
    """Fit one band's curve from `scene` and `reference` reflectance in the same cells."""
    x, y = _compute_knots(scene), _compute_knots(reference)
    overall_slope = _estimate_slope(x[-2] - x[1], y[-2] - y[1], 1)
    slopes = np.clip(_estimate_slope(np.diff(x), np.diff(y), overall_slope), *_SLOPE_RANGE)
    tail_slope = float(np.clip(overall_slope, *_TAIL_SLOPE_RANGE))
    rise, mid_index = np.append(0, np.cumsum(slopes * np.diff(x))), len(x) // 2
    # Keep knots above zero, which would otherwise erase all darker values.
    y = np.maximum(
        y[mid_index] + rise - rise[mid_index], x * min(y[mid_index] / x[mid_index], 1) / 8
    )
    # Likewise, the dark tail flattens shortly before it would reach zero.
    tail_width = min(x[0], 0.9 * y[0] / tail_slope)
    dark_knots = [(-0.1, 0.0), (x[0] - tail_width, y[0] - tail_slope * tail_width)]
    knots = [*dark_knots, *zip(x, y, strict=True), (x[-1] + 10, y[-1] + 10 * tail_slope)]
    return MatchingCurve(
        *(tuple(round(float(v), 6) for v in axis) for axis in zip(*knots, strict=True))
    )


def _compute_knots(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return the means of quantile bins, which unlike quantiles are not quantized to uint8."""
    split_indices = np.ceil(np.array(_QUANTILE_EDGES) * values.size).astype(int)
    groups = np.split(np.sort(values), split_indices)[1:-1]
    return np.array([group.mean(dtype=float) for group in groups])


def _estimate_slope(run: Any, rise: Any, prior_slope: float) -> Any:
    prior_weight = _SLOPE_REGULARIZATION**2
    return (rise * run + prior_slope * prior_weight) / (run**2 + prior_weight)

"""Colour classification of crowns: Eq. 6 of Cheng et al. 2024, corrected.

As printed, the green and brown terms have "- 1" in the exponent, and reds with a hue above 5/6 are
missed. Both are treated as misprints; the correction is inferred, not confirmed by the authors.
"""

import numpy as np
from numpy.typing import NDArray

COLOUR_CLASSES = np.array(["green", "brown", "grey", "background"])


def classify_colours(rgb: NDArray[np.float64]) -> NDArray[np.str_]:
    """Return the class of each (red, green, blue) row of `rgb`, with values from 0 to 1."""
    red, green, blue = rgb.T
    value, chroma = rgb.max(axis=1), np.ptp(rgb, axis=1)
    saturation = chroma / np.maximum(value, 1e-12)
    sector = np.stack([green - blue, blue - red, red - green]) / np.maximum(chroma, 1e-12)
    max_channel = rgb.argmax(axis=1)
    hue = (np.choose(max_channel, sector) + 2 * max_channel) / 6 % 1
    scores = [
        _compute_exponential_ramp(5, 1 - 6 * np.abs(hue - 1 / 3)),
        _compute_exponential_ramp(5, 6 * np.abs(hue - 1 / 2) - 2),
        _compute_exponential_ramp(1e7, 1 - saturation),
        _compute_exponential_ramp(1e4, 1 - value),
    ]
    names: NDArray[np.str_] = COLOUR_CLASSES[np.argmax(scores, axis=0)]
    return names


def _compute_exponential_ramp(base: float, x: NDArray[np.float64]) -> NDArray[np.float64]:
    ramp: NDArray[np.float64] = (base ** np.maximum(x, 0) - 1) / (base - 1)
    return ramp

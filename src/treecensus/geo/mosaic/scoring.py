"""Scene suitability scores, from 0 to 1.

Reiner et al. 2023 name the criteria but not their weights, which are chosen here.
"""

import datetime as dt
from typing import NamedTuple

from treecensus.geo.mosaic.seasons import DateWindow

# Newer Doves are sharper and better calibrated. Landsat 7 scenes have scan-line gaps.
_INSTRUMENT_WEIGHTS = {"ps2": 0.85, "ps2.sd": 0.95, "etm+": 0.4}
_TEST_QUALITY_WEIGHT, _NO_GROUND_CONTROL_WEIGHT = 0.5, 0.25
# The penalty for a scene at the edge of the date window, relative to its centre.
_EDGE_PENALTY = 0.1


class SceneQuality(NamedTuple):
    """Quality metadata from a scene's provider. Fractions range from 0 to 1."""

    cloud: float = 0
    haze: float = 0
    shadow: float = 0
    snow: float = 0
    confidence: float = 1
    instrument: str = ""
    is_standard: bool = True
    has_ground_control: bool = True

    @property
    def obscured_fraction(self) -> float:
        return min(self.cloud + self.haze + self.shadow + self.snow, 1)

    @property
    def score(self) -> float:
        """Overall score.

        The clear fraction is cubed, because a cloud costs its area, a second scene and a seam.
        """
        return (
            max(1 - self.obscured_fraction, 0.01) ** 3
            * (1 + self.confidence)
            / 2
            * _INSTRUMENT_WEIGHTS.get(self.instrument.lower(), 1)
            * (1 if self.is_standard else _TEST_QUALITY_WEIGHT)
            * (1 if self.has_ground_control else _NO_GROUND_CONTROL_WEIGHT)
        )


def score_date(day: dt.date, window: DateWindow) -> float:
    """Return 1 at the centre of `window`, decreasing monotonically on both sides."""
    imbalance_days = abs((day - window.first).days - (window.last - day).days)
    centre_distance = imbalance_days / max(window.day_count, 14)
    return 1 / (1 + _EDGE_PENALTY * centre_distance)

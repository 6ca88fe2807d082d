"""Date windows with trees in leaf and grass past its peak (Reiner et al. 2023, Methods)."""

import datetime as dt
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

EPOCH = dt.date(1970, 1, 1)
MIN_WINDOW_DAYS = 14
# If a smaller fraction of a tile has a growth cycle, those cycles are oases or clearings.
MIN_SEASONAL_FRACTION = 0.1
# Poleward of this latitude, even land without a cycle has snow and long shadows in winter.
_SUMMER_ONLY_LATITUDE = 35
_YEAR_DAYS = 365.25
# Cycles with greendown dates within this many days belong to one season.
_SEASON_RADIUS_DAYS = 60


class DateWindow(NamedTuple):
    """An inclusive range of dates."""

    first: dt.date
    last: dt.date

    @property
    def day_count(self) -> int:
        return (self.last - self.first).days + 1

    def __str__(self) -> str:
        return f"{self.first}/{self.last}"

    def contains(self, day: dt.date) -> bool:
        return self.first <= day <= self.last

    def widen(self, days: int) -> DateWindow:
        return DateWindow(self.first - dt.timedelta(days), self.last + dt.timedelta(days))

    def iter_widened(self, step_days: int, max_days: int) -> Iterator[DateWindow]:
        """Yield this window, then widened by `step_days` at a time, up to `max_days` per side."""
        return map(self.widen, [*range(0, max_days, step_days), max_days])


class GrowthCycles(NamedTuple):
    """Growth cycles at sample points, up to two per point and year. Dates are days since 1970."""

    point: NDArray[np.int64]
    senescence: NDArray[np.int64]
    mid_greendown: NDArray[np.int64]
    dormancy: NDArray[np.int64]
    # Greenness amplitude in any unit; NaN if unknown.
    amplitude: NDArray[np.float64]

    def select(self, selector: NDArray[np.bool_] | slice) -> GrowthCycles:
        return GrowthCycles._make(column[selector] for column in self)


def get_default_window(year: int, latitude: float) -> DateWindow:
    """Return the window for land without a cycle: all of `year`, or summer at high latitudes."""
    if latitude > _SUMMER_ONLY_LATITUDE:
        return DateWindow(dt.date(year, 6, 1), dt.date(year, 9, 30))
    if latitude < -_SUMMER_ONLY_LATITUDE:
        return DateWindow(dt.date(year - 1, 12, 1), dt.date(year, 3, 31))
    return DateWindow(dt.date(year, 1, 1), dt.date(year, 12, 31))


def compute_leaf_window(
    cycles: GrowthCycles, point_count: int, year: int, is_deciduous: bool
) -> DateWindow | None:
    """Return a tile's window in the season with senescence in `year`, or None if it has none.

    The paper uses the mean of each date. For two seasons, or across the year boundary, the mean
    falls outside any season, so this uses medians within the main season.
    """
    seasonal_count = np.unique(cycles.point).size
    if not seasonal_count or seasonal_count < MIN_SEASONAL_FRACTION * point_count:
        return None
    year_start, year_end = ((dt.date(y, 1, 1) - EPOCH).days for y in (year, year + 1))
    year_cycles = cycles.select((cycles.senescence >= year_start) & (cycles.senescence < year_end))
    if np.unique(year_cycles.point).size > 0.9 * seasonal_count:
        cycles = year_cycles
    season_centre = _find_main_season(cycles)
    offsets = _wrap_day_offsets(cycles.mid_greendown - season_centre)
    in_season = np.abs(offsets) <= _SEASON_RADIUS_DAYS
    season, greendown = cycles.select(in_season), season_centre + offsets[in_season]
    senescence, mid_greendown, dormancy = (
        np.median(greendown + dates - season.mid_greendown)
        for dates in (season.senescence, season.mid_greendown, season.dormancy)
    )
    shift = -np.floor((senescence - year_start) / _YEAR_DAYS) * _YEAR_DAYS
    ends = (senescence, mid_greendown) if is_deciduous else (mid_greendown, dormancy)
    window = DateWindow(*(EPOCH + dt.timedelta(round(day + shift)) for day in ends))
    # Extend a short window backwards only, because leaves fall after its end.
    missing_days = max(MIN_WINDOW_DAYS - window.day_count, 0)
    return window._replace(first=window.first - dt.timedelta(missing_days))


def _find_main_season(cycles: GrowthCycles) -> float:
    """Return the mid-greendown day around which the loss of greenness is largest."""
    has_amplitude = np.isfinite(cycles.amplitude).all()
    weights = cycles.amplitude if has_amplitude else cycles.dormancy - cycles.senescence + 1
    days, day_indices = np.unique(cycles.mid_greendown, return_inverse=True)
    distances = np.abs(_wrap_day_offsets(days[:, None] - days))
    support = np.maximum(1 - distances / _SEASON_RADIUS_DAYS, 0) @ np.bincount(day_indices, weights)
    return float(days[support.argmax()])


def _wrap_day_offsets(days: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((days + _YEAR_DAYS / 2) % _YEAR_DAYS - _YEAR_DAYS / 2)

"""Sums per hectare cell, partitioned by the set of years that observed the land.

Any subset of years can then be compared on exactly the land that all of them observed.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from treecensus.analysis.change.spec import ChangeSpec
from treecensus.geo.metrics import M2_PER_HA
from treecensus.typing import FloatArray

MetricColumns = dict[str, FloatArray]
CELL_M = 100
# `seen` is a bitmask of the years that observed the land. `subject` is a year or interval index.
STATISTICS_SCHEMA = pa.schema(
    [
        ("column", pa.int32()),
        ("row", pa.int32()),
        ("zone", pa.int32()),
        ("seen", pa.int64()),
        ("measure", pa.int8()),
        ("subject", pa.int8()),
        ("value", pa.float64()),
    ]
)


class CellStatistic(IntEnum):
    LAND_M2 = 0
    COUNT = 1
    COVER_M2 = 2
    # Per interval: the number of sample points, and sums over the co-registered ones.
    SAMPLES = 3
    REGISTERED = 4
    EAST_M = 5
    NORTH_M = 6
    SQUARED_M2 = 7
    # Per interval: the base value to which each `TrackStatus` is added.
    TRACK_STATUS = 8


def build_statistic_rows(
    cells: tuple[Any, Any, Any], year_bits: Any, statistic: Any, period: int, value: Any
) -> pa.Table:
    """Build `STATISTICS_SCHEMA` rows from (columns, rows, zones) and arrays or scalars."""
    arrays = np.broadcast_arrays(*cells, year_bits, statistic, period, value)
    dtypes = (field.type.to_pandas_dtype() for field in STATISTICS_SCHEMA)
    columns = [array.astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    return pa.table(columns, schema=STATISTICS_SCHEMA)


def merge_statistics(
    tables: Iterable[pa.Table], keys: Sequence[str] = STATISTICS_SCHEMA.names[:-1]
) -> pa.Table:
    """Sum `value` over `tables`, giving one row per combination of `keys`."""
    combined_table = pa.concat_tables(
        t.select([*keys, "value"]) for t in (STATISTICS_SCHEMA.empty_table(), *tables)
    )
    sums = combined_table.group_by(keys, use_threads=False).aggregate([("value", "sum")])
    return sums.rename_columns({"value_sum": "value"})


def list_intervals(year_count: int) -> list[tuple[int, int]]:
    """Return consecutive year index pairs, plus (first, last) for more than two years."""
    return [*pairwise(range(year_count)), *([(0, year_count - 1)] if year_count > 2 else [])]


class ChangeScope(NamedTuple):
    """The quantities that a comparison measures."""

    spec: ChangeSpec
    year_count: int
    has_counts: bool
    has_shifts: bool
    has_tracks: bool


class ChangeAggregator:
    """Metrics of statistic rows assigned by `group` to `group_count` groups; NaN if undefined."""

    def __init__(
        self, scope: ChangeScope, rows: pa.Table, group: NDArray[np.int64], group_count: int
    ) -> None:
        self._scope, self._group, self._group_count = scope, group, group_count
        self._year_bits, self._value = rows["seen"].to_numpy(), rows["value"].to_numpy()
        self._statistic, self._period = rows["measure"].to_numpy(), rows["subject"].to_numpy()

    def summarize_year(self, year: int) -> MetricColumns:
        """Compute the metrics of `year` on the land that every year observed."""
        all_years = range(self._scope.year_count)
        observed_ha, compared_ha = self._sum_area_ha([year]), self._sum_area_ha(all_years)
        areas = {
            "observed_ha": observed_ha,
            "not_observed_ha": self._sum_area_ha([]) - observed_ha,
            "compared_ha": compared_ha,
        }
        return areas | self._compute_metrics(year, all_years)

    def summarize_interval(self, interval: int) -> MetricColumns:
        """Compute the metrics of an interval on the land that both of its years observed."""
        pair = earlier, later = list_intervals(self._scope.year_count)[interval]
        compared_ha = self._sum_area_ha(pair)
        columns = {
            "compared_ha": compared_ha,
            "not_observed_before_ha": self._sum_area_ha([later]) - compared_ha,
            "not_observed_after_ha": self._sum_area_ha([earlier]) - compared_ha,
        }
        before, after = self._compute_metrics(earlier, pair), self._compute_metrics(later, pair)
        for name in before:
            columns |= {f"{name}_before": before[name], f"{name}_after": after[name]}
            columns[f"{name}_change"] = after[name] - before[name]
        if self._scope.has_tracks:
            for status, name in enumerate(self._scope.spec.status_names):
                columns[name] = self._sum_statistic(CellStatistic.TRACK_STATUS + status, interval)
        return columns | (self._summarize_shifts(interval) if self._scope.has_shifts else {})

    def _compute_metrics(self, year: int, years: Iterable[int]) -> MetricColumns:
        spec, area_ha = self._scope.spec, self._sum_area_ha(years)
        area_ha = np.where(area_ha > 0, area_ha, np.nan)
        count, cover_m2 = (
            self._sum_statistic(statistic, year, years) + 0 * area_ha
            for statistic in (CellStatistic.COUNT, CellStatistic.COVER_M2)
        )
        counts = {spec.count_name: count, f"{spec.count_name}_per_ha": count / area_ha}
        return (counts if self._scope.has_counts else {}) | {
            f"{spec.cover_name}_ha": cover_m2 / M2_PER_HA,
            # A crown's whole area is assigned to its centroid's cell, which may be barely observed.
            f"{spec.cover_name}_pct": np.minimum(100 * cover_m2 / M2_PER_HA / area_ha, 100),
        }

    def _summarize_shifts(self, interval: int) -> MetricColumns:
        def compute_ratio(numerator: CellStatistic, denominator: CellStatistic) -> FloatArray:
            total = self._sum_statistic(denominator, interval)
            return self._sum_statistic(numerator, interval) / np.where(total > 0, total, np.nan)

        return {
            "registered_pct": 100 * compute_ratio(CellStatistic.REGISTERED, CellStatistic.SAMPLES),
            "shift_east_m": compute_ratio(CellStatistic.EAST_M, CellStatistic.REGISTERED),
            "shift_north_m": compute_ratio(CellStatistic.NORTH_M, CellStatistic.REGISTERED),
            "shift_rms_m": np.sqrt(
                compute_ratio(CellStatistic.SQUARED_M2, CellStatistic.REGISTERED)
            ),
        }

    def _sum_area_ha(self, years: Iterable[int]) -> FloatArray:
        return self._sum_statistic(CellStatistic.LAND_M2, 0, years) / M2_PER_HA

    def _sum_statistic(self, statistic: int, period: int, years: Iterable[int] = ()) -> FloatArray:
        bits = sum(1 << year for year in years)
        mask = (self._statistic == statistic) & (self._period == period)
        mask &= self._year_bits & bits == bits
        return np.bincount(self._group[mask], self._value[mask], self._group_count).astype(float)

import numpy as np
import pyarrow as pa
import pytest

from treecensus.analysis.change.cell_statistics import (
    CellStatistic,
    ChangeAggregator,
    ChangeScope,
    build_statistic_rows,
)
from treecensus.products.dead_trees.specs import CHANGE_SPEC


@pytest.fixture
def aggregator():
    """2 ha observed in all three years, 1 ha in the first two only, 0.5 ha in the last only."""
    areas_m2 = {0b111: 20_000, 0b011: 10_000, 0b100: 5_000}
    counts = {(0b111, 0): 4, (0b111, 1): 6, (0b111, 2): 10, (0b011, 0): 2, (0b011, 1): 9}
    counts[0b100, 2] = 100
    rows = [
        build_statistic_rows(([0], 0, 0), year_bits, CellStatistic.LAND_M2, 0, m2)
        for year_bits, m2 in areas_m2.items()
    ]
    for (year_bits, year), count in counts.items():
        rows.append(build_statistic_rows(([0], 0, 0), year_bits, CellStatistic.COUNT, year, count))
        rows.append(
            build_statistic_rows(([0], 0, 0), year_bits, CellStatistic.COVER_M2, year, 50 * count)
        )
    scope = ChangeScope(CHANGE_SPEC, 3, has_counts=True, has_shifts=False, has_tracks=False)
    return ChangeAggregator(scope, pa.concat_tables(rows), np.zeros(len(rows), int), 2)


def test_year_summary_uses_land_observed_in_every_year(aggregator):
    assert {name: values[0] for name, values in aggregator.summarize_year(2).items()} == {
        "observed_ha": 2.5,
        "not_observed_ha": 1,
        "compared_ha": 2,
        "dead_trees": 10,
        "dead_trees_per_ha": 5,
        "dead_canopy_ha": 0.05,
        "dead_canopy_pct": 2.5,
    }


def test_interval_summary_uses_land_observed_in_both_years(aggregator):
    names = ["compared_ha", "not_observed_before_ha", "not_observed_after_ha", "dead_trees_change"]
    actual = [
        [aggregator.summarize_interval(interval)[name][0] for name in names]
        for interval in range(3)
    ]
    assert actual == [[3, 0, 0, 15 - 6], [2, 0.5, 1, 10 - 6], [2, 0.5, 1, 10 - 4]]
    assert aggregator.summarize_interval(0)["dead_trees_per_ha_change"][0] == 3


def test_count_is_nan_without_jointly_observed_land(aggregator):
    assert np.isnan(aggregator.summarize_interval(0)["dead_trees_change"][1])

import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from treecensus.sources.planet.budget import allocate_budget, estimate_area_cost

TILES = st.sampled_from("abcdef")


@given(
    st.floats(0, 1e4),
    st.dictionaries(TILES, st.floats(0.01, 1e4), min_size=1),
    st.dictionaries(TILES, st.floats(0, 2e3)),
)
def test_allocation_never_exceeds_budget(budget_km2, expected_km2, charged_km2):
    allowances_km2 = allocate_budget(budget_km2, expected_km2, charged_km2)
    max_charges = charged_km2 | {
        tile: max(km2, charged_km2.get(tile, 0)) for tile, km2 in allowances_km2.items()
    }
    assert sum(max_charges.values()) <= max(budget_km2, sum(charged_km2.values())) + 1e-6
    if sum(charged_km2.values()) <= budget_km2:
        assert sum(max_charges.values()) >= budget_km2 - 0.01 * len(allowances_km2) - 1e-6
        partial_charges = {
            tile: (km2 + charged_km2.get(tile, 0)) / 2 for tile, km2 in max_charges.items()
        }
        assert allocate_budget(budget_km2, expected_km2, partial_charges) == pytest.approx(
            allowances_km2, abs=0.011
        )


def test_scattered_plots_each_cost_minimum_charge():
    plots = shapely.MultiPolygon([shapely.box(x, 0, x + 0.01, 0.01) for x in (0, 0.4, 0.8)])
    assert 300 <= estimate_area_cost(plots, 0.4, 100).area_km2 < 400
    assert estimate_area_cost(plots, 0.4, 0.01).area_km2 < 15

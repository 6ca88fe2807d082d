import numpy as np
import pytest

from testkit.intervals import SCENARIOS, simulate_coverage
from treecensus.analysis.validation.adjustment import EstimationDomain, adjust_area, adjust_total
from treecensus.analysis.validation.estimators import (
    StratifiedSample,
    allocate_units,
    compute_neyman_shares,
    compute_sample_size,
    estimate_total,
)
from treecensus.analysis.validation.strata import PLOTS, POINTS, CellTotals

# Olofsson et al. 2014, section 5: deforestation, forest gain, stable forest, stable non-forest.
ERROR_MATRIX = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
STRATUM_HA = np.array([200_000, 150_000, 3_200_000, 6_450_000]) * 0.09
MAP_CLASSES, TRUE_CLASSES = (
    np.repeat(axis.ravel(), ERROR_MATRIX.ravel()) for axis in np.indices(ERROR_MATRIX.shape)
)
OLOFSSON_SAMPLE = StratifiedSample(STRATUM_HA, MAP_CLASSES, is_finite=False)


def round_estimate_and_margin(interval, digits):
    return round(interval.estimate, digits), round(1.96 * interval.standard_error, digits)


@pytest.mark.parametrize(
    ("class_index", "expected_area", "users_accuracy", "producers_accuracy"),
    [
        (0, (21_158, 6_158), (0.88, 0.07), 0.75),
        (1, (11_686, 3_756), (0.73, 0.10), 0.85),
        (2, (285_770, 15_510), (0.93, 0.04), 0.93),
        (3, (581_386, 16_282), (0.96, 0.02), 0.96),
    ],
)
def test_adjusted_area_matches_olofsson_example(
    class_index, expected_area, users_accuracy, producers_accuracy
):
    domain = EstimationDomain(
        np.ones(640, bool), STRATUM_HA, STRATUM_HA * (np.arange(4) == class_index)
    )

    estimates = adjust_area(OLOFSSON_SAMPLE, domain, 1.0 * (class_index == TRUE_CLASSES), 0.1)

    assert round_estimate_and_margin(estimates["area"].interval, 0) == expected_area
    assert round_estimate_and_margin(estimates["users_accuracy"].interval, 2) == users_accuracy
    recall, standard_error, *_ = estimates["producers_accuracy"].interval
    assert round(recall, 2) == producers_accuracy
    shares, counts = ERROR_MATRIX[:, class_index] / ERROR_MATRIX.sum(1), ERROR_MATRIX.sum(1)
    terms = STRATUM_HA**2 * shares * (1 - shares) / (counts - 1)
    equation_7 = (1 - recall) ** 2 * terms[class_index] + recall**2 * (
        terms.sum() - terms[class_index]
    )
    assert standard_error == pytest.approx(equation_7**0.5 / (STRATUM_HA @ shares))
    if class_index == 0:
        assert round(1.96 * standard_error, 2) == 0.21


def test_overall_accuracy_and_sample_size_match_olofsson_example():
    agreement = (MAP_CLASSES == TRUE_CLASSES) / STRATUM_HA.sum()
    assert round_estimate_and_margin(
        estimate_total(OLOFSSON_SAMPLE, agreement, np.zeros((2, 4)), STRATUM_HA), 2
    ) == (0.95, 0.02)
    prior_accuracies, weights = np.array([0.7, 0.6, 0.9, 0.95]), STRATUM_HA / STRATUM_HA.sum()
    deviations = np.sqrt(prior_accuracies * (1 - prior_accuracies))
    assert (
        compute_sample_size(
            weights, deviations, compute_neyman_shares(weights, deviations), 0.01, False
        )
        == 641
    )


def test_adjusted_count_matches_manual_calculation():
    """Errors are 0, 0, 1, 3 in a stratum of 100 plots and -2, 2, 3 in one of 6; 50 are mapped."""
    sample = StratifiedSample(np.array([100.0, 6]), np.repeat([0, 1], [4, 3]), is_finite=True)
    domain = EstimationDomain(np.ones(7, bool), sample.sizes, np.array([0, 50]))

    interval = adjust_total(sample, domain, np.array([0.0, 0, 1, 3, -2, 2, 3]), 1, 0.1).interval

    assert interval.estimate == 50 + 100 * 1 + 6 * 1
    assert interval.standard_error**2 == pytest.approx(100**2 * 0.96 * 2 / 4 + 6**2 * 0.5 * 7 / 3)


def test_error_free_stratum_uses_rule_of_three():
    sample = StratifiedSample(np.array([10.0, 1000]), np.repeat([0, 1], [50, 100]), is_finite=False)
    domain = EstimationDomain(np.ones(150, bool), sample.sizes, np.array([10.0, 0]))
    area = adjust_area(sample, domain, 1.0 - sample.strata, 0.1)["area"]
    assert area.interval == pytest.approx((10, 0, 10 - 10 * 3 / 50, 10 + 1000 * 3 / 100))


def test_required_sample_size_reaches_target_precision():
    def estimate_area(copies):
        sample = OLOFSSON_SAMPLE._replace(strata=np.tile(MAP_CLASSES, copies))
        domain = EstimationDomain(
            np.ones(640 * copies, bool), STRATUM_HA, STRATUM_HA * [1, 0, 0, 0]
        )
        return adjust_area(sample, domain, np.tile(1.0 * (TRUE_CLASSES == 0), copies), 0.1)["area"]

    estimate, _, low, high = estimate_area(round(estimate_area(1).required_units / 640)).interval
    assert (high - low) / 2 / estimate == pytest.approx(0.1, rel=0.1)


def test_allocation_redistributes_units_above_stratum_limit():
    shares, limits = np.array([0.5, 0.3, 0.199, 0.001, 0]), np.array([18, 99, 99, 99, 0])
    assert allocate_units(100, shares, limits).tolist() == [18, 48, 32, 2, 0]


def test_strata_depend_on_cell_and_neighbour_counts():
    trees = np.array([[0.0, 0, 2, 3, 10, 30, 100]])
    cells = CellTotals(np.full(trees.shape, 900.0), 10 * trees, trees)
    assert PLOTS.assign_strata(cells).strata.ravel().tolist() == list(range(7))
    strata, sizes, *_ = POINTS.assign_strata(cells)
    by_stratum = dict(zip(POINTS.strata, np.bincount(strata.ravel(), sizes.ravel()), strict=True))
    assert by_stratum == {"far": 900, "beside": 900, "buffer": 4 * 900 - 450, "mapped": 1450}


@pytest.mark.parametrize("scenario", list(SCENARIOS)[:3])
@pytest.mark.parametrize(
    ("scheme", "unit_count"), [(POINTS, 500), (PLOTS, 150)], ids=["area", "count"]
)
def test_interval_coverage_is_93_to_97_percent(scenario, scheme, unit_count):
    coverage_pct = simulate_coverage(SCENARIOS[scenario], scheme, unit_count, repeats=2000)[
        "covered"
    ]
    assert len(coverage_pct) == 4
    assert coverage_pct.between(93, 97).all(), coverage_pct

"""Map area, count and accuracy estimates, adjusted by the errors in a labelled sample.

Each total is the mapped total plus the estimated total error. If the strata are the map classes,
this is the estimator of Olofsson et al. 2014. It also applies to any zone under any stratification,
and the zone estimates sum to the overall estimate.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treecensus.analysis.validation.estimators import (
    UNDEFINED_INTERVAL,
    Z_95,
    ConfidenceInterval,
    StratifiedSample,
    estimate_total,
)
from treecensus.typing import FloatArray


class EstimationDomain(NamedTuple):
    """A zone's mask over the labelled units, and its size and mapped total per stratum."""

    unit_mask: NDArray[np.bool_]
    stratum_sizes: FloatArray
    mapped_totals: FloatArray


class AdjustedEstimate(NamedTuple):
    """An adjusted estimate, with the total sample size required for the target precision."""

    mapped_total: float
    interval: ConfidenceInterval
    required_units: float = math.nan


def adjust_total(
    sample: StratifiedSample,
    domain: EstimationDomain,
    errors: FloatArray,
    min_error: float,
    precision: float,
    upper_bound: float = math.inf,
) -> AdjustedEstimate:
    """Adjust the mapped total of `domain` by the sampled `errors`.

    `errors` is label minus mapped value per unit; `min_error` is the smallest nonzero error.
    """
    is_mapped, values = domain.mapped_totals > 0, errors * domain.unit_mask
    # A plot can err in both directions, a point in only one.
    error_bounds = min_error * np.array([-1 * is_mapped, sample.is_finite | ~is_mapped])
    mapped_total = float(domain.mapped_totals.sum())
    interval = estimate_total(sample, values, error_bounds, domain.stratum_sizes).add_offset(
        mapped_total, 0, upper_bound
    )
    return AdjustedEstimate(
        mapped_total, interval, _estimate_required_units(sample, values, interval, precision)
    )


def adjust_area(
    sample: StratifiedSample, domain: EstimationDomain, is_class: FloatArray, precision: float
) -> dict[str, AdjustedEstimate]:
    """Estimate class area and accuracies from points; each stratum is a single map class.

    The accuracies are Eqs. 1 to 3, and their standard errors equal those of Eqs. 5 to 7.
    """
    is_mapped, total_area = domain.mapped_totals > 0, float(domain.stratum_sizes.sum())
    errors = (is_class - is_mapped[sample.strata]) * domain.unit_mask
    area = adjust_total(sample, domain, errors, 1, precision, total_area)
    commission, omission = (errors < 0).astype(float), (errors > 0).astype(float)
    correct_area = area.mapped_total - sample.compute_total(commission)

    def estimate_error_rate(
        commission_weight: float, omission_weight: float, denominator: float, ratio: float
    ) -> ConfidenceInterval:
        """Return the interval around `ratio`, the weighted errors over `denominator`."""
        values = (commission_weight * commission + omission_weight * omission) / denominator
        max_values = np.where(is_mapped, commission_weight, omission_weight) / denominator
        interval = estimate_total(
            sample, values, np.array([0 * max_values, max_values]), domain.stratum_sizes
        )
        return interval.add_offset(ratio - interval.estimate)

    def estimate_accuracy(omission_weight: float, denominator: float) -> ConfidenceInterval:
        ratio = sample.compute_total(commission + omission_weight * omission) / denominator
        error_rate = estimate_error_rate(1, omission_weight, denominator, ratio)
        return ConfidenceInterval(
            -error_rate[0], error_rate[1], -error_rate.high, -error_rate.low
        ).add_offset(1, 0, 1)

    accuracies = {
        "users_accuracy": estimate_accuracy(0, area.mapped_total)
        if area.mapped_total
        else UNDEFINED_INTERVAL,
        "producers_accuracy": UNDEFINED_INTERVAL,
        "overall_accuracy": estimate_accuracy(1, total_area) if total_area else UNDEFINED_INTERVAL,
    }
    if correct_area > 0:
        # The limits derive from those of the omission odds, which are nearly linear in the errors.
        odds = sample.compute_total(omission) / correct_area
        _, standard_error, low, high = interval = estimate_error_rate(odds, 1, correct_area, odds)
        accuracies["producers_accuracy"] = ConfidenceInterval(
            1 / (1 + interval.estimate),
            standard_error / (1 + odds) ** 2,
            1 / (1 + high),
            1 / (1 + low),
        )
    return {"area": area} | {
        name: AdjustedEstimate(math.nan, interval) for name, interval in accuracies.items()
    }


def _estimate_required_units(
    sample: StratifiedSample, values: FloatArray, interval: ConfidenceInterval, precision: float
) -> float:
    """Estimate the sample size that reaches `precision` with the same allocation.

    The standard error scales with 1/sqrt(n); the rest of the margin, which accounts for skewness
    and unobserved errors, scales with 1/n.
    """
    target_margin, margin = precision * interval.estimate, (interval.high - interval.low) / 2
    if not target_margin > 0:
        return math.nan
    variances = Z_95**2 * sample.sizes * sample.compute_variances(values)
    sampling_term, excess_term = (
        sample.weights @ variances,
        max(margin**2 - (Z_95 * interval.standard_error) ** 2, 0),
    )
    max_variance = target_margin**2 + sample.is_finite * variances.sum()
    discriminant = sampling_term**2 + 4 * excess_term * max_variance
    size_factor = (sampling_term + math.sqrt(discriminant)) / (2 * max_variance)
    unit_count = math.ceil(size_factor * len(values)) or len(values)
    return min(unit_count, float(sample.sizes.sum())) if sample.is_finite else unit_count

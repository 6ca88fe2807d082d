"""Stratified random sampling: totals, 95 % confidence intervals and sample sizes."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from treecensus.typing import FloatArray, IntArray

Z_95 = 1.96
# With 0 events in n units, the 95 % upper bound of the event rate is 3 / n.
_RULE_OF_THREE = 3
# Fraction of the sample allocated equally, so that small strata also get accuracy estimates.
_EQUAL_ALLOCATION_SHARE = 0.25


class ConfidenceInterval(NamedTuple):
    estimate: float
    standard_error: float
    low: float
    high: float

    def add_offset(
        self, offset: float, floor: float = 0, ceiling: float = math.inf
    ) -> ConfidenceInterval:
        value, low, high = np.clip(offset + np.array([self[0], *self[2:]]), floor, ceiling).tolist()
        return ConfidenceInterval(value, self.standard_error, low, high)


UNDEFINED_INTERVAL = ConfidenceInterval(*[math.nan] * 4)


class StratifiedSample(NamedTuple):
    """The size of each stratum and the stratum of each labelled unit.

    `is_finite` is True for plots (a finite population) and False for points (a continuous area).
    """

    sizes: FloatArray
    strata: IntArray
    is_finite: bool

    @property
    def counts(self) -> IntArray:
        return np.bincount(self.strata, minlength=len(self.sizes))

    @property
    def missing_counts(self) -> IntArray:
        """Additional labels that each stratum needs for a variance estimate."""
        min_counts = np.minimum(self.sizes, 2) if self.is_finite else 2 * (self.sizes > 0)
        missing_counts: IntArray = (min_counts - self.counts).clip(min=0).astype(int)
        return missing_counts

    @property
    def weights(self) -> FloatArray:
        """Sampling weight of a unit in each stratum."""
        return np.asarray(self.sizes / self.counts.clip(min=1))

    @property
    def sampling_fractions(self) -> FloatArray:
        return np.asarray(self.is_finite * self.counts / self.sizes.clip(min=1))

    def compute_means(self, values: FloatArray) -> FloatArray:
        sums = np.bincount(self.strata, values, len(self.sizes))
        return np.asarray(sums / self.counts.clip(min=1))

    def compute_variances(self, values: FloatArray) -> FloatArray:
        squares = self.compute_means((values - self.compute_means(values)[self.strata]) ** 2)
        return np.asarray(squares * self.counts / (self.counts - 1).clip(min=1))

    def compute_total(self, values: FloatArray) -> float:
        return float(self.sizes @ self.compute_means(values))


def estimate_total(
    sample: StratifiedSample, values: FloatArray, value_bounds: FloatArray, domain_sizes: FloatArray
) -> ConfidenceInterval:
    """Estimate the total of `values` and its standard error (Olofsson et al. 2014, Eqs. 9, 10).

    Their ±1.96 SE interval undercovers when errors are rare. So, as in Wilson's interval, each
    limit uses the variance of a total at that limit, which changes at the ratio of the third moment
    to the second. The interval also allows for errors not observed in a stratum: `value_bounds` has
    the lower and upper value that a unit of each stratum could take, and `domain_sizes` how much of
    the stratum could take them.
    """
    if sample.missing_counts.any():
        return UNDEFINED_INTERVAL
    counts, weights, fpc = sample.counts, sample.weights, 1 - sample.sampling_fractions
    stratum_variances = weights**2 * counts * fpc * sample.compute_variances(values)
    variance = float(stratum_variances.sum())
    total = sample.compute_total(values)
    skew_shift = t_margin = 0.0
    sum_of_squares = sample.compute_total(values**2)
    if variance > 1e-18 * sum_of_squares * sample.sizes.sum():
        third_moments = sample.compute_means(
            (values - sample.compute_means(values)[sample.strata]) ** 3
        )
        slope = float((weights**3 * counts * fpc * (2 * fpc - 1)) @ third_moments) / variance
        dof = variance**2 / (stratum_variances**2 / (counts - 1).clip(min=1)).sum()  # Satterthwaite
        skew_shift, t_margin = Z_95**2 * slope / 2, stdtrit(dof, 0.975) * math.sqrt(variance)
    unobserved_sizes = np.minimum(_RULE_OF_THREE * weights * fpc, domain_sizes)
    margins = []
    for sign, bound in zip((-1, 1), value_bounds, strict=True):
        observed_max = np.full(len(counts), -np.inf)
        np.maximum.at(observed_max, sample.strata, sign * values)
        excess = np.where(counts > 0, sign * bound - observed_max, 0).clip(min=0)
        # The third moment of counts is too noisy to justify narrowing the interval.
        skewed_margin = max(
            math.hypot(t_margin, skew_shift) + sign * skew_shift, sample.is_finite * t_margin
        )
        margins.append(math.hypot(skewed_margin, (unobserved_sizes * excess).max()))
    return ConfidenceInterval(total, math.sqrt(variance), total - margins[0], total + margins[1])


def compute_neyman_shares(sizes: FloatArray, deviations: FloatArray) -> FloatArray:
    """Return the allocation that minimises the variance of the total."""
    shares: FloatArray = sizes * deviations / (sizes @ deviations)
    return shares


def compute_default_shares(sizes: FloatArray, deviations: FloatArray) -> FloatArray:
    equal_shares = (sizes > 0) / (sizes > 0).sum()
    neyman_shares = (1 - _EQUAL_ALLOCATION_SHARE) * compute_neyman_shares(sizes, deviations)
    shares: FloatArray = _EQUAL_ALLOCATION_SHARE * equal_shares + neyman_shares
    return shares


def compute_sample_size(
    sizes: FloatArray,
    deviations: FloatArray,
    shares: FloatArray,
    standard_error: float,
    is_finite: bool,
) -> int:
    """Return the sample size for `standard_error`; Olofsson's Eq. 13 under Neyman allocation."""
    is_sampled = shares > 0
    weighted_variance = ((sizes * deviations)[is_sampled] ** 2 / shares[is_sampled]).sum()
    size = math.ceil(weighted_variance / (standard_error**2 + is_finite * sizes @ deviations**2))
    return min(size, int(sizes.sum())) if is_finite else size


def allocate_units(unit_count: int, shares: FloatArray, limits: FloatArray) -> IntArray:
    """Allocate two units per stratum and the rest by `shares`, capped at `limits`."""
    counts: IntArray = np.minimum(2 * (shares > 0), limits).astype(int)
    for _ in range(unit_count - counts.sum()):
        quotients = np.where(counts < limits, shares / (counts + 0.5), 0)  # Sainte-Laguë
        if quotients.any():
            counts[quotients.argmax()] += 1
    return counts

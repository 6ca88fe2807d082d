"""How often the 95 % intervals of `estimate` hold the truth, on synthetic maps with known errors.

The strata, the allocation and the estimators are the product's own.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage

from treecensus.analysis.validation.adjustment import EstimationDomain, adjust_total
from treecensus.analysis.validation.estimators import (
    Z_95,
    StratifiedSample,
    allocate_units,
    compute_default_shares,
)
from treecensus.analysis.validation.strata import CellTotals

SIDE_CELLS, ZONE_COUNT = 600, 3


class Scenario(NamedTuple):
    """Spatially clustered trees, and a map whose recall varies across space."""

    trees_per_ha: float
    crown_m2: float
    recall: float
    false_positive_rate: float
    # Fraction of a detected crown's area that its outline omits, and also the fraction it adds.
    outline_error: float


SCENARIOS = {
    "woodland, 60 trees a hectare": Scenario(
        60, crown_m2=50, recall=0.92, false_positive_rate=0.06, outline_error=0.08
    ),
    "dryland, 8 a hectare": Scenario(
        8, crown_m2=50, recall=0.75, false_positive_rate=0.1, outline_error=0.15
    ),
    "dead trees, 3 a hectare": Scenario(
        3, crown_m2=25, recall=0.75, false_positive_rate=0.15, outline_error=0.2
    ),
    "dead trees, 0.2 a hectare": Scenario(
        0.2, crown_m2=25, recall=0.75, false_positive_rate=0.15, outline_error=0.2
    ),
}


def simulate_counts(scenario, cell_m, rng):
    """Return detected, missed and spurious tree counts per cell; zones are ever denser strips."""

    def draw_random_field():
        noise = ndimage.gaussian_filter(rng.normal(size=(SIDE_CELLS, SIDE_CELLS)), 300 / cell_m)
        return noise / noise.std()

    density = np.exp(1.2 * draw_random_field()) * rng.gamma(2, size=(SIDE_CELLS, SIDE_CELLS))
    density *= np.repeat([0.5, 1, 1.5], SIDE_CELLS // ZONE_COUNT)
    density *= scenario.trees_per_ha * cell_m**2 / 1e4 / density.mean()
    trees = rng.poisson(density).clip(max=0.8 * cell_m**2 // scenario.crown_m2).astype(int)
    odds = scenario.recall / (1 - scenario.recall) * np.exp(0.7 * draw_random_field())
    detected = rng.binomial(trees, odds / (1 + odds))
    spurious = rng.poisson(scenario.false_positive_rate * (0.7 * trees + 0.3 * trees.mean()))
    return detected, trees - detected, spurious


def build_population(scenario, scheme, rng):
    """Return the zoned stratum, size, mapped value and error of each part of each cell."""
    cell_m = 100 if scheme.is_finite else 30
    detected, missed, spurious = simulate_counts(scenario, cell_m, rng)
    trees = 1.0 * (detected + spurious)
    members = scheme.assign_strata(
        CellTotals(np.full(trees.shape, cell_m**2), trees * scenario.crown_m2, trees)
    )
    strata = members.strata + np.repeat(np.arange(ZONE_COUNT), SIDE_CELLS // ZONE_COUNT) * len(
        scheme.strata
    )
    if scheme.is_finite:
        return map(np.ravel, (strata, members.sizes, members.trees, 1.0 * (missed - spurious)))
    errors = np.stack(
        [missed + scenario.outline_error * detected, -spurious - scenario.outline_error * detected]
    )
    return map(np.ravel, (strata, members.sizes, members.mapped_m2, scenario.crown_m2 * errors))


def simulate_coverage(scenario, scheme, sample_size, repeats, post_hoc_zones=False):
    """Return interval coverage and half-width in percent, for the total and for each zone.

    `sample_size` is per zone, or in total if `post_hoc_zones` assigns zones after sampling.
    """
    rng, stratum_count = np.random.default_rng(0), len(scheme.strata)
    strata, *columns = build_population(scenario, scheme, rng)
    sizes, mapped, errors = (
        np.bincount(strata, c, ZONE_COUNT * stratum_count).reshape(ZONE_COUNT, -1) for c in columns
    )
    group_count = 1 if post_hoc_zones else ZONE_COUNT
    plans = [part.reshape(-1, group_count, stratum_count).sum(0) for part in (sizes, mapped)]
    counts = np.concatenate(
        [
            allocate_units(
                sample_size, compute_default_shares(s, scheme.estimate_deviations(s, m)), s
            )
            for s, m in zip(*plans, strict=True)
        ]
    )
    draw = StratifiedSample(
        plans[0].ravel(), np.repeat(np.arange(len(counts)), counts), scheme.is_finite
    )
    cells = [np.flatnonzero(strata % len(counts) == stratum) for stratum in range(len(counts))]

    def draw_sample():
        """Draw a new sample, and return the zone and the error of each unit."""
        if scheme.is_finite:
            indexes = [rng.choice(c, n, replace=False) for c, n in zip(cells, counts, strict=True)]
            return strata[indexes := np.concatenate(indexes)] // stratum_count, columns[2][indexes]
        zones, kinds = np.divmod(draw.strata, stratum_count)
        if post_hoc_zones:
            zones = (rng.random(sample_size) > (sizes.cumsum(0) / sizes.sum(0))[:, kinds]).sum(0)
        rates = (errors / sizes.clip(min=1))[zones, kinds]
        return zones, np.sign(rates) * (rng.random(len(rates)) < np.abs(rates))

    masks = [np.ones(ZONE_COUNT, bool), *np.eye(ZONE_COUNT, dtype=bool)]
    truths = np.array([(mapped + errors)[mask].sum() for mask in masks])
    parts = [
        [(a * mask[:, None]).reshape(-1, len(counts)).sum(0) for a in (sizes, mapped)]
        for mask in masks
    ]
    intervals = []
    for zones, values in (draw_sample() for _ in range(repeats)):
        domains = (
            EstimationDomain(mask[zones], *part) for mask, part in zip(masks, parts, strict=True)
        )
        intervals.append([adjust_total(draw, zone, values, 1, 0).interval for zone in domains])
    estimate, error, low, high = np.moveaxis(intervals, -1, 0)
    statistics = {
        "covered": (low <= truths) & (truths <= high),
        "plain": abs(estimate - truths) <= Z_95 * error,
        "half_width": (high - low) / 2 / truths,
    }
    return pd.DataFrame({name: 100 * samples.mean(0) for name, samples in statistics.items()})

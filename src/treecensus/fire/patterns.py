"""Observed and simulated spatial patterns before and after a fire: the paper's Figure 3e to g."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from treecensus.errors import InputError
from treecensus.fire.config import PatternConfig
from treecensus.fire.point_statistics import (
    NeighbourPairs,
    PatternCurves,
    compute_stoyan_half_width_m,
)
from treecensus.fire.stemmap import M2_PER_HA, PlotWindow, StemMap
from treecensus.runtime import count_usable_cores, prefetch_map
from treecensus.typing import BoolArray, FloatArray, IntArray

PRE_FIRE, POST_FIRE, RANDOM, NO_CHANGE = "pre-fire", "post-fire", "random", "no change"
_DISTANCE_COUNT = 100


@dataclass(frozen=True)
class PatternResult:
    """Tables keyed by `pattern`: an observed pattern, a null model or a mortality model.

    The columns `low` and `high` are the range of the simulations.
    """

    summary: pd.DataFrame
    curves: pd.DataFrame
    clumps: pd.DataFrame
    window: PlotWindow
    half_width_m: float
    notes: list[str]


class _PatternStatistics(NamedTuple):
    curves: PatternCurves
    clumps: list[IntArray]


def analyse_patterns(
    stem_map: StemMap,
    dead: BoolArray | None,
    probabilities: dict[str, FloatArray],
    options: PatternConfig,
    notes: list[str],
) -> PatternResult:
    """Compute the observed patterns and the simulation envelopes.

    `probabilities` maps each model to its per-tree probability of death. If `dead` is None, there
    is no post-fire pattern.
    """
    tree_count, window = len(stem_map.x), stem_map.window
    observed_masks = {PRE_FIRE: np.ones(tree_count, bool)}
    if dead is not None:
        observed_masks[POST_FIRE] = ~dead
    latest_pattern = list(observed_masks)[-1]
    survivor_count = int(observed_masks[latest_pattern].sum())
    if survivor_count < 2:
        raise InputError(
            "Spatial pattern analysis requires at least two surviving mapped trees, got "
            f"{survivor_count}."
        )
    if options.max_r_m > min(window.sides_m) / 2:
        raise InputError(
            f"The plot is {min(window.sides_m):.3g} m across; --max-r-m can be at most half that, "
            f"got {options.max_r_m:g}."
        )
    r_m = (np.arange(1, _DISTANCE_COUNT + 1) * options.max_r_m / _DISTANCE_COUNT).round(10)
    # Use one kernel for all patterns, so that their differences are not smoothing artefacts.
    half_width_m = options.half_width_m or compute_stoyan_half_width_m(survivor_count, window)

    width_m, height_m = window.sides_m
    notes.append(
        f"The plot is {width_m:,.1f} by {height_m:,.1f} m. g(r) has the {options.correction} "
        f"correction and a kernel of half-width {half_width_m:.3f} m."
    )

    def find_pairs(x: FloatArray, y: FloatArray) -> tuple[NeighbourPairs, NeighbourPairs]:
        return NeighbourPairs(x, y, r_m[-1] + half_width_m), NeighbourPairs(x, y, options.clump_m)

    def measure_pattern(
        neighbours: tuple[NeighbourPairs, NeighbourPairs], keep_mask: BoolArray
    ) -> _PatternStatistics:
        curves = neighbours[0].compute_curves(
            keep_mask, window, r_m, half_width_m, options.correction
        )
        return _PatternStatistics(curves, neighbours[1].compute_clump_sizes(keep_mask))

    def simulate_random(index: int) -> _PatternStatistics:
        rng = np.random.default_rng([options.seed, index])
        x, y = rng.uniform(window[:2], window[2:], (survivor_count, 2)).T
        return measure_pattern(find_pairs(x, y), np.ones((survivor_count, 1), bool))

    def simulate_thinning(name: str) -> _PatternStatistics:
        rng = np.random.default_rng([options.seed, zlib.crc32(name.encode()), 0])
        keep_mask = np.zeros((tree_count, options.simulations), bool)
        for simulation in range(options.simulations):
            if name == NO_CHANGE:
                keep_mask[rng.choice(tree_count, survivor_count, replace=False), simulation] = True
            else:
                keep_mask[:, simulation] = rng.random(tree_count) >= probabilities[name]
        return measure_pattern(stand_pairs, keep_mask)

    stand_pairs = find_pairs(stem_map.x, stem_map.y)
    results = {
        name: measure_pattern(stand_pairs, keep_mask[:, None])
        for name, keep_mask in observed_masks.items()
    }
    random_results = list(
        prefetch_map(simulate_random, range(options.simulations), count_usable_cores())
    )
    results[RANDOM] = _PatternStatistics(
        PatternCurves(*np.concatenate([result.curves for result in random_results], axis=1)),
        [result.clumps[0] for result in random_results],
    )
    names = [NO_CHANGE] * (dead is not None) + list(probabilities)
    results |= zip(names, prefetch_map(simulate_thinning, names, count_usable_cores()), strict=True)
    rows = []
    for name, statistics in results.items():
        rows.append({"pattern": name} | _summarize_clumps(statistics.clumps))
        if name == RANDOM or (name not in observed_masks and dead is not None):
            rows[-1] |= _run_envelope_test(results[latest_pattern].curves.g[0], statistics.curves.g)
    curves = [
        _build_curve_table(name, result.curves, results[PRE_FIRE].curves, r_m)
        for name, result in results.items()
    ]
    clumps = [_build_clump_table(name, result.clumps, window) for name, result in results.items()]
    tables = (pd.concat(parts, ignore_index=True) for parts in (curves, clumps))
    return PatternResult(pd.DataFrame(rows), *tables, window, half_width_m, notes)  # type: ignore[call-arg]


def _compute_envelope(values: FloatArray) -> dict[str, FloatArray]:
    """Return the mean, minimum and maximum over the simulations that contain no NaN."""
    valid_rows = values[~np.isnan(values).any(axis=1)]
    valid_rows = valid_rows if len(valid_rows) else values
    return {
        "value": valid_rows.mean(axis=0),
        "low": valid_rows.min(axis=0),
        "high": valid_rows.max(axis=0),
    }


def _build_curve_table(
    name: str, curves: PatternCurves, pre_fire: PatternCurves, r_m: FloatArray
) -> pd.DataFrame:
    statistics = {"K": curves.k, "g": curves.g}
    if name not in (PRE_FIRE, RANDOM):
        statistics |= {"K_change": curves.k - pre_fire.k, "g_change": curves.g - pre_fire.g}
    return pd.concat(
        pd.DataFrame(
            {"pattern": name, "statistic": statistic, "r_m": r_m, **_compute_envelope(values)}
        )
        for statistic, values in statistics.items()
    )


def _build_clump_table(name: str, clumps: list[IntArray], window: PlotWindow) -> pd.DataFrame:
    sizes = np.unique(np.concatenate(clumps))
    counts = [np.bincount(sizes.searchsorted(sample), minlength=len(sizes)) for sample in clumps]
    envelope = _compute_envelope(np.array(counts, float))
    table = pd.DataFrame({"pattern": name, "clump_size": sizes, **envelope})
    return table.assign(per_ha=envelope["value"] / window.area_m2 * M2_PER_HA)


def _summarize_clumps(clumps: list[IntArray]) -> dict[str, float]:
    statistics = [
        (sizes.sum(), len(sizes), (sizes == 1).sum(), sizes.max(initial=0)) for sizes in clumps
    ]
    names = ("trees", "clumps", "singles", "largest_clump")
    means = dict(zip(names, np.array(statistics).mean(axis=0).tolist(), strict=True))
    return means | {"mean_clump": means["trees"] / means["clumps"] if means["clumps"] else np.nan}


def _run_envelope_test(observed: FloatArray, simulated: FloatArray) -> dict[str, float]:
    """Compare the observed g(r) with the simulated curves, pointwise and globally.

    The p-value ranks the maximum deviation in standard deviations, which avoids multiple testing
    over the 100 distances (Baddeley et al. 2014).
    """
    simulated = simulated[~np.isnan(simulated).any(axis=1)]
    if not len(simulated):
        return {}
    curves = np.vstack([observed, simulated])
    deviations = np.abs(curves - curves.mean(axis=0)) / curves.std(axis=0).clip(min=1e-9)
    max_deviation = deviations.max(axis=1)
    low, high = simulated.min(axis=0) - 1e-9, simulated.max(axis=0) + 1e-9
    in_envelope = (low <= observed) & (observed <= high)
    return {
        "inside_envelope_pct": 100 * in_envelope.mean(),
        "p_value": (max_deviation >= max_deviation[0]).mean(),
    }

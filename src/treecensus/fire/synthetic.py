"""A synthetic burned stand resembling an old mixed-conifer forest after a surface fire."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from treecensus.errors import InputError
from treecensus.typing import FloatArray

PAPER_STEMS = 34_174
MAX_STEMS = 5_000_000
_PAPER_PLOT_M = np.array([800.0, 320.0])


class _SpeciesTraits(NamedTuple):
    stem_fraction: float
    median_dbh_cm: float
    log_dbh_sd: float
    stems_per_cluster: int
    cluster_sd_m: float
    unscorched_logit: float
    resprout_probability: float = 0


_SPECIES = {
    "ABCO": _SpeciesTraits(0.703, 8, 1.05, 25, 7, -1.9),
    "PILA": _SpeciesTraits(0.135, 10, 1.35, 10, 8, -1.7),
    "CONU4": _SpeciesTraits(0.079, 6, 0.8, 30, 3, -2.2, 0.2),
    "CADE27": _SpeciesTraits(0.048, 10, 1.15, 10, 7, -3.0),
    "QUKE": _SpeciesTraits(0.035, 10, 0.75, 12, 4, -2.4, 0.7),
}


def generate_burned_stand(stem_count: int, seed: int) -> pd.DataFrame:
    """Generate `stem_count` trees on a plot of proportional area.

    Simulated beetle patches add delayed deaths that no model's predictors explain.
    """
    if not 100 <= stem_count <= MAX_STEMS or seed < 0:
        raise InputError(
            f"The example requires 100 to {MAX_STEMS:,} stems and a seed of 0 or more, got "
            f"stems={stem_count}, seed={seed}."
        )
    rng = np.random.default_rng(seed)
    sides_m = (_PAPER_PLOT_M * (stem_count / PAPER_STEMS) ** 0.5).round()
    trait_table = np.array(list(_SPECIES.values()))
    species_index = rng.choice(len(_SPECIES), stem_count, p=trait_table[:, 0])
    _, median_cm, log_sd, _, _, base_logit, p_resprout = trait_table[species_index].T
    dbh_cm = 1 + rng.lognormal(np.log(median_cm - 1), log_sd)
    dbh_cm = (210 * np.tanh(dbh_cm / 210)).round(1)
    coordinates = rng.uniform(0, sides_m, (stem_count, 2))
    for index, traits in enumerate(_SPECIES.values()):
        small_rows = np.flatnonzero((species_index == index) & (dbh_cm < 30))
        parents = rng.uniform(0, sides_m, (len(small_rows) // traits.stems_per_cluster + 1, 2))
        offsets = rng.normal(0, traits.cluster_sd_m, (len(small_rows), 2))
        coordinates[small_rows] = (rng.choice(parents, len(small_rows)) + offsets) % sides_m
    height_m = 1.37 + 62 * (1 - np.exp(-0.013 * dbh_cm))
    crown_m = height_m * rng.uniform(0.45, 0.85, stem_count)
    intensity = 0.7 * _generate_random_field(coordinates, 45, rng)
    intensity += 0.6 * _generate_random_field(coordinates, 9, rng)
    scorch_m = 13 * np.exp(intensity + rng.normal(0, 0.25, stem_count))
    cls_fraction = np.clip((scorch_m - height_m + crown_m) / crown_m, 0, 1)
    cvs = np.round(20 * cls_fraction * (2 - cls_fraction)) / 20
    logit = base_logit + 1.6 * cvs + 5.5 * cvs**8 + 0.35 * np.log(dbh_cm / 30) ** 2 * (dbh_cm < 30)
    logit += 0.012 * np.maximum(dbh_cm - 60, 0) + 0.8 * _generate_random_field(coordinates, 60, rng)
    dead = rng.random(stem_count) < expit(logit)
    immediate = dead & (rng.random(stem_count) < np.where(cvs == 1, 0.95, 0.03))
    return pd.DataFrame(
        {
            "tag": np.arange(1, stem_count + 1),
            "species": np.array(list(_SPECIES))[species_index],
            "x": coordinates[:, 0].round(2),
            "y": coordinates[:, 1].round(2),
            "dbh_cm": dbh_cm,
            "cvs_pct": (100 * cvs).round().astype(int),
            "dead_yr1": immediate.astype(int),
            "dead_yr3": dead.astype(int),
            "resprout": (dead & (rng.random(stem_count) < p_resprout)).astype(int),
        }
    )


def _generate_random_field(
    coordinates: FloatArray, size_m: float, rng: np.random.Generator
) -> FloatArray:
    """Return a smooth random field with mean 0 and variance 1, as a sum of cosines."""
    wave_count = 32
    field = np.zeros(len(coordinates))
    for wave in rng.normal(0, 1 / size_m, (wave_count, 2)):
        field += np.cos(coordinates @ wave + rng.uniform(0, 2 * np.pi))
    standardized_field: FloatArray = (field - field.mean()) / field.std()
    return standardized_field

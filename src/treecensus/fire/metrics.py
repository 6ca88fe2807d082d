"""Scores of predicted mortality for trees and for stands: Tables 1 and 2 of the paper."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from treecensus.fire.config import MODEL_FORMS, CrossValidationConfig
from treecensus.fire.dataset import MortalityStudy
from treecensus.fire.logistic import BinomialGroups, ModelFitError, compute_deviance, fit_logistic
from treecensus.fire.model_forms import select_rarefied_rows
from treecensus.fire.species import find_species
from treecensus.typing import BoolArray, FloatArray, IntArray

ALL_GROUP = "all"
TOP_DBH_CLASS = "top 5%"
_CLASS_EDGES_CM = (0, 10, 20, 40, 60, 100, np.inf)
DBH_CLASSES = ("<10", "10 to 20", "20 to 40", "40 to 60", "60 to 100", "100+")
MORTALITY_KINDS = ("immediate", "delayed", "top_kill")
# FOFEM can predict exactly 0 or 1; one such miss would make the log-likelihood infinite.
_PROBABILITY_EPSILON = 1e-6


class ScoreTables(NamedTuple):
    scores: pd.DataFrame
    errors: pd.DataFrame
    calibration: pd.DataFrame
    kinds: pd.DataFrame


def compute_auc(p: FloatArray, dead: BoolArray) -> float:
    """Return the probability that a dead tree outranks a living one in `p`; ties count half."""
    if dead.all() or not dead.any():
        return np.nan
    ranks = np.unique(p, return_inverse=True)[1]
    dead_counts, alive_counts = np.bincount(ranks, dead), np.bincount(ranks, ~dead)
    pair_count = dead_counts.sum() * alive_counts.sum()
    return float(dead_counts @ (alive_counts.cumsum() - alive_counts / 2) / pair_count)


def compute_percent_error(p: FloatArray, dead: BoolArray) -> float:
    """Return (N_model - N_obs) / N_bin in percent; N_model is the mean of the paper's draws."""
    return _compute_mean_pct(p - dead)


def describe_stand(study: MortalityStudy) -> pd.DataFrame:
    """Build the paper's Table 1: tree counts, deaths, scorch and DBH by species."""
    rows, groups = [], study.species_rows | {ALL_GROUP: np.arange(len(study.stems))}
    for name, species_rows in groups.items():
        stems, species = study.stems.iloc[species_rows], find_species(name)
        sample = select_rarefied_rows(study.trees.cvs_pct[species_rows], study.derive_seed(name))
        rows.append(
            {
                "species": name,
                "name": species.scientific_name if species else "",
                "trees": len(stems),
                **{kind: int(stems[kind].sum()) for kind in MORTALITY_KINDS if kind in stems},
                "dead": int(stems["dead"].sum()),
                "mortality_pct": 100 * stems["dead"].mean(),
                "rarefied_trees": len(sample),
                "mean_cvs_pct": stems["cvs_pct"].mean(),
                "mean_dbh_cm": stems["dbh_cm"].mean(),
                "dbh_95th_cm": stems["dbh_cm"].quantile(0.95),
                "max_dbh_cm": stems["dbh_cm"].max(),
            }
        )
    rows[-1]["rarefied_trees"] = sum(row["rarefied_trees"] for row in rows[:-1])
    return pd.DataFrame(rows)


def score_models(
    study: MortalityStudy, predictions: pd.DataFrame, options: CrossValidationConfig
) -> ScoreTables:
    """Score each model by species, and as `all` on the trees that every model predicts."""
    dead, dbh_classes = study.trees.dead, _build_dbh_class_masks(study)
    kinds = {kind: study.stems[kind].to_numpy() for kind in MORTALITY_KINDS if kind in study.stems}
    kinds = {"survived": ~study.stems["stem_dead"].to_numpy(), **kinds} if kinds else {}
    scores, errors, calibration, kind_rows = [], [], [], []
    for model in predictions:
        held_out_p = predictions[model].to_numpy()
        fitted_p, parameter_counts = _predict_in_sample(study, model, held_out_p)
        for name, rows in _iter_species_rows(study, predictions, model):
            p, is_dead, key = held_out_p[rows], dead[rows], {"species": name, "model": model}
            species_names = study.stems["species"].iloc[rows].unique()
            parameter_count = sum(parameter_counts.get(species, 0) for species in species_names)
            aic = _compute_prediction_deviance(fitted_p[rows], is_dead) + 2 * parameter_count
            bins = _compute_calibration_bins(p, is_dead)
            bin_errors = np.abs(bins["predicted"] - bins["observed"])
            row = key | _compute_tree_scores(p, is_dead, options.threshold)
            scores.append(
                row | {"calibration_error": bin_errors @ bins["trees"] / len(p), "aic": aic}
            )
            calibration.append(bins.assign(**key)[[*key, *bins]])
            for label, mask in dbh_classes.items():
                if (row_mask := mask[rows]).any():
                    stand_error = _compute_stand_error(p[row_mask], is_dead[row_mask])
                    errors.append(key | {"dbh_class": label} | stand_error)
            for kind, mask in kinds.items():
                if (row_mask := mask[rows]).any():
                    summary = _summarize_predictions(p[row_mask], options.threshold)
                    kind_rows.append(key | {"kind": kind} | summary)
    table = pd.DataFrame(scores)
    # AIC values are comparable only on the same trees.
    has_all_trees = table["trees"] == table.groupby("species")["trees"].transform("max")
    aics = table["aic"].where(has_all_trees)
    table["delta_aic"] = aics - aics.groupby(table["species"]).transform("min")
    species_order = {name: index for index, name in enumerate([*study.species_rows, ALL_GROUP])}
    kind_columns = ["species", "model", "kind", "trees", "mean_p", "predicted_dead_pct"]
    kind_table = pd.DataFrame(kind_rows, columns=kind_columns)
    return ScoreTables._make(
        part.sort_values(
            "species", key=lambda names: names.map(species_order), kind="stable", ignore_index=True
        )
        for part in (table, pd.DataFrame(errors), pd.concat(calibration), kind_table)
    )


def _iter_species_rows(
    study: MortalityStudy, predictions: pd.DataFrame, model: str
) -> Iterator[tuple[str, IntArray]]:
    has_prediction = predictions[model].notna().to_numpy()
    groups = {name: rows[has_prediction[rows]] for name, rows in study.species_rows.items()}
    groups[ALL_GROUP] = np.flatnonzero(predictions.notna().all(axis="columns"))
    return ((name, rows) for name, rows in groups.items() if len(rows))


def _build_dbh_class_masks(study: MortalityStudy) -> dict[str, BoolArray]:
    dbh_cm, is_top = study.trees.dbh_cm, np.zeros(len(study.stems), bool)
    for rows in study.species_rows.values():
        is_top[rows] = dbh_cm[rows] >= np.quantile(dbh_cm[rows], 0.95)
    class_ranges = zip(DBH_CLASSES, pairwise(_CLASS_EDGES_CM), strict=True)
    classes = {label: (low <= dbh_cm) & (dbh_cm < high) for label, (low, high) in class_ranges}
    return {ALL_GROUP: np.ones(len(dbh_cm), bool), **classes, TOP_DBH_CLASS: is_top}


def _predict_in_sample(
    study: MortalityStudy, model_name: str, held_out_p: FloatArray
) -> tuple[FloatArray, dict[str, float]]:
    """Return the probabilities of the fit on all folds, and its parameter count by species."""
    p, parameter_counts = held_out_p.copy(), {}
    for form in (form for form in MODEL_FORMS if form == model_name):
        for species, models in study.models.species.items():
            if model := models.get(form):
                rows = study.species_rows[species]
                p[rows] = model.predict_probability(*study.trees.take_rows(rows)[:2])
                parameter_counts[species] = model.parameters
    return p, parameter_counts


def _compute_logits(p: FloatArray) -> FloatArray:
    logits: FloatArray = logit(p.clip(_PROBABILITY_EPSILON, 1 - _PROBABILITY_EPSILON))
    return logits


def _compute_prediction_deviance(p: FloatArray, dead: BoolArray) -> float:
    return compute_deviance(_compute_logits(p), dead.astype(float), (~dead).astype(float))


def _compute_mean_pct(values: FloatArray | BoolArray) -> float:
    return float(100 * values.mean()) if len(values) else np.nan


def _compute_tree_scores(p: FloatArray, dead: BoolArray, threshold: float) -> dict[str, float]:
    is_correct, intercept, slope = (p >= threshold) == dead, np.nan, np.nan
    logits, _, dead_counts, alive_counts = BinomialGroups.from_trees(
        _compute_logits(p).round(3), np.zeros(len(p)), dead
    )
    with suppress(ModelFitError):
        design = np.column_stack([np.ones(len(logits)), logits])
        fit = fit_logistic(design, dead_counts, alive_counts)
        intercept, slope = fit.coefficients
    return {
        "trees": len(p),
        "sensitivity_pct": _compute_mean_pct(is_correct[dead]),
        "specificity_pct": _compute_mean_pct(is_correct[~dead]),
        "accuracy_pct": _compute_mean_pct(is_correct),
        "auc": compute_auc(p, dead),
        "log_loss": _compute_prediction_deviance(p, dead) / (2 * len(p)),
        "brier": float(np.mean((p - dead) ** 2)),
        "calibration_intercept": intercept,
        "calibration_slope": slope,
    }


def _compute_calibration_bins(p: FloatArray, dead: BoolArray) -> pd.DataFrame:
    bins, bin_index, tree_counts = np.unique(np.minimum(p * 10, 9).astype(int), False, True, True)
    means = {"predicted": np.bincount(bin_index, p), "observed": np.bincount(bin_index, dead)}
    return pd.DataFrame(
        {"p_from": bins / 10, "trees": tree_counts}
        | {name: sums / tree_counts for name, sums in means.items()}
    )


def _compute_stand_error(p: FloatArray, dead: BoolArray) -> dict[str, float]:
    return {
        "trees": len(p),
        "dead": int(dead.sum()),
        "predicted_dead": float(p.sum()),
        "error_pct": compute_percent_error(p, dead),
    }


def _summarize_predictions(p: FloatArray, threshold: float) -> dict[str, float]:
    return {
        "trees": len(p),
        "mean_p": p.mean(),
        "predicted_dead_pct": _compute_mean_pct(p >= threshold),
    }

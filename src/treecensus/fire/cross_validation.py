"""Cross-validation: out-of-fold mortality probabilities per tree."""

from collections import defaultdict

import numpy as np
import pandas as pd

from treecensus.errors import InputError
from treecensus.fire.config import FOFEM_VARIANTS, CrossValidationConfig
from treecensus.fire.dataset import MortalityStudy, limit_blas_threads
from treecensus.fire.fofem import predict_fofem
from treecensus.fire.logistic import ModelFitError
from treecensus.fire.model_forms import SpeciesFitter
from treecensus.fire.models import Models
from treecensus.fire.stemmap import read_plot_names
from treecensus.typing import IntArray

SAVED_MODEL = "saved"


def predict_held_out(
    study: MortalityStudy, options: CrossValidationConfig, saved_models: Models | None
) -> pd.DataFrame:
    """Return one column per model with each tree's out-of-fold probability, or NaN."""
    stems, columns = study.stems, dict[str, np.ndarray]()
    name: str
    for name in (name for name in FOFEM_VARIANTS if name in options.models):
        fofem_results = predict_fofem(study.table, study.all_stems, direct=name == "fofem-direct")
        valid_p = fofem_results["p_mortality"].where(study.table.valid_mask)
        columns[name] = valid_p.to_numpy()[stems.index]
    if not study.table.valid_mask[stems.index].all():
        study.table.check_rows()
    if saved_models:
        saved_results = saved_models.predict_stems(stems, options.form)
        columns[SAVED_MODEL] = saved_results["p_mortality"].to_numpy()
    for name, p in columns.items():
        missing_counts = stems["species"][np.isnan(p)].value_counts().sort_index()
        if len(missing_counts):
            description = ", ".join(
                f"{species} ({tree_count:,})" for species, tree_count in missing_counts.items()
            )
            study.notes.add_warning(
                f"{name} has no equation, or lacks a measurement, for: {description}."
            )
    with limit_blas_threads():
        columns |= _predict_folds(study, options)
    predictions = pd.DataFrame(columns, stems.index).dropna(axis="columns", how="all")
    if predictions.columns.empty:
        raise InputError(" ".join(["No model applies to these trees.", *study.notes[-3:]]))
    return predictions


def assign_folds(study: MortalityStudy, options: CrossValidationConfig) -> IntArray:
    folds = np.empty(len(study.stems), int)
    if options.folds_by == "tree":
        for name, rows in study.species_rows.items():
            order = np.random.default_rng(study.derive_seed(name, 0, 1)).permutation(len(rows))
            folds[rows] = order % options.folds
        return folds
    table, group_by = study.table, options.folds_by
    table.require_column(table.has_columns(group_by), f"the {group_by}", group_by)
    labels = table.read_names(group_by)
    if (is_blank := (labels == "") & np.isin(np.arange(len(table)), study.stems.index)).any():
        description = table.describe_rows(is_blank, table.get_column(group_by), "is empty")
        raise InputError(f"--folds-by {group_by}: {description}.")
    labels = read_plot_names(table) if group_by == "plot" else labels
    _, group_index, group_sizes = np.unique(
        labels[study.stems.index], return_inverse=True, return_counts=True
    )
    if len(group_sizes) < 2:
        raise InputError(
            f"--folds-by {group_by} requires at least two {group_by}s, but the table has one."
        )
    # Greedy balancing: assign each group, largest first, to the currently smallest fold.
    fold_sizes, group_folds = np.zeros(options.folds), np.empty(len(group_sizes), int)
    for index in np.argsort(-group_sizes, kind="stable"):
        group_folds[index] = fold_sizes.argmin()
        fold_sizes[group_folds[index]] += group_sizes[index]
    return group_folds[group_index]


def _predict_folds(study: MortalityStudy, options: CrossValidationConfig) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {f: np.full(len(study.stems), np.nan) for f in study.forms}
    folds = assign_folds(study, options)
    for name, species_models in study.models.species.items():
        rows, forms = study.species_rows[name], list(species_models)
        if np.ptp(folds[rows]) == 0:
            study.notes.add_warning(
                f"{name}: no local model can be scored, as all its trees share a fold."
            )
            continue
        for fold in np.unique(folds[rows]):
            test_rows, train_rows = rows[folds[rows] == fold], rows[folds[rows] != fold]
            fitter = SpeciesFitter(
                study.trees.take_rows(train_rows), options, study.derive_seed(name, 1 + fold)
            )
            test_trees, failures = study.trees.take_rows(test_rows), defaultdict(list)
            for form in list(forms):
                try:
                    columns[form][test_rows] = fitter.fit(form).predict_probability(*test_trees[:2])
                except ModelFitError as error:
                    # Scoring only the folds that could be fitted would bias the score upwards.
                    columns[form][rows] = np.nan
                    forms.remove(form)
                    failures[str(error)].append(form)
            for message, failed_forms in failures.items():
                study.notes.add_warning(
                    f"{name}: {', '.join(failed_forms)} cannot be scored, because without fold "
                    f"{fold + 1} {message}."
                )
    return columns

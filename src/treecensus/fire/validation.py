"""Model validation against observed outcomes at tree, stand and quadrat scale."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from treecensus.errors import InputError
from treecensus.fire import quadrats
from treecensus.fire.config import CrossValidationConfig
from treecensus.fire.cross_validation import predict_held_out
from treecensus.fire.dataset import MortalityStudy, limit_blas_threads
from treecensus.fire.metrics import (
    ALL_GROUP,
    DBH_CLASSES,
    TOP_DBH_CLASS,
    describe_stand,
    score_models,
)
from treecensus.fire.models import Models
from treecensus.fire.prediction import append_result_columns
from treecensus.fire.stemmap import StemMap, build_stem_map, has_coordinates, read_coordinates
from treecensus.fire.table import StemTable

_ACCURACY_COLUMNS = ["sensitivity_pct", "specificity_pct", "accuracy_pct"]


@dataclass(frozen=True)
class CrossValidationResult:
    """Result tables; `predictions` is the input plus held-out probabilities as p_MODEL."""

    table_1: pd.DataFrame
    table_2: pd.DataFrame
    scores: pd.DataFrame
    errors: pd.DataFrame
    calibration: pd.DataFrame
    kinds: pd.DataFrame
    scales: pd.DataFrame
    predictions: pd.DataFrame
    models: Models
    notes: list[str]


def load_study(trees: pd.DataFrame, options: CrossValidationConfig) -> MortalityStudy:
    table = StemTable(trees, options)
    if has_coordinates(table):
        read_coordinates(table)  # records row errors for invalid coordinates
    return MortalityStudy(table, options)


def build_study_map(study: MortalityStudy, options: CrossValidationConfig) -> StemMap | None:
    """Return the stem map, or None after adding a note that explains why there is none."""
    if not has_coordinates(study.table):
        study.notes.append("The table has no coordinates, so there is no spatial analysis.")
        return None
    try:
        return build_stem_map(
            study.table, study.stems.index.to_numpy(), options.window, study.notes
        )
    except InputError as error:
        if options.window:
            raise
        study.notes.add_warning(f"There is no spatial analysis. {error}")
        return None


def validate_table(
    trees: pd.DataFrame, saved_models: Models | None, options: CrossValidationConfig
) -> CrossValidationResult:
    study = load_study(trees, options)
    stem_map = build_study_map(study, options)
    return validate_study(study, predict_held_out(study, options, saved_models), stem_map, options)


def validate_study(
    study: MortalityStudy,
    predictions: pd.DataFrame,
    stem_map: StemMap | None,
    options: CrossValidationConfig,
) -> CrossValidationResult:
    with limit_blas_threads():
        scores = score_models(study, predictions, options)
    key = ["species", "model"]
    errors = scores.errors.pivot(index=key, columns="dbh_class", values="error_pct")
    errors = errors.reindex(columns=[ALL_GROUP, *DBH_CLASSES, TOP_DBH_CLASS])
    errors = errors.add_prefix("error_pct ")
    scales = pd.DataFrame(columns=quadrats.SCALE_COLUMNS)
    if stem_map:
        mapped_trees = predictions.iloc[stem_map.rows], study.trees.dead[stem_map.rows]
        scales = quadrats.compute_error_by_scale(stem_map, *mapped_trees, options)
    results = predictions.add_prefix("p_").reindex(np.arange(len(study.table)))
    return CrossValidationResult(
        table_1=describe_stand(study),
        table_2=scores.scores[[*key, "trees", *_ACCURACY_COLUMNS, "delta_aic", "auc"]].join(
            errors, on=key
        ),
        **scores._asdict(),
        scales=scales,
        predictions=append_result_columns(
            study.table.frame, results.assign(flags=study.table.format_row_errors())
        ),
        models=study.models,
        notes=study.notes,
    )

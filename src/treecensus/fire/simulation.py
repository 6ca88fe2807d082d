"""Spatial pattern analysis of a tree table, with every model that its columns support."""

import numpy as np
import pandas as pd

from treecensus.fire.config import FOFEM_VARIANTS, PatternConfig
from treecensus.fire.cross_validation import SAVED_MODEL, predict_held_out
from treecensus.fire.dataset import MortalityStudy
from treecensus.fire.models import Models
from treecensus.fire.outcomes import read_outcomes, select_outcome
from treecensus.fire.patterns import PatternResult, analyse_patterns
from treecensus.fire.prediction import predict_mortality
from treecensus.fire.stemmap import StemMap, build_stem_map, read_coordinates
from treecensus.fire.stems import has_model_inputs
from treecensus.fire.table import AnalysisNotes, StemTable


def analyse_table_patterns(
    trees: pd.DataFrame, saved_models: Models | None, options: PatternConfig
) -> PatternResult:
    table = StemTable(trees, options)
    read_coordinates(table)
    has_models = bool(options.models or saved_models) and has_model_inputs(table)
    if has_models and table.has_columns("status"):
        study = MortalityStudy(table, options)
        stem_map = build_stem_map(table, study.stems.index.to_numpy(), options.window, study.notes)
        held_out_p = predict_held_out(study, options, saved_models)
        return analyse_study_patterns(study, held_out_p, stem_map, options)
    notes, dead, at_risk = AnalysisNotes(), None, np.ones(len(table), bool)
    predictions: dict[str, pd.DataFrame] = {}
    if table.has_columns("status"):
        dead, at_risk = select_outcome(table, read_outcomes(table), options.outcome)
    else:
        notes.add_warning("The table has no status, so there is no observed post-fire pattern.")
    if has_models:
        predictions = {
            name: predict_mortality(table, name, None)
            for name in FOFEM_VARIANTS
            if name in options.models
        }
        if saved_models:
            predictions[SAVED_MODEL] = predict_mortality(table, saved_models, options.form)
    elif options.models or saved_models:
        notes.add_warning("The table lacks species, diameter or scorch, so no model is simulated.")
    rows = np.flatnonzero(table.check_rows() & at_risk)
    stem_map = build_stem_map(table, rows, options.window, notes)
    rows = rows[stem_map.rows]
    probabilities = {
        name: result["p_mortality"].to_numpy()[rows] for name, result in predictions.items()
    }
    dead = None if dead is None else dead[rows]
    return analyse_patterns(stem_map, dead, probabilities, options, notes)


def analyse_study_patterns(
    study: MortalityStudy, predictions: pd.DataFrame, stem_map: StemMap, options: PatternConfig
) -> PatternResult:
    """Simulate each model on the same stand; unpredicted trees keep their observed status."""
    dead, probabilities = study.trees.dead[stem_map.rows], {}
    for name in predictions:
        p = predictions[name].to_numpy()[stem_map.rows]
        is_missing = np.isnan(p)
        if is_missing.mean() > 0.2:
            study.notes.add_warning(
                f"{name} is not simulated: it has no prediction for {is_missing.mean():.0%} of "
                "trees."
            )
            continue
        if is_missing.any():
            study.notes.add_warning(
                f"In simulations of {name}, {is_missing.sum():,} trees without a prediction keep "
                "their observed status."
            )
        probabilities[name] = np.where(is_missing, dead, p)
    return analyse_patterns(stem_map, dead, probabilities, options, study.notes)

"""The paper's full analysis of one table, rendered as a self-contained HTML page."""

import base64
import warnings
from dataclasses import dataclass

import jinja2
import pandas as pd

from treecensus.errors import InputError
from treecensus.fire import figures
from treecensus.fire.config import PatternConfig
from treecensus.fire.cross_validation import predict_held_out
from treecensus.fire.metrics import ALL_GROUP
from treecensus.fire.models import Models
from treecensus.fire.patterns import PatternResult
from treecensus.fire.simulation import analyse_study_patterns
from treecensus.fire.validation import (
    CrossValidationResult,
    build_study_map,
    load_study,
    validate_study,
)

_HEADER_WORDS = {"pct": "%", "dbh": "DBH", "cvs": "CVS", "aic": "AIC", "auc": "AUC", "delta": "Δ"}


@dataclass(frozen=True)
class FireReport:
    """The analysis results and their HTML page; `figures` holds its images as PNG bytes."""

    validation: CrossValidationResult
    patterns: PatternResult | None
    figures: dict[str, bytes]
    html: str


def build_fire_report(
    trees: pd.DataFrame, saved_models: Models | None, title: str, options: PatternConfig
) -> FireReport:
    study = load_study(trees, options)
    stem_map, patterns = build_study_map(study, options), None
    predictions = predict_held_out(study, options, saved_models)
    if stem_map:
        try:
            patterns = analyse_study_patterns(study, predictions, stem_map, options)
        except InputError as error:
            study.notes.add_warning(f"Spatial pattern analysis is skipped. {error}")
    validation = validate_study(study, predictions, stem_map, options)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # missing font glyphs
        images = {
            "figure_2": figures.render_figure_2(study),
            "calibration": figures.render_calibration_figure(validation),
        }
        if patterns or len(validation.scales):
            images["figure_3"] = figures.render_figure_3(validation, patterns)
    html = _render_page(title, validation, patterns, images, options)
    return FireReport(validation, patterns, images, html)


def _render_page(
    title: str,
    validation: CrossValidationResult,
    patterns: PatternResult | None,
    images: dict[str, bytes],
    options: PatternConfig,
) -> str:
    scores, kinds = validation.scores, validation.kinds
    calibration_columns = ["model", "trees", *scores.loc[:, "log_loss":"calibration_error"]]
    tables = {
        "trees": validation.table_1,
        "accuracy": validation.table_2,
        "patterns": patterns.summary if patterns else None,
        "kinds": kinds[kinds["species"] == ALL_GROUP] if len(kinds) else None,
        "calibration": scores.loc[scores["species"] == ALL_GROUP, calibration_columns],
        "models": validation.models.summary(),
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("treecensus.fire", ""), autoescape=True, trim_blocks=True
    )
    return templates.get_template("report.html").render(
        title=title,
        config=options,
        settings=options.model_dump(exclude_none=True, include=set(PatternConfig.model_fields)),
        totals=validation.table_1.iloc[-1],
        tables={name: _render_table(table) for name, table in tables.items() if table is not None},
        images={name: base64.b64encode(content).decode() for name, content in images.items()},
        max_panels=figures.MAX_PANELS,
        notes=validation.notes,
    )


def _render_table(table: pd.DataFrame) -> str:
    display_table = table.copy()
    for name in table.select_dtypes(float):
        is_precise = name.startswith(("auc", "log", "brier", "calibration", "p_", "mean_p"))
        template = "{:z,.3f}" if is_precise else "{:z,.1f}"
        display_table[name] = table[name].map(template.format, na_action="ignore")
    display_table.columns = [
        " ".join(_HEADER_WORDS.get(word, word) for word in name.replace("_", " ").split())
        for name in table
    ]
    return f"<div>{display_table.to_html(index=False, na_rep='', escape=True)}</div>"

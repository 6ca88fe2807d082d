"""Report figures for the area estimates and validations of a run's map."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from treecensus.analysis.report import charts
from treecensus.analysis.report.charts import GREEN, TEXT_COLOUR
from treecensus.analysis.report.context import ReportSource
from treecensus.analysis.report.formatting import format_heading, format_number
from treecensus.analysis.report.sections import (
    AccuracyFigureSpec,
    FigureContent,
    ReportFigure,
    TableView,
)
from treecensus.analysis.validation.results import ValidationResult
from treecensus.geo.zonal.row_labels import ALL

_QUANTITIES = {"count": "Trees", "area_ha": "Area (ha)", "crown_area_ha": "Crown area (ha)"}
# Saved but not displayed, so that the table fits the page width.
_HIDDEN_COLUMNS = ["me_per_ha", "rte", "mapped_unbuffered", "r2_identity"]
_ESTIMATE = "estimate"


def _plot_estimates(result: ValidationResult) -> Figure | None:
    table = result.table
    if not (quantities := [name for name in _QUANTITIES if (table["quantity"] == name).any()]):
        return None
    zones = table["zone"].unique()[: charts.MAX_BARS]
    figure, panels = charts.create_bar_panels(len(zones) + 1.5, len(quantities))
    for axes, quantity in zip(panels, quantities, strict=True):
        estimates = table[table["quantity"] == quantity].set_index("zone").reindex(zones)
        rows = np.arange(len(zones))
        axes.hlines(rows, estimates["low"], estimates["high"], GREEN, linewidth=2.2)
        axes.plot(estimates["estimate"].to_numpy(), rows, "o", color=GREEN)
        mapped = estimates["mapped"].to_numpy()
        axes.plot(mapped, rows, "|", color=TEXT_COLOUR, markersize=11, markeredgewidth=1.6)
        axes.set(title=_QUANTITIES[quantity], xlim=(0, None))
        axes.grid(axis="x")
        charts.set_row_labels(axes, list(zones))
    handles = [
        Line2D([], [], color=GREEN, marker="o", label="Estimate, with its 95 % interval"),
        Line2D(
            [], [], color=TEXT_COLOUR, marker="|", markersize=11, linestyle="", label="As mapped"
        ),
    ]
    charts.add_legend(panels[0], {}, handles)
    return figure


ESTIMATE_FIGURE = AccuracyFigureSpec(
    _ESTIMATE, "Estimates with 95 % intervals", "", _plot_estimates
)


def build_accuracy_figures(
    source: ReportSource, validation_kinds: Sequence[AccuracyFigureSpec]
) -> Iterator[ReportFigure]:
    """Yield a figure per validation, and one for the latest estimate, which has the most labels."""
    for spec in validation_kinds:
        results = [validation for validation in source.validations if validation.kind == spec.name]
        for result in results[-1:] if spec.name == _ESTIMATE else results:
            yield ReportFigure(
                spec.title, spec.reference, partial(_render_validation, spec, result)
            )
        if not results:
            command = (
                "sample, and then estimate" if spec.name == _ESTIMATE else f"validate {spec.name}"
            )
            yield ReportFigure(
                spec.title, spec.reference, lambda _: None, setting=f"treecensus {command}"
            )


def _render_validation(
    spec: AccuracyFigureSpec, result: ValidationResult, source: ReportSource
) -> FigureContent:
    source.tables[result.id] = table = result.table
    source.tables[f"{result.id}-details"] = result.details.drop(columns="geometry", errors="ignore")
    sentences = []
    if result.kind == _ESTIMATE:
        totals = table[(table["zone"] == ALL) & table["quantity"].isin(_QUANTITIES)]
        sentences = [
            f"Corrected by {row.labelled:,} labels, the total is {format_number(row.estimate)} "
            f"{'trees' if row.quantity == 'count' else 'ha'} (95 % interval: "
            f"{format_number(row.low)} to {format_number(row.high)}), where the map has "
            f"{format_number(row.mapped)}."
            for row in totals.dropna(subset="estimate").itertuples()
        ]
        table = table.assign(quantity=table["quantity"].map(format_heading))
    caption = f"{result.title.rstrip('.')}. Made on {result.created[:10]}."
    caption += " A bias is the reference less the map." if "direction" in table else ""
    table_view = TableView(result.id, table.drop(columns=_HIDDEN_COLUMNS, errors="ignore"))
    return FigureContent(spec.plot_result(result), caption, [table_view], " ".join(sentences))

"""The accuracy figures of a tree-cover report."""

from matplotlib.figure import Figure

from treecensus.analysis.report import charts
from treecensus.analysis.report.accuracy import ESTIMATE_FIGURE
from treecensus.analysis.report.charts import BROWN, GREEN
from treecensus.analysis.report.sections import AccuracyFigureSpec
from treecensus.analysis.validation.results import ValidationResult
from treecensus.geo.zonal.row_labels import ALL

_DEFAULT_HEIGHT_M = 5


def _plot_height_validation(result: ValidationResult) -> Figure:
    table, details = result.table, result.details
    height_m = table["height_m"][(table["height_m"] - _DEFAULT_HEIGHT_M).abs().idxmin()]
    plots = details[details["height_m"] == height_m]
    figure, (scatter_axes, error_axes) = charts.create_panels(3.7, 2)
    charts.plot_agreement(
        scatter_axes, plots["reference_cover_pct"], plots["mapped_cover_pct"], "% cover"
    )
    scatter_axes.set_title(f"Plots, with trees from {height_m:g} m")
    error_axes.axhline(0, color=charts.MUTED_COLOUR, linewidth=0.8)
    for column, name in (("rmse_points", "RMSE (points)"), ("total_bias_pct", "Total bias (%)")):
        error_axes.plot(table["height_m"], table[column], "o-", label=name)
    error_axes.set(
        title="By the height that makes a tree", xlabel="Height (m)", xticks=table["height_m"]
    )
    error_axes.legend()
    return figure


def _plot_detection_rates(result: ValidationResult) -> Figure:
    series = {"detected_pct": ("Detected (%)", GREEN), "crowns": ("Reference crowns", BROWN)}
    sizes = result.table["crown_m2"]
    table = result.table.assign(crown_m2=sizes.where(sizes == ALL, sizes + " m²"))
    return charts.plot_bars(table, "crown_m2", series)


ACCURACY_FIGURES = (
    ESTIMATE_FIGURE,
    AccuracyFigureSpec("heights", "Against canopy heights", "Fig. 4c-e", _plot_height_validation),
    AccuracyFigureSpec(
        "detection", "Detection by crown size", "Suppl. Fig. 7", _plot_detection_rates
    ),
)

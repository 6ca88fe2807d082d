"""The accuracy figures of a dead-trees report."""

from matplotlib.figure import Figure

from treecensus.analysis.report import charts
from treecensus.analysis.report.accuracy import ESTIMATE_FIGURE
from treecensus.analysis.report.charts import BROWN, GREEN
from treecensus.analysis.report.sections import AccuracyFigureSpec
from treecensus.analysis.validation.results import ValidationResult


def _plot_missed_trees(result: ValidationResult) -> Figure | None:
    series = {"missed_pct": ("Missed (%)", BROWN), "trees": ("Trees in the field", GREEN)}
    return charts.plot_bars(result.table, "group", series) if len(result.table) > 1 else None


def _plot_count_agreement(result: ValidationResult) -> Figure:
    figure, (axes,) = charts.create_panels(3.7)
    plots = result.details.dropna(subset=["reference", "mapped"])
    reference, mapped = (plots[name] / plots["area_ha"] for name in ("reference", "mapped"))
    charts.plot_agreement(axes, reference, mapped, "trees per hectare")
    return figure


ACCURACY_FIGURES = (
    ESTIMATE_FIGURE,
    AccuracyFigureSpec("trees", "Against trees in the field", "Suppl. Table 1", _plot_missed_trees),
    AccuracyFigureSpec("plots", "Against field plots", "Suppl. Fig. 3", _plot_count_agreement),
    AccuracyFigureSpec("stage", "Brown stage against surveys", "", lambda _: None),
    AccuracyFigureSpec("snags", "Against a map of snags", "", _plot_count_agreement),
)

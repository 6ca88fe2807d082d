"""Data structures that define a report."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from treecensus.analysis.report.closeups import ImageryOverlay
from treecensus.analysis.report.context import ReportSource
from treecensus.analysis.report.formatting import format_heading, format_number
from treecensus.analysis.validation.results import ValidationResult


class TableView(NamedTuple):
    """The displayed rows of the table that is saved as `name`."""

    name: str
    rows: pd.DataFrame


class FigureContent(NamedTuple):
    """A figure's content. `summary` is a sentence for the overview; photographs use JPEG."""

    figure: Figure | None
    caption: str
    table_views: Sequence[TableView] = ()
    summary: str = ""
    is_photograph: bool = False


class ReportFigure(NamedTuple):
    """A figure whose `render` is called if the run has the table or grid `required_layer`.

    `reference` names the paper's figure. `render` may return None; `setting` then names the option
    that would provide its data.
    """

    title: str
    reference: str
    render: Callable[[ReportSource], FigureContent | None]
    required_layer: str = ""
    setting: str = ""


class ReportSection(NamedTuple):
    title: str
    figures: Iterable[ReportFigure]


class Headline(NamedTuple):
    value: str
    label: str


class AccuracyFigureSpec(NamedTuple):
    """The figure for the validation results of the kind `name`."""

    name: str
    title: str
    reference: str
    plot_result: Callable[[ValidationResult], Figure | None]


def list_total_headlines(source: ReportSource) -> list[Headline]:
    """Return a headline for each numeric total but `observed_ha`, which every report shows."""
    return [
        Headline(format_number(value), format_heading(name))
        for name, value in source.totals.items()
        if isinstance(value, int | float) and name != "observed_ha"
    ]


class ReportLayout(NamedTuple):
    """The structure of a product's report."""

    title: str
    paper: str = ""
    build_headlines: Callable[[ReportSource], list[Headline]] = list_total_headlines
    sections: Sequence[ReportSection] = ()
    # The validation kinds that apply to the product.
    validation_kinds: Sequence[AccuracyFigureSpec] = ()
    overlay: ImageryOverlay | None = None

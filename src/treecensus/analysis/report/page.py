"""Rendering of a report's figures into one HTML page."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from treecensus.analysis.report import charts, formatting
from treecensus.analysis.report.accuracy import build_accuracy_figures
from treecensus.analysis.report.closeups import ImageryUnavailableError
from treecensus.analysis.report.context import ReportSource
from treecensus.analysis.report.coverage import COVERAGE_FIGURE
from treecensus.analysis.report.provenance import build_provenance, format_period
from treecensus.analysis.report.sections import (
    FigureContent,
    Headline,
    ReportFigure,
    ReportLayout,
    ReportSection,
    TableView,
)
from treecensus.geo.zonal.row_labels import OUTSIDE

log = logging.getLogger(__name__)
MAX_ROWS = 20
_ACCURACY, _COVERAGE = "Accuracy", "Area not observed"


class _RenderedFigure(NamedTuple):
    spec: ReportFigure
    image_url: str | None
    content: FigureContent


class ReportPage:
    def __init__(
        self, source: ReportSource, layout: ReportLayout, change_figures: Sequence[ReportFigure]
    ) -> None:
        self._source, self._layout = source, layout
        # Each omitted figure, with the setting that would add it.
        self.omitted_figures: list[tuple[ReportFigure, str]] = []
        sections = [
            *(layout.sections if source.totals["observed_ha"] else ()),
            ReportSection("Change", change_figures),
            ReportSection(_ACCURACY, build_accuracy_figures(source, layout.validation_kinds)),
            ReportSection(_COVERAGE, [COVERAGE_FIGURE]),
        ]
        with charts.use_report_style():
            rendered_sections = {
                title: [*filter(None, map(self._render_figure, figures))]
                for title, figures in sections
            }
        self._sections = {title: figures for title, figures in rendered_sections.items() if figures}

    def render_html(self, title: str | None, tables_directory: str) -> str:
        source, layout = self._source, self._layout
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("treecensus.analysis.report", ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        # Summaries that correct a total or exclude area from it come first.
        titles = sorted(self._sections, key=lambda title: title not in (_ACCURACY, _COVERAGE))
        figures = [figure for title in titles for figure in self._sections[title]]
        area_headline = Headline(
            f"{formatting.format_number(source.totals['observed_ha'])} ha", "observed"
        )
        return environment.get_template("page.html").render(
            title=title or layout.title,
            paper=layout.paper,
            plan=source.plan,
            period=format_period(source),
            missing_tiles=source.results.missing_tiles,
            partial_runs=source.partial_runs,
            number=formatting.format_number,
            headlines=[*layout.build_headlines(source), area_headline],
            summaries=[figure.content.summary for figure in figures if figure.content.summary],
            is_validated=_ACCURACY in self._sections,
            sections=self._sections,
            missing=self.omitted_figures,
            provenance=build_provenance(source),
            tables=source.tables,
            tables_directory=tables_directory,
            format_table=_format_table,
            format_list=formatting.format_list,
        )

    def _render_figure(self, spec: ReportFigure) -> _RenderedFigure | None:
        if spec.required_layer and not self._source.has_layer(spec.required_layer):
            if setting := self._source.reader.product.optional_layers.get(spec.required_layer):
                self.omitted_figures.append((spec, setting.replace("`", "")))
            return None
        try:
            content = spec.render(self._source)
        except ImageryUnavailableError as error:
            log.warning("Omitting “%s” from the report: %s", spec.title, error)
            self.omitted_figures.append((spec, "the imagery, which can no longer be read"))
            return None
        if content is None:
            if spec.setting:
                self.omitted_figures.append((spec, spec.setting))
            return None
        figure, is_photograph = content.figure, content.is_photograph
        image_url = charts.to_data_url(figure, is_photograph=is_photograph) if figure else None
        return _RenderedFigure(spec, image_url, content._replace(figure=None))


def _format_table(table_view: TableView) -> dict[str, Any]:
    table = table_view.rows
    if {"zone", "observed_ha"} <= set(table):
        is_observed = table["observed_ha"] > 0
        table = pd.concat([table[is_observed], table[~is_observed & (table["zone"] != OUTSIDE)]])
    rows = table.head(MAX_ROWS)
    is_number = [pd.api.types.is_numeric_dtype(dtype) for dtype in rows.dtypes]
    return {
        "head": list(zip(map(formatting.format_heading, rows), is_number, strict=True)),
        "rows": [
            list(zip(map(formatting.format_cell, rows, row, strict=True), is_number, strict=True))
            for row in rows.itertuples(index=False)
        ],
        "more": len(table) - len(rows),
    }

"""The report section that compares years."""

import io
from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from rasterio.io import DatasetReader

from treecensus.analysis.change.cell_statistics import CELL_M
from treecensus.analysis.change.outputs import ChangeDirection
from treecensus.analysis.change.results import ChangeResult, ComparedRun
from treecensus.analysis.change.spec import ChangeSpec
from treecensus.analysis.report import charts, closeups, maps
from treecensus.analysis.report.charts import BLUE, BROWN, GREEN, NODATA_COLOUR, RED
from treecensus.analysis.report.closeups import CloseupExtent, ImageryUnavailableError
from treecensus.analysis.report.context import ReportSource
from treecensus.analysis.report.formatting import (
    format_heading,
    format_label,
    format_number,
    format_percent,
)
from treecensus.analysis.report.overviews import (
    Overview,
    OverviewSource,
    RasterValues,
    find_best_cell,
    read_overview,
)
from treecensus.analysis.report.sections import FigureContent, ReportFigure, TableView
from treecensus.errors import InputError, TreecensusError, format_error
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.row_labels import ALL
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.reader import RasterAddress
from treecensus.io.store import Store
from treecensus.pipeline.run_reader import RunOpener, RunReader

_MAX_MAPS, _MAX_CLOSEUP_RUNS = 6, 4
_UNOBSERVED_STYLES = {
    ChangeDirection.NOT_OBSERVED_BEFORE: ("Not observed before", "#8d949c"),
    ChangeDirection.NOT_OBSERVED_AFTER: ("Not observed after", "#40464d"),
}
CHANGE_PLACEHOLDER = ReportFigure(
    "Change between years",
    "",
    lambda _: None,
    setting="--change, a directory from treecensus change",
)


class ChangeSection:
    """Builds report figures from the output directory of `treecensus change`."""

    def __init__(
        self, url: str, source: ReportSource, spec: ChangeSpec, open_run: RunOpener
    ) -> None:
        self._store, self._source, self._open_run = Store(url), source, open_run
        self._change = change = ChangeResult.read(self._store)
        name = source.plan.name
        if (current_run := next((run for run in change.runs if run.name == name), None)) is None:
            run_names = ", ".join(run.name for run in change.runs)
            raise InputError(
                f"The comparison {url} does not include the run {name}; it compares {run_names}."
            )
        if current_run.map_version != source.reader.map_version:
            raise InputError(
                f"The map of {name} has changed since {url} was written. Rerun `treecensus change`."
            )
        source.partial_runs += [run for run in change.list_partial_runs() if run.run_name != name]
        self._current_run, self._spec = current_run, spec
        self._get_overview = cache(self._read_overview)
        for table in ("series", "changes"):
            content = io.BytesIO(self._store.read_required(f"{table}.parquet"))
            source.tables[f"change-{table}"] = pd.read_parquet(content)
        years = [run.year for run in change.runs]
        is_dated = None not in years and len(set(years)) == len(years)
        self._run_labels = {
            run.name: str(run.year) if is_dated else run.name for run in change.runs
        }
        self._is_count = self._spec.primary_metric == self._spec.count_name
        self._layer = "count" if self._is_count else "cover-pct"
        self._unit = spec.legend_title
        self._renderer = maps.MapRenderer(
            change.crs, self._get_overview("direction").hull, source.zones
        )

    def build_figures(self) -> Iterator[ReportFigure]:
        reference = self._spec.paper_figure
        yield ReportFigure("Year by year", reference, self._render_series)
        yield ReportFigure("Each year's map", reference and f"{reference}c", self._render_maps)
        yield ReportFigure("Where it changed", "", self._render_difference)
        yield ReportFigure(
            "The greatest changes", reference and f"{reference}d-g", self._render_closeups
        )
        yield ReportFigure(
            "The fate of single crowns",
            "",
            self._render_track_statuses,
            setting="treecensus change --crowns",
        )

    def _render_series(self, source: ReportSource) -> FigureContent:
        spec, table = self._spec, source.get_total_rows("change-series")
        colours = {spec.count_name: BROWN, f"{spec.cover_name}_ha": GREEN}
        series = {
            name: (format_heading(name), colour)
            for name, colour in colours.items()
            if name in table
        }
        figure = charts.plot_bars(
            table.assign(run=table["run"].map(self._run_labels)), "run", series
        )
        last_change = self._change.changes[-1]
        metric = spec.count_name if self._is_count else f"{spec.cover_name}_ha"
        columns = ["zone", "from_run", "to_run", "compared_ha"]
        columns += [f"{metric}_{side}" for side in ("before", "after", "change")]
        before, after = (
            format_number(last_change[f"{metric}_{side}"]) for side in ("before", "after")
        )
        unit = "" if self._is_count else " ha"
        summary = (
            f"From {self._format_interval(last_change)}, on the "
            f"{format_number(last_change['compared_ha'])} ha observed in both, {spec.label} went "
            f"from {before} to {after}{unit}."
        )
        caption = (
            "As mapped, on the land that every year observed. Two images of unchanged land give "
            "somewhat different totals too."
        )
        if self._change.settings.mixed_models:
            caption += " These runs were accepted although their models or thresholds may differ."
        table_views = [
            TableView("change-series", table),
            TableView("change-changes", source.tables["change-changes"][columns]),
        ]
        return FigureContent(
            figure, caption, table_views, summary if last_change["compared_ha"] else ""
        )

    def _render_maps(self, _: ReportSource) -> FigureContent:
        overview, run_indices = self._get_overview(self._layer), self._select_run_indices(_MAX_MAPS)
        figure, all_axes = self._renderer.create_panels(
            len(run_indices), 2 if len(run_indices) in (2, 4) else 3
        )
        colormap = "YlOrRd" if self._spec.is_increase_adverse else "YlGn"
        style = colormap, None if self._is_count else (0, 100)
        self._renderer.draw_continuous(
            all_axes, overview._replace(values=overview.values[run_indices]), self._unit, *style
        )
        for axes, index in zip(all_axes, run_indices, strict=True):
            axes.set_title(format_label(self._run_labels[self._change.runs[index].name]))
        return FigureContent(figure, "On one scale, and on the land that every year observed.")

    def _render_difference(self, _: ReportSource) -> FigureContent:
        overview = self._get_overview(f"{self._layer}-change")
        last_change = self._change.changes[-1]
        figure, (axes,) = self._renderer.create_panels()
        limit = maps.compute_robust_max(overview.values[-1])
        colormap = "RdYlBu_r" if self._spec.is_increase_adverse else "RdYlBu"
        last_band, unit = overview._replace(values=overview.values[-1:]), f"{self._unit}: change"
        self._renderer.draw_continuous([axes], last_band, unit, colormap, (-limit, limit))
        classes = self._get_overview("direction")
        unobserved_codes = np.where(
            np.isin(classes.values[-1:], list(_UNOBSERVED_STYLES)), classes.values[-1:], np.nan
        )
        if not np.isnan(unobserved_codes).all():
            codes = {int(code): colour for code, (_, colour) in _UNOBSERVED_STYLES.items()}
            self._renderer.draw_categorical(
                axes, classes._replace(values=unobserved_codes), codes, allow_dilation=False
            )
            charts.add_legend(axes, dict(_UNOBSERVED_STYLES.values()))
        before, after = (
            format_number(last_change[f"not_observed_{side}_ha"]) for side in ("before", "after")
        )
        caption = (
            f"From {self._format_interval(last_change)}. Left out are {before} ha not observed "
            f"before, and {after} ha not observed after."
        )
        if last_change.get("shift_rms_m") is not None:
            caption += (
                f" The years were {format_number(last_change['shift_rms_m'])} m apart, and were "
                f"co-registered on {format_percent(last_change['registered_pct'])} of the land."
            )
        return FigureContent(figure, caption)

    def _render_closeups(self, _: ReportSource) -> FigureContent | None:
        overview = self._get_overview(f"{self._layer}-change")
        area_ha = self._get_overview("compared-ha")
        area_m2 = area_ha._replace(read_cells=lambda window: area_ha.read_cells(window)[-1:] * 1e4)
        extents = {}
        for title, sign in (("Greatest rise", 1), ("Greatest fall", -1)):

            def score_change(values: RasterValues, sign: int = sign) -> RasterValues:
                change = sign * values[-1]
                return np.where(change >= self._spec.min_change, change, np.nan)

            if cell := find_best_cell(overview, area_m2, score_change):
                extents[title] = CloseupExtent.from_centre(
                    cell[0], 120 if self._is_count else 240, self._change.crs
                )
        if not extents:
            return None
        runs = [self._change.runs[index] for index in self._select_run_indices(_MAX_CLOSEUP_RUNS)]
        figure, all_axes = closeups.create_square_panels(len(extents) * len(runs), len(runs))
        for column, run in enumerate(runs):
            reader = self._open_reader(run)
            for axes, (title, extent) in zip(
                all_axes[column :: len(runs)], extents.items(), strict=True
            ):
                closeups.plot_closeup(axes, reader, self._source.overlay, extent)
                axes.set_title(f"{title}: {format_label(self._run_labels[run.name])}", size=9, y=1)
        closeups.add_outline_legend(all_axes[0], self._source.overlay)
        return FigureContent(
            figure, "Each year's imagery as it is, before any registration.", is_photograph=True
        )

    def _render_track_statuses(self, source: ReportSource) -> FigureContent | None:
        if not self._change.settings.crowns:
            return None
        names = self._spec.status_names
        table = source.tables["change-changes"]
        last_change = self._change.changes[-1]
        totals = table[table["zone"] == ALL].tail(charts.MAX_BARS)
        totals = totals.assign(
            interval=[self._format_interval(row) for row in totals.to_dict("records")]
        )
        new_colour = RED if self._spec.is_increase_adverse else GREEN
        colours = (new_colour, BROWN, BLUE, "#8d949c", NODATA_COLOUR)
        series = {
            name: (format_heading(name), colour)
            for name, colour in zip(names, colours, strict=True)
        }
        figure: Figure = charts.plot_bars(totals, "interval", series, share_scale=True)
        caption = (
            "A crown is new or gone only if one year is sure of it, the other shows nothing there, "
            "and the imagery differs. Anything less is uncertain."
        )
        counts_text = ", ".join(
            f"{format_number(last_change[name])} {format_heading(name).lower()}"
            for name in names[:4]
        )
        table_view = TableView("change-changes", table[["zone", "from_run", "to_run", *names]])
        summary = f"Single crowns, from {self._format_interval(last_change)}: {counts_text}."
        return FigureContent(figure, caption, [table_view], summary)

    def _format_interval(self, row: dict[str, str]) -> str:
        return f"{self._run_labels[row['from_run']]} to {self._run_labels[row['to_run']]}"

    def _select_run_indices(self, max_count: int) -> list[int]:
        """Return up to `max_count` run indices, evenly spaced from the first to the last."""
        run_count = len(self._change.runs)
        return [
            round(position) for position in np.linspace(0, run_count - 1, min(run_count, max_count))
        ]

    def _open_reader(self, run: ComparedRun) -> RunReader:
        current_reader = self._source.reader
        # Runs that shared a store with this run still do, even if the store has moved.
        store = current_reader.run.store.url if run.store == self._current_run.store else run.store
        if run is self._current_run:
            return current_reader
        try:
            reader = RunReader(*self._open_run(store, run.name), current_reader.pool)
        except TreecensusError as error:
            raise ImageryUnavailableError(format_error(error)) from error
        if reader.map_version != run.map_version:
            raise ImageryUnavailableError(
                f"The map of {run.name} has changed since the comparison."
            )
        return reader

    def _read_overview(self, name: str) -> Overview:
        def read_format(dataset: DatasetReader) -> RasterFormat:
            return RasterFormat(dataset.descriptions, dataset.dtypes[0], dataset.nodata, "")

        href, pool = self._store.get_href(f"{name}.tif"), self._source.reader.pool
        windows, grid = self._change.boxes, PixelGrid.from_origin(self._change.crs, CELL_M)
        origin = PixelWindow.from_windows(windows)[:2]
        raster_format = pool.apply(RasterAddress(href), read_format)
        sources = [OverviewSource(window, href, origin) for window in windows]
        return read_overview(sources, grid, raster_format, pool, is_categorical=name == "direction")

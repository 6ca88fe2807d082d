"""Public function that writes a run's report."""

import json
import re
from os import fspath
from pathlib import PurePosixPath
from typing import NamedTuple

from treecensus.analysis.change.results import MANIFEST_FILENAME, list_replaceable_files
from treecensus.analysis.report.change import CHANGE_PLACEHOLDER, ChangeSection
from treecensus.analysis.report.context import ReportSource
from treecensus.analysis.report.page import ReportPage
from treecensus.analysis.report.sections import ReportLayout
from treecensus.errors import InputError
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.io.store.outputs import OutputWriter
from treecensus.pipeline.completeness import Completeness, select_least_complete
from treecensus.pipeline.output_protection import create_output_writer
from treecensus.pipeline.run_reader import RunReader
from treecensus.products.registry import open_run
from treecensus.runtime import isolate_call
from treecensus.typing import PathOrUrl

# Lists the saved tables, so that the next report deletes only its own stale tables.
_TABLE_INDEX = "tables.json"


class ReportResult(NamedTuple):
    """Locations of the page and its tables, and the setting that each missing figure needs."""

    page: str
    tables: str
    missing: dict[str, str]


@isolate_call
def write_report(
    out: PathOrUrl,
    store: PathOrUrl,
    name: str,
    *,
    change: PathOrUrl | None = None,
    title: str | None = None,
    overwrite: bool = False,
) -> ReportResult:
    """Write a self-contained HTML page to `out`, and a directory of its tables next to it.

    `change` is an output directory of `measure_change` that includes the run. Warns if any run is
    partial.
    """
    parent, filename = Store.split_url(fspath(out))
    if PurePosixPath(filename).suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"The report output must be an HTML file such as report.html, got {filename}."
        )
    tables_directory = f"{PurePosixPath(filename).stem}-tables"
    page_url, directory = parent.get_href(filename), Store(parent.get_href(tables_directory))
    with RasterPool() as pool:
        product, planned_run = open_run(store, name)
        load_layout = product.load_report_spec
        layout = load_layout() if load_layout else ReportLayout(product.name)
        source = ReportSource(RunReader(product, planned_run, pool), layout.overlay)
        change_figures = [CHANGE_PLACEHOLDER] if product.load_change_spec else []
        if change:
            change_spec = product.load_required(product.load_change_spec, "report --change")
            section = ChangeSection(fspath(change), source, change_spec, open_run)
            change_figures = list(section.build_figures())
        inputs = _list_change_files(Store(fspath(change))) if change else []
        writer = create_output_writer("report", [source.reader.run], inputs, overwrite=overwrite)
        previous_tables = _read_table_index(directory)

        def check_outputs() -> None:
            table_urls = _list_table_urls(directory, {*source.tables, *previous_tables})
            writer.check([page_url, directory.get_href(_TABLE_INDEX), *table_urls])

        check_outputs()
        page = ReportPage(source, layout, change_figures)
        # Rendering the figures adds tables.
        check_outputs()
    for url in _list_table_urls(directory, set(previous_tables).difference(source.tables)):
        writer.remove(url)
    completeness = select_least_complete([source.results.completeness, *source.partial_runs])
    _save_tables(source, directory, writer, completeness)
    writer.write_bytes(page_url, page.render_html(title, tables_directory).encode(errors="replace"))
    for run in source.partial_runs:
        run.warn_if_partial()
    omitted_figures = {figure.title: setting for figure, setting in page.omitted_figures}
    return ReportResult(page_url, parent.get_href(tables_directory), omitted_figures)


def _list_change_files(directory: Store) -> list[str]:
    return list(map(directory.get_href, [MANIFEST_FILENAME, *list_replaceable_files(directory)]))


def _list_table_urls(directory: Store, names: set[str]) -> list[str]:
    return [
        directory.get_href(name + suffix)
        for name in sorted(names)
        for suffix in (".csv", ".parquet")
    ]


def _read_table_index(directory: Store) -> list[str]:
    """List the previous report's table names; empty if the index is missing or invalid."""
    try:
        index = json.loads(directory.read(_TABLE_INDEX) or "[]")
        names = index["tables"] if isinstance(index, dict) else index
        return [name for name in names if re.fullmatch(r"[\w-]+", name)]
    except ValueError, KeyError, TypeError:
        return []


def _save_tables(
    source: ReportSource, directory: Store, writer: OutputWriter, completeness: Completeness
) -> None:
    names = list(source.tables)
    index = {"tables": names, **completeness.fields} if completeness.is_partial else names
    writer.write_bytes(directory.get_href(_TABLE_INDEX), json.dumps(index).encode())
    for name, table in source.tables.items():
        writer.write_bytes(directory.get_href(f"{name}.csv"), completeness.encode_csv(table))
        writer.write_bytes(
            directory.get_href(f"{name}.parquet"), completeness.encode_parquet(table)
        )

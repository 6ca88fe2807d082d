"""The `report` command."""

from typing import Annotated

from typer import Argument, Option

from treecensus.cli import display, options


def report(
    store: options.Store,
    name: options.Name,
    out: Annotated[
        str, Argument(help="The HTML file to write. Tables go into a directory next to it.")
    ] = "report.html",
    change: Annotated[
        str | None,
        Option(help="An output directory of `treecensus change` that includes this run."),
    ] = None,
    title: Annotated[str | None, Option(help="The report title.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a run's maps, figures, tables and provenance as one web page."""
    from treecensus.api.report import write_report

    result = write_report(out, store, name, change=change, title=title, overwrite=overwrite)
    display.stderr.print(f"Wrote {result.page}, and its tables in {result.tables}")

"""The `change` command, which compares runs of different years."""

from typing import Annotated

from typer import Argument, Context, Option

from treecensus.cli import display, options


def change(
    context: Context,
    store: Annotated[
        list[str], Option(help="The directory or bucket of the runs, or one per --name, in order.")
    ],
    name: Annotated[list[str], Option(help="A run to compare. Specify two or more.")],
    out: Annotated[str, Argument(help="The directory or bucket for the results.")] = "change",
    co_register: Annotated[
        bool | None,
        Option("--co-register", help="Estimate and correct the spatial offsets between years."),
    ] = None,
    crowns: Annotated[
        bool | None, Option("--crowns", help="Co-register, and track individual crowns.")
    ] = None,
    mixed_models: Annotated[
        bool | None,
        Option("--mixed-models", help="Accept runs whose models or thresholds differ."),
    ] = None,
    zones: Annotated[
        str | None, Option(help="Polygons to aggregate by. Default: the latest run's zones.")
    ] = None,
    zone_field: Annotated[str | None, Option(help="The attribute with the zone names.")] = None,
    config: options.Config = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Compare years: counts and cover per hectare, and optionally the status of each crown."""
    from treecensus.api import change

    settings = options.get_values(
        context, "co_register crowns mixed_models zones zone_field threads"
    )
    with display.track_progress("tiles") as on_progress:
        result = change.measure_change(
            out, store, name, config, on_progress=on_progress, overwrite=overwrite, **settings
        )
    if as_json:
        display.stdout.print(result.model_dump_json(indent=1))
    else:
        for row in result.changes:
            display.stdout.print(f"From {row['from_run']} to {row['to_run']}:")
            display.print_statistics(
                {k: v for k, v in row.items() if not k.startswith(("from_", "to_"))}
            )
    display.stderr.print(f"Wrote {out}")

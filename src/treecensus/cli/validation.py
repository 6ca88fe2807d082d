"""Commands that validate a run against reference data."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from treecensus.cli import display, options

if TYPE_CHECKING:
    import pandas as pd

    from treecensus.analysis.validation.results import ValidationResult

_HEIGHTS_PANEL, _FIELD_PANEL = "heights", "trees, plots, stage and snags"
_Out = Annotated[str | None, Option(help="Also save the table, as .csv, .parquet or .json.")]
_Details = Annotated[
    str | None, Option(help="Save one row per plot, tree or unit, in the same formats.")
]
_GeoPackage = Annotated[str, Argument(help="The .gpkg file to write.", show_default=False)]
_Seed = Annotated[int | None, Option(help="The random seed. Default: 0.")]
_Zones = Annotated[str | None, Option(help="Polygons for per-zone estimates.")]
_ZoneField = Annotated[str | None, Option(help="The attribute with the zone names.")]


def describe_kinds() -> str:
    from treecensus.products.registry import PRODUCTS

    return " ".join(
        f"For {name}: {', '.join(product.load_validators())}."
        for name, product in PRODUCTS.items()
        if product.load_validators
    )


def validate(
    context: Context,
    kind: Annotated[str, Argument(show_default=False)],
    reference: Annotated[list[str], Argument(help="The reference data.", show_default=False)],
    store: options.Store,
    name: options.Name,
    out: _Out = None,
    details: _Details = None,
    min_observed_pct: Annotated[
        float | None,
        Option(help="The minimum observed percentage of a compared geometry. Default: 99."),
    ] = None,
    heights_m: Annotated[
        str | None,
        Option(
            help="Height thresholds, in metres. Default: 3,4,5,6,7.", rich_help_panel=_HEIGHTS_PANEL
        ),
    ] = None,
    plots: Annotated[
        str | None,
        Option(help="Plot polygons for comparing cover.", rich_help_panel=_HEIGHTS_PANEL),
    ] = None,
    plot_ha: Annotated[
        float | None,
        Option(
            help="The size of generated plots, without --plots. Default: 50.",
            rich_help_panel=_HEIGHTS_PANEL,
        ),
    ] = None,
    chm_unit: Annotated[
        str | None,
        Option(help="The canopy height unit: m, dm, cm or ft.", rich_help_panel=_HEIGHTS_PANEL),
    ] = None,
    buffer_m: Annotated[
        float | None,
        Option(
            help="The tolerance for positional error. Default: 6.", rich_help_panel=_FIELD_PANEL
        ),
    ] = None,
    crs: Annotated[
        str | None,
        Option(
            help="The CRS of a table's x and y, such as EPSG:26911.", rich_help_panel=_FIELD_PANEL
        ),
    ] = None,
    trees: Annotated[
        str | None,
        Option(help="Dead trees, for plots without a count.", rich_help_panel=_FIELD_PANEL),
    ] = None,
    fires: Annotated[
        str | None, Option(help="Fire perimeters.", rich_help_panel=_FIELD_PANEL)
    ] = None,
    fire_years: Annotated[
        int | None,
        Option(
            help="The number of past years of fires to include. Default: 8.",
            rich_help_panel=_FIELD_PANEL,
        ),
    ] = None,
    year: Annotated[
        int | None,
        Option(help="The imagery year, if the run has none.", rich_help_panel=_FIELD_PANEL),
    ] = None,
    min_area_ha: Annotated[
        float | None,
        Option(
            help="The minimum area of a survey polygon. Default: 1.", rich_help_panel=_FIELD_PANEL
        ),
    ] = None,
    unit: Annotated[
        str | None,
        Option(help="The unit of a snag map: per-ha or per-acre.", rich_help_panel=_FIELD_PANEL),
    ] = None,
    survey_year: Annotated[
        int | None, Option(help="The year of a snag map.", rich_help_panel=_FIELD_PANEL)
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare a run with canopy heights, field data or surveys, as its paper does."""
    from treecensus.api import validation

    settings = options.get_values(
        context, "min_observed_pct plots plot_ha chm_unit buffer_m crs trees"
    )
    settings |= options.get_values(context, "fires fire_years year min_area_ha unit survey_year")
    settings["heights_m"] = heights_m.split(",") if heights_m else None
    settings |= options.get_values(context, "out details overwrite")
    _print_result(validation.validate(kind, reference, store, name, **settings), out, details)


def sample(
    context: Context,
    out: _GeoPackage,
    store: options.Store,
    name: options.Name,
    points: Annotated[
        int | None, Option(help="Sample points per zone, for area. Default: 500.")
    ] = None,
    plots: Annotated[
        int | None, Option(help="Sample plots per zone, for counts. Default: 150.")
    ] = None,
    precision_pct: Annotated[
        float | None,
        Option(help="Instead, size the sample for a confidence interval of ± this percentage."),
    ] = None,
    plot_m: Annotated[
        int | None, Option(help="The plot side length: 30 or 100. Default: 100.")
    ] = None,
    zones: _Zones = None,
    zone_field: _ZoneField = None,
    seed: _Seed = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw a stratified random sample of a run, as a GeoPackage to label for `estimate`."""
    from treecensus.api import validation

    settings = options.get_values(
        context, "points plots precision_pct plot_m zones zone_field seed overwrite"
    )
    result = validation.sample(out, store, name, **settings)
    display.stdout.print(_format_table(result.table))
    display.stderr.print(
        f"Wrote {out}. Label its rows in order, and pass it to `treecensus estimate`."
    )


def estimate(
    context: Context,
    labelled: Annotated[
        list[str],
        Argument(help="Labelled samples, as GIS files or spreadsheets.", show_default=False),
    ],
    store: options.Store,
    name: options.Name,
    out: _Out = None,
    details: _Details = None,
    precision_pct: Annotated[
        float | None,
        Option(
            help="The target margin of error, in percent, for the `needed` column. Default: 10."
        ),
    ] = None,
    zones: _Zones = None,
    zone_field: _ZoneField = None,
    earlier_map: Annotated[
        bool | None, Option("--earlier-map", help="Accept a sample drawn from a superseded map.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Estimate error-adjusted areas, counts and accuracies from a sample, with 95 % intervals."""
    from treecensus.api import validation

    settings = options.get_values(
        context, "precision_pct zones zone_field earlier_map out details overwrite"
    )
    _print_result(validation.estimate(labelled, store, name, **settings), out, details)


def suggest(
    context: Context,
    out: _GeoPackage,
    store: options.Store,
    name: options.Name,
    patches: Annotated[int | None, Option(help="The number of patches. Default: 50.")] = None,
    patch_m: Annotated[float | None, Option(help="The patch side length. Default: 150.")] = None,
    labels: Annotated[
        list[str] | None, Option(help="Existing labels, whose areas are excluded; repeatable.")
    ] = None,
    images: Annotated[
        str | None, Option(help="The output directory for patch imagery, to label and train on.")
    ] = None,
    seed: _Seed = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Select the most uncertain and most novel patches, as a GeoPackage to label for `train`."""
    from treecensus.api import validation

    settings = options.get_values(context, "patches patch_m labels images seed overwrite")
    display.stdout.print(_format_table(validation.suggest(out, store, name, **settings)))
    display.stderr.print(
        f"Wrote {out}. Digitize each patch's crowns in the `crowns` layer, and set its `done` "
        "field."
    )


def _print_result(result: ValidationResult, *output_urls: str | None) -> None:
    partial_run = result.partial_run
    note = f" (partial run: {partial_run.observed_ha:,.2f} ha observed)" if partial_run else ""
    display.stdout.print(f"{result.title}{note}\n{_format_table(result.table)}")
    for url in filter(None, output_urls):
        display.stderr.print(f"Wrote {url}")


def _format_table(table: pd.DataFrame) -> str:
    def format_number(value: float) -> str:
        return f"{value:,.0f}" if value % 1 == 0 or abs(value) >= 1e4 else f"{value:,.3f}"

    return str(
        table.fillna(float("nan")).to_string(index=False, na_rep="-", float_format=format_number)
    )

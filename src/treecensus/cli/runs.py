"""Commands that plan, execute, inspect and export runs."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

import treecensus
from treecensus.cli import display, options
from treecensus.sources.registry import format_source_names

if TYPE_CHECKING:
    from treecensus.pipeline.status import RunStatus

_COST_PANEL = "Cost (for `plan`)"


def plan_or_run_pipeline(
    context: Context,
    product: options.Product,
    imagery: Annotated[
        str | None,
        Option(help=f"Files (local or s3://), {format_source_names()}, or a STAC API."),
    ] = None,
    store: Annotated[str | None, Option(help="The directory or bucket for the results.")] = None,
    name: Annotated[str | None, Option(help="The run's name within the store.")] = None,
    aoi: Annotated[str | None, Option(help="A polygon file, or west,south,east,north.")] = None,
    year: Annotated[int | None, Option(help="The year of the imagery.")] = None,
    model: options.Model = None,
    config: options.Config = None,
    until: Annotated[str | None, Option(help="Stop after this step, such as mosaic.")] = None,
    forest_model: options.ForestModel = None,
    crowns: Annotated[
        bool | None,
        Option(
            "--crowns",
            help="Also delineate the crowns of scattered trees.",
            rich_help_panel=options.PRODUCT_PANEL,
        ),
    ] = None,
    dates: options.Dates = None,
    phenology: options.Phenology = None,
    forest_type: options.ForestType = None,
    reference: options.Reference = None,
    budget_km2: options.BudgetKm2 = None,
    runner: options.Runner = None,
    cluster: options.Cluster = None,
    namespace: options.Namespace = None,
    landcover: Annotated[
        str | None,
        Option(
            help="The land-cover map for masking land or water: `worldcover`, a file, or `none`."
        ),
    ] = None,
    labels: Annotated[
        str | None, Option(help="Labels from this region, to add bias-corrected counts.")
    ] = None,
    areas: options.Areas = None,
    zones: Annotated[
        str | None, Option(help="Polygons to aggregate by, such as countries or stands.")
    ] = None,
    zone_field: Annotated[str | None, Option(help="The attribute with the zone names.")] = None,
    provider: Annotated[
        str | None,
        Option(help="The provider of `naip` or `sentinel-2`: planetary-computer or earth-search."),
    ] = None,
    requester_pays: Annotated[
        bool | None,
        Option("--requester-pays", help="Agree to pay for reading the provider's bucket."),
    ] = None,
    bands: options.Bands = None,
    scale: options.Scale = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    workers: options.Workers = None,
    window_px: options.WindowPx = None,
    price: Annotated[
        list[str] | None,
        Option(
            help="A unit price, such as cpu_hour=0.04; repeatable. Also gpu_hour, gb_month and "
            "planet_km2.",
            rich_help_panel=_COST_PANEL,
        ),
    ] = None,
    estimate: Annotated[
        bool,
        Option(help="Time a small sample, and estimate the cost.", rich_help_panel=_COST_PANEL),
    ] = True,
    as_json: options.Json = False,
) -> None:
    settings = options.get_values(
        context, "imagery store name aoi year model landcover labels areas bands scale"
    )
    settings |= options.get_values(context, "runner cluster namespace until forest_model crowns")
    settings |= options.get_values(
        context, "dates phenology forest_type reference budget_km2 zones zone_field"
    )
    settings["naip"] = options.get_values(context, "provider requester_pays")
    settings["compute"] = options.get_values(context, "device precision threads workers window_px")
    settings["prices"] = dict(pair.partition("=")[::2] for pair in price or ())
    if context.info_name == "plan":
        plan_status = treecensus.plan(product, config, estimate=estimate, **settings)
        _print_result(plan_status, as_json, show_tiles=True)
        if plan_status.estimate and not as_json:
            display.print_estimate(plan_status.estimate)
        return
    with display.create_progress() as progress:
        run_progress = display.RunProgress(progress)
        result = treecensus.run(
            product,
            config,
            on_plan=run_progress.add_steps,
            on_progress=run_progress.update_step,
            **settings,
        )
    _print_result(result, as_json, show_tiles=False)
    raise Exit(result.exit_status)


def step(
    step: Annotated[str, Argument(help="mosaic, infer, postprocess or summarize.")],
    store: options.Store,
    name: options.Name,
    tile: options.Tiles = None,
    device: options.Device = None,
    threads: options.Threads = None,
    window_px: options.WindowPx = None,
) -> None:
    """Run one step of a planned run."""
    if result := treecensus.step(
        step, store, name, tile or (), device=device, threads=threads, window_px=window_px
    ):
        _print_result(result, as_json=False, show_tiles=False)
        raise Exit(result.exit_status)


def status(store: options.Store, name: options.Name, as_json: options.Json = False) -> None:
    """Show a run's tiles, failures and totals. Exits 0 only if every planned task is done."""
    result = treecensus.status(store, name)
    _print_result(result, as_json, show_tiles=True)
    raise Exit(min(result.exit_status, 1))


def export(
    layer: Annotated[
        str, Argument(help="crowns, mosaic, a table such as zones, a grid or a raster.")
    ],
    out: Annotated[str, Argument(help="A .gpkg, .parquet, .geojson, .csv or .tif file.")],
    store: options.Store,
    name: options.Name,
    tile: options.Tiles = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a layer of a run to one file."""
    treecensus.export(layer, out, store, name, tile or (), overwrite=overwrite)
    display.stderr.print(f"Wrote {out}")


def demo(
    out: Annotated[
        str, Option(help="The output directory for the imagery, store and figures.")
    ] = "treecensus-demo",
    overwrite: options.Overwrite = False,
) -> None:
    """Map the dead trees and the tree cover of synthetic landscapes, offline."""
    from treecensus.cli.demo.workflow import check_outputs, run_dead_trees_demo, run_tree_cover_demo

    check_outputs(out, overwrite=overwrite)
    for run_demo in (run_dead_trees_demo, run_tree_cover_demo):
        with display.create_progress() as progress:
            run_progress = display.RunProgress(progress)
            result, summary = run_demo(
                out,
                overwrite=overwrite,
                on_plan=run_progress.add_steps,
                on_progress=run_progress.update_step,
            )
        display.print_status(result, show_tiles=True)
        display.stdout.print(summary)
        if result.exit_status:
            raise Exit(result.exit_status)


def _print_result(result: RunStatus, as_json: bool, *, show_tiles: bool) -> None:
    if as_json:
        display.stdout.print(result.model_dump_json(indent=1))
    else:
        display.print_status(result, show_tiles=show_tiles)

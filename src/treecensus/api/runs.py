"""Public API for planning, executing, inspecting and exporting runs.

Keyword settings have the same names as the config file's keys, and override them.
"""

from collections.abc import Callable, Sequence
from os import fspath
from typing import Any

from treecensus.config import ComputeConfig, load_config
from treecensus.errors import InputError
from treecensus.geo.grid.tiles import Tile
from treecensus.io.raster.reader import share_open_files
from treecensus.pipeline.cost import PlanStatus, estimate_cost
from treecensus.pipeline.output_protection import save_input_urls
from treecensus.pipeline.planner import make_plan
from treecensus.pipeline.status import (
    RunStatus,
    finalize_run,
    measure_completeness,
    publish_status,
    read_status,
)
from treecensus.pipeline.task import execute_tiles
from treecensus.products.registry import get_product, open_run
from treecensus.runners import TaskListener
from treecensus.runners.factory import create_runner
from treecensus.runtime import isolate_call
from treecensus.typing import PathOrUrl


@isolate_call
@share_open_files()
def plan(
    product: str, config: PathOrUrl | None = None, *, estimate: bool = True, **settings: Any
) -> PlanStatus:
    """Validate the input, find the scenes and tiles, and store the plan without running it.

    With `estimate`, the result includes a cost estimate, which takes a few seconds and spends no
    quota.
    """
    definition = get_product(product)
    run_config = load_config(definition.config_class, config, settings)
    planned_run = make_plan(definition, run_config)
    save_input_urls(planned_run, run_config, config)
    run_status = publish_status(definition.truncate_steps(run_config.until), planned_run)
    cost = estimate_cost(definition, planned_run, run_config) if estimate else None
    return PlanStatus(**dict(run_status), estimate=cost)


@isolate_call
def run(
    product: str,
    config: PathOrUrl | None = None,
    *,
    on_plan: Callable[[list[str], list[str]], None] = lambda *_: None,
    on_progress: TaskListener = lambda *_: None,
    **settings: Any,
) -> RunStatus:
    """Plan a run and execute its pending tasks.

    A failed tile only warns: the result's `state` is then "partial", with its `failures`.
    `on_plan` receives the step names and tile names; `on_progress` receives a step name, a tile
    name and the completed fraction.
    """
    definition = get_product(product)
    run_config = load_config(definition.config_class, config, settings)
    planned_product = definition.truncate_steps(run_config.until)
    runner = create_runner(planned_product, run_config)
    with share_open_files():
        planned_run = make_plan(definition, run_config)
        save_input_urls(planned_run, run_config, config)
        planned_run.plan.check_budget()
        on_plan([step.name for step in planned_product.tile_steps], list(planned_run.plan.tiles))
        result = runner(planned_run, on_progress)
    measure_completeness(planned_run, result).warn_if_partial()
    return result


@isolate_call
def step(
    step: str, store: PathOrUrl, name: str, tiles: Sequence[str] = (), **compute: Any
) -> RunStatus | None:
    """Run one step of a planned run on `tiles` (default: all), committing each tile separately.

    The summary step publishes the run and returns its status; other steps return None.
    """
    product, planned_run = open_run(store, name)
    planned_run.compute = load_config(
        ComputeConfig, None, compute, planned_run.compute.model_dump()
    )
    if step in get_product(product.name).step_versions.keys() - product.step_versions:
        raise InputError(
            f"The run {name} was planned to stop after {planned_run.plan.until}, so it has no "
            f"step {step}. Plan it again without --until."
        )
    if step == product.summary_step.name:
        return finalize_run(product, planned_run)
    tile_names = [Tile.parse(tile).name for tile in tiles] or list(planned_run.plan.tiles)
    with share_open_files():
        execute_tiles(product, planned_run, step, tile_names)
    return None


@isolate_call
def status(store: PathOrUrl, name: str) -> RunStatus:
    """Return a run's progress, failures and, once available, totals."""
    return read_status(*open_run(store, name))


@isolate_call
def export(
    layer: str,
    out: PathOrUrl,
    store: PathOrUrl,
    name: str,
    tiles: Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> None:
    """Write `layer` to the file `out`, in the format of its suffix; warn for a partial run."""
    from treecensus.pipeline.export import export_layer

    tile_names = [Tile.parse(tile).name for tile in tiles]
    export_layer(*open_run(store, name), layer, fspath(out), tile_names, overwrite=overwrite)

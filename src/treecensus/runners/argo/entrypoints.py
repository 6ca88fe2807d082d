"""Entry points of workflow pods, which exchange only IDs and keep tile lists in the store."""

import json
import logging
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, TypeAdapter

from treecensus.config import load_config
from treecensus.errors import InputError, TreecensusError
from treecensus.fire.command_config import ReportJobConfig
from treecensus.pipeline.backlog import find_pending_tiles
from treecensus.pipeline.completeness import format_tile_list
from treecensus.pipeline.output_protection import save_input_urls
from treecensus.pipeline.plan import Run
from treecensus.pipeline.planner import make_plan
from treecensus.pipeline.status import RunState, finalize_run, publish_status
from treecensus.pipeline.task import TileTasks, execute_tiles
from treecensus.pipeline.task_state import TaskFailure
from treecensus.products.registry import get_product
from treecensus.runners.argo.batching import TileGroup, split_into_batches
from treecensus.runners.argo.parameters import SchedulingConfig
from treecensus.runners.worker import check_reachable_from_pods, check_shared_url, load_worker_plan

log = logging.getLogger(__name__)
_BATCHES_ADAPTER = TypeAdapter(list[list[TileGroup]])
# Kubernetes truncates a container's termination message to 4 kB.
_MAX_LISTED_TILES = 300


class WorkflowOutcome(BaseModel):
    """State of a run when its workflow ended.

    An unfinished tile without an entry in `failures` was killed or never attempted.
    """

    workflow: str
    time: datetime
    state: RunState
    unfinished_tiles: list[str]
    failures: dict[str, TaskFailure]


def plan_run(product_name: str, parameters: dict[str, str], workflow: str) -> tuple[str, int]:
    """Plan a run and batch its pending tiles; return the plan URL and the batch count."""
    scheduling_names = [name for name in parameters if name in SchedulingConfig.model_fields]
    settings = {name: value for name, value in parameters.items() if name not in scheduling_names}
    scheduling_values = {name: parameters[name] for name in scheduling_names}
    scheduling = load_config(SchedulingConfig, None, scheduling_values)
    product = get_product(product_name)
    if scheduling.plan:
        product, run = load_worker_plan(scheduling.plan)
    else:
        defaults = {"imagery": product.default_imagery, "store": os.environ.get("TREECENSUS_STORE")}
        config_file = settings.pop("config", None)
        config = load_config(product.config_class, config_file, settings, defaults)
        check_reachable_from_pods(config)
        run = make_plan(product, config)
        save_input_urls(run, config, config_file)
    run.plan.check_budget()
    pending = find_pending_tiles(product.truncate_steps(run.plan.until), run)
    batches = split_into_batches(pending, run.plan.tile_pixels, scheduling.group_gpx * 1e9)
    run.store.write(_get_record_path(run, workflow, "batches"), _BATCHES_ADAPTER.dump_json(batches))
    log.info(
        "%d of %d tiles remain, in %d batches", len(pending), len(run.plan.tiles), len(batches)
    )
    return run.url, len(batches)


def list_groups(plan_url: str, workflow: str, batch: int) -> str:
    """Return the tile groups of `batch` as the JSON list that Argo fans out over."""
    product, run = load_worker_plan(plan_url)
    content = run.store.read_required(_get_record_path(run, workflow, "batches"))
    batches = _BATCHES_ADAPTER.validate_json(content)
    groups = [group.model_dump() | {"last": len(product.tile_steps)} for group in batches[batch]]
    return json.dumps(groups, separators=(",", ":"))


def run_step(plan_url: str, name: str, tiles: Sequence[str], attempt: int) -> None:
    """Run step `name` for each of `tiles` whose upstream steps are done."""
    product, run = load_worker_plan(plan_url)
    all_tiles = (TileTasks(product, run, tile) for tile in tiles)
    ready_tiles = [tile for tile in all_tiles if tile.is_ready(product.get_tile_step(name))]
    if not ready_tiles:
        # The failed upstream step has already exhausted its own retries.
        raise InputError(f"Cannot run {name}: an upstream step of {', '.join(tiles)} is not done.")
    pending = [tile_tasks.name for tile_tasks in ready_tiles if name not in tile_tasks.outputs]
    # Rotate the tile order on each attempt, in case one tile crashes the process.
    offset = attempt % max(len(pending), 1)
    execute_tiles(product, run, name, pending[offset:] + pending[:offset])


def summarize_run(plan_url: str) -> None:
    """Run the summary step; succeed on a partial run too, since a retry would finish no tile."""
    finalize_run(*load_worker_plan(plan_url))


def record_outcome(plan_url: str, workflow: str) -> None:
    """Write the workflow outcome, and raise with the unfinished tiles if the run is partial."""
    product, run = load_worker_plan(plan_url)
    status, path = publish_status(product, run), _get_record_path(run, workflow, "outcome")
    tiles = status.unfinished_tiles
    outcome = WorkflowOutcome(
        workflow=workflow,
        time=datetime.now(UTC),
        state=status.state,
        unfinished_tiles=tiles,
        failures=status.failures,
    )
    run.store.write(path, outcome.model_dump_json(indent=1).encode())
    if status.exit_status == 0:
        log.info("%s is %s: %s", run.plan.name, status.state, status.totals)
        return
    for name, failure in status.failures.items():
        log.error("%s failed: %s", name, failure.message)
    tile_list = format_tile_list(tiles, _MAX_LISTED_TILES)
    message = f"{len(tiles)} of {len(status.tiles)} tiles are unfinished: {tile_list}"
    raise TreecensusError(
        f"{message if tiles else 'The summary is unfinished'}. Failure details: "
        f"{run.store.get_href(path)}"
    )


def build_training_kwargs(parameters: dict[str, str]) -> dict[str, Any]:
    """Build the keyword arguments of `train`; retries resume from the checkpoint next to `out`."""
    settings = {name: parameters[name] for name in parameters.keys() - {"product", "config"}}
    config_class = get_product(parameters.get("product", "")).train_config_class
    options = load_config(config_class, parameters.get("config"), settings)
    check_shared_url("out", options.out)
    return {
        "product": "",
        **parameters,
        "compute": options.compute.apply_worker_environment().model_dump(),
    }


def write_fire_report(parameters: dict[str, str]) -> None:
    settings = {name: parameters[name] for name in parameters.keys() - {"config"}}
    check_shared_url("out", load_config(ReportJobConfig, parameters.get("config"), settings).out)
    from treecensus.fire.commands import report

    report(**parameters)


def _get_record_path(run: Run, workflow: str, name: str) -> str:
    return f"{run.plan_directory}/workflows/{workflow}/{name}.json"

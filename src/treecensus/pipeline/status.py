"""Run status, read only from the store, and its publication to the catalog."""

import logging
from typing import Any, Literal

from pydantic import BaseModel

from treecensus.io.store import compute_cache_key
from treecensus.pipeline.catalog.collections import PLAN_FIELD, publish_run
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.catalog.layout import SURVEY_COLLECTION, list_item_ids, read_json
from treecensus.pipeline.completeness import Completeness
from treecensus.pipeline.context import ProgressCallback
from treecensus.pipeline.plan import Run
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.task import TileTasks, build_summary_task, load_tile_tasks
from treecensus.pipeline.task_state import TaskFailure, classify_run, classify_task, group_item_ids

log = logging.getLogger(__name__)
RunState = Literal["planned", "partial", "stopped", "complete"]


class TileStatus(BaseModel):
    steps: dict[str, Literal["done", "failed", "pending"]]
    failure: TaskFailure | None = None


class RunStatus(BaseModel):
    """The status of a run.

    `state` is `complete` only if every tile step and the summary of all tiles are done, and
    `stopped` if every tile has reached the plan's `until` step.
    """

    name: str
    product: str
    store: str
    state: RunState
    scenes: int
    imagery_km2: float
    tiles: dict[str, TileStatus]
    tiles_without_imagery: list[str]
    totals: dict[str, Any] | None
    summary_failure: TaskFailure | None
    # The ids of the run's current catalog items, by collection.
    items: dict[str, list[str]]

    @property
    def unfinished_tiles(self) -> list[str]:
        return [name for name, tile in self.tiles.items() if set(tile.steps.values()) != {"done"}]

    @property
    def failures(self) -> dict[str, TaskFailure]:
        failures = {name: tile.failure for name, tile in self.tiles.items()}
        failures["summary"] = self.summary_failure
        return {name: failure for name, failure in failures.items() if failure}

    @property
    def exit_status(self) -> int:
        """0 if done; 2 if every tile failed on invalid input, which is not retryable; else 1."""
        is_permanent = all(
            tile.failure and tile.failure.exit_status == 2 for tile in self.tiles.values()
        )
        return 0 if self.state in ("complete", "stopped") else 2 if is_permanent else 1


def read_status(
    product: ProductPipeline, run: Run, tiles: list[TileTasks] | None = None
) -> RunStatus:
    """Read the status of `run`, reusing `tiles` if they have just been loaded."""
    return _read_status_and_outputs(product, run, tiles)[0]


def measure_completeness(run: Run, status: RunStatus) -> Completeness:
    """Return the completeness; without a summary, `observed_ha` is the area of started tiles."""
    plan, is_partial = run.plan, status.state not in ("complete", "stopped")
    if status.totals:
        observed_ha = status.totals["observed_ha"]
    else:
        started = [name for name, tile in status.tiles.items() if "done" in tile.steps.values()]
        started_px = sum(plan.tile_pixels[name] for name in started)
        observed_ha = 100 * plan.imagery_km2 * (started_px / (sum(plan.tile_pixels.values()) or 1))
    return Completeness(plan.name, is_partial, status.unfinished_tiles, observed_ha)


def _read_status_and_outputs(
    product: ProductPipeline, run: Run, tiles: list[TileTasks] | None
) -> tuple[RunStatus, list[CatalogEntry]]:
    tiles = tiles or load_tile_tasks(product, run)
    task = build_summary_task(product, run, tiles)
    summary = task.read_committed_output() if task else None
    outputs = [entry for tile_tasks in tiles for entry in tile_tasks.outputs.values()]
    outputs += [summary] if summary else []
    tile_statuses = {tile.name: _read_tile_status(product, tile) for tile in tiles}
    failure = task.read_failure() if task and not summary else None
    step_states: set[str] = {
        state for tile in tile_statuses.values() for state in tile.steps.values()
    }
    if not run.plan.until:
        step_states.add(classify_task(bool(summary), failure))
    items = (pair for entry in outputs for pair in (*entry.found, (entry.collection, entry.id)))
    survey_ids = list_item_ids(run.store, run.paths, SURVEY_COLLECTION)
    status = RunStatus(
        name=run.plan.name,
        product=product.name,
        store=run.store.url,
        state=classify_run(run.plan, step_states),
        scenes=run.plan.expected_scenes,
        imagery_km2=run.plan.imagery_km2,
        tiles=tile_statuses,
        tiles_without_imagery=run.plan.tiles_without_imagery,
        totals=summary.properties["treecensus:results"] if summary else None,
        summary_failure=failure,
        items=group_item_ids(run.plan, product.step_versions, items, survey_ids),
    )
    return status, outputs


def publish_status(
    product: ProductPipeline, run: Run, tiles: list[TileTasks] | None = None
) -> RunStatus:
    """Update the run's collections and index from its items."""
    status, outputs = _read_status_and_outputs(product, run, tiles)
    if read_json(run.store, run.paths.pointer_path).get("plan") not in (run.key, None):
        log.warning(
            "%s has been planned again with different settings, so the catalog does not list "
            "these results. `treecensus history --restore %s` makes them current.",
            *(run.plan.name, run.key),
        )
        return status
    fields = {
        "treecensus:product": product.name,
        "treecensus:state": status.state,
        "treecensus:unfinished_tiles": status.unfinished_tiles,
        PLAN_FIELD: run.key,
        # A recomputed output keeps its ID, but its files may differ.
        "treecensus:files": compute_cache_key(
            [asset.checksum for entry in outputs for asset in entry.assets.values()]
        ),
    }
    publish_run(run.store, run.paths, status.items, fields)
    return status


def finalize_run(
    product: ProductPipeline,
    run: Run,
    on_progress: ProgressCallback = lambda *_: None,
    tiles: list[TileTasks] | None = None,
) -> RunStatus:
    """Summarize the tiles that are done, and publish the run."""

    def get_reusable_tiles(loaded_tiles: list[TileTasks] | None) -> list[TileTasks] | None:
        """Return `loaded_tiles` if all are done; else None, as other workers may progress."""
        is_done = all(len(tile.outputs) == len(product.tile_steps) for tile in loaded_tiles or ())
        return loaded_tiles if is_done else None

    tiles = get_reusable_tiles(tiles) or load_tile_tasks(product, run)
    try:
        if task := build_summary_task(product, run, tiles):
            task.execute(on_progress)
            on_progress(1, 1)
    finally:
        status = publish_status(product, run, get_reusable_tiles(tiles))
    return status


def _read_tile_status(product: ProductPipeline, tile_tasks: TileTasks) -> TileStatus:
    failures = {step.name: tile_tasks.read_failure(step) for step in product.tile_steps}
    steps = {name: classify_task(name in tile_tasks.outputs, failures[name]) for name in failures}
    return TileStatus(steps=steps, failure=next(filter(None, failures.values()), None))

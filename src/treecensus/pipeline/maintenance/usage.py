"""Reachability analysis: which files the runs of a store still use."""

import posixpath
import re
from copy import copy
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from treecensus.errors import TreecensusError
from treecensus.io.store import Store
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.catalog.layout import get_data_directory
from treecensus.pipeline.heartbeat import RUN_SCOPE, STALL_TIMEOUT, Attempt, AttemptName
from treecensus.pipeline.maintenance.inventory import RunInventory, StacDocument, read_plan
from treecensus.pipeline.task import Task, TileTasks, build_summary_task
from treecensus.runtime import REQUEST_THREADS, prefetch_map

_ATTEMPT_PATTERN = re.compile(r"/plans/\w+/attempts/\w+-\S+-\w+-\d+\.json$")


@dataclass
class StoreUsage:
    # Documents and files to keep, and directories to keep entirely.
    paths: set[str] = field(default_factory=set)
    directories: set[str] = field(default_factory=set)
    # Why a run keeps its earlier results, by run name.
    keep_reasons: dict[str, str] = field(default_factory=dict)


def find_usage(
    store: Store, inventories: list[RunInventory], run_name: str | None, grace: timedelta
) -> StoreUsage:
    """Find the paths in use; if `run_name` is set, all files of other runs count as used."""
    usage, roots = StoreUsage(), set[str]()
    documents = {
        path: document
        for inventory in inventories
        for path, document in inventory.documents.items()
    }
    for inventory in inventories:
        _check_readable(inventory)
        reason = _get_keep_reason(store, inventory, grace)
        is_excluded = run_name not in (None, inventory.paths.name)
        if reason and not is_excluded:
            usage.keep_reasons[inventory.paths.name] = reason
        if reason or is_excluded or not inventory.run:
            roots |= inventory.documents.keys()
            usage.paths |= inventory.files.keys()
            usage.directories |= find_attempt_directories(inventory)
        roots |= inventory.current_paths | inventory.linked_paths
        roots |= {path for path in inventory.documents if not inventory.is_regenerated(path)}
        if inventory.run:
            _add_outputs(inventory, usage)
            roots |= _find_unplanned_inputs(store, inventory, grace)
    reachable = _trace_lineage(roots, documents)
    usage.paths |= reachable
    usage.paths |= {
        asset.path for path in reachable & documents.keys() for asset in documents[path].assets
    }
    return usage


def group_plan_files(inventory: RunInventory) -> dict[str, list[str]]:
    """Group the run's plan files by plan key."""
    paths_by_key: dict[str, list[str]] = {}
    for path in inventory.files:
        if path.startswith(inventory.paths.get_plan_directory("")) and path.count("/") > 3:
            paths_by_key.setdefault(path.split("/")[3], []).append(path)
    return paths_by_key


def find_attempt_directories(inventory: RunInventory) -> set[str]:
    """Return the output directory of every task attempt of the run."""
    stems = (
        posixpath.basename(path).removesuffix(".json") for path in _list_attempt_paths(inventory)
    )
    return {
        get_data_directory(name.step, None if name.scope == RUN_SCOPE else name.scope, name.key)
        for name in map(AttemptName.from_stem, stems)
    }


def _list_attempt_paths(inventory: RunInventory) -> list[str]:
    return list(filter(_ATTEMPT_PATTERN.search, inventory.files))


def _check_readable(inventory: RunInventory) -> None:
    errors = (
        f"{path} {document.error}"
        for path, document in inventory.documents.items()
        if document.error
    )
    if error := inventory.error or next(errors, None):
        raise TreecensusError(
            f"Cannot determine which files {inventory.paths.name} references, so nothing is "
            f"pruned: {error}. Run `treecensus verify --repair`, then repeat the run."
        )


def _get_keep_reason(store: Store, inventory: RunInventory, grace: timedelta) -> str | None:
    if not inventory.run:
        return None
    if (state := inventory.status.state) != "complete":
        return f"it is {state}, not complete"
    now, plan_directory = datetime.now(UTC), inventory.run.plan_directory
    ages = {
        p: now - file.modified
        for p, file in inventory.files.items()
        if not p.startswith(plan_directory)
    }
    attempt_paths = _list_attempt_paths(inventory)
    recent_paths = (path for path in attempt_paths if ages.get(path, STALL_TIMEOUT) < STALL_TIMEOUT)
    attempts = (Attempt.model_validate_json(store.read_required(path)) for path in recent_paths)
    # A workflow has no running attempt between pods, and may wait a long time for a GPU.
    batch_paths = (p for p in ages if p.endswith("/batches.json") and ages[p] < grace)
    if any(attempt.get_state(now) == "running" for attempt in attempts) or any(
        path.replace("/batches.json", "/outcome.json") not in ages for path in batch_paths
    ):
        return "an earlier plan of it is still running"
    return None


def _add_outputs(inventory: RunInventory, usage: StoreUsage) -> None:
    """Add the plan's outputs to `usage`, with cached outputs that its pending tasks will reuse."""
    run, product = inventory.run, inventory.product
    assert run

    def mark_task(task: Task) -> CatalogEntry | None:
        if entry := task.read_cached_output():
            usage.paths.update(asset.path for asset in entry.assets.values())
        # An output without assets has only its record, which no item references.
        if not (entry and entry.assets):
            usage.directories.add(task.output_prefix)
        return entry

    def mark_tile(original: TileTasks) -> TileTasks:
        tile_tasks = copy(original)
        tile_tasks.outputs = dict(original.outputs)
        for step in product.tile_steps:
            if (entry := tile_tasks.outputs.get(step.name)) and entry.assets:
                usage.paths.update(asset.path for asset in entry.assets.values())
            elif tile_tasks.is_ready(step) and (entry := mark_task(tile_tasks.build_task(step))):
                tile_tasks.outputs[step.name] = entry
        return tile_tasks

    tiles = list(prefetch_map(mark_tile, inventory.tiles, REQUEST_THREADS))
    if task := build_summary_task(product, run, tiles):
        mark_task(task)


def _find_unplanned_inputs(store: Store, inventory: RunInventory, grace: timedelta) -> set[str]:
    """Return recent input items that no plan references yet; planning writes them first."""
    assert inventory.run
    now, parts = datetime.now(UTC), inventory.run.plan.inputs
    new_paths = {
        path
        for path, document in inventory.documents.items()
        if document.is_item and path.split("/")[2] in parts
        if now - inventory.files[path].modified < grace
    }
    new_paths -= {
        source for document in inventory.documents.values() for source in document.sources
    }
    for key in group_plan_files(inventory) if new_paths else ():
        if plan := read_plan(store, inventory.paths, key):
            new_paths -= inventory.paths.get_item_paths(plan.inputs)
    return new_paths


def _trace_lineage(roots: set[str], documents: dict[str, StacDocument]) -> set[str]:
    """Return `roots` and all documents that they transitively derive from."""
    visited, frontier = set(roots), roots
    while frontier:
        source_lists = (documents[path].sources for path in frontier & documents.keys())
        frontier = set[str]().union(*source_lists) - visited
        visited |= frontier
    return visited

"""Snapshots of the runs in a store, refreshed only on request."""

import logging
import re
import threading
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from time import monotonic

import orjson

from treecensus.errors import TreecensusError, format_error
from treecensus.io.store import Store
from treecensus.pipeline.catalog.json_cache import CachedItem
from treecensus.pipeline.catalog.layout import (
    NAME_PATTERN,
    RUNS_DIRECTORY,
    SURVEY_COLLECTION,
    RunPaths,
)
from treecensus.pipeline.heartbeat import RUN_SCOPE
from treecensus.pipeline.plan import Run
from treecensus.pipeline.task_index import TaskStateIndex
from treecensus.pipeline.task_state import TaskState, TaskStates, classify_run, group_item_ids
from treecensus.products.registry import get_product
from treecensus.runtime import REQUEST_THREADS, prefetch_map

log = logging.getLogger(__name__)
# A scan slower than this is not repeated for every request.
_SLOW_SCAN_S = 0.3
# Wait this multiple of a slow scan's duration (a 20 % duty cycle), unless the plan changes.
_COOLDOWN_FACTOR = 4
_COMPLETE_COOLDOWN_S = 300
_SNAPSHOT_TTL_S = 5
_MAX_BLOCKING_READS = 200


class ResourceNotFoundError(TreecensusError):
    """The requested run, tile, layer or asset is not in the catalog."""


class BackgroundWorker:
    """Runs one function at a time in a daemon thread; `start` is a no-op while one is running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def start(self, function: Callable[[], object]) -> None:
        def run_function() -> None:
            try:
                function()
            except Exception as error:
                log.warning("%s", format_error(error))
            finally:
                self._lock.release()

        if self._lock.acquire(blocking=False):
            threading.Thread(target=run_function, daemon=True, context=copy_context()).start()


@dataclass
class RunSnapshot:
    index: TaskStateIndex
    task_states: TaskStates
    time: datetime

    @cached_property
    def tiles(self) -> TaskStates:
        return {name: steps for name, steps in self.task_states.items() if name != RUN_SCOPE}

    @cached_property
    def tasks(self) -> list[tuple[str, TaskState]]:
        return [task for steps in self.task_states.values() for task in steps.items()]

    @cached_property
    def item_ids(self) -> dict[str, list[str]]:
        """IDs of the run's current items, by part."""
        plan, caches = self.index.run.plan, self.index.items
        items = [(step, task.item_id) for step, task in self.tasks if task.item_id]
        if plan.search:  # The first step searches for its scenes at run time.
            first_step = self.index.steps[0]
            first_ids = [item_id for step, item_id in items if step == first_step]
            caches[first_step].load(first_ids)
            for item_id in first_ids:
                items += caches[first_step].get(item_id).sources
        survey_ids = sorted(caches[SURVEY_COLLECTION].versions.keys() - {"collection"})
        parts = group_item_ids(plan, self.index.steps, items, survey_ids)
        return {part: ids for part, ids in parts.items() if ids}

    @cached_property
    def state(self) -> str:
        return classify_run(self.index.run.plan, {task.state for _, task in self.tasks})

    def get_items(self, part: str) -> list[CachedItem]:
        cache, ids = self.index.items[part], self.item_ids.get(part, [])
        cache.load(ids)
        return [item for item in map(cache.get_cached, ids) if item]

    def get_item(self, tile_id: str, step: str) -> CachedItem | None:
        task = self.task_states[tile_id].get(step)
        return self.index.items[step].get(task.item_id) if task and task.item_id else None

    def get_outputs(self, tile_id: str) -> list[CachedItem]:
        return [
            item for step in self.task_states[tile_id] if (item := self.get_item(tile_id, step))
        ]


class RunMonitor:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._paths = store, RunPaths(name)
        self._lock = threading.Lock()
        self._scanner, self._attempt_loader = BackgroundWorker(), BackgroundWorker()
        self._snapshot: RunSnapshot | None = None
        self._scan_end_time, self._scan_duration_s = 0.0, 0.0
        self._has_failed = False

    def get_snapshot(self, *, wait: bool = True) -> RunSnapshot:
        """Scan the run and return a snapshot.

        Without `wait`, a slow scan runs in the background and the previous snapshot is returned.
        """
        now, previous = monotonic(), self._snapshot
        if wait or not previous or self._has_failed or self._scan_duration_s < _SLOW_SCAN_S:
            return self._refresh_snapshot(now)
        self._scanner.start(lambda: self._refresh_snapshot(now))
        return previous

    def get_recent_snapshot(self) -> RunSnapshot:
        """Return a snapshot up to _SNAPSHOT_TTL_S old, for bursts of requests such as map tiles."""
        is_recent = monotonic() - self._scan_end_time < _SNAPSHOT_TTL_S
        return self._snapshot if self._snapshot and is_recent else self.get_snapshot(wait=False)

    def try_load_attempts(self, snapshot: RunSnapshot) -> bool:
        """Load uncached attempts, in the background if many; return whether all are loaded."""
        attempts = snapshot.index.attempts
        if len(stale_stems := attempts.find_stale(attempts.versions)) > _MAX_BLOCKING_READS:
            self._attempt_loader.start(lambda: attempts.load(stale_stems))
            return False
        attempts.load(stale_stems)
        return True

    def _refresh_snapshot(self, request_time: float) -> RunSnapshot:
        with self._lock:
            is_current = self._scan_end_time - self._scan_duration_s > request_time
            if self._snapshot and is_current and not self._has_failed:
                return self._snapshot
            try:
                self._snapshot, self._has_failed = self._take_snapshot(), False
            except Exception:
                # The next request then scans synchronously, so that it receives the error.
                self._has_failed = True
                raise
            return self._snapshot

    def _take_snapshot(self) -> RunSnapshot:
        start_time, previous = monotonic(), self._snapshot
        if (pointer := self._store.read(self._paths.pointer_path)) is None:
            raise ResourceNotFoundError(f"There is no run named {self._paths.name}.")
        if previous and previous.index.run.key == orjson.loads(pointer)["plan"]:
            index, duration_s = previous.index, self._scan_duration_s
            is_complete = previous.state == "complete"
            cooldown_s = _COMPLETE_COOLDOWN_S if is_complete else _COOLDOWN_FACTOR * duration_s
            if duration_s >= _SLOW_SCAN_S and start_time - self._scan_end_time < cooldown_s:
                return previous
        else:
            run = Run.open(self._store.url, self._paths.name)
            index = TaskStateIndex(
                get_product(run.plan.product), run, previous.index if previous else None
            )
        snapshot = RunSnapshot(index, index.scan_tasks(), datetime.now(UTC))
        self._scan_end_time = monotonic()
        self._scan_duration_s = self._scan_end_time - start_time
        return snapshot


class StoreMonitor:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._monitors: dict[str, RunMonitor] = {}

    def get_run(self, name: str) -> RunMonitor:
        if name not in self._monitors:
            if not (
                re.fullmatch(NAME_PATTERN, name) and self.store.exists(RunPaths(name).pointer_path)
            ):
                raise ResourceNotFoundError(f"There is no run named {name}.")
            self._monitors.setdefault(name, RunMonitor(self.store, name))
        return self._monitors[name]

    def get_snapshots(self, *, wait: bool = True) -> tuple[dict[str, RunSnapshot], dict[str, str]]:
        """Return the snapshots of readable runs and the errors of unreadable ones, by run name."""

        def try_get_snapshot(name: str) -> RunSnapshot | str | None:
            try:
                return self.get_run(name).get_snapshot(wait=wait)
            except ResourceNotFoundError:
                return None  # still being planned
            except (TreecensusError, ValueError, KeyError) as error:
                return format_error(error)

        names = self.store.list_directories(RUNS_DIRECTORY)
        results = dict(
            zip(names, prefetch_map(try_get_snapshot, names, REQUEST_THREADS), strict=True)
        )
        return (
            {name: result for name, result in results.items() if isinstance(result, RunSnapshot)},
            {name: result for name, result in results.items() if isinstance(result, str)},
        )

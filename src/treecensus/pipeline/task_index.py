"""The state of each task of a plan, derived from directory listings to minimize file reads."""

from collections import defaultdict
from functools import cached_property
from itertools import cycle
from typing import Any

from treecensus.pipeline.catalog.json_cache import CachedItem, JsonCache
from treecensus.pipeline.catalog.layout import SURVEY_COLLECTION
from treecensus.pipeline.heartbeat import RUN_SCOPE, Attempt, AttemptName, get_attempts_prefix
from treecensus.pipeline.plan import Run, TilePlan
from treecensus.pipeline.step import ProductPipeline, RunStep, Step, TileStep
from treecensus.pipeline.task_state import (
    TaskFailure,
    TaskKeyResolver,
    TaskState,
    TaskStates,
    classify_task,
    format_item_id,
    format_task_name,
    list_missing_upstream,
    select_summary_inputs,
)

# The ID of each current item, by tile and step.
type ItemIdsByTile = dict[str, dict[str, str]]


class TaskStateIndex:
    def __init__(
        self, product: ProductPipeline, run: Run, previous: TaskStateIndex | None = None
    ) -> None:
        store, paths = run.store, run.paths
        self.run, self.product = run, product.truncate_steps(run.plan.until)
        self.steps = [step.name for step in self.product.tile_steps]
        self.summary_step = self.product.summary_step.name
        self.items: dict[str, JsonCache[CachedItem]] = {
            part: JsonCache(store, paths.get_part_directory(part), CachedItem.from_bytes)
            for part in (*run.plan.inputs, *self.steps, self.summary_step, SURVEY_COLLECTION)
        } | (previous.items if previous else {})
        self.attempts = JsonCache(store, get_attempts_prefix(run), Attempt.model_validate_json)
        self._failures = JsonCache(
            store, paths.get_failures_directory(run.key), TaskFailure.model_validate_json
        )
        self._key_resolver = TaskKeyResolver(run)
        self._key_cache: dict[tuple[str, str], tuple[object, str]] = {}

    def get_tile_plan(self, tile: str) -> TilePlan:
        start, end = self.run.plan.tiles[tile]
        return TilePlan.model_validate_json(self._tile_plans_jsonl[start:end])

    @cached_property
    def _tile_plans_jsonl(self) -> bytes:
        return self.run.store.read_required(self.run.tiles_path)

    def scan_tasks(self) -> TaskStates:
        """Return the task states by tile and step; the summary is under RUN_SCOPE."""
        # List items last, so that a task that finishes during the scan is seen as done.
        self.attempts.refresh_listing()
        self._failures.refresh_listing()
        for name in (*self.steps, self.summary_step, SURVEY_COLLECTION):
            self.items[name].refresh_listing()
        attempts_by_task = defaultdict(list)
        known_ids = set(self._key_resolver.read_published_ids().values())
        for stem in self.attempts.versions:
            attempt = AttemptName.from_stem(stem)
            attempts_by_task[attempt.scope, attempt.step].append((attempt.started_us, stem))
            known_ids.add(format_item_id(attempt.scope, attempt.step, attempt.key))
        item_ids: ItemIdsByTile = {tile: {} for tile in self.run.plan.tiles}
        for step in self.product.tile_steps:
            self._resolve_item_ids(step, item_ids, known_ids)
        task_states: TaskStates = {
            tile: {step: TaskState(item_id=ids.get(step)) for step in self.steps}
            for tile, ids in item_ids.items()
        }
        task_states[RUN_SCOPE] = {}
        if not self.run.plan.until:
            summary_id = self._find_summary_id(item_ids, known_ids)
            task_states[RUN_SCOPE][self.summary_step] = TaskState(item_id=summary_id)
        pending: dict[str, TaskState] = {}
        for tile_id, steps in task_states.items():
            for name, task in steps.items():
                task.attempts = [stem for _, stem in sorted(attempts_by_task[tile_id, name])]
            for name, task in steps.items():
                if not task.item_id:
                    pending[format_task_name(tile_id, name)] = task
                    break
                task.state = "done"
        self._classify_pending(pending)
        return task_states

    def _resolve_item_ids(
        self, step: TileStep[Any], item_ids: ItemIdsByTile, known_ids: set[str]
    ) -> None:
        """Set each tile's current item for `step`: one in `known_ids`, else by its cache key."""
        ids_by_tile, ambiguous_tiles = defaultdict(list), []
        for stem in self.items[step.name].versions:
            ids_by_tile[stem.partition("-")[0]].append(stem)
        for tile, ids in item_ids.items():
            if tile in ids_by_tile and not list_missing_upstream(step, ids):
                matches = [stem for stem in ids_by_tile[tile] if stem in known_ids]
                if len(matches) == 1:
                    ids[step.name] = matches[0]
                else:
                    ambiguous_tiles.append(tile)
        for name in step.upstream:
            self.items[name].load(item_ids[tile][name] for tile in ambiguous_tiles)
        for tile in ambiguous_tiles:
            upstream = [self.items[name].get(item_ids[tile][name]) for name in step.upstream]
            key = self._compute_cache_key(step, tile, upstream)
            if (expected_id := format_item_id(tile, step.name, key)) in ids_by_tile[tile]:
                item_ids[tile][step.name] = expected_id

    def _find_summary_id(self, item_ids: ItemIdsByTile, known_ids: set[str]) -> str | None:
        """Return the ID of the summary item whose sources are exactly the completed tiles."""
        step, cache = self.product.summary_step, self.items[self.summary_step]
        input_ids, missing_tiles = select_summary_inputs(step, item_ids)
        sources = list(zip(cycle(step.upstream), input_ids))
        stems = cache.versions.keys() - {"collection"}
        for stem in sorted(stems, key=lambda stem: stem not in known_ids):
            links = {link for link in cache.get(stem).sources if link[0] in step.upstream}
            if links != set(sources):
                continue
            if stem in known_ids:
                return stem
            for name in step.upstream:
                self.items[name].load(source for part, source in sources if part == name)
            upstream = [self.items[name].get(source) for name, source in sources]
            key = self._compute_cache_key(step, RUN_SCOPE, upstream, *missing_tiles)
            if stem == format_item_id(RUN_SCOPE, step.name, key):
                return stem
        return None

    def _compute_cache_key(
        self, step: Step[Any], tile_id: str, upstream: list[CachedItem], *missing_tiles: str
    ) -> str:
        plan, checksums = self.run.plan, {item.id: item.checksums for item in upstream}
        if self._key_cache.get((tile_id, step.name), (None,))[0] != checksums:
            if isinstance(step, TileStep):
                parameters = step.build_parameters(plan, self.get_tile_plan(tile_id))
            else:
                assert isinstance(step, RunStep)
                parameters = step.build_parameters(plan, list(missing_tiles))
            key = self._key_resolver.resolve_key(step, tile_id, parameters, checksums)
            self._key_cache[tile_id, step.name] = checksums, key
        return self._key_cache[tile_id, step.name][1]

    def _classify_pending(self, pending: dict[str, TaskState]) -> None:
        self.attempts.load(task.attempts[-1] for task in pending.values() if task.attempts)
        self._failures.load(pending.keys() & self._failures.versions.keys())
        for name, task in pending.items():
            last_attempt = self.attempts.get(task.attempts[-1]) if task.attempts else None
            failure = self._failures.get(name) if name in self._failures.versions else None
            task.state = classify_task(is_done=False, failure=failure, last_attempt=last_attempt)
            task.failure = failure if task.state == "failed" else None

"""Task execution; a task is done when its output is complete and in the run's catalog."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from importlib.metadata import version
from time import monotonic
from typing import Any

import shapely
from pydantic import BaseModel, ValidationError

from treecensus.errors import (
    ExclusiveCreateUnsupportedError,
    InputError,
    NotReadyError,
    StorageError,
    TreecensusError,
    format_error,
)
from treecensus.io.raster.reader import RasterPool
from treecensus.pipeline.catalog.entries import CatalogEntry, read_discovered_entries
from treecensus.pipeline.catalog.items import (
    apply_overrides,
    format_timestamp,
    publish_item,
    restore_assets,
    to_simplified_geojson,
)
from treecensus.pipeline.catalog.layout import RECORD_FILENAME, get_data_directory, read_json
from treecensus.pipeline.context import ProgressCallback, StepContext
from treecensus.pipeline.heartbeat import Heartbeat
from treecensus.pipeline.input_entries import list_stored_inputs
from treecensus.pipeline.plan import Run, TilePlan
from treecensus.pipeline.scratch import create_scratch_directory
from treecensus.pipeline.step import ProductPipeline, Step, TileStep
from treecensus.pipeline.task_state import (
    TaskFailure,
    TaskKeyResolver,
    format_item_id,
    format_task_name,
    list_missing_upstream,
    select_summary_inputs,
)
from treecensus.runtime import REQUEST_THREADS, prefetch_map

log = logging.getLogger(__name__)
# Large parameters, which the item's geometry and `derived_from` links already describe.
_EXCLUDED_PARAMETERS = {"scenes": True, "reference": True, "area": True, "landcover": {"scenes"}}


@dataclass(frozen=True)
class Task:
    """A step of a run, for one tile or for all, whose upstream outputs exist."""

    run: Run
    step: Step[Any]
    tile: TilePlan | None
    parameters: BaseModel
    upstream: list[CatalogEntry]
    inputs: list[tuple[str, str]]
    key_resolver: TaskKeyResolver

    @cached_property
    def key(self) -> str:
        upstream = {
            entry.id: [asset.checksum for asset in entry.assets.values()] for entry in self.upstream
        }
        return self.key_resolver.resolve_key(self.step, self._tile_id, self.parameters, upstream)

    @property
    def _tile_id(self) -> str | None:
        return self.tile.tile if self.tile else None

    @property
    def output_prefix(self) -> str:
        return get_data_directory(self.step.name, self._tile_id, self.key)

    @property
    def _record_path(self) -> str:
        return f"{self.output_prefix}/{RECORD_FILENAME}"

    @property
    def _failure_path(self) -> str:
        name = format_task_name(self._tile_id, self.step.name)
        return f"{self.run.paths.get_failures_directory(self.run.key)}/{name}.json"

    def read_committed_output(self) -> CatalogEntry | None:
        """Return the output if this run has committed it with its current checksums."""
        if (entry := self.read_cached_output()) is None:
            return None
        path = self.run.paths.get_item_path(entry.collection, entry.id)
        item = restore_assets(read_json(self.run.store, path))
        item_assets = item.get("assets", {})
        item_checksums = {name: asset.get("file:checksum") for name, asset in item_assets.items()}
        checksums_match = item_checksums == {name: a.checksum for name, a in entry.assets.items()}
        year = item.get("properties", {}).get("treecensus:year")
        return entry if item and checksums_match and year == self.run.plan.year else None

    def read_failure(self) -> TaskFailure | None:
        content = self.run.store.read(self._failure_path)
        return TaskFailure.model_validate_json(content) if content else None

    def execute(self, on_progress: ProgressCallback = lambda *_: None) -> CatalogEntry:
        """Compute the output unless any run has cached it, and commit it to this run."""
        try:
            if entry := self.read_cached_output():
                return self._commit_output(self._add_overrides(entry))
            if self.run.plan.step_versions[self.step.name] != self.step.version:
                raise InputError(
                    f"The run {self.run.plan.name} was planned by another version of treecensus, "
                    f"with a different {self.step.name} step. Use that version, or repeat "
                    "`treecensus run`."
                )
            uses_gpu = self.step.resources.uses_gpu
            heartbeat = Heartbeat(self.run, self._tile_id, self.step.name, self.key, uses_gpu)
            with heartbeat.track_attempt(on_progress) as record_progress:
                entry = self._compute_output(record_progress)
                device = entry.properties["treecensus:results"].get("device")
                heartbeat.attempt.gpus |= device == "cuda"
                return self._commit_output(self._add_overrides(entry))
        except Exception as error:
            self.record_failure(error)
            raise

    def _add_overrides(self, entry: CatalogEntry) -> CatalogEntry:
        """Add reconciled crowns to a summary; its key excludes them, since 0.1.0 wrote none."""
        if self.tile or entry.overrides:
            return entry
        from treecensus.pipeline.crown_tables import save_reconciled_crowns

        with self._open_context(lambda *_: None) as context:
            overrides = save_reconciled_crowns(context, entry)
        if overrides:
            entry = entry.model_copy(update={"overrides": overrides})
            self.run.store.overwrite(self._record_path, entry.model_dump_json().encode())
        return entry

    def _commit_output(self, entry: CatalogEntry) -> CatalogEntry:
        run, plan = self.run, self.run.plan
        discovered_entries = read_discovered_entries(entry.assets, run.store)
        publish = partial(publish_item, run.store, run.paths, plan.product)
        list(prefetch_map(publish, discovered_entries, REQUEST_THREADS))
        upstream_ids = [(source.collection, source.id) for source in self.upstream]
        sources = [*self.inputs, *entry.found, *upstream_ids]
        run_properties = {
            **({"treecensus:year": plan.year} if plan.year else {}),
            **({"treecensus:model": plan.card.name} if self.upstream else {}),
        }
        # Apply overrides before publishing the item, so that a complete run has them. Skip them if
        # the run has been replanned, since the items then belong to another plan.
        if entry.overrides and read_json(run.store, run.paths.pointer_path).get("plan") == run.key:
            upstream = {part: entry.overrides.get(part, {}) for part in self.step.upstream}
            apply_overrides(run.store, run.paths, upstream)
        published_entry = entry.model_copy(update={"properties": entry.properties | run_properties})
        publish(published_entry, list(dict.fromkeys(sources)))
        return entry

    def record_failure(self, error: BaseException) -> None:
        exit_status = getattr(error, "exit_status", 1)
        failure = TaskFailure(
            message=format_error(error), exit_status=exit_status, time=datetime.now(UTC)
        )
        # If the store is unreachable, the original error is the one to report.
        with suppress(StorageError):
            self.run.store.overwrite(self._failure_path, failure.model_dump_json().encode())

    def read_cached_output(self) -> CatalogEntry | None:
        """Return the output if any run has stored it and all its assets are complete."""
        try:
            entry = CatalogEntry.model_validate_json(self.run.store.read(self._record_path) or "")
        except ValidationError:  # missing or corrupt
            return None
        sizes = self.run.store.list_sizes(self.output_prefix)
        assets = [*entry.assets.values(), *entry.list_override_assets()]
        return entry if all(asset.is_complete(sizes) for asset in assets) else None

    @contextmanager
    def _open_context(self, on_progress: ProgressCallback) -> Iterator[StepContext]:
        store, compute, prefix = self.run.store, self.run.compute, self.output_prefix
        with create_scratch_directory() as scratch, RasterPool() as pool:
            yield StepContext(store, prefix, scratch, self.upstream, compute, pool, on_progress)

    def _compute_output(self, on_progress: ProgressCallback) -> CatalogEntry:
        store, start_time = self.run.store, monotonic()
        with self._open_context(on_progress) as context:
            results = self.step.function(self.parameters, context)
        discovered = read_discovered_entries(context.assets, store)
        spans: Sequence[TilePlan | CatalogEntry] = [self.tile] if self.tile else self.upstream
        entry = CatalogEntry(
            id=format_item_id(self._tile_id, self.step.name, self.key),
            collection=self.step.name,
            geometry=self.tile.footprint if self.tile else _merge_footprints(self.upstream),
            start=min(span.start for span in spans),
            end=max(span.end for span in spans),
            assets=context.assets,
            found=[(entry.collection, entry.id) for entry in discovered],
            properties={
                "processing:software": {"treecensus": version("treecensus")},
                "processing:datetime": format_timestamp(datetime.now(UTC)),
                "processing:version": str(self.step.version),
                "treecensus:step": self.step.name,
                **({"treecensus:tile": self._tile_id} if self.tile else {}),
                "treecensus:key": self.key,
                "treecensus:seconds": round(monotonic() - start_time, 3),
                "treecensus:parameters": self.parameters.model_dump(
                    mode="json",
                    exclude=_EXCLUDED_PARAMETERS,  # type: ignore[arg-type]
                ),
                "treecensus:results": results,
            },
        )
        return self._write_record(entry)

    def _write_record(self, entry: CatalogEntry) -> CatalogEntry:
        """Write `entry` unless a complete output exists, on which other tasks may depend."""
        content = entry.model_dump_json().encode()
        # After any other error, a concurrent worker's record may exist and must be kept.
        with suppress(ExclusiveCreateUnsupportedError):
            if self.run.store.create(self._record_path, content):
                return entry
        if existing_entry := self.read_cached_output():
            return existing_entry
        # The existing record or its assets are damaged, or the store has no exclusive create.
        self.run.store.overwrite(self._record_path, content)
        return entry


def _merge_footprints(entries: list[CatalogEntry]) -> dict[str, Any]:
    return to_simplified_geojson(
        shapely.union_all([shapely.geometry.shape(entry.geometry) for entry in entries])
    )


class TileTasks:
    """The tasks of one tile, and their completed outputs by step name.

    With `is_started=False`, the store is not read until one of the tasks is needed.
    """

    def __init__(
        self,
        product: ProductPipeline,
        run: Run,
        name: str,
        *,
        is_started: bool = True,
        key_resolver: TaskKeyResolver | None = None,
    ) -> None:
        self._key_resolver = key_resolver or TaskKeyResolver(run)
        self._run, self.name, self._is_started = run, name, is_started
        self._tile: TilePlan | None = None
        self.outputs: dict[str, CatalogEntry] = {}
        for step in product.tile_steps if is_started else ():
            if self.is_ready(step) and (entry := self.build_task(step).read_committed_output()):
                self.outputs[step.name] = entry

    def is_ready(self, step: Step[Any]) -> bool:
        return not list_missing_upstream(step, self.outputs)

    def build_task(self, step: TileStep[Any]) -> Task:
        if missing_steps := " and ".join(list_missing_upstream(step, self.outputs)):
            raise NotReadyError(
                f"{step.name} of {self.name} requires {missing_steps} to be done first."
            )
        run, upstream = self._run, [self.outputs[name] for name in step.upstream]
        self._tile = tile = self._tile or run.read_tile_plan(self.name)
        parameters, inputs = step.build_parameters(run.plan, tile), step.list_inputs(run.plan, tile)
        return Task(run, step, tile, parameters, upstream, inputs, self._key_resolver)

    def read_failure(self, step: TileStep[Any]) -> TaskFailure | None:
        """Return the recorded failure of `step`, if it is ready to run but not done."""
        is_pending = self._is_started and self.is_ready(step) and step.name not in self.outputs
        return self.build_task(step).read_failure() if is_pending else None

    def commit_cached_output(self, step: TileStep[Any]) -> bool:
        """Commit the output of `step` if any run has cached it; return whether one had."""
        if is_cached := self._is_started and self.build_task(step).read_cached_output() is not None:
            self.execute_step(step)
        return is_cached

    def execute_step(
        self, step: TileStep[Any], on_progress: ProgressCallback = lambda *_: None
    ) -> None:
        self.outputs[step.name] = self.build_task(step).execute(on_progress)


def load_tile_tasks(product: ProductPipeline, run: Run) -> list[TileTasks]:
    key_resolver = TaskKeyResolver(run)
    failure_names = run.store.list_sizes(run.paths.get_failures_directory(run.key))
    started_tiles = {name.partition("-")[0] for name in failure_names}
    started_tiles.update(run.store.list_sizes(get_data_directory(product.tile_steps[0].name)))

    def load_tile(tile: str) -> TileTasks:
        return TileTasks(
            product, run, tile, is_started=tile in started_tiles, key_resolver=key_resolver
        )

    return list(prefetch_map(load_tile, run.plan.tiles, REQUEST_THREADS))


def build_summary_task(product: ProductPipeline, run: Run, tiles: list[TileTasks]) -> Task | None:
    """Build the summary task of the completed tiles; None if there are none or `until` is set."""
    step = product.summary_step
    upstream, missing_tiles = select_summary_inputs(step, {t.name: t.outputs for t in tiles})
    if not upstream or run.plan.until:
        return None
    layers = list_stored_inputs(run.plan, *run.plan.layers)
    parameters = step.build_parameters(run.plan, missing_tiles)
    return Task(run, step, None, parameters, upstream, layers, TaskKeyResolver(run))


def execute_tiles(product: ProductPipeline, run: Run, step_name: str, tiles: Sequence[str]) -> None:
    """Run one step for each of `tiles`, and raise any failures only after trying all."""
    step, key_resolver = product.get_tile_step(step_name), TaskKeyResolver(run)
    errors: dict[str, Exception] = {}
    for tile in tiles:
        try:
            TileTasks(product, run, tile, key_resolver=key_resolver).execute_step(step)
            log.info("%s of %s is done", step_name, tile)
        except Exception as error:
            errors[tile] = error
    if errors:
        is_permanent = all(isinstance(error, InputError) for error in errors.values())
        message = " ".join(
            f"{step_name} of {tile} failed: {format_error(error)}" for tile, error in errors.items()
        )
        raise (InputError if is_permanent else TreecensusError)(message)

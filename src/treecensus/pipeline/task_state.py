"""The rules for a task's key and state and for a run's state.

`status` applies them to verified outputs, and `task_index` to directory listings.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from treecensus.io.store import compute_cache_key
from treecensus.pipeline.catalog.collections import KEY_FIELD, PLAN_FIELD, list_published_ids
from treecensus.pipeline.catalog.layout import SURVEY_COLLECTION, read_json
from treecensus.pipeline.heartbeat import RUN_SCOPE, Attempt
from treecensus.pipeline.plan import Plan, Run
from treecensus.pipeline.step import Step

TASK_STATES = ("pending", "running", "stalled", "failed", "done")


class TaskFailure(BaseModel):
    message: str
    exit_status: int
    time: datetime


@dataclass
class TaskState:
    """State of one task: a step of one tile, or the summary."""

    state: str = "pending"
    item_id: str | None = None
    # File stems of the attempt records, oldest first.
    attempts: list[str] = field(default_factory=list)
    failure: TaskFailure | None = None


TaskStates = dict[str, dict[str, TaskState]]


def format_item_id(tile_id: str | None, step_name: str, key: str | None = None) -> str:
    return "-".join(filter(None, (None if tile_id == RUN_SCOPE else tile_id, step_name, key)))


def format_task_name(tile_id: str | None, step_name: str) -> str:
    """Return the stem of a task's failure record."""
    return f"{tile_id or RUN_SCOPE}-{step_name}"


class TaskKeyResolver:
    """Cache keys of one plan's tasks. Tasks share an instance to read the catalog only once."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._collection_key: str | None = None
        # By item ID without its key suffix; None until the catalog is read.
        self._published_ids: dict[str, str] | None = None

    def read_published_ids(self) -> dict[str, str]:
        """Return the IDs of the items that the run's collections link, if written for this plan.

        The steps' collections are read again only after the run's collection has changed.
        """
        run = self._run
        collection = read_json(run.store, run.paths.get_collection_path())
        key = collection.get(KEY_FIELD) if collection.get(PLAN_FIELD) == run.key else None
        if self._published_ids is None or key != self._collection_key:
            links = collection["links"] if key else []
            parts = {link["href"].split("/")[1] for link in links if link["rel"] == "child"}
            self._published_ids = {
                item_id.rpartition("-")[0]: item_id
                for step_name in parts & run.plan.step_versions.keys()
                for item_id in list_published_ids(run.store, run.paths, step_name)
            }
            self._collection_key = key
        return self._published_ids

    def resolve_key(
        self,
        step: Step[Any],
        tile_id: str | None,
        parameters: BaseModel,
        upstream: Mapping[str, Sequence[str | None]],
    ) -> str:
        """Return a task's key. `upstream` has each upstream output's asset checksums, by ID."""
        version = self._run.plan.step_versions[step.name]
        # The plan comes from another release, whose parameters may have had different fields.
        if version != step.version:
            item_ids = self._published_ids
            item_ids = self.read_published_ids() if item_ids is None else item_ids
            if item_id := item_ids.get(format_item_id(tile_id, step.name)):
                return item_id.rpartition("-")[2]
        return compute_cache_key(step.name, version, parameters.model_dump_json(), upstream)


def list_missing_upstream(step: Step[Any], outputs: Mapping[str, object]) -> list[str]:
    """Return the upstream steps that have no output. `step` is ready if there are none."""
    return [name for name in step.upstream if name not in outputs]


def select_summary_inputs[T](
    step: Step[Any], outputs_by_tile: Mapping[str, Mapping[str, T]]
) -> tuple[list[T], list[str]]:
    """Return the outputs that the summary `step` reads, and the tiles that are not ready for it."""
    inputs: list[T] = []
    missing_tiles = []
    for tile_id, outputs in outputs_by_tile.items():
        if list_missing_upstream(step, outputs):
            missing_tiles.append(tile_id)
        else:
            inputs += (outputs[name] for name in step.upstream)
    return inputs, missing_tiles


def classify_task(
    is_done: bool, failure: TaskFailure | None, last_attempt: Attempt | None = None
) -> str:
    """Return one of TASK_STATES; never `running` or `stalled` without `last_attempt`."""
    if is_done:
        return "done"
    # A failure record persists while a later attempt is running or has stalled.
    is_unfinished = last_attempt and last_attempt.outcome == "running"
    if last_attempt and is_unfinished and not (failure and failure.time >= last_attempt.beat):
        return last_attempt.get_state(datetime.now(UTC))
    return "failed" if failure else "pending"


def classify_run(plan: Plan, task_states: set[str]) -> str:
    """Return a run's state. `task_states` include the summary's, unless `plan.until` is set."""
    if task_states == {"done"}:
        return "stopped" if plan.until else "complete"
    if task_states == {"pending"}:
        return "planned"
    return next((state for state in ("running", "stalled") if state in task_states), "partial")


def group_item_ids(
    plan: Plan, step_names: Iterable[str], items: Iterable[tuple[str, str]], survey_ids: list[str]
) -> dict[str, list[str]]:
    """Return a run's current item IDs by collection; `items` are (collection, ID) pairs."""
    groups = {part: list(ids) for part, ids in plan.inputs.items()}
    groups |= {name: [] for name in step_names}
    for part, item_id in items:
        groups.setdefault(part, []).append(item_id)
    if survey_ids:
        groups[SURVEY_COLLECTION] = survey_ids
    return {part: list(dict.fromkeys(ids)) for part, ids in groups.items()}

"""Public API for store maintenance."""

from datetime import timedelta
from os import fspath

from treecensus.errors import InputError
from treecensus.pipeline.context import ProgressCallback
from treecensus.pipeline.maintenance.history import PlanRecord, list_plans, restore_plan
from treecensus.pipeline.maintenance.inventory import list_run_names, open_existing_store
from treecensus.pipeline.maintenance.pruning import PruneResult, prune_store
from treecensus.pipeline.maintenance.repair import repair_store
from treecensus.pipeline.maintenance.verification import VerifyResult, verify_store
from treecensus.pipeline.status import RunStatus
from treecensus.products.registry import PRODUCTS, get_run_product
from treecensus.runtime import isolate_call
from treecensus.typing import PathOrUrl

_MAX_GRACE_HOURS = 1_000_000


@isolate_call
def verify(
    store: PathOrUrl,
    name: str | None = None,
    *,
    quick: bool = False,
    repair: bool = False,
    on_progress: ProgressCallback = lambda *_: None,
) -> VerifyResult:
    """Verify checksums, COGs, STAC validity and completeness of run `name`, or of all runs.

    `quick` compares only file sizes and reads no output. `repair` removes damaged files so that a
    rerun recreates them; without it, nothing is written.
    """
    names = list_run_names(opened_store := open_existing_store(fspath(store)), name)
    result = verify_store(opened_store, names, get_run_product, on_progress, quick=quick)
    if not repair or all(problem.kind == "incomplete" for problem in result.problems):
        return result
    removed_paths = repair_store(opened_store, result.problems, get_run_product)
    content_problems = [
        p for p in result.problems if p.kind in ("checksum", "cog") and p.path not in removed_paths
    ]
    recheck = verify_store(opened_store, names, get_run_product, on_progress, quick=True)
    remaining = recheck.problems + content_problems
    return result.model_copy(update={"problems": remaining, "removed": removed_paths})


@isolate_call
def prune(
    store: PathOrUrl,
    name: str | None = None,
    *,
    delete: bool = False,
    grace_hours: float = 24,
    on_progress: ProgressCallback = lambda *_: None,
) -> PruneResult:
    """List the superseded files of run `name`, or of all runs; with `delete`, remove them.

    Files that no item references, such as those of killed steps, qualify once `grace_hours` old.
    """
    if not 0 <= grace_hours <= _MAX_GRACE_HOURS:
        raise InputError(
            f"`grace_hours` must be from 0 to {_MAX_GRACE_HOURS:,} hours, got {grace_hours}."
        )
    grace = timedelta(hours=grace_hours)
    step_names = {step for product in PRODUCTS.values() for step in product.step_versions}
    opened_store = open_existing_store(fspath(store))
    return prune_store(
        opened_store, name, get_run_product, step_names, grace, on_progress, delete=delete
    )


@isolate_call
def history(store: PathOrUrl, name: str) -> list[PlanRecord]:
    """List the unpruned plans of run `name`, with their settings and totals."""
    return list_plans(open_existing_store(fspath(store)), name, get_run_product)


@isolate_call
def restore(store: PathOrUrl, name: str, key: str) -> RunStatus:
    """Make the earlier plan `key` and its results current, without recomputing anything."""
    return restore_plan(open_existing_store(fspath(store)), name, key, get_run_product)

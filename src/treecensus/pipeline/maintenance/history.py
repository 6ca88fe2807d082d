"""Listing and restoring the earlier plans of a run."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from treecensus.errors import InputError
from treecensus.io.store import Store
from treecensus.pipeline.backlog import recommit_outputs
from treecensus.pipeline.catalog.layout import RunPaths
from treecensus.pipeline.maintenance.inventory import ProductResolver, read_plan
from treecensus.pipeline.plan import Run
from treecensus.pipeline.status import RunState, RunStatus, publish_status, read_status


class PlanRecord(BaseModel):
    key: str
    is_current: bool
    first_planned: datetime
    state: RunState
    settings: dict[str, Any]
    totals: dict[str, Any] | None


def list_plans(store: Store, name: str, resolve_product: ProductResolver) -> list[PlanRecord]:
    """List the plans of run `name`, oldest first."""
    current_run, records = Run.open(store.url, name), []
    for key in _list_plan_keys(store, current_run.paths):
        run = Run.open(store.url, name, key)
        plan, status = run.plan, read_status(resolve_product(run), run)
        settings = plan.model_dump(mode="json", include={"product", "year", "until", "imagery_km2"})
        model = f"{plan.card.name} ({str(plan.model.checksum)[4:12]})"
        record = PlanRecord(
            key=key,
            is_current=key == current_run.key,
            first_planned=store.walk(run.plan_directory)[
                f"{run.plan_directory}/plan.json"
            ].modified,
            state=status.state,
            settings=settings | {"scenes": status.scenes, "model": model} | plan.method,
            totals=status.totals,
        )
        records.append(record)
    return sorted(records, key=lambda record: record.first_planned)


def restore_plan(store: Store, name: str, key: str, resolve_product: ProductResolver) -> RunStatus:
    paths = Run.open(store.url, name).paths
    if key not in (keys := _list_plan_keys(store, paths)):
        raise InputError(f"The run {name} has no plan {key}. Available plans: {', '.join(keys)}.")
    run = Run.open(store.url, name, key)
    run.save(store.read_required(run.tiles_path))
    return publish_status(product := resolve_product(run), run, recommit_outputs(product, run))


def _list_plan_keys(store: Store, paths: RunPaths) -> list[str]:
    keys = store.list_directories(paths.get_plan_directory("").rstrip("/"))
    return [key for key in keys if read_plan(store, paths, key)]

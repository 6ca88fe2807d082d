"""Progress, throughput and cost of a run, and the attempt history of a tile."""

import shlex
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta

from treecensus.pipeline.catalog.json_cache import CachedItem
from treecensus.pipeline.heartbeat import RUN_SCOPE, Attempt
from treecensus.pipeline.prices import PriceConfig
from treecensus.pipeline.steps import mosaic
from treecensus.pipeline.task_state import TASK_STATES
from treecensus.server.dashboard.layers import read_manifest
from treecensus.server.dashboard.monitor import RunSnapshot
from treecensus.typing import Json

# Time window for the worker count and the failure rate.
_RECENT_WINDOW = timedelta(hours=1)
_MAX_SCENES = 500


def build_overview(snapshot: RunSnapshot, prices: PriceConfig, attempts_loaded: bool) -> Json:
    """Summarize a run; statistics that need every attempt are None until `attempts_loaded`."""
    index, plan = snapshot.index, snapshot.index.run.plan
    counts = Counter((step, task.state) for step, task in snapshot.tasks)
    summary = snapshot.get_item(RUN_SCOPE, index.summary_step)
    statistics = dict.fromkeys(("cost_usd", "busy_s", "km2_per_hour", "left_s", "last_activity"))
    return {
        "name": plan.name,
        "product": plan.product,
        "year": plan.year,
        "model": plan.card.name,
        "state": snapshot.state,
        "time": snapshot.time,
        "imagery_km2": plan.imagery_km2,
        "tiles": len(plan.tiles),
        "tiles_done": sum(
            steps[index.steps[-1]].state == "done" for steps in snapshot.tiles.values()
        ),
        "steps": {
            step: {state: counts[step, state] for state in TASK_STATES} for step in index.steps
        },
        "summary": next((task.state for task in snapshot.task_states[RUN_SCOPE].values()), None),
        "totals": summary and summary.results,
    } | (statistics | _compute_statistics(snapshot, prices) if attempts_loaded else statistics)


def get_cached_attempts(snapshot: RunSnapshot) -> list[Attempt]:
    stems = (stem for _, task in snapshot.tasks for stem in task.attempts)
    return [attempt for attempt in map(snapshot.index.attempts.get_cached, stems) if attempt]


def _compute_statistics(snapshot: RunSnapshot, prices: PriceConfig) -> Json:
    index, plan, attempts = snapshot.index, snapshot.index.run.plan, get_cached_attempts(snapshot)
    if not attempts:
        return {"cost_usd": 0, "busy_s": 0}
    # Per step: the remaining pixels, and the pixels that this plan computed with their duration.
    remaining_px: Counter[str] = Counter()
    computed_px: Counter[str] = Counter()
    seconds: dict[str, float] = dict.fromkeys(index.steps, 0)
    for tile, steps in snapshot.tiles.items():
        has_failed = any(task.state == "failed" for task in steps.values())
        for step, task in steps.items():
            attempt = index.attempts.get_cached(task.attempts[-1]) if task.attempts else None
            fraction = attempt.progress if attempt and task.state in ("running", "done") else 0
            if attempt and fraction:
                computed_px[step] += round(fraction * plan.tile_pixels[tile])
                seconds[step] += attempt.duration_s
            if task.state != "done" and not has_failed:
                remaining_px[step] += round((1 - fraction) * plan.tile_pixels[tile])
    busy_s, last_activity = _compute_busy_s(attempts), max(attempt.beat for attempt in attempts)
    statistics: Json = {
        "cost_usd": sum(attempt.compute_cost(prices) for attempt in attempts),
        "busy_s": busy_s,
        "last_activity": last_activity,
    }
    if busy_s and computed_px:
        # A step without timings is assumed to run at the mean rate of the other steps.
        mean_s_per_px = sum(seconds.values()) / computed_px.total()
        s_per_px = {
            step: seconds[step] / computed_px[step] if computed_px[step] else mean_s_per_px
            for step in seconds
        }
        km2_per_px = plan.imagery_km2 / max(sum(plan.tile_pixels.values()), 1)
        equivalent_px = sum(seconds.values()) / (sum(s_per_px.values()) or 1)
        statistics["km2_per_hour"] = equivalent_px * km2_per_px / busy_s * 3600
        if snapshot.state == "running" and remaining_px.total():
            concurrency = _compute_concurrency(attempts, last_activity - _RECENT_WINDOW)
            statistics["left_s"] = (
                sum(remaining_px[step] * s_per_px[step] for step in s_per_px) / concurrency
            )
    return statistics


def _compute_busy_s(attempts: Iterable[Attempt]) -> float:
    """Return the seconds during which any attempt was running, excluding idle gaps."""
    total, end = timedelta(), None
    for attempt in sorted(attempts, key=lambda attempt: attempt.started):
        start = max(attempt.started, end or attempt.started)
        end = max(attempt.beat, start)
        total += end - start
    return total.total_seconds()


def _compute_concurrency(attempts: list[Attempt], since: datetime) -> float:
    """Return the mean number of concurrent attempts after `since`, at least 1."""
    recent = [
        a if a.started > since else a.model_copy(update={"started": since})
        for a in attempts
        if a.beat > since
    ]
    return max(sum(attempt.duration_s for attempt in recent) / (_compute_busy_s(recent) or 1), 1)


def count_recent_outcomes(snapshot: RunSnapshot) -> Counter[str]:
    since = snapshot.time - _RECENT_WINDOW
    return Counter(
        a.get_state(snapshot.time) for a in get_cached_attempts(snapshot) if a.beat > since
    )


def get_tile_history(
    snapshot: RunSnapshot, tile_id: str, prices: PriceConfig, argo_url: str | None
) -> Json:
    index, run = snapshot.index, snapshot.index.run
    steps = []
    for step, task in snapshot.task_states[tile_id].items():
        item = snapshot.get_item(tile_id, step)
        index.attempts.load(task.attempts)
        attempts = [
            attempt.model_dump(exclude={"outcome", "argo_node"})
            | {
                # An attempt that was superseded while still marked as running was lost.
                "state": "lost"
                if attempt.outcome == "running" and (age or task.state in ("done", "failed"))
                else attempt.get_state(snapshot.time),
                "seconds": attempt.duration_s,
                "cost_usd": attempt.compute_cost(prices),
                "argo": _build_argo_link(argo_url, attempt),
            }
            for age, attempt in enumerate(map(index.attempts.get, task.attempts[::-1]))
        ]
        steps.append(
            {
                "name": step,
                "state": task.state,
                "attempts": attempts[::-1],
                "failure": task.failure and task.failure.model_dump(),
                "item": item and {"id": item.id, "collection": item.collection},
                "seconds": item and item.properties["treecensus:seconds"],
                "results": item and item.results,
                "sources": _list_sources(item)[:_MAX_SCENES] if item else [],
            }
        )
    run_args = ["--store", run.store.url, "--name", run.plan.name]
    tile_args = [] if tile_id == RUN_SCOPE else ["--tile", tile_id]
    commands = [["step", s["name"], *tile_args, *run_args] for s in steps if s["state"] != "done"]
    if commands and tile_args and not run.plan.until:
        commands.append(["step", index.summary_step, *run_args])
    scenes = _list_scenes(snapshot, tile_id) if tile_args else []
    return {
        "name": tile_id,
        "steps": steps,
        "scenes": scenes[:_MAX_SCENES],
        "scene_count": len(scenes),
        "command": " &&\n".join(shlex.join(["treecensus", *map(str, c)]) for c in commands),
    }


def _build_argo_link(argo_url: str | None, attempt: Attempt) -> str | None:
    """Return the Argo UI link of `attempt`, whose node ID is `<workflow>-<number>`."""
    if not (argo_url and (node := attempt.argo_node)):
        return None
    return f"{argo_url.rstrip('/')}/{node.rpartition('-')[0]}?nodeId={node}"


def _list_sources(item: CachedItem) -> list[Json]:
    run = item.properties["treecensus:run"]
    return [{"collection": f"{run}:{part}", "id": source} for part, source in item.sources]


def _list_scenes(snapshot: RunSnapshot, tile: str) -> list[Json]:
    """List the scenes that the mosaic of `tile` used, or the planned ones until it exists."""
    if snapshot.task_states[tile][mosaic.NAME].item_id:
        scenes = read_manifest(snapshot, tile).scenes
    else:
        scenes = snapshot.index.get_tile_plan(tile).scenes
    return [{"name": scene.name, "date": scene.date or scene.year} for scene in scenes]

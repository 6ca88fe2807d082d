"""Dashboard routes: the HTML page, its JSON API and map tiles."""

from pathlib import Path as FilePath
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, FastAPI, Path, Query, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from xstatic.pkg import leaflet

from treecensus.errors import InputError
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import compute_cache_key
from treecensus.pipeline.heartbeat import RUN_SCOPE
from treecensus.pipeline.prices import PriceConfig
from treecensus.pipeline.task_state import TASK_STATES, TaskState
from treecensus.server.dashboard.layers import IMAGERY_LAYER, query_crowns
from treecensus.server.dashboard.monitor import ResourceNotFoundError, RunSnapshot, StoreMonitor
from treecensus.server.dashboard.progress import build_overview, get_tile_history
from treecensus.server.dashboard.quality import QualityChecker
from treecensus.server.dashboard.tiles import describe_layers, get_footprint_bounds, render_tile

_STATIC_DIRECTORY = FilePath(__file__).with_name("static")
_MAX_CROWN_DEGREES = 0.25
TileCoordinate = Annotated[int, Path(ge=0)]
Degrees = Annotated[float, Query(ge=-360, le=360)]


def _to_json_response(content: Any) -> Response:
    return Response(orjson.dumps(content, default=list), media_type="application/json")


def _get_stage(steps: dict[str, TaskState]) -> tuple[int, int]:
    """Return the index of a tile's current step, and the index of its state in TASK_STATES."""
    states = [task.state for task in steps.values()]
    unfinished_indices = (index for index, state in enumerate(states) if state != "done")
    step_index = next(unfinished_indices, len(states) - 1)
    return step_index, TASK_STATES.index(states[step_index])


def _list_footprints(snapshot: RunSnapshot) -> list[list[float]]:
    """List each tile's imagery bounds; empty above 16 tiles, where the tile grid suffices."""
    tiles = snapshot.tiles
    return [get_footprint_bounds(snapshot, tile) for tile in tiles] if len(tiles) <= 16 else []


def add_dashboard_routes(
    app: FastAPI,
    monitor: StoreMonitor,
    pool: RasterPool,
    prices: PriceConfig,
    argo_url: str | None,
    public: bool,
) -> None:
    router, checker = APIRouter(prefix="/api/runs"), QualityChecker(pool)

    def get_overview(name: str, snapshot: RunSnapshot) -> dict[str, Any]:
        return build_overview(snapshot, prices, monitor.get_run(name).try_load_attempts(snapshot))

    @app.get("/")
    def get_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    @router.get("")
    def list_runs() -> Response:
        snapshots, errors = monitor.get_snapshots(wait=False)
        overviews = [get_overview(name, snapshot) for name, snapshot in snapshots.items()]
        return _to_json_response({"store": monitor.store.url, "runs": overviews, "faults": errors})

    @router.get("/{name}")
    def get_run(name: str) -> Response:
        snapshot = monitor.get_run(name).get_snapshot(wait=False)
        run_overview = get_overview(name, snapshot)
        # Start quality checks only after the statistics load, since both read the same store.
        flags, unchecked_count = checker.get_flags(
            snapshot, start=run_overview["cost_usd"] is not None
        )
        details = {
            "states": TASK_STATES,
            "stages": {tile: _get_stage(steps) for tile, steps in snapshot.tiles.items()},
            "without_imagery": snapshot.index.run.plan.tiles_without_imagery,
            "footprints": _list_footprints(snapshot),
            "flags": flags,
            "unchecked": unchecked_count,
            # Changes with the results, so that browsers can cache map tiles per version.
            "version": compute_cache_key(snapshot.item_ids),
            "results": describe_layers(snapshot, with_imagery=not public),
        }
        return _to_json_response(run_overview | details)

    @router.get("/{name}/tiles/{tile}")
    def get_tile(name: str, tile: str) -> Response:
        if tile not in (snapshot := monitor.get_run(name).get_snapshot(wait=False)).task_states:
            raise ResourceNotFoundError(f"The run {name} has no tile {tile}.")
        bounds = None if tile == RUN_SCOPE else get_footprint_bounds(snapshot, tile)
        history = get_tile_history(snapshot, tile, prices, argo_url)
        return _to_json_response(history | {"bounds": bounds})

    @router.get("/{name}/layers/{layer}/{z}/{x}/{y}.png")
    def get_map_tile(
        name: str, layer: str, z: TileCoordinate, x: TileCoordinate, y: TileCoordinate
    ) -> Response:
        if public and layer == IMAGERY_LAYER:
            raise ResourceNotFoundError("Imagery is not served in --public mode.")
        content = render_tile(monitor.get_run(name).get_recent_snapshot(), pool, layer, z, x, y)
        headers = {"Cache-Control": "private, max-age=300"}
        return Response(content, 200 if content else 204, headers, "image/png")

    @router.get("/{name}/crowns")
    def get_crowns(
        name: str, west: Degrees, south: Degrees, east: Degrees, north: Degrees
    ) -> Response:
        if max(east - west, north - south) > _MAX_CROWN_DEGREES:
            raise InputError(
                f"The bounding box of a crown query must not exceed {_MAX_CROWN_DEGREES}° per side."
            )
        snapshot = monitor.get_run(name).get_recent_snapshot()
        return _to_json_response(query_crowns(snapshot, (west, south, east, north)))

    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.mount("/leaflet", StaticFiles(directory=leaflet.BASE_DIR))

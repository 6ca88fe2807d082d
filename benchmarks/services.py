"""The dashboard and STAC API at the scale of Africa, on items cloned from a synthetic run.

`python -m benchmarks.services dashboard [SCREENSHOT]` needs weed and chromium.

`python -m benchmarks.services search` needs postgres with PostGIS.
"""

import json
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import perf_counter, sleep

import numpy as np
from pypgstac.load import Loader

import treecensus
from benchmarks.continent import AFRICA
from testkit.imagery import write_scene
from testkit.programs import start_seaweedfs, wait_until
from testkit.services import PostgresServer, open_browser_page, serve_in_subprocess
from treecensus.cli.demo.landscape import generate_landscape
from treecensus.geo.grid.tiles import Tile, find_intersecting_tiles
from treecensus.io.store import Store, resolve_filesystem
from treecensus.io.vector.aoi import read_area
from treecensus.pipeline.catalog.items import to_simplified_geojson
from treecensus.pipeline.heartbeat import Attempt, get_attempts_prefix
from treecensus.pipeline.plan import Run, serialize_tile_plans
from treecensus.pipeline.task_state import TaskFailure
from treecensus.server.dashboard.monitor import StoreMonitor
from treecensus.server.indexer import open_database
from treecensus.server.serializers import build_api_collection, to_api_item

STEP_DURATIONS_S = {"mosaic": 900, "infer": 600, "postprocess": 300}
ITEM_COUNT, SEARCH_COUNT = 250_000, 100


class TemplateRun:
    """A real single-tile run whose items are cloned to every tile."""

    def __init__(self, directory: Path) -> None:
        imagery = write_scene(directory / "a_20200715.tif", generate_landscape(480, 640).bands)
        status = treecensus.run(
            "tree-cover", imagery=imagery, store=directory / "seed", name="africa"
        )
        self.run, (self.tile,) = Run.open(status.store, "africa"), status.tiles
        paths = {
            step: self.run.paths.get_item_path(step, status.items[step][0])
            for step in STEP_DURATIONS_S
        }
        self._texts = {
            step: self.run.store.read_required(path).decode() for step, path in paths.items()
        }
        self.tiles = find_intersecting_tiles(read_area(str(AFRICA)))
        self._outlines = {tile: to_simplified_geojson(tile.polygon) for tile in self.tiles}

    def clone_item(self, step: str, tile: Tile, name: str = "africa", year: int = 2020) -> dict:
        text = self._texts[step].replace(f"{self.tile}-", f"{tile.name}-").replace("africa", name)
        item = json.loads(text.replace("2020-07-15T", f"{year}-07-{tile.south % 28 + 1:02}T"))
        item["properties"] |= {"treecensus:tile": tile.name, "treecensus:year": year}
        return item | {"geometry": self._outlines[tile], "bbox": list(tile.polygon.bounds)}


def generate_run_files(template: TemplateRun, run: Run) -> Iterator[tuple[str, bytes]]:
    """Yield the files of a nearly complete run, with some running, failed and stalled tiles."""
    now, paths = datetime.now(UTC), run.paths
    for index, tile in enumerate(template.tiles):
        remaining = len(template.tiles) - index
        done_count = remaining % 3 if remaining <= 36 or index % 397 == 200 else 3
        start = now - timedelta(seconds=1800 + 50 * remaining)
        for step_index, (step, seconds) in enumerate(
            list(STEP_DURATIONS_S.items())[: done_count + 1]
        ):
            item, end = template.clone_item(step, tile), start + timedelta(seconds=seconds)
            attempt = Attempt(
                started=start, beat=end, worker="worker", cores=4, gpus=step == "infer"
            )
            if step_index < done_count:
                attempt.outcome, attempt.progress = "done", 1
                yield paths.get_item_path(step, item["id"]), json.dumps(item).encode()
            elif remaining <= 36:
                # A future heartbeat keeps these running until the benchmark ends.
                attempt.beat, attempt.progress = now + timedelta(minutes=5), 0.5
            elif index % 2:
                attempt.outcome, attempt.error = "failed", "A synthetic failure."
                failure = TaskFailure(message=attempt.error, exit_status=1, time=end)
                path = f"{paths.get_failures_directory(run.key)}/{tile.name}-{step}.json"
                yield path, failure.model_dump_json().encode()
            path = f"{get_attempts_prefix(run)}/{item['id']}-{start.timestamp() * 1e6:.0f}.json"
            yield path, attempt.model_dump_json().encode()
            start = end


def populate_store(template: TemplateRun, url: str) -> int:
    filesystem, root = resolve_filesystem(url)
    filesystem.mkdir(root)
    filesystem.put(f"{template.run.store.url}/data/", f"{root}/data/", recursive=True)
    tile_plan = template.run.read_tile_plan(template.tile)
    tile_plans, spans = serialize_tile_plans(
        [tile_plan.model_copy(update={"tile": tile.name}) for tile in template.tiles]
    )
    sizes = {"tile_pixels": dict.fromkeys(spans, 12 * 10**8), "imagery_km2": 30e6, "inputs": {}}
    plan = template.run.plan.model_copy(update={"tiles": spans, **sizes})
    (run := Run(Store(url), template.run.key, plan, template.run.compute)).save(tile_plans)
    contents = {f"{root}/{path}": content for path, content in generate_run_files(template, run)}
    filesystem.pipe(contents, batch_size=16)
    return len(contents)


def benchmark_dashboard(directory: Path, screenshot_path: str | None = None) -> None:
    template, url = TemplateRun(directory), "s3://africa"
    with start_seaweedfs(directory / "s3") as variables:
        os.environ.update(variables)
        print(
            f"{len(template.tiles):,} tiles, {populate_store(template, url):,} files on SeaweedFS"
        )
        _count_requests(url)
        with open_browser_page() as page, serve_in_subprocess(url) as server:
            seconds, server_start_time = [], perf_counter()
            for _ in range(6):
                page.goto("about:blank")
                start_time = perf_counter()
                page.goto(f"{server.base_url}/#run=africa")
                page.wait_for_selector(f"#map[data-tiles='{len(template.tiles)}']", timeout=120_000)
                page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
                seconds.append(perf_counter() - start_time)
                sleep(1)
            print(f"Run page, first load: {seconds[0]:.2f} s")
            median, slowest = np.median(seconds[1:]), max(seconds[1:])
            print(f"Run page, later loads: median {median:.2f} s, slowest {slowest:.2f} s")
            wait_until(lambda: server.get("/api/runs").json()["runs"][0]["cost_usd"])
            print(
                f"Cost and speed appear {perf_counter() - server_start_time:.0f} s after the "
                "server is up"
            )
            if screenshot_path:
                sleep(4)
                page.screenshot(path=screenshot_path)


def _count_requests(url: str) -> None:
    counts, client = Counter(), resolve_filesystem(url)[0].s3
    client.meta.events.register("before-call.s3", lambda model, **_: counts.update([model.name]))
    monitor = StoreMonitor(Store(url)).get_run("africa")
    for name, scan in (
        ("Initial scan", monitor.get_snapshot),
        ("Refresh", lambda: monitor.get_recent_snapshot().index.scan_tasks()),
    ):
        counts.clear()
        start_time = perf_counter()
        scan()
        print(f"{name}: {perf_counter() - start_time:.1f} s, requests {dict(counts)}")


def benchmark_search(directory: Path) -> None:
    template = TemplateRun(directory)
    runs = {
        f"africa-{n}": 2016 + n % 10 for n in range(-(-ITEM_COUNT // (3 * len(template.tiles))))
    }
    with PostgresServer() as postgres:
        os.environ.update(postgres.env)
        start_time = perf_counter()
        with open_database() as database:
            loader, now = Loader(database), datetime.now(UTC)
            for name, year in runs.items():
                plan = template.run.plan.model_copy(update={"name": name})
                collections = (
                    build_api_collection(plan, step, [-18, -35, 52, 38], now, now)
                    for step in STEP_DURATIONS_S
                )
                loader.load_collections(collections)
                items = (
                    template.clone_item(step, tile, name, year)
                    for step in STEP_DURATIONS_S
                    for tile in template.tiles
                )
                loader.load_items(map(to_api_item, items))
            database.connect().execute("ANALYZE items")
            count = database.query_one("SELECT count(*) FROM items")
        print(f"{count:,} items of {len(runs)} runs loaded in {perf_counter() - start_time:.0f} s")
        (directory / "empty").mkdir()
        with serve_in_subprocess(directory / "empty", "--database") as server:
            time_searches(server, template.tiles, runs)


def time_searches(server, tiles: list[Tile], runs: dict[str, int]) -> None:
    def build_equality_filter(name: str, value: object) -> dict:
        return {"op": "=", "args": [{"property": f"treecensus:{name}"}, value]}

    rng, seconds = random.Random(0), {}
    for _ in range(SEARCH_COUNT):
        tile, run = rng.choice(tiles), rng.choice(list(runs))
        bbox_query = {"bbox": [tile.west - 1, tile.south - 1, tile.west + 2, tile.south + 2]}
        collection_query, year = {"collections": [f"{run}:postprocess"]}, runs[run]
        run_step_filter = {
            "op": "and",
            "args": [build_equality_filter("run", run), build_equality_filter("step", "infer")],
        }
        for kind, body in {
            "a bbox, in one collection": collection_query | bbox_query,
            "one collection, sorted by tile": collection_query
            | {"sortby": [{"field": "treecensus:tile", "direction": "desc"}]},
            "a bbox and a year": bbox_query
            | {"datetime": f"{year}-01-01T00:00:00Z/{year}-12-31T00:00:00Z"},
            "a bbox": bbox_query,
            "CQL2: a tile": {"filter": build_equality_filter("tile", tile.name)},
            "CQL2: a run and a step": {"filter": run_step_filter},
        }.items():
            start_time = perf_counter()
            features = server.post("/stac/search", json=body).raise_for_status().json()["features"]
            seconds.setdefault(kind, []).append(perf_counter() - start_time)
            assert features, kind
    seconds["all"] = np.concatenate(list(seconds.values()))
    for kind, times in seconds.items():
        median, p95 = 1000 * np.percentile(times, [50, 95])
        print(f"{kind:32} median {median:4.0f} ms, 95th percentile {p95:4.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = {"dashboard": benchmark_dashboard, "search": benchmark_search}[sys.argv[1]]
        benchmark(Path(scratch), *sys.argv[2:])

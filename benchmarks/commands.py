"""Time every command at 1x and 10x input size, on disk and on S3 with 30 ms of latency.

The imagery is real NAIP, tiled into one square per 1° tile. S3 is SeaweedFS (`weed`) behind a proxy
that delays and counts requests. Each command runs in a new process, startup included.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import morecantile
import rasterio
import rasterio.shutil
import shapely

from benchmarks.inputs import write_tiled_scene
from benchmarks.table import ResultRow, format_goal
from benchmarks.timing import Measurement, time_command
from testkit.imagery import make_centred_transform
from testkit.programs import start_seaweedfs
from testkit.proxy import FaultInjectingProxy
from testkit.servers import FakeStacProvider
from testkit.services import PostgresServer, serve_in_subprocess
from treecensus.io.store import resolve_filesystem

SCENES = Path(os.environ["TREECENSUS_DATA"], "naip-dead-trees/val/images")
TILE_COUNTS = (2, 20)
SIDE_PX, LATENCY_S, STEMS_PER_TILE = 1024, 0.03, 1700
# Each command may depend on the outputs of the preceding ones.
COMMANDS = {
    "`plan`": "plan dead-trees --imagery {imagery} {dead} --no-estimate",
    "`run`, dead trees": "run dead-trees --imagery {imagery} {dead}",
    "`run`, tree cover": "run tree-cover --imagery {imagery} {cover}",
    "`run`, no-op rerun": "run dead-trees --imagery {imagery} {dead}",
    "`status`": "status {dead}",
    "`export crowns`": "export crowns {out}/crowns.gpkg {dead}",
    "`export count-100m`": "export count-100m {out}/count.tif {dead}",
    "`export tree-mask`": "export tree-mask {out}/mask.tif {cover}",
    "`report`": "report {out}/report.html {dead}",
    "`run`, all outputs cached": "run dead-trees --imagery {imagery} {cached}",
    "`change`": "change {out}/change {dead} --name cached",
    "`change --crowns`": "change {out}/change {dead} --name cached --crowns",
    "`sample`": "sample {out}/sample.gpkg {dead}",
    "`suggest`": "suggest {out}/next.gpkg {dead}",
    "`verify`": "verify {dead}",
    "`prune`": "prune --store {store}",
    "`index`": "index --store {store}",
    "`fire predict`": "fire predict {out}/stand.csv --out {out}/predicted.csv",
    "`fire report`": "fire report {out}/stand.csv --out {out}/fire",
}


class CommandTiming(NamedTuple):
    seconds: float
    peak_gb: float = 0
    request_count: int | None = None

    def __str__(self) -> str:
        cost = Measurement(self.seconds, self.peak_gb)
        return (
            str(cost) if self.request_count is None else f"{cost}, {self.request_count:,} requests"
        )


def get_tile_centre(index: int) -> tuple[float, float]:
    return -119.5 + index % 4, 35.5 + index // 4


def write_tiles(directory: Path, count: int) -> Path:
    (tiled_scene,) = write_tiled_scene(SCENES, directory / "tiled/a.tif", SIDE_PX).iterdir()
    (imagery := directory / "imagery").mkdir()
    for index in range(count):
        path = shutil.copy(tiled_scene, imagery / f"{index}_20200715.tif")
        with rasterio.open(path, "r+") as file:
            file.transform = make_centred_transform(*get_tile_centre(index))
    return imagery


@contextmanager
def start_slow_s3(directory: Path) -> Iterator[FaultInjectingProxy]:
    with start_seaweedfs(directory) as variables:
        os.environ.update(variables)
        with FaultInjectingProxy(os.environ["AWS_ENDPOINT_URL"], LATENCY_S) as proxy:
            os.environ["AWS_ENDPOINT_URL"] = proxy.url
            yield proxy


def upload_imagery(directory: Path, bucket: str) -> str:
    filesystem, _ = resolve_filesystem(url := f"s3://{bucket}")
    filesystem.mkdir(bucket)
    filesystem.put(f"{directory}/", f"{bucket}/imagery/", recursive=True)
    return url


def time_commands(
    base_url: str, tile_count: int, proxy: FaultInjectingProxy | None
) -> Iterator[tuple[str, CommandTiming]]:
    store = f"{base_url}/store"
    substitutions = {name: f"--store {store} --name {name}" for name in ("dead", "cached", "cover")}
    substitutions |= {"imagery": f"{base_url}/imagery", "store": store, "out": f"{base_url}/out"}
    stem_count = tile_count * STEMS_PER_TILE
    time_command(
        "treecensus", "fire", "example", f"{base_url}/out/stand.csv", "--stems", stem_count
    )
    for name, template in COMMANDS.items():
        initial_requests = proxy.request_count if proxy else 0
        cost = time_command("treecensus", *template.format(**substitutions).split())
        request_count = proxy.request_count - initial_requests if proxy else None
        yield name, CommandTiming(cost.seconds, cost.peak_gb, request_count)
    yield from time_pages(store, proxy)


def time_pages(
    store: str, proxy: FaultInjectingProxy | None
) -> Iterator[tuple[str, CommandTiming]]:
    """Time the first request of each page after the server starts."""
    grid, (lon, lat) = morecantile.tms.get("WebMercatorQuad"), get_tile_centre(0)
    zoomed_in_tile, zoomed_out_tile = (
        "{2}/{0}/{1}.png".format(*grid.tile(lon, lat, zoom)) for zoom in (16, 9)
    )
    bounds_query = f"west={lon - 0.01}&east={lon + 0.01}&south={lat - 0.01}&north={lat + 0.01}"
    pages = {
        "Dashboard: run list": "/api/runs",
        "Dashboard: run details": "/api/runs/dead",
        "Dashboard: crowns in view": f"/api/runs/dead/crowns?{bounds_query}",
        "Map tile: imagery": f"/api/runs/dead/layers/imagery/{zoomed_in_tile}",
        "Map tile: a grid": f"/api/runs/dead/layers/count-100m/{zoomed_out_tile}",
        "STAC search": "/stac/search?limit=100",
    }
    start_time = perf_counter()
    with serve_in_subprocess(store) as server:
        yield "`serve`, start-up", CommandTiming(perf_counter() - start_time)
        for name, path in pages.items():
            initial_requests, start_time = proxy.request_count if proxy else 0, perf_counter()
            response = server.get(path)
            assert response.status_code == 200, (path, response.status_code, response.text)
            request_count = proxy.request_count - initial_requests if proxy else None
            yield name, CommandTiming(perf_counter() - start_time, request_count=request_count)


def benchmark_commands(directory: Path) -> Iterator[ResultRow]:
    help_s = min(time_command("treecensus", "--help").seconds for _ in range(3))
    yield ResultRow("`--help`", Measurement(help_s), goal=format_goal("under 0.3 s", help_s < 0.3))
    with start_slow_s3(directory / "s3") as proxy, PostgresServer() as postgres:
        os.environ.update(postgres.env)
        for storage, counting_proxy in (("on disk", None), ("on S3", proxy)):
            timings = []
            for tile_count in TILE_COUNTS:
                imagery = write_tiles(directory / f"{storage[3:]}-{tile_count}", tile_count)
                base_url = (
                    upload_imagery(imagery, f"tiles-{tile_count}")
                    if counting_proxy
                    else str(imagery.parent)
                )
                timings.append(dict(time_commands(base_url, tile_count, counting_proxy)))
            for name, small in timings[0].items():
                large = timings[1][name]
                is_linear = large.seconds <= 12 * small.seconds
                goal = format_goal("10x the input in at most 12x the time", is_linear)
                yield ResultRow(f"{name}, {storage}", f"{small} → {large}", goal=goal)


def benchmark_traffic(directory: Path) -> Iterator[ResultRow]:
    """Measure the requests and bytes transferred for one 38 Mpx tile, per source type."""
    (tiled_scene,) = write_tiled_scene(SCENES, directory / "tiled/a_2020.tif", 6144).iterdir()
    files = {name: directory / name / tiled_scene.name for name in ("cog", "striped")}
    # Omit overviews, which would add to the file size but never be read.
    layouts = {"cog": {"driver": "COG", "overviews": "NONE"}, "striped": {}}
    for name, creation_options in layouts.items():
        (directory / name).mkdir()
        rasterio.shutil.copy(
            tiled_scene, files[name], compress="deflate", predictor=2, **creation_options
        )
    with (
        start_slow_s3(directory / "s3") as s3_proxy,
        FakeStacProvider() as provider,
        FaultInjectingProxy(provider.url, LATENCY_S) as http_proxy,
    ):
        provider.requires_signature = False
        provider.add_raster(files["cog"], href=f"{http_proxy.url}/blobs/{tiled_scene.name}")
        aoi = ",".join(map(str, shapely.geometry.shape(provider.items[0]["geometry"]).bounds))
        cog, striped = (upload_imagery(path.parent, name) for name, path in files.items())
        for index, (product, source, name, flags) in enumerate(
            [
                ("dead-trees", "a COG on S3", "cog", [f"{cog}/imagery"]),
                ("dead-trees", "a COG over HTTP", "cog", [provider.url, "--aoi", aoi]),
                ("dead-trees", "a striped file on S3", "striped", [f"{striped}/imagery"]),
                ("tree-cover", "a COG on S3", "cog", [f"{cog}/imagery"]),
            ]
        ):
            s3_proxy.log.clear()
            http_proxy.log.clear()
            store_args = "--store", f"{cog}/{index}", "--name", "a", "--landcover", "none"
            cost = time_command("treecensus", "run", product, "--imagery", *flags, *store_args)
            source_bytes = sum(
                exchange.bytes_down
                for exchange in s3_proxy.log + http_proxy.log
                if exchange.path.endswith(tiled_scene.name)
            )
            store_bytes = s3_proxy.bytes_down + http_proxy.bytes_down - source_bytes
            size = files[name].stat().st_size
            yield ResultRow(
                f"{product} into S3, from {source} of {size / 1e6:.0f} MB",
                f"{cost}, {s3_proxy.request_count + http_proxy.request_count} requests; source "
                f"read {source_bytes / size:.2f} times; {s3_proxy.bytes_up / 1e6:.1f} MB "
                f"stored and read {store_bytes / s3_proxy.bytes_up:.2f} times",
                goal=format_goal("each source byte about once", source_bytes < 1.15 * size),
            )

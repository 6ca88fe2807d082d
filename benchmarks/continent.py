"""Orchestration overhead of a continent, with one tiny synthetic scene per African tile.

`python -m benchmarks.continent NAMESPACE s3://BUCKET/PREFIX` runs one full batch on Argo.
"""

import gzip
import json
import subprocess
import sys
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import Affine

from benchmarks.inputs import get_data_path
from benchmarks.table import ResultRow
from benchmarks.timing import time_command
from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.grid.tiles import split_into_tiles
from treecensus.io.store import resolve_filesystem
from treecensus.io.vector.aoi import read_area
from treecensus.runners.argo.batching import MAX_BATCH_TILES

AFRICA = get_data_path("ancillary/naturalearth/africa_110m.geojson")
SIDE_PX = 32


def write_scenes(directory: Path, count: int | None = None) -> Path:
    bands = np.random.default_rng(0).integers(1, 255, (4, SIDE_PX, SIDE_PX), dtype=np.uint8)
    profile = {"width": SIDE_PX, "height": SIDE_PX, "count": 4, "dtype": "uint8"}
    directory.mkdir()
    for tile, footprint in islice(split_into_tiles(read_area(str(AFRICA))).items(), count):
        point = footprint.representative_point()
        x, y = get_transformer(LONLAT, tile.utm_crs).transform(point.x, point.y)
        transform = Affine(0.6, 0, (x // 0.6 - 16) * 0.6, 0, -0.6, (y // 0.6 + 16) * 0.6)
        path = directory / f"{tile.name}_2020.tif"
        with rasterio.open(path, "w", crs=tile.utm_crs, transform=transform, **profile) as dataset:
            dataset.write(bands)
    return directory


def benchmark_planning(directory: Path) -> Iterator[ResultRow]:
    planet_flags = ("--imagery=planet", "--dates=2019-10-01/2019-11-15", "--model=bundled")
    file_flags = (f"--imagery={write_scenes(directory / 'in')}", "--no-estimate")
    cases = {
        "Planet, with the estimate": ("tree-cover", *planet_flags),
        "Planet": ("tree-cover", *planet_flags, "--no-estimate"),
        "a tiny synthetic file per tile": ("dead-trees", *file_flags),
    }
    for index, (case, flags) in enumerate(cases.items()):
        store_args = (
            f"--aoi={AFRICA}",
            f"--store={directory}/{index}",
            "--name=a",
            "--landcover=none",
        )
        cost = time_command("treecensus", "plan", *flags, *store_args)
        yield ResultRow(f"`plan` of Africa's 2,749 tiles: {case}", cost)


def measure_batch(directory: Path, namespace: str, url: str) -> None:
    """Measure a full batch with one tile per group, which yields the largest Workflow object."""
    url = f"{url}/{uuid.uuid4().hex[:8]}"
    filesystem, path = resolve_filesystem(url)
    filesystem.put(
        f"{write_scenes(directory / 'in', MAX_BATCH_TILES)}/", f"{path}/in/", recursive=True
    )
    parameters = {
        "name": "batch",
        "imagery": f"{url}/in",
        "store": f"{url}/store",
        "group_gpx": 1e-9,
    }
    parent = _run_command(
        *("argo", "submit", "-n", namespace, "--from=workflowtemplate/treecensus-dead-trees"),
        *(f"--parameter={name}={value}" for name, value in parameters.items()),
        "--output=name",
    )
    _run_command("argo", "wait", "-n", namespace, parent)
    for name in (parent, f"{parent}-0"):
        get_args = ("get", "workflow", name, "--output=json", "--show-managed-fields")
        workflow = json.loads(_run_command("kubectl", "-n", namespace, *get_args))
        text, status = json.dumps(workflow, separators=(",", ":")).encode(), workflow["status"]
        print(
            f"{name}: {_get_duration_s(status):.0f} s, {len(status['nodes'])} nodes, "
            f"{len(text) / 1e3:.0f} kB, {len(gzip.compress(text)) / 1e3:.0f} kB compressed"
        )
        pods = defaultdict(list)
        for node in status["nodes"].values():
            if node["type"] == "Pod":
                pods[node["templateName"]].append(node)
        for step, nodes in pods.items():
            median_s = np.median(list(map(_get_duration_s, nodes)))
            print(f"  {len(nodes)} {step} pods, median {median_s:.0f} s")


def _get_duration_s(node: dict[str, str]) -> float:
    start, end = (datetime.fromisoformat(node[key]) for key in ("startedAt", "finishedAt"))
    return (end - start).total_seconds()


def _run_command(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_batch(Path(scratch), *sys.argv[1:])

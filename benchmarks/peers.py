"""Inference with the same network, against geoai-py and NRCan's geo-inference.

TREECENSUS_PEERS names a Python interpreter with both and treecensus; default: this one.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio

from benchmarks.inputs import build_dead_trees_mask, write_dead_trees_scene
from benchmarks.runs import read_layer
from benchmarks.table import ResultRow, format_goal
from benchmarks.timing import Measurement, time_command

_PEERS = {"geoai": "geoai-py", "geo_inference": "geo-inference"}
_PYTHON = os.environ.get("TREECENSUS_PEERS", sys.executable)
_SIDE_PX, _HUGE_PX = 6144, 32_000
# geoai-py uses 33 bytes per pixel, so a gigapixel would exceed most machines' memory.
_PEER_HUGE_PX = 16_000


def benchmark_speed(directory: Path) -> Iterator[ResultRow]:
    scene = write_dead_trees_scene(directory / "in", _SIDE_PX)
    truth = build_dead_trees_mask(_SIDE_PX)

    def format_iou(mask: np.ndarray) -> str:
        return f"{(mask & truth).sum() / (mask | truth).sum():.3f}"

    cost = _time_treecensus(scene, directory / "store")
    with rasterio.open(scene) as dataset:
        levels = read_layer(
            directory / "store", "infer", "energy", dataset.bounds[::3], dataset.shape
        )[0]
    workload = f"Inference, {_SIDE_PX**2 / 1e6:.0f} Mpx"
    for peer, name in _PEERS.items():
        if not _is_installed(peer):
            yield ResultRow(workload, cost, f"{name} is not installed")
            continue
        costs, scores = [], []
        for flags in ((), ("--best",)):
            costs.append(_time_peer(peer, scene, output_path := directory / "baseline.tif", *flags))
            with rasterio.open(output_path) as dataset:
                values = dataset.read(1)
            scores.append(format_iou((values > 0.5) & (values <= 1)))
        accuracy = (
            f"IoU {format_iou((levels > 0) & (levels < 255))}; baseline {' and '.join(scores)}"
        )
        yield ResultRow(workload, cost, name, *costs, 2, accuracy)


def benchmark_gigapixel(directory: Path) -> Iterator[ResultRow]:
    """Compare peak memory; the peers get a smaller workload, so their figure is a lower bound."""
    scene = write_dead_trees_scene(directory / "huge", _HUGE_PX)
    cost, workload = _time_treecensus(scene, directory / "store"), "Inference, 1 Gpx"
    yield ResultRow(workload, cost)
    quarter_scene = write_dead_trees_scene(directory / "quarter", _PEER_HUGE_PX)
    for peer, name in _PEERS.items():
        if _is_installed(peer):
            peer_scene, size = (quarter_scene, "0.26 Gpx") if peer == "geoai" else (scene, "1 Gpx")
            peer_cost = _time_peer(peer, peer_scene, directory / "baseline.tif", "--no-network")
            baseline = f"{name} on {size}, without the network: {peer_cost.peak_gb:.2f} GB"
            goal = format_goal("a quarter", cost.peak_gb <= peer_cost.peak_gb / 4)
            yield ResultRow("Peak memory", f"{cost.peak_gb:.2f} GB", baseline, goal=goal)


def _time_treecensus(imagery: Path, store: Path) -> Measurement:
    run_args = "--imagery", imagery, "--store", store, "--name", "a"
    return time_command(
        "treecensus", "run", "dead-trees", *run_args, "--until", "infer", "--device", "cpu"
    )


def _time_peer(*arguments: object) -> Measurement:
    return time_command("benchmarks.peer_inference", *arguments, python=_PYTHON)


def _is_installed(module: str) -> bool:
    return not subprocess.run([_PYTHON, "-c", f"import {module}"], capture_output=True).returncode

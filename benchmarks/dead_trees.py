"""End-to-end dead-trees runs, from imagery to GeoPackage, against the paper's method."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio

import treecensus
from benchmarks.baseline_crowns import find_crowns
from benchmarks.baseline_networks import load_dead_trees_network
from benchmarks.inputs import get_data_path, get_dataset_settings, write_dead_trees_scene
from benchmarks.paper_dead_trees import predict_levels
from benchmarks.runs import read_layer, run_and_export
from benchmarks.table import ResultRow
from benchmarks.timing import Measurement, time_command

_BASELINE, _TARGET_SPEEDUP = "the paper's method", 4


def benchmark_scenes(directory: Path) -> Iterator[ResultRow]:
    val = get_dataset_settings("naip-dead-trees/val")
    network, tables = load_dead_trees_network(), []
    for path in sorted(val["imagery"].iterdir()):
        with rasterio.open(path) as dataset:
            levels = predict_levels(network, image := dataset.read())
            tables.append(find_crowns(levels, image, dataset.transform, dataset.crs))
        np.save(directory / f"{path.stem}.npy", levels)
    pd.concat(tables).to_file(baseline_path := directory / "patchwise.gpkg")
    _warm_up_numba(directory)
    cost = run_and_export(
        "dead-trees", val["imagery"], "crowns", output_path := directory / "treecensus.gpkg"
    )
    iou, baseline_iou = (
        treecensus.evaluate("dead-trees", crowns=crowns, merge_touching=True, **val)["iou"]
        for crowns in (output_path, baseline_path)
    )
    accuracy = f"IoU {iou:.3f}; {baseline_iou:.3f} with the bundled weights and the paper's method"
    workload = "Dead trees, 84 scenes of 12 Mpx in total"
    baseline_costs = _time_baseline(val["imagery"], directory)
    yield ResultRow(workload, cost, _BASELINE, *baseline_costs, _TARGET_SPEEDUP, accuracy)


def benchmark_large_inputs(directory: Path) -> Iterator[ResultRow]:
    _warm_up_numba(directory)
    scene = write_dead_trees_scene(directory / "in", 8192)
    cost = run_and_export("dead-trees", scene, "crowns", directory / "treecensus.gpkg")
    with rasterio.open(scene) as dataset:
        energy = read_layer(
            directory / "treecensus.store", "infer", "energy", dataset.bounds[::3], dataset.shape
        )
    np.save(directory / f"{scene.stem}.npy", energy[0] * (energy[0] != 255))
    workload = "Dead trees, one file of 67 Mpx"
    yield ResultRow(
        workload, cost, _BASELINE, *_time_baseline(scene.parent, directory), _TARGET_SPEEDUP
    )
    cost = run_and_export(
        "dead-trees", get_data_path("naip-urban/2020"), "crowns", directory / "urban.gpkg"
    )
    yield ResultRow("Dead trees, 52 files of 3.4 Mpx in total, in eight tiles", cost)


def _warm_up_numba(directory: Path) -> None:
    """Run a small scene, so that numba compilation is not timed."""
    scene = write_dead_trees_scene(directory / "warm", 512)
    treecensus.run("dead-trees", imagery=scene, store=directory / "warm/store", name="a")


def _time_baseline(imagery: Path, directory: Path) -> list[Measurement]:
    command = "benchmarks.paper_dead_trees", imagery, directory, directory / "baseline.gpkg"
    return [time_command(*command), time_command(*command, "--best")]

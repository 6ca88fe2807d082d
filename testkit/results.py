"""Helpers that read and compare run outputs with independent libraries."""

import tempfile
from pathlib import Path

import geopandas
import numpy as np
import rasterio

import treecensus


def run_dead_trees(imagery, directory, name="run", **settings):
    return treecensus.run(
        "dead-trees", imagery=imagery, store=directory / "store", name=name, **settings
    )


def read_exported_crowns(status):
    with tempfile.TemporaryDirectory() as directory:
        treecensus.export(
            "crowns", path := Path(directory, "crowns.parquet"), status.store, status.name
        )
        return geopandas.read_parquet(path)


def read_exported_grid(status, layer):
    """Return the masked values, transform and CRS of the exported grid `layer`."""
    with tempfile.TemporaryDirectory() as directory:
        treecensus.export(layer, path := Path(directory, "grid.tif"), status.store, status.name)
        with rasterio.open(path) as dataset:
            return dataset.read(1, masked=True).astype(np.float64), dataset.transform, dataset.crs


def compute_iou(first, second):
    first_union, second_union = first.union_all(), second.to_crs(first.crs).union_all()
    return first_union.intersection(second_union).area / first_union.union(second_union).area


def assert_same_crowns(first, second):
    first, second = read_exported_crowns(first), read_exported_crowns(second)
    assert len(first) == len(second) > 10
    assert compute_iou(first, second) >= 0.999


def snapshot_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*")}

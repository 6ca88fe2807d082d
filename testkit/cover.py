"""Synthetic 3 m farmland with ground truth, and helpers for tree-cover runs on it."""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
from pyproj import Transformer
from rasterio.transform import Affine

import treecensus
from testkit.imagery import CRS
from treecensus.cli.demo.landscape import generate_landscape

SHAPE = (120, 160)


class SyntheticFarmland(NamedTuple):
    """Bands at 0.6 m and 3 m, and the true tree mask at 1 m."""

    fine_bands: np.ndarray
    bands: np.ndarray
    tree_mask: np.ndarray


@cache
def make_farmland():
    rows, columns = SHAPE
    landscape = generate_landscape(5 * rows, 5 * columns, seed=1, is_open=True)
    bands = landscape.bands.reshape(4, rows, 5, columns, 5).mean((2, 4)).round().astype(np.uint8)
    centres = (((np.arange(3 * count) + 0.5) / 0.6).astype(int) for count in SHAPE)
    return SyntheticFarmland(landscape.bands, bands, landscape.canopy[np.ix_(*centres)])


def make_farmland_transform(longitude=-118.5, latitude=37.5, crs=CRS, pixel_m=3):
    """Return the farmland's transform near a point, aligned to the network's 24 m stride."""
    x, y = Transformer.from_crs(4326, crs, always_xy=True).transform(longitude, latitude)
    return Affine(pixel_m, 0, round(x / 24 - 10) * 24, 0, -pixel_m, round(y / 24 + 7.5) * 24)


def run_tree_cover(imagery, directory, name="run", **settings):
    settings = {"compute": {"precision": "fp32"}} | settings
    return treecensus.run(
        "tree-cover", imagery=imagery, store=directory / "store", name=name, **settings
    )


def read_tree_mask(status):
    with tempfile.TemporaryDirectory() as directory:
        treecensus.export("tree-mask", path := Path(directory, "m.tif"), status.store, status.name)
        with rasterio.open(path) as dataset:
            return dataset.read(1)


def compute_mask_iou(first, second):
    return ((first == 1) & (second == 1)).sum() / ((first == 1) | (second == 1)).sum()

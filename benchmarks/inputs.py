"""Benchmark inputs of any size, tiled from real scenes outside the bundled training data."""

import os
from itertools import cycle, product
from pathlib import Path

import geopandas
import numpy as np
import rasterio
from rasterio.features import rasterize

_PATCH_PX, _COVER_PATCH_PX, _COVER_BLOCK_PX = 256, 51, 2048
_CENTRE_CROP = np.s_[32 : 32 + _PATCH_PX, 32 : 32 + _PATCH_PX]
# The origin is just north-west of tile N00E009, which has the maximum tile size.
COVER_GEOREF = {"crs": "EPSG:32632", "transform": rasterio.Affine(3, 0, 499_500, 0, -3, 111_000)}
_AERIAL_GEOREF = {
    "crs": "EPSG:26911",
    "transform": rasterio.Affine(0.6, 0, 330_000, 0, -0.6, 4_170_000),
}


def get_data_path(name: str) -> Path:
    return Path(os.environ["TREECENSUS_DATA"], name)


def get_dataset_settings(name: str) -> dict[str, Path]:
    """Return the `imagery` and `labels` settings of dataset `name`."""
    return {
        "imagery": get_data_path(name) / "images",
        "labels": get_data_path(name) / "labels.gpkg",
    }


def write_tiled_scene(scenes: Path, path: Path, side_px: int) -> Path:
    """Write one 0.6 m deflate GeoTIFF, as NAIP is distributed, and return its directory."""
    patches = []
    for scene in sorted(scenes.iterdir()):
        with rasterio.open(scene) as dataset:
            patches.append(dataset.read()[:, *_CENTRE_CROP])
    return _write_patches(patches, path, side_px, _AERIAL_GEOREF).parent


def write_dead_trees_scene(directory: Path, side_px: int) -> Path:
    path = directory / "a.tif"
    write_tiled_scene(get_data_path("naip-dead-trees/val/images"), path, side_px)
    return path


def build_dead_trees_mask(side_px: int) -> np.ndarray:
    """Return the mask of labelled dead pixels for `write_dead_trees_scene`."""
    settings, patches = get_dataset_settings("naip-dead-trees/val"), []
    crowns = geopandas.read_file(settings["labels"], layer="dead_trees").geometry
    for scene in sorted(settings["imagery"].iterdir()):
        with rasterio.open(scene) as dataset:
            scene_crowns = crowns.clip(list(dataset.bounds))
            patches.append(
                rasterize(scene_crowns, dataset.shape, transform=dataset.transform)[_CENTRE_CROP]
                > 0
            )
    count = side_px // _PATCH_PX
    patch_indexes = np.arange(count**2).reshape(count, count) % len(patches)
    return np.array(patches)[patch_indexes].transpose(0, 2, 1, 3).reshape(side_px, side_px)


def build_cover_image(side_px: int) -> np.ndarray:
    """Build a 3 m square image from random patches of 0.6 m scenes averaged 5 x 5."""
    patch_px, patches = _COVER_PATCH_PX, []
    for scene in sorted(get_data_path("naip-canopy/val/images").iterdir()):
        with rasterio.open(scene) as dataset:
            pixels = dataset.read(window=((0, 5 * patch_px),) * 2)
        patches.append(pixels.reshape(4, patch_px, 5, patch_px, 5).mean((2, 4)).round())
    count = side_px // patch_px + 1
    patch_indexes = np.random.default_rng(0).integers(len(patches), size=(count, count))
    image = np.array(patches, np.uint8)[patch_indexes].transpose(2, 0, 3, 1, 4)
    return image.reshape(4, count * patch_px, -1)[:, :side_px, :side_px]


def write_cover_scene(directory: Path, side_px: int) -> Path:
    """Write one 3 m deflate GeoTIFF that lies well inside a tile."""
    offset_georef = {"transform": COVER_GEOREF["transform"] * rasterio.Affine.translation(999, 999)}
    patches = [build_cover_image(min(side_px, _COVER_BLOCK_PX))]
    return _write_patches(patches, directory / "a.tif", side_px, COVER_GEOREF | offset_georef)


def _write_patches(patches: list[np.ndarray], path: Path, side_px: int, georef: dict) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = {"tiled": True, "compress": "deflate", "predictor": 2, "photometric": "MINISBLACK"}
    profile = {"width": side_px, "height": side_px, "count": 4, "dtype": "uint8", "bigtiff": "YES"}
    corners = product(range(0, side_px, patches[0].shape[1]), repeat=2)
    with rasterio.open(
        path, "w", zlevel=1, num_threads="ALL_CPUS", **georef, **layout, **profile
    ) as dataset:
        for (row, column), patch in zip(corners, cycle(patches)):
            block = patch[:, : side_px - row, : side_px - column]
            dataset.write(
                block, window=((row, row + block.shape[1]), (column, column + block.shape[2]))
            )
    return path

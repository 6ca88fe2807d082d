"""Runs with a stubbed prediction, whose tables have known values without running a model."""

import tempfile
from dataclasses import replace
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
from pyproj import Transformer
from rasterio.transform import Affine

import treecensus
from testkit.imagery import write_scene
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.pipeline.steps import infer
from treecensus.pipeline.task import TileTasks
from treecensus.products.dead_trees.inference import ENERGY_FORMAT
from treecensus.products.registry import open_run
from treecensus.products.tree_cover import inference

BROWN, GREY = (150, 90, 60, 120), (150, 151, 154, 120)


def transform_point(x, y, source, target):
    return Transformer.from_crs(source, target, always_xy=True).transform(x, y)


def make_transform_around(longitude, latitude, crs, shape, pixel_m):
    """Return the transform of a raster centred near a point, with its origin on a 3 m grid."""
    x, y = transform_point(longitude, latitude, 4326, crs)
    left, top = x - shape[1] * pixel_m / 2, y + shape[0] * pixel_m / 2
    return Affine(pixel_m, 0, round(left / 3) * 3, 0, -pixel_m, round(top / 3) * 3)


def compute_pixel_centres(transform, shape):
    rows, columns = np.indices(shape) + 0.5
    return transform.c + transform.a * columns, transform.f + transform.e * rows


def run_with_stub_mask(directory, mask, transform, crs, **settings):
    """Run tree-cover for 2020 with the 1 m `mask` as its prediction."""
    imagery = np.full((4, mask.shape[0] // 3, mask.shape[1] // 3), 99, np.uint8)
    write_scene(directory / "a_20200715.tif", imagery, transform @ Affine.scale(3), crs)
    stub = {inference.LAYER: inference.MASK_FORMAT}, mask[None], transform, crs
    return _run_with_stub_prediction("tree-cover", directory, stub, settings)


def run_with_stub_crowns(directory, crowns, is_brown, transform, crs, **settings):
    """Run dead-trees for 2020 with the components of the 0.6 m mask `crowns` as its crowns."""
    imagery = np.where(
        np.broadcast_to(is_brown, crowns.shape), *np.uint8([BROWN, GREY])[..., None, None]
    )
    write_scene(directory / "a_20200715.tif", imagery, transform, crs)
    stub = {"energy": ENERGY_FORMAT}, np.uint8([crowns, 99 * crowns]), transform, crs
    return _run_with_stub_prediction("dead-trees", directory, stub, {"min_area_m2": 0} | settings)


def _run_with_stub_prediction(product, directory, stub, settings):
    layers, values, transform, crs = stub
    run_arguments = {"store": directory / "store", "name": "run"}
    treecensus.plan(
        product, imagery=directory / "a_20200715.tif", estimate=False, **run_arguments, **settings
    )
    definition, run = open_run(**run_arguments)

    def write_prediction(_, context):
        tile_grid = run.read_tile_plan(context.upstream[0].properties["treecensus:tile"]).lattice
        grid = PixelGrid.from_origin(crs, transform.a, *tile_grid.to_xy(0, 0))
        left, top = map(round, grid.to_column_row(transform.c, transform.f))
        window = PixelWindow(left, top, left + values.shape[2], top + values.shape[1])
        context.save_rasters(layers, grid, [window], lambda _: [[values]])
        return run.plan.card.provenance

    for tile in run.plan.tiles:
        tile_tasks = TileTasks(definition, run, tile)
        for step in definition.tile_steps:
            tile_tasks.execute_step(
                replace(step, function=write_prediction) if step.name == infer.NAME else step
            )
    return treecensus.step("summarize", **run_arguments)


def read_exported_table(status, layer, *index):
    with tempfile.TemporaryDirectory() as directory:
        treecensus.export(layer, path := Path(directory, "table.csv"), status.store, status.name)
        table = pd.read_csv(path, dtype={"zone": str, "forest_type": str})
    return table.set_index(list(index)) if index else table


def write_features(path, shapes, crs, layer=None, **columns):
    geopandas.GeoDataFrame(columns, geometry=list(shapes), crs=crs).to_file(path, layer=layer)
    return path


def assert_series_equal(actual, expected, **tolerance):
    """Assert that two series are approximately equal, ignoring order."""
    assert actual.to_dict() == pytest.approx(expected.to_dict(), nan_ok=True, **tolerance)

"""Validation of the demo runs against the synthetic ground truth, through the public API."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import geopandas
import numpy as np
import shapely
from scipy import ndimage

from treecensus.api import validation
from treecensus.cli.demo.ancillary import DemoLayerWriter
from treecensus.io.store.outputs import OutputWriter

LABELLED_PLOTS, LABELLED_POINTS = "labelled-plots.gpkg", "labelled-points.gpkg"
_MAX_HEIGHT_M = 18


def validate_dead_trees_demo(
    layers: DemoLayerWriter, store: Path, run_name: str, writer: OutputWriter
) -> None:
    dead_px = layers.landscape.dead_px
    # A tree is compared only if all the land within 6 m of it was observed.
    size_px = np.array(layers.landscape.canopy.shape[::-1])
    is_inner = ((dead_px > 11) & (dead_px < size_px - 11)).all(axis=1)
    validation.validate(
        "trees", layers.write_points("field-trees", dead_px[is_inner]), store, run_name
    )
    with _stage_file(labelled_path := layers.directory / LABELLED_PLOTS, writer) as path:
        validation.sample(path, store, run_name, points=0, plots=240, plot_m=30)
        plots = geopandas.read_file(path, layer="plots")
        outlines = layers.grid.to_pixels(plots.geometry.to_numpy(), plots.crs.to_string())
        plots["count"] = shapely.intersects_xy(outlines[:, None], *dead_px.T).sum(axis=1)
        plots.to_file(path, layer="plots")
    validation.estimate(labelled_path, store, run_name)


def validate_tree_cover_demo(
    layers: DemoLayerWriter, store: Path, run_name: str, writer: OutputWriter
) -> None:
    canopy = layers.landscape.canopy
    # Canopy height increases with distance from the crown edge.
    heights_m = np.minimum(3.5 * ndimage.distance_transform_edt(canopy[::2, ::2]), _MAX_HEIGHT_M)
    heights_path = layers.write_raster("lidar-heights", heights_m, padding=0)
    validation.validate("heights", heights_path, store, run_name, plot_ha=1)
    with _stage_file(labelled_path := layers.directory / LABELLED_POINTS, writer) as path:
        validation.sample(path, store, run_name, points=600, plots=0)
        points = geopandas.read_file(path, layer="points")
        points_px = layers.grid.to_pixels(points.geometry.to_numpy(), points.crs.to_string())
        max_index = np.array(canopy.shape[::-1]) - 1
        columns, rows = shapely.get_coordinates(points_px).astype(int).clip(0, max_index).T
        points["label"] = np.where(canopy[rows, columns], "yes", "no")
        points.to_file(path, layer="points")
    validation.estimate(labelled_path, store, run_name)


@contextmanager
def _stage_file(destination: Path, writer: OutputWriter) -> Iterator[Path]:
    """Yield a temporary path that is copied to `destination` if the block succeeds."""
    with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
        yield (path := Path(scratch_directory, destination.name))
        writer.write_file(str(destination), path)

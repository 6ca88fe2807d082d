"""Finished runs on the corner of four tiles, each with a gap in its imagery."""

import shutil
from pathlib import Path
from typing import NamedTuple

import geopandas
import numpy as np
import pytest
import shapely
from rasterio.transform import array_bounds

from testkit.cover import make_farmland, make_farmland_transform, read_tree_mask, run_tree_cover
from testkit.imagery import CRS, make_centred_transform, write_scene
from testkit.results import read_exported_crowns, run_dead_trees
from treecensus.api import validation


class MappedRun(NamedTuple):
    """A finished run; `prediction` is its exported crowns or mask."""

    store: Path
    imagery: Path
    transform: object
    observed_area: shapely.Geometry
    prediction: object

    @property
    def run_kwargs(self):
        return {"store": self.store, "name": "run"}

    @property
    def flags(self):
        return "--store", self.store, "--name", "run"

    def make_box(self, left, top, right, bottom):
        """Return a rectangle given in metres from the imagery's top left corner."""
        x, y = self.transform.c, self.transform.f
        return shapely.box(x + left, y - bottom, x + right, y - top)

    def copy_to(self, directory):
        return self._replace(store=Path(shutil.copytree(self.store, directory / "store")))


def _write_scene_with_gap(directory, bands, transform, rows, columns):
    """Write imagery with nodata in its bottom right corner; return it and its valid area."""
    bands = bands.clip(min=1)
    bands[:, -rows:, -columns:] = 0
    imagery = write_scene(directory / "images" / "m_20200715.tif", bands, transform, nodata=0)
    footprint = shapely.box(*array_bounds(*bands.shape[1:], transform))
    _, south, east, _ = footprint.bounds
    gap = shapely.box(east - columns * transform.a, south, east, south + rows * transform.a)
    return imagery, footprint - gap


@pytest.fixture(scope="package")
def _shared_dead_run(landscape, tmp_path_factory):
    directory, transform = tmp_path_factory.mktemp("dead"), make_centred_transform(-119, 37)
    imagery, observed_area = _write_scene_with_gap(directory, landscape.bands, transform, 100, 150)
    return MappedRun(
        directory / "store",
        imagery,
        transform,
        observed_area,
        read_exported_crowns(run_dead_trees(imagery, directory)),
    )


@pytest.fixture(scope="package")
def _shared_cover_run(tmp_path_factory):
    directory, transform = tmp_path_factory.mktemp("cover"), make_farmland_transform(-119, 37)
    imagery, observed_area = _write_scene_with_gap(
        directory, make_farmland().bands, transform, 20, 30
    )
    mask = read_tree_mask(run_tree_cover(imagery, directory, crowns=True))
    assert mask.shape == make_farmland().tree_mask.shape
    return MappedRun(directory / "store", imagery, transform, observed_area, mask)


@pytest.fixture
def dead_run(_shared_dead_run, tmp_path):
    """A dead-trees run on 384 x 288 m of forest with a 90 x 60 m gap."""
    return _shared_dead_run.copy_to(tmp_path)


@pytest.fixture
def cover_run(_shared_cover_run, tmp_path):
    """A tree-cover run on 480 x 360 m of farmland with a 90 x 60 m gap."""
    return _shared_cover_run.copy_to(tmp_path)


@pytest.fixture
def save_vector(tmp_path):
    def write_file(filename, shapes, /, crs=CRS, target_crs=None, **columns):
        frame = geopandas.GeoDataFrame(columns, geometry=list(shapes), crs=crs)
        (frame.to_crs(target_crs) if target_crs else frame).to_file(tmp_path / filename)
        return tmp_path / filename

    return write_file


@pytest.fixture(scope="package")
def dead_points(landscape, _shared_dead_run):
    """The true positions of the synthetic dead trees."""
    return shapely.points(*_shared_dead_run.transform * np.asarray(landscape.dead_px + 0.5).T)


@pytest.fixture(scope="package")
def _shared_sampled_run(_shared_dead_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("drawn")
    run_copy = _shared_dead_run.copy_to(directory)
    validation.sample(
        directory / "sample.gpkg", points=80, plots=40, plot_m=30, **run_copy.run_kwargs
    )
    return run_copy, directory / "sample.gpkg"


@pytest.fixture
def sampled_run(_shared_sampled_run, tmp_path):
    """A dead-trees run with a sample, and the sample's layers `points` and `plots`."""
    shared_run, path = _shared_sampled_run
    return shared_run.copy_to(tmp_path), *(
        geopandas.read_file(path, layer=n) for n in ("points", "plots")
    )

import shutil
from functools import partial

import pytest

from testkit.imagery import make_centred_transform, write_scene
from testkit.results import run_dead_trees


@pytest.fixture(scope="session")
def _base_run(landscape, tmp_path_factory):
    directory = tmp_path_factory.mktemp("upkeep")
    for name, longitude in {"east": -118.5, "west": -119.5}.items():
        bands = landscape.bands[:, :240, :320]
        write_scene(
            directory / f"in/{name}_2020.tif", bands, make_centred_transform(longitude, 37.5)
        )
    return directory, run_dead_trees(directory / "in", directory, copy_imagery=True)


@pytest.fixture
def store(_base_run, tmp_path):
    """A per-test copy of a store with the complete two-tile run `run`."""
    return shutil.copytree(_base_run[0] / "store", tmp_path / "store")


@pytest.fixture
def initial_status(_base_run):
    return _base_run[1]


@pytest.fixture
def rerun(_base_run, store):
    """Function that repeats the initial run, with keyword overrides."""
    return partial(run_dead_trees, _base_run[0] / "in", store.parent, copy_imagery=True)


@pytest.fixture
def settings(_base_run, store):
    return {"imagery": _base_run[0] / "in", "store": store, "copy_imagery": True}

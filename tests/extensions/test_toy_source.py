import json

import numpy as np
import pytest
import rasterio

import tests.extensions.toy_source  # noqa: F401
import treecensus
from testkit.satellites import PublishedMosaic
from treecensus.errors import InputError
from treecensus.pipeline import cost
from treecensus.sources import registry


def test_toy_source_is_planned_estimated_and_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cost, "_CPU_SAMPLE_PX", 560)
    arguments = "tree-cover", "--imagery", "toy", "--store", tmp_path, "--name", "a"

    exit_code, output = cli("plan", *arguments, "--price", "planet_km2=4", "--json")
    estimate = json.loads(output)["estimate"]
    assert (exit_code, estimate["scenes"], estimate["total_cost"]) == (0, 1, 10)
    assert not (tmp_path / "toy").exists()

    assert cli("run", *arguments)[0] == 0
    status = treecensus.status(tmp_path, "a")
    assert status.state == "complete"
    (download,) = (tmp_path / "toy").rglob("*.tif")
    with rasterio.open(download) as raster:
        np.testing.assert_array_equal(
            PublishedMosaic.from_status(status).read("imagery")[0], raster.read()
        )


def test_source_options_are_part_of_the_cache_key(tmp_path):
    def list_downloads(seed):
        settings = {"imagery": "toy", "store": tmp_path, "name": "a", "until": "mosaic"}
        treecensus.run("dead-trees", source_options={"seed": seed}, **settings)
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "toy").rglob("*.tif")}

    first_downloads = list_downloads(1)
    assert list_downloads("1") == first_downloads
    assert len(list_downloads(2)) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"imagery": "toys"}, "does not exist. The named sources are `naip`, `toy`"),
        ({"imagery": "planet"}, "too coarse for this product. Use `naip`, `toy`"),
        ({"imagery": "toy", "source_options": {"sed": 1}}, "did you mean `seed`"),
    ],
)
def test_invalid_source_settings_are_rejected(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        treecensus.plan("dead-trees", store=tmp_path, name="a", **settings)


def test_step_fails_if_planned_source_is_not_registered(tmp_path, monkeypatch):
    treecensus.plan("dead-trees", imagery="toy", store=tmp_path, name="a", estimate=False)
    monkeypatch.delitem(registry._SOURCES, "toy")
    with pytest.raises(InputError, match="`toy` is not registered"):
        treecensus.step("mosaic", tmp_path, "a")

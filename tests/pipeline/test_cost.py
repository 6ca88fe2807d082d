import json
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treecensus
from testkit.cover import make_farmland, make_farmland_transform
from testkit.imagery import write_scene
from treecensus.io.store import Store
from treecensus.pipeline import cost


@pytest.fixture(autouse=True)
def _small_sample(monkeypatch):
    monkeypatch.setattr(cost, "_CPU_SAMPLE_PX", 560)


def test_plan_estimates_stored_bytes_without_running_steps(tmp_path):
    imagery = write_scene(
        tmp_path / "a.tif", np.tile(make_farmland().bands, (1, 8, 6)), make_farmland_transform()
    )
    settings = {"imagery": imagery, "store": tmp_path / "store", "name": "a", "copy_imagery": True}
    plan_status = treecensus.plan("tree-cover", **settings)
    cost = plan_status.estimate
    assert (plan_status.state, cost.tiles, cost.scenes, cost.sample) == ("planned", 1, 1, "imagery")
    assert (cost.planet_km2, cost.download_bytes, cost.total_cost) == (0, 0, None)
    assert [path.name for path in (tmp_path / "store/data").iterdir()] == ["model"]
    treecensus.run("tree-cover", **settings)
    files = (tmp_path / "store/data").rglob("*.tif")
    assert cost.stored_bytes == pytest.approx(sum(path.stat().st_size for path in files), rel=0.35)


def test_total_cost_is_amounts_times_unit_prices(cli, landscape, tmp_path):
    arguments = "plan", "dead-trees", "--imagery", write_scene(tmp_path / "a.tif", landscape.bands)
    arguments += "--store", tmp_path / "store", "--name", "a", "--device", "cpu"
    exit_code, output = cli(*arguments, "--price", "cpu_hour=40", "--price", "gb_month=2", "--json")
    cost = json.loads(output)["estimate"]
    assert (exit_code, cost["sample"], cost["gpu_hours"]) == (0, "synthetic", None)
    assert min(cost["cpu_hours"], cost["stored_bytes"]) > 0
    assert cost["total_cost"] == pytest.approx(40 * cost["cpu_hours"] + 2e-9 * cost["stored_bytes"])
    assert "no price: set --price gb_month" in cli(*arguments, "--price", "cpu_hour=40")[1]
    for invalid_price in ("cpu_hours=1", "cpu_hour=-1", "cpu_hour", "cpu_hour=0,04"):
        exit_code, output = cli(*arguments, "--price", invalid_price)
        assert (exit_code, "prices.cpu_hour" in output) == (2, True)


def test_imagery_in_bucket_counts_as_download_bytes(tmp_path):
    bands = make_farmland().bands
    bucket = Store(f"memory://{tmp_path.name}")
    bucket.upload(write_scene(tmp_path / "a.tif", bands, make_farmland_transform()), "a.tif")
    plan_status = treecensus.plan(
        "tree-cover", imagery=bucket.get_href("a.tif"), store=tmp_path, name="a"
    )
    assert plan_status.estimate.download_bytes == pytest.approx(bands.size, rel=0.05)


def test_only_the_warnings_of_the_sample_are_suppressed(caplog):
    logger = logging.getLogger("treecensus.pipeline.planner")
    with cost._suppress_warnings(), ThreadPoolExecutor(1) as pool:
        logger.warning("sample warning")
        logger.error("sample error")
        pool.submit(logger.warning, "concurrent call").result()
    logger.warning("later warning")
    assert caplog.messages == ["sample error", "concurrent call", "later warning"]

import shutil
import sys

import pytest
from distributed import Client

from testkit.programs import find_free_port, is_listening, start_program, wait_until
from testkit.results import assert_same_crowns, run_dead_trees, snapshot_mtimes
from treecensus.errors import InputError


@pytest.fixture
def dask_client(tmp_path):
    """Client of a scheduler with one GPU-resource worker and one CPU-resource worker."""
    address, dask = f"tcp://127.0.0.1:{(port := find_free_port())}", (sys.executable, "-m", "dask")
    dashboard_flags = ("--no-dashboard", "--dashboard-address=127.0.0.1:0")
    worker_command = (
        *dask,
        "worker",
        address,
        "--host=127.0.0.1",
        "--no-nanny",
        "--nthreads=1",
        *dashboard_flags,
    )
    with start_program(*dask, "scheduler", "--host=127.0.0.1", f"--port={port}", *dashboard_flags):
        wait_until(lambda: is_listening(port), 60)
        with (
            start_program(*worker_command, "--resources=GPU=1", "--name=gpu", cwd=tmp_path),
            start_program(*worker_command, "--resources=CPU=1", "--name=cpu", cwd=tmp_path),
            Client(address, set_as_default=False) as client,
        ):
            client.wait_for_workers(2)
            yield client


def test_dask_corrupt_tile_fails_without_affecting_others(
    dask_client, four_tile_imagery, four_tile_run, tmp_path
):
    scene = shutil.copytree(four_tile_imagery, tmp_path / "in") / "N37W120_2020.tif"
    intact_bytes = scene.read_bytes()
    scene.write_bytes(intact_bytes[:-2000])
    options = {"runner": "dask", "cluster": dask_client.scheduler.address}
    partial_status = run_dead_trees(tmp_path / "in", tmp_path, **options)
    assert partial_status.unfinished_tiles == list(partial_status.failures) == ["N37W120"]
    assert partial_status.exit_status == 1

    scene.write_bytes(intact_bytes)
    assert_same_crowns(four_tile_run, run_dead_trees(tmp_path / "in", tmp_path, **options))
    torch_loaded = dask_client.run(eval, "'torch' in __import__('sys').modules")
    workers = dask_client.scheduler_info()["workers"]
    assert {workers[address]["name"]: has_torch for address, has_torch in torch_loaded.items()} == {
        "gpu": True,
        "cpu": False,
    }

    before = snapshot_mtimes(tmp_path / "store")
    assert run_dead_trees(tmp_path / "in", tmp_path, runner="dask").state == "complete"
    assert snapshot_mtimes(tmp_path / "store") == before


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"cluster": "tcp://127.0.0.1:1"}, "require `--runner dask`"),
        ({"runner": "dask", "namespace": "trees"}, "requires `--cluster kubernetes`"),
        ({"runner": "dask", "cluster": "kubernetes"}, "must be in a bucket"),
        ({"runner": "dask", "cluster": "carrier://pigeon"}, "not a valid scheduler address"),
        ({"runner": "argo"}, "must be in a bucket"),
    ],
)
def test_unsupported_runner_settings_fail_before_planning(
    four_tile_imagery, tmp_path, options, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        run_dead_trees(four_tile_imagery, tmp_path, **options)
    assert not (tmp_path / "store").exists()

"""Tests of individual pod commands; tests/cluster runs them together on Argo."""

import json
import re
import shlex

import pytest
import s3fs

import treecensus
from testkit.results import assert_same_crowns
from testkit.services import serve_in_thread
from treecensus.io.store import Store

TILES = ["N36W120", "N36W119", "N37W120", "N37W119"]


@pytest.fixture
def plan_pod(cli, bucket, four_tile_imagery, tmp_path, monkeypatch):
    """Function that runs the plan pod and returns (exit code, CLI output, output parameters)."""
    s3fs.S3FileSystem().put(f"{four_tile_imagery}/", f"{bucket}/in/", recursive=True)
    monkeypatch.setenv("TREECENSUS_STORE", f"{bucket}/my store")

    def run_plan_pod(**overrides):
        overrides = {"name": "run", "imagery": f"{bucket}/in", "store": "", "year": " "} | overrides
        parameters = json.dumps(
            [{"name": name, "value": value} for name, value in overrides.items()]
        )
        flags = ("--parameters", parameters, "--workflow=w", "--outputs", tmp_path)
        exit_code, cli_output = cli("pod", "plan", "dead-trees", *flags)
        return (
            exit_code,
            cli_output,
            {f.name: f.read_text() for f in tmp_path.iterdir() if f.is_file()},
        )

    return run_plan_pod


def test_failed_tile_is_skipped_reported_and_replanned_alone(
    plan_pod, cli, bucket, four_tile_run, tmp_path
):
    outputs = plan_pod()[2]
    plan_arg = f"--plan={outputs['plan']}"
    assert (outputs["batches"], " " in plan_arg) == ("1", False)

    def list_groups():
        assert (
            cli("pod", "groups", plan_arg, "--workflow=w", "--batch=0", "--outputs", tmp_path)[0]
            == 0
        )
        return json.loads((tmp_path / "groups").read_text())

    def run_step(name, tiles):
        return cli("pod", "step", name, plan_arg, f"--tiles={json.dumps(tiles)}")[0]

    assert list_groups() == [{"done": 0, "last": 3, "tiles": TILES}]
    assert [run_step("mosaic", TILES[1:]), run_step("infer", TILES)] == [0, 0]
    assert [run_step("postprocess", tile) for tile in TILES] == [2, 0, 0, 0]
    assert cli("pod", "summarize", plan_arg)[0] == 0
    termination_log = tmp_path / "last-words"
    assert (
        cli("pod", "--termination-log", termination_log, "conclude", plan_arg, "--workflow=w")[0]
        == 1
    )
    assert termination_log.read_text().startswith("1 of 4 tiles are unfinished: N36W120.")

    assert run_step("mosaic", TILES[0]) == 0
    plan_pod()
    assert list_groups() == [{"done": 1, "last": 3, "tiles": TILES[:1]}]
    assert [run_step("infer", TILES[:1]), run_step("postprocess", TILES[0])] == [0, 0]
    assert (
        cli("pod", "summarize", plan_arg)[0]
        == cli("pod", "conclude", plan_arg, "--workflow=w")[0]
        == 0
    )
    assert_same_crowns(four_tile_run, treecensus.status(f"{bucket}/my store", "run"))
    assert plan_pod(name="other")[2]["batches"] == "0"


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"store": "/results"}, "`store` must be in a bucket"),
        ({"imagery": "flights"}, "`imagery` must be in a bucket"),
        ({"yaer": "2020"}, "yaer"),
        ({"year": "last"}, "year"),
        ({"group_gpx": "0"}, "group_gpx"),
        ({"plan": "s3://bucket/elsewhere"}, "Invalid plan URL"),
    ],
)
def test_plan_pod_rejects_invalid_parameters(plan_pod, overrides, expected_message):
    exit_code, cli_output, outputs = plan_pod(**overrides)
    assert (exit_code, expected_message in cli_output, outputs) == (2, True, {}), cli_output


def test_worker_rejects_plan_with_other_step_versions(plan_pod, cli):
    url = plan_pod()[2]["plan"]
    plan_store = Store(url.replace("%20", " "))
    plan_json = json.loads(plan_store.read_required("plan.json"))
    plan_json["step_versions"]["infer"] += 1
    plan_store.write("plan.json", json.dumps(plan_json).encode())
    exit_code, cli_output = cli("pod", "step", "mosaic", "--plan", url, "--tiles=N36W119")
    assert (exit_code, "same version of treecensus" in cli_output) == (2, True)


def test_store_url_is_escaped_in_plan_url_and_retry_command(plan_pod, cli, bucket):
    store = f'{bucket}/a\' "b": {{{{workflow.name}}}} $(HOME) `id`; #%20'
    url = plan_pod(store=store)[2]["plan"]
    assert re.fullmatch(r"[\w%:/.-]+", url)
    assert cli("pod", "step", "mosaic", "--plan", url, "--tiles=N36W119")[0] == 0
    with serve_in_thread(store) as server:
        command = server.get("/api/runs/run/tiles/N36W119").json()["command"]
    assert shlex.split(command)[:7] == [
        "treecensus",
        "step",
        "infer",
        "--tile",
        "N36W119",
        "--store",
        store,
    ]

"""Tests of workflows on a real Argo controller."""

import json
import re

import pystac
import s3fs

import treecensus
from testkit.programs import check_output, run_program, wait_until
from testkit.results import assert_same_crowns

TILES = ["N36W119", "N36W120", "N37W119", "N37W120"]


def get_status(run_parameters):
    return treecensus.status(run_parameters["store"], run_parameters["name"])


def list_node_tiles(nodes):
    values = (p["value"] for n in nodes for p in n["inputs"]["parameters"] if p["name"] == "tiles")
    return sorted(tile for value in values for tile in re.findall(r"\w+", value))


def test_workflow_catalog_matches_local_run(cluster, run_parameters, four_tile_run, tmp_path):
    filesystem = s3fs.S3FileSystem()
    ring = [[-120, 36], [-118, 36], [-118, 38], [-120, 38], [-120, 36]]
    aoi_url = f"{run_parameters['store']}-area.geojson"
    filesystem.pipe(aoi_url, json.dumps({"type": "Polygon", "coordinates": [ring]}).encode())
    workflow = cluster.submit_workflow(**run_parameters, aoi=aoi_url, year=2020, group_gpx=0.0005)
    assert cluster.wait_for_workflow(workflow)["phase"] == "Succeeded"
    result = get_status(run_parameters)
    assert_same_crowns(four_tile_run, result)
    assert (result.state, result.totals) == ("complete", four_tile_run.totals)
    for step in ("mosaic", "infer", "postprocess"):
        assert list_node_tiles(cluster.list_pod_nodes(workflow, step)) == TILES
    assert 1 < len(cluster.list_pod_nodes(workflow, "infer")) < 4

    filesystem.get(f"{run_parameters['store']}/", f"{tmp_path}/", recursive=True)
    items = pystac.Catalog.from_file(tmp_path / "catalog.json").get_items(recursive=True)
    assert len(list(items)) == sum(map(len, four_tile_run.items.values()))
    outcome = json.loads(next(tmp_path.rglob("outcome.json")).read_text())
    assert (outcome["workflow"], outcome["state"]) == (workflow, "complete")

    second_workflow = cluster.submit_workflow(**run_parameters, aoi=aoi_url, year=2020)
    assert cluster.wait_for_workflow(second_workflow)["phase"] == "Succeeded"
    assert cluster.list_children(second_workflow) == []
    wait_until(
        lambda: (
            not cluster.get_resource("pods", f"--selector=treecensus/parent={workflow}")["items"]
        ),
        180,
    )


def test_deleted_pod_is_retried_and_killed_pod_gets_more_memory(
    cluster, run_parameters, four_tile_run
):
    workflow = cluster.submit_workflow(**run_parameters)
    first_pod_name = cluster.wait_for_running_pod(workflow, "infer")["metadata"]["name"]
    # Simulate an OOM kill.
    cluster.run_kubectl("exec", first_pod_name, "--container=main", "--", "sh", "-c", "kill -9 -1")
    second_pod = cluster.wait_for_running_pod(workflow, "infer", exclude=[first_pod_name])
    # Pause the pod until the controller sees it running; before that, a deleted pod is only
    # recreated.
    name = second_pod["metadata"]["name"]
    cluster.run_kubectl("exec", name, "--container=main", "--", "sh", "-c", "kill -STOP -1")
    wait_until(lambda: cluster.list_pod_nodes(workflow, "infer")[-1]["phase"] == "Running")
    cluster.run_kubectl("delete", "pod", name, "--grace-period=1")
    assert cluster.wait_for_workflow(workflow)["phase"] == "Succeeded"
    main_container = next(c for c in second_pod["spec"]["containers"] if c["name"] == "main")
    assert main_container["resources"]["limits"]["memory"] == "4Gi"
    phases = [node["phase"] for node in cluster.list_pod_nodes(workflow, "infer")]
    assert [phase == "Succeeded" for phase in phases] == [False, False, True]
    assert_same_crowns(four_tile_run, get_status(run_parameters))


def test_corrupt_tile_fails_and_is_the_only_tile_rerun(cluster, run_parameters, four_tile_run):
    filesystem, scene = s3fs.S3FileSystem(), f"{run_parameters['imagery']}/N37W120_2020.tif"
    intact_bytes = filesystem.cat_file(scene)
    filesystem.pipe(scene, intact_bytes[:-2000])
    workflow = cluster.submit_workflow(**run_parameters)
    workflow_status = cluster.wait_for_workflow(workflow)
    assert workflow_status["phase"] == "Failed"
    assert "1 of 4 tiles are unfinished: N37W120." in workflow_status["message"]
    partial_status = get_status(run_parameters)
    assert partial_status.unfinished_tiles == list(partial_status.failures) == ["N37W120"]
    assert partial_status.totals["state"] == "partial"

    filesystem.pipe(scene, intact_bytes)
    workflow = cluster.submit_workflow(**run_parameters)
    assert cluster.wait_for_workflow(workflow)["phase"] == "Succeeded"
    for step in ("mosaic", "infer", "postprocess"):
        assert list_node_tiles(cluster.list_pod_nodes(workflow, step)) == ["N37W120"]
    assert_same_crowns(four_tile_run, get_status(run_parameters))


def test_until_mosaic_starts_no_inference_pods(cluster, run_parameters):
    workflow = cluster.submit_workflow(**run_parameters, until="mosaic")
    assert cluster.wait_for_workflow(workflow)["phase"] == "Succeeded"
    assert list_node_tiles(cluster.list_pod_nodes(workflow, "mosaic")) == TILES
    for step in ("infer", "postprocess"):
        assert cluster.list_pod_nodes(workflow, step) == []
    assert get_status(run_parameters).state == "stopped"


def test_tree_cover_and_fire_workflows_succeed(
    cluster, run_parameters, four_tile_imagery, tmp_path
):
    trees, report = f"{run_parameters['store']}-trees.csv", f"{run_parameters['store']}-report"
    check_output("treecensus", "fire", "example", trees, "--stems=3000")
    workflows = (
        cluster.submit_workflow("tree-cover", **run_parameters),
        cluster.submit_workflow("fire", trees=trees, out=report),
    )
    local_status = treecensus.run(
        "tree-cover", imagery=four_tile_imagery, store=tmp_path, name="local"
    )
    for workflow in workflows:
        assert cluster.wait_for_workflow(workflow)["phase"] == "Succeeded"
    assert get_status(run_parameters).totals == local_status.totals
    assert b"<table" in s3fs.S3FileSystem().cat_file(f"{report}/report.html")


def test_invalid_input_is_not_shell_expanded_or_retried(cluster, run_parameters):
    text = "$(HOME) `id` \"'; echo $PATH"
    workflow = cluster.submit_workflow(**run_parameters, aoi=f"s3://treecensus/{text}.geojson")
    assert cluster.wait_for_workflow(workflow)["phase"] == "Failed"
    (plan,) = cluster.list_pod_nodes(workflow, "plan")
    assert plan["outputs"]["exitCode"] == "2"
    assert text in plan["message"]


def test_terminating_workflow_deletes_children(cluster, run_parameters):
    workflow = cluster.submit_workflow(**run_parameters)
    cluster.wait_for_running_pod(workflow, "mosaic")
    cluster.run_argo("terminate", workflow)
    wait_until(lambda: not cluster.list_children(workflow), 120)
    assert get_status(run_parameters).state != "complete"


def test_argo_runner_checks_token_and_completes_run(
    cluster, argo_server_env, run_parameters, four_tile_run
):
    flags = [f"--{name}={value}" for name, value in run_parameters.items()]
    command = ("treecensus", "run", "dead-trees", *flags, "--runner=argo")
    env = cluster.env | argo_server_env | {"ARGO_NAMESPACE": cluster.namespace}
    exit_code, cli_output = run_program(*command, env=env | {"ARGO_TOKEN": "Bearer wrong"})
    assert (exit_code, "ARGO_TOKEN" in cli_output) == (2, True), cli_output
    exit_code, cli_output = run_program(*command, env=env)
    assert exit_code == 0, cli_output
    workflow = re.search(r"Monitoring workflow (\S+)\.", cli_output)[1]
    assert list_node_tiles(cluster.list_pod_nodes(workflow, "infer")) == TILES
    assert_same_crowns(four_tile_run, get_status(run_parameters))


def test_worker_account_cannot_access_workflows_pods_or_secrets(cluster):
    account = f"--as=system:serviceaccount:{cluster.namespace}:treecensus-worker"
    for action in ("create workflows", "create pods", "get secrets", "list pods"):
        command = ("kubectl", "-n", cluster.namespace, "auth", "can-i", *action.split(), account)
        assert run_program(*command) == (1, "no\n")

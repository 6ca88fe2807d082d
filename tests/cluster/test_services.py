"""Tests of the dashboard and the indexer as deployed by the chart."""

import json

import httpx

import treecensus
from testkit.programs import wait_until
from treecensus.io.store import Store


def test_argo_run_appears_in_dashboard_and_pgstac(cluster, run_parameters):
    workflow = cluster.submit_workflow(
        imagery=run_parameters["imagery"], name="served", aoi="-118.6,37.4,-118.4,37.6"
    )
    assert cluster.wait_for_workflow(workflow)["phase"] == "Succeeded"
    status = treecensus.status("s3://treecensus", "served")
    with (
        cluster.forward_port("service/treecensus-dashboard", 8000) as address,
        httpx.Client(base_url=f"http://{address}", timeout=60) as server,
    ):

        def search_summaries():
            response = server.get("/stac/search", params={"collections": "served:summarize"})
            return response.is_success and response.json()["features"]

        (summary,) = wait_until(search_summaries, 120)
        assert [summary["id"]] == status.items["summarize"]
        assert server.get(summary["assets"]["totals"]["href"]).content.startswith(b"PAR1")
        wait_until(lambda: server.get("/api/runs/served").json()["state"] == "complete", 60)
        assert server.get("/api/runs/served/layers/imagery/14/2798/6348.png").status_code == 200
        assert 'run="served"' in server.get("/metrics").text
    assert "Indexed" in cluster.run_kubectl("logs", "deployment/treecensus-indexer")
    # The dashboard builds a tile's Argo link from `argo_node`.
    store, (node,) = Store(status.store), cluster.list_pod_nodes(workflow, "infer")
    (plan,) = store.list_sizes("runs/served/plans")
    attempts_prefix = f"runs/served/plans/{plan}/attempts"
    (name,) = (name for name in store.list_sizes(attempts_prefix) if "-infer-" in name)
    assert json.loads(store.read_required(f"{attempts_prefix}/{name}"))["argo_node"] == node["id"]

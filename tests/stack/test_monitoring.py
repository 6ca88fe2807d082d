"""Tests of the alert rules and Grafana queries, with a real Prometheus and server."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import httpx
import yaml

import treecensus
from testkit.programs import ROOT, find_free_port, is_listening, start_program, wait_until
from testkit.services import add_attempt, serve_in_thread
from treecensus.pipeline.plan import Run


def test_alerts_fire_for_unhealthy_runs_and_all_panels_have_data(store, tmp_path):
    store_copy = shutil.copytree(store, tmp_path / "store")
    now, port = datetime.now(UTC), find_free_port()
    for name, heartbeat_age in (("stalled", timedelta(minutes=40)), ("running", timedelta())):
        treecensus.plan("dead-trees", imagery=store.parent / "good", store=store_copy, name=name)
        time_range = now - heartbeat_age - timedelta(minutes=1), now - heartbeat_age
        add_attempt(Run.open(str(store_copy), name), "N37W119", "mosaic", *time_range, progress=0.5)

    def query_prometheus(endpoint, **parameters):
        response = httpx.get(f"http://127.0.0.1:{port}/api/v1/{endpoint}", params=parameters)
        return response.json()["data"] if response.is_success else {}

    def get_alerts():
        labels = (alert["labels"] for alert in query_prometheus("alerts").get("alerts", ()))
        return {(label_set["alertname"], label_set.get("run")) for label_set in labels}

    with serve_in_thread(store_copy) as server:
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ROOT / "services/alerts.yaml")],
            "scrape_configs": [
                {
                    "job_name": "a",
                    "static_configs": [{"targets": [server.base_url.netloc.decode()]}],
                }
            ],
        }
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        with start_program("prometheus", f"--web.listen-address=127.0.0.1:{port}", cwd=tmp_path):
            wait_until(lambda: is_listening(port), 60)
            expected = {
                ("TreecensusRunStalled", "stalled"),
                ("TreecensusTilesStalled", "stalled"),
                ("TreecensusFailureRate", "mixed"),
            }
            wait_until(lambda: get_alerts() == expected, 40)
            for panel in json.loads((ROOT / "services/grafana.json").read_text())["panels"]:
                query = panel["targets"][0]["expr"].replace("$run", "running")
                assert query_prometheus("query", query=query)["result"], panel["title"]

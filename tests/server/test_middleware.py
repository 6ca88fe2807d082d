"""Tests of the server's access control, asset serving, metrics and logs."""

import json
import shutil
import socket

import s3fs
from prometheus_client.parser import text_string_to_metric_families

from testkit.results import snapshot_mtimes
from testkit.services import serve_in_thread
from treecensus.server.middleware import AccessConfig

IMAGERY_TILE = "/api/runs/good/layers/imagery/14/2798/6348.png"


def get_mosaic_assets(server):
    return server.get("/stac/search?collections=good:mosaic").json()["features"][0]["assets"]


def test_asset_supports_full_and_range_requests(server, store):
    href = get_mosaic_assets(server)["imagery-001"]["href"]
    content = next(store.rglob(href.rpartition("/")[2])).read_bytes()
    assert server.get(href).content == content
    assert server.head(href).headers["content-length"] == str(len(content))
    for byte_range, expected in (
        ("3-9", content[3:10]),
        ("-5", content[-5:]),
        ("70-", content[70:]),
    ):
        response = server.get(href, headers={"Range": f"bytes={byte_range}"})
        assert (response.status_code, response.content) == (206, expected)
    assert server.get(href, headers={"Range": f"bytes={len(content)}-"}).status_code == 416


def test_paths_outside_catalog_are_not_served(server):
    asset_prefix = get_mosaic_assets(server)["manifest"]["href"].rpartition("/")[0]
    for path in (
        f"{asset_prefix}/output.json",
        f"{asset_prefix}/%2e%2e%2f%2e%2e%2frun.json",
        "/stac/assets/good/%2e%2e/run/run.json",
        "/api/runs/%2e%2e",
        "/api/runs/good/tiles/N00E000",
        "/api/runs/good/layers/energy/14/2798/6348.png",
        "/api/runs/good/layers/imagery/99/0/0.png",
    ):
        assert server.get(path).status_code == 404, path
    assert server.get("/api/runs/good/crowns?west=0&south=0&east=9&north=9").status_code == 400


def test_local_server_blocks_foreign_host_and_origin(server):
    assert server.get("/api/runs", headers={"Host": "elsewhere.example"}).status_code == 403
    response = server.get("/stac/search", headers={"Origin": "https://elsewhere.example"})
    assert "access-control-allow-origin" not in response.headers


def test_page_size_and_request_body_are_limited(store, monkeypatch):
    monkeypatch.setattr("treecensus.server.stac.MAX_PAGE_ITEMS", 4)
    with serve_in_thread(store) as server:
        assert len(server.get("/stac/search?limit=9999").json()["features"]) == 4
        assert server.post("/stac/search", json={"ids": ["x" * 2**20]}).status_code == 413


def test_public_server_omits_imagery(server, store):
    private_assets = get_mosaic_assets(server)
    assert server.get(IMAGERY_TILE).status_code == 200
    with serve_in_thread(store, AccessConfig(public=True)) as public_server:
        assert set(get_mosaic_assets(public_server)) == {"scene-001"}
        assert (
            public_server.get("/stac/search?collections=good:scenes").json()["features"][0][
                "assets"
            ]
            == {}
        )
        path = private_assets["imagery-001"]["href"].removeprefix(str(server.base_url))
        assert (
            public_server.get(path).status_code,
            public_server.get(IMAGERY_TILE).status_code,
        ) == (404, 404)
        assert public_server.get(IMAGERY_TILE.replace("imagery", "count-100m")).status_code == 200


def test_login_is_required_except_for_health_check(store):
    with serve_in_thread(store, AccessConfig(login="ana:sé:cret")) as server:
        assert server.get("/healthz").is_success
        for path in ("/", "/api/runs", "/stac/search", "/metrics", IMAGERY_TILE):
            responses = [server.get(path, auth=a) for a in (None, ("ana", "x"), ("ana", "sé:cret"))]
            assert [response.status_code for response in responses] == [401, 401, 200]


def test_serve_and_index_reject_invalid_settings(store, tmp_path, cli, monkeypatch):
    monkeypatch.delenv("PGHOST", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = ("--port", listener.getsockname()[1])
        for arguments, expected_message in (
            (("serve", "--store", store, "--host", "0.0.0.0", *port), "may be licensed"),
            (("serve", "--store", tmp_path / "typo", *port), "does not exist"),
            (("serve", "--store", store, *port), "Cannot listen"),
            (("serve", "--store", store, "--database", *port), "PGHOST"),
            (("index", "--store", store), "PGHOST"),
        ):
            exit_code, cli_output = cli(*arguments)
            assert (exit_code, expected_message in cli_output) == (2, True)


def test_s3_store_is_served_like_local_store(server, store, bucket):
    s3fs.S3FileSystem().put(f"{store}/", f"{bucket}/a store/", recursive=True)
    with serve_in_thread(f"{bucket}/a store") as s3_server:
        crowns_path = "/api/runs/good/crowns?west=-118.6&south=37.4&east=-118.4&north=37.6"
        asset_path = get_mosaic_assets(server)["manifest"]["href"].removeprefix(
            str(server.base_url)
        )
        for path in (IMAGERY_TILE, crowns_path, asset_path):
            assert s3_server.get(path).raise_for_status().content == server.get(path).content


def test_server_accepts_empty_store_and_never_writes(store, tmp_path):
    with serve_in_thread(tmp_path) as server:
        assert server.get("/api/runs").json()["runs"] == []
        assert server.get("/stac/search").json()["features"] == []
        before = snapshot_mtimes(shutil.copytree(store, tmp_path, dirs_exist_ok=True))
        for path in ("/api/runs/mixed", "/api/runs/mixed/tiles/run", "/metrics", IMAGERY_TILE):
            assert server.get(path).status_code == 200
    assert snapshot_mtimes(tmp_path) == before


def test_metrics_report_failed_tiles_and_attempts(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["treecensus_tiles", "mixed", "failed", "infer"] == 1
    assert values["treecensus_recent_attempts", "failed", "mixed"] == 1
    assert values["treecensus_run_unfinished_tiles", "mixed"] == 0


def test_json_logs_include_run_tile_and_step(store, tmp_path, cli, monkeypatch):
    tile = "N37W120"
    monkeypatch.setenv("TREECENSUS_LOG_FORMAT", "json")
    store_copy = shutil.copytree(store, tmp_path / "store")
    exit_code, cli_output = cli(
        "step", "infer", "--tile", tile, "--store", store_copy, "--name", "mixed"
    )
    start_record, failure_record, last_record = map(json.loads, cli_output.splitlines())
    assert start_record.items() >= {"run": "mixed", "tile": tile, "step": "infer"}.items()
    assert (failure_record["message"], failure_record["tile"], last_record["level"], exit_code) == (
        "failed",
        tile,
        "error",
        1,
    )
    assert "Could not read" in failure_record["error"]

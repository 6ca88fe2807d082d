"""STAC client behaviour with realistic API responses, tested through a NAIP search."""

import json
from itertools import count
from urllib.parse import parse_qsl, urlsplit

import pytest

from testkit import servers
from testkit.imagery import write_scene
from treecensus.sources.signing import sign_url
from treecensus.sources.stac.client import MAX_ITEMS


@pytest.fixture
def plan(cli, provider, landscape, tmp_path):
    for name in "abc":
        provider.add_raster(write_scene(tmp_path / f"{name}.tif", landscape.bands[:, :9, :9]))

    def run_plan(url=provider.url):
        run_flags = (
            "--store",
            tmp_path / "store",
            "--name",
            "run",
            "--aoi",
            "-118.6,37.4,-118.4,37.6",
        )
        exit_code, output = cli(
            "plan", "dead-trees", "--imagery", url, *run_flags, "--no-estimate", "--json"
        )
        return exit_code, json.JSONDecoder().raw_decode(output)[0][
            "scenes"
        ] if exit_code == 0 else output

    return run_plan


def test_truncated_page_is_retried(plan, provider, monkeypatch):
    response_counter, send_json = count(), servers.ResponseMixin.send_json

    def send_truncated_json(handler, document):
        if next(response_counter) == 2:
            return handler.send(200, b'{"type": "Feat', {"Content-Length": 9999})
        return send_json(handler, document)

    monkeypatch.setattr(servers.ResponseMixin, "send_json", send_truncated_json)
    assert plan() == (0, 3)
    assert [search.get("token") for search in provider.searches] == [None, 1, 1, 2]


def test_pagination_loop_fails_search(plan, provider):
    next_link = {
        "rel": "next",
        "method": "POST",
        "href": f"{provider.url}/search",
        "body": {"token": 1},
    }
    provider.replay = lambda _: {"features": provider.items, "links": [next_link]}
    exit_code, output = plan()
    assert (exit_code, "pagination loop" in output, len(provider.searches)) == (1, True, 2)


def test_too_many_matches_are_rejected_on_first_page(plan, provider):
    provider.replay = lambda _: {"features": provider.items, "numberMatched": MAX_ITEMS + 1}
    exit_code, output = plan()
    assert (exit_code, f"limit of {MAX_ITEMS:,} items" in output) == (2, True)


def test_null_geometry_is_skipped_and_relative_href_resolved(plan, provider, tmp_path):
    first, second, _ = provider.items
    first["geometry"] = None
    second["links"] = [{"rel": "self", "href": f"{provider.url}/items/b"}]
    second["assets"]["image"]["href"] = "../blobs/b.tif"
    provider.replay = lambda _: {"features": provider.items}
    assert plan() == (0, 2)
    assert f"{provider.url}/blobs/b.tif" in next(tmp_path.rglob("tiles.jsonl")).read_text()


def test_get_only_api_with_key_in_url_is_supported(plan, provider, monkeypatch, tmp_path):
    provider.root["links"][0]["method"] = "GET"

    def handle_get(handler):
        url = urlsplit(handler.path)
        if dict(parse_qsl(url.query)).get("api_key") != "SECRET":
            return handler.send(401)
        return handler.send_json({"features": provider.items} if url.path[1:] else provider.root)

    monkeypatch.setattr(servers._ProviderHandler, "do_GET", handle_get)
    assert plan()[0] == 2
    assert plan(f"{provider.url}/collections/naip?api_key=SECRET") == (0, 3)
    assert not provider.searches
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.rglob("*.json*"))


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("/none", None, "404"),
        ("/page", "<html>Sign in</html>", "neither the root of a STAC API"),
        ("/other", '{"hello": "world"}', "neither the root of a STAC API"),
        ("/static", "catalog", "does not support item search"),
    ],
)
def test_non_stac_url_is_rejected(plan, provider, path, content, message):
    provider.requires_signature = False
    if content == "catalog":
        content = json.dumps(provider.root | {"conformsTo": []})
    if content:
        provider.files[path] = content.encode()
    exit_code, output = plan(provider.url + path)
    assert (exit_code, message in output) == (2, True), output


def test_only_azure_blob_urls_are_signed(monkeypatch):
    monkeypatch.delenv("PC_SDK_SAS_URL", raising=False)
    assert sign_url(href := "http://127.0.0.1:9/naip/a.tif") == href

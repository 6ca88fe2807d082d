"""Contract tests for both STAC API backends, against the store of `populate_store`."""

import json
import re

import geopandas
import numpy as np
import odc.stac
import pystac_client
import pytest
import rasterio
import responses
import shapely
from pystac.validation import JsonSchemaSTACValidator, RegisteredValidator
from stac_api_validator.validations import QueryConfig, validate_api

import treecensus
from testkit.results import read_exported_crowns


def open_stac_client(server):
    return pystac_client.Client.open(f"{server.base_url}/stac")


def search_item_keys(server, **search):
    items = open_stac_client(server).search(**search).items_as_dicts()
    return [(item["collection"], item["id"]) for item in items]


def get_current_item_keys(store, *runs):
    """Return the (collection, ID) pairs that `status` reports, as an independent reference."""
    parts = ((run, *part) for run in runs for part in treecensus.status(store, run).items.items())
    return {(f"{run}:{part}", item) for run, part, ids in parts for item in ids}


@pytest.fixture
def schemas(data_directory, monkeypatch):
    """Serve the published schemas to validators from disk, and block non-loopback requests."""
    validator = JsonSchemaSTACValidator()
    for path in (data_directory / "replies/schemas").iterdir():
        schema = json.loads(path.read_text())
        validator.schema_cache[schema["$id"].rstrip("#")] = schema
    monkeypatch.setattr(RegisteredValidator, "_validator", validator)
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        mock.add_passthru("http://127.0.0.1")
        for url, schema in validator.schema_cache.items():
            mock.get(re.compile(re.escape(url) + "#?$"), json=schema)
        yield


class StacContractTests:
    @pytest.mark.parametrize("method", ["GET", "POST"])
    def test_pagination_returns_each_current_item_once(self, server, store, method):
        assert sorted(search_item_keys(server, limit=3, method=method)) == sorted(
            get_current_item_keys(store, "good", "mixed")
        )
        assert len(list(store.glob("runs/good/postprocess/N*.json"))) == 2

    def test_items_and_collections_are_valid_stac(self, server, schemas):
        client = open_stac_client(server)
        documents = [*client.search().items(), *client.get_collections()]
        assert len(documents) == 14 + 12
        for document in documents:
            document.validate()

    @pytest.mark.parametrize(
        ("search", "count"),
        [
            ({"bbox": [-120, 37, -119.1, 38]}, 1),
            ({"bbox": [170, 37, -119.1, 38]}, 1),
            ({"bbox": [10, 10, 11, 11]}, 0),
            ({"intersects": shapely.Point(-118.5, 37.5)}, 1),
            ({"datetime": "2020-07-15T00:00:00Z"}, 2),
            ({"datetime": "2020-08/2020-09"}, 1),
            ({"datetime": "2021/.."}, 0),
        ],
    )
    def test_spatial_and_temporal_filters_match_items(self, server, search, count):
        assert len(search_item_keys(server, collections=["mixed:scenes"], **search)) == count

    @pytest.mark.parametrize(
        ("condition", "count"),
        [
            ("treecensus:run = 'good' AND treecensus:step = 'infer'", 1),
            ("treecensus:tile = 'N37W120' AND treecensus:step <> 'mosaic'", 0),
            ("treecensus:year >= 2020 AND treecensus:tile IN ('N37W119')", 6),
            ("treecensus:product = 'tree-cover'", 0),
            ("treecensus:model LIKE '%' AND treecensus:run = 'good'", 3),
        ],
    )
    def test_cql2_filter_matches_items(self, server, condition, count):
        assert len(search_item_keys(server, filter=condition, method="GET")) == count

    def test_queryables_and_sorting(self, server):
        names = open_stac_client(server).get_queryables()["properties"]
        fields = ("run", "product", "step", "tile", "year", "model")
        assert {f"treecensus:{field}" for field in fields} <= set(names)
        steps = [f"good:{step}" for step in ("summarize", "postprocess", "mosaic", "infer")]
        item_keys = search_item_keys(
            server, collections=steps, sortby="-properties.treecensus:step", limit=1
        )
        assert [collection for collection, _ in item_keys] == steps

    def test_asset_and_lineage_links_resolve(self, server, store):
        client = open_stac_client(server)
        grid, crowns = (
            next(client.search(collections=f"good:{part}").items())
            for part in ("summarize", "postprocess")
        )
        status = treecensus.status(store, "good")
        with rasterio.open(grid.assets["count-100m-001"].href) as dataset:
            counts = dataset.read(1, masked=True)
        assert counts.sum() == status.totals["dead_trees"] > 0
        cube = odc.stac.load([grid], ["count-100m-001"])["count-100m-001"].to_numpy()
        assert np.array_equal(cube[0], counts.data)
        table = geopandas.read_parquet(crowns.assets["crowns"].href)
        assert set(table.id) == set(read_exported_crowns(status).id)
        assert server.get(grid.get_single_link("derived_from").href).json()["id"] == crowns.id

    @pytest.mark.parametrize(
        "query",
        [
            "bbox=1,2,3",
            "datetime=yesterday",
            "limit=0",
            "intersects={",
            "filter=a%20=",
            "token=next:no:such",
        ],
    )
    def test_invalid_search_returns_400(self, server, query):
        assert server.get(f"/stac/search?{query}").status_code == 400

    def test_oversized_geometry_is_rejected(self, server):
        ring = shapely.Point(0, 0).buffer(1, quad_segs=2600).__geo_interface__
        spatial_filter = {"op": "s_intersects", "args": [{"property": "geometry"}, ring]}
        for search in ({"intersects": ring}, {"filter": spatial_filter}):
            response = server.post("/stac/search", json=search)
            assert (response.status_code, "limit is 10,000" in response.text) == (400, True)

    def test_write_methods_return_405(self, server):
        for method, path in (("POST", "collections"), ("DELETE", "collections/good:infer")):
            assert server.request(method, f"/stac/{path}", json={}).status_code == 405

    @pytest.mark.filterwarnings("ignore")
    def test_stac_api_validator(self, server, schemas):
        classes = ["core", "collections", "features", "item-search", "filter"]
        _, errors = validate_api(
            root_url=f"{server.base_url}/stac/",
            ccs_to_validate=[*classes, "item-search#sort"],
            collection="mixed:mosaic",
            geometry=shapely.to_geojson(shapely.box(-119, 37, -118, 38)),
            auth_bearer_token=None,
            auth_query_parameter=None,
            fields_nested_property=None,
            validate_pagination=False,
            query_config=QueryConfig(*[None] * len(QueryConfig.__dataclass_fields__)),
            transaction_collection=None,
            headers=None,
        )
        # Two of the validator's sort requests send `collections` as a string instead of a list.
        errors = [error for error in errors if '"collections": "mixed:mosaic"' not in error]
        # It also sends `between` in a draft form. CQL2 1.0 takes the bounds as separate arguments.
        errors = [error for error in errors if '"eo:cloud_cover"}, [0, 50]]' not in error]
        assert not errors, "\n".join(errors)
        between = {"op": "between", "args": [{"property": "treecensus:year"}, 2019, 2021]}
        assert server.post("/stac/search", json={"filter": between}).json()["features"]

"""Tests of oversized and unusually quoted searches, shared by both STAC API backends."""

import json

import pytest

from testkit.stac import search_item_keys

EQUALITY_FILTER = {"op": "=", "args": [{"property": "treecensus:run"}, "good"]}
SQL_METACHARACTER_STRINGS = [
    "x' OR '1'='1",
    "x'); DELETE FROM items; --",
    'x" OR "1"="1',
    "x\\' %s $1 :req",
    "x\0",
]


def make_nested_filter(depth):
    return {"op": "not", "args": [make_nested_filter(depth - 1)]} if depth else EQUALITY_FILTER


OVERSIZED_FILTERS = {
    "closed brackets": "(" * 2500 + "id = 'a'" + ")" * 2500,
    "open brackets": "(" * 60 + "id = 'a'",
    "negations": "NOT " * 150 + "id = 'a'",
    "sums": "id" + "-1" * 3000 + " = 1",
    "alternatives": " OR ".join(["id = 'a'"] * 300),
}
OVERSIZED_BODIES = {
    "depth": {"filter": make_nested_filter(100)},
    "operators": {"filter": {"op": "or", "args": [EQUALITY_FILTER] * 300}},
    "ids": {"ids": ["a"] * 10_001},
    "collections": {"collections": [f"run{number}:infer" for number in range(1001)]},
    "sortby": {"sortby": [{"field": "id", "direction": "asc"}] * 11},
}


class SearchLimitTests:
    @pytest.mark.parametrize("text", OVERSIZED_FILTERS.values(), ids=OVERSIZED_FILTERS)
    def test_oversized_filter_is_rejected(self, server, text):
        for path in ("/stac/search", "/stac/collections/good:infer/items"):
            response = server.get(path, params={"filter": text})
            assert (response.status_code, "the limit is" in response.text) == (400, True)

    @pytest.mark.parametrize("body", OVERSIZED_BODIES.values(), ids=OVERSIZED_BODIES)
    def test_oversized_body_is_rejected(self, server, body):
        response = server.post("/stac/search", json=body)
        assert (response.status_code, "the limit is" in response.text) == (400, True)

    def test_long_url_and_deep_nesting_are_rejected(self, server):
        assert server.get("/stac/search", params={"ids": "a" * 20_000}).status_code == 414
        deep_filter = {"filter": json.dumps(make_nested_filter(100)), "filter-lang": "cql2-json"}
        assert "the limit is" in server.get("/stac/search", params=deep_filter).text
        deep_json = '{"filter": {"op": "not", "args": ' + "[" * 50_000 + "]" * 50_000 + "}}"
        headers = {"Content-Type": "application/json"}
        assert server.post("/stac/search", content=deep_json, headers=headers).status_code == 400

    def test_large_search_within_limits_succeeds(self, server):
        all_items = search_item_keys(server, filter=EQUALITY_FILTER)
        assert search_item_keys(server, filter=make_nested_filter(8)) == all_items != []
        ring = ", ".join(f"{-120 + n / 250:.3f} 37" for n in range(600))
        area = f"S_INTERSECTS(geometry, POLYGON(({ring}, -117 38, -120 38, -120 37)))"
        text = f"{area} AND treecensus:run IN ('good', '((((((((((((')"
        response = server.get("/stac/search", params={"filter": text, "limit": 99})
        assert len(response.raise_for_status().json()["features"]) == len(all_items)

    @pytest.mark.parametrize("text", SQL_METACHARACTER_STRINGS)
    def test_sql_metacharacters_are_treated_as_literals(self, server, text):
        initial_items = search_item_keys(server)
        for body in (
            {"ids": [text]},
            {"collections": [text]},
            {"token": f"next:{text}:{text}"},
            {"filter": {"op": "=", "args": [{"property": "treecensus:run"}, text]}},
            {"filter": {"op": "=", "args": [{"property": text}, "good"]}},
            {"filter": {"op": text, "args": EQUALITY_FILTER["args"]}},
            {"ids": ["none"], "sortby": [{"field": text, "direction": "asc"}]},
        ):
            response = server.post("/stac/search", json=body)
            assert response.status_code == 400 or response.json().get("features") == [], (
                body,
                response.text,
            )
        assert search_item_keys(server) == initial_items

"""STAC API backend that searches the store directly, without a database."""

from collections.abc import Iterator
from functools import cache
from time import monotonic
from typing import Any

import shapely
from cql2 import Expr
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from stac_fastapi.extensions.filter import ItemCollectionFilterExtension, SearchFilterExtension
from stac_fastapi.extensions.filter.client import AsyncBaseFiltersClient
from stac_fastapi.pgstac.models.links import BaseLinks, CollectionLinks, ItemLinks, PagingLinks
from stac_fastapi.types.errors import NotFoundError

from treecensus.errors import InputError
from treecensus.pipeline.catalog.json_cache import CachedItem
from treecensus.server.dashboard.monitor import ResourceNotFoundError, RunSnapshot, StoreMonitor
from treecensus.server.limits import SEARCH_TIMEOUT_S, TIMEOUT_MESSAGE
from treecensus.server.serializers import QUERYABLES, build_api_collection, to_api_item
from treecensus.server.stac import PgstacClient, create_stac_app
from treecensus.typing import Json

_QUERYABLES_REL = "http://www.opengis.net/def/rel/ogc/1.0/queryables"


def create_static_app(monitor: StoreMonitor, *, public: bool) -> FastAPI:
    app = create_stac_app(
        _StaticClient,
        public=public,
        search_map={"filter": SearchFilterExtension(client=_QueryablesClient())},
        item_collection_map={"filter": ItemCollectionFilterExtension(client=_QueryablesClient())},
    )
    app.state.monitor = monitor
    return app


class _QueryablesClient(AsyncBaseFiltersClient):
    async def get_queryables(self, collection_id: str | None = None, **options: Any) -> Json:
        columns = {
            "id": {"title": "Item", "type": "string"},
            "collection": {"title": "Collection", "type": "string"},
            "datetime": {"title": "Start of the imagery", "type": "string", "format": "date-time"},
            "geometry": {"title": "Footprint", "type": "object"},
        }
        return {
            "$schema": "https://json-schema.org/draft/2019-09/schema",
            "$id": str(options["request"].url),
            "type": "object",
            "title": "Queryables",
            "properties": columns | QUERYABLES,
        }


class _StaticClient(PgstacClient):
    async def all_collections(self, request: Request, **_: Any) -> Json:
        collections = await self._list_collections(request, None)
        return {"collections": collections, "links": await BaseLinks(request=request).get_links()}

    async def get_collection(self, collection_id: str, request: Request, **_: Any) -> Json:
        if not (collections := await self._list_collections(request, [collection_id])):
            raise NotFoundError(f"Collection {collection_id} does not exist.")
        return collections[0]

    async def _list_collections(self, request: Request, ids: list[str] | None) -> list[Json]:
        parts = _iter_parts(request.app.state.monitor, ids)
        collections = await run_in_threadpool(lambda: [_build_collection(*part) for part in parts])
        for collection in collections:
            queryables = {
                "rel": _QUERYABLES_REL,
                "type": "application/schema+json",
                "href": f"collections/{collection['id']}/queryables",
            }
            links = CollectionLinks(collection_id=collection["id"], request=request)
            collection["links"] = await links.get_links([queryables])
        return collections

    async def _fetch_page(self, search: Any, request: Request) -> Json:
        matches = await run_in_threadpool(_search_items, request.app.state.monitor, search)
        # The token is the last returned item's key, so that new items do not shift pages.
        keys, start = [f"{item.collection}:{item.id}" for item in matches], 0
        if search.token:
            if (last_key := search.token.removeprefix("next:")) not in keys:
                raise InputError(
                    "The pagination token is invalid or out of date. Start the search again."
                )
            start = keys.index(last_key) + 1
        stop, features = start + search.limit, []
        for item in (to_api_item(item.json) for item in matches[start:stop]):
            links = ItemLinks(collection_id=item["collection"], item_id=item["id"], request=request)
            item["links"] = await links.get_links(item["links"])
            features.append(item)
        paging = PagingLinks(request=request, next=keys[stop - 1] if keys[stop:] else None)
        return {
            "type": "FeatureCollection",
            "features": features,
            "links": await paging.get_links(),
            "numberMatched": len(matches),
            "numberReturned": len(features),
        }


def _iter_parts(monitor: StoreMonitor, ids: list[str] | None) -> Iterator[tuple[RunSnapshot, str]]:
    if not ids:
        for snapshot in monitor.get_snapshots()[0].values():
            yield from ((snapshot, part) for part in snapshot.item_ids)
    get_snapshot = cache(lambda name: monitor.get_run(name).get_snapshot())
    for collection_id in dict.fromkeys(ids or ()):
        name, _, part = collection_id.partition(":")
        try:
            if part in (snapshot := get_snapshot(name)).item_ids:
                yield snapshot, part
        except ResourceNotFoundError:
            continue


def _build_collection(snapshot: RunSnapshot, part: str) -> Json:
    items = snapshot.get_items(part)
    bbox = shapely.total_bounds([item.geometry for item in items]).tolist()
    start, end = min(item.start for item in items), max(item.end for item in items)
    return build_api_collection(snapshot.index.run.plan, part, bbox, start, end)


def _search_items(monitor: StoreMonitor, search: Any) -> list[CachedItem]:
    parts = _iter_parts(monitor, search.collections)
    items = [item for snapshot, part in parts for item in snapshot.get_items(part)]
    if search.ids:
        ids = set(search.ids)
        items = [item for item in items if item.id in ids]
    if search.datetime:
        start, end = search.start_date, search.end_date
        end = end if "/" in search.datetime else start
        items = [i for i in items if (not start or i.end >= start) and (not end or i.start <= end)]
    if (geometry := _get_search_geometry(search)) is not None:
        shapely.prepare(geometry)
        items = [item for item in items if geometry.intersects(item.geometry)]
    if search.filter_expr:
        items = _filter_items(items, search.filter_expr)
    items.sort(key=lambda item: (item.start, item.id, item.collection), reverse=True)
    for order in reversed(search.sortby or ()):
        name = order.field.removeprefix("properties.")
        values = [(_get_query_fields(item).get(name), item) for item in items]
        sortable = [(value, item) for value, item in values if isinstance(value, str | int | float)]
        sortable.sort(key=lambda pair: pair[0], reverse=order.direction == "desc")
        unsortable = [item for value, item in values if not isinstance(value, str | int | float)]
        items = [*(item for _, item in sortable), *unsortable]
    return items


def _get_query_fields(item: CachedItem) -> Json:
    columns = {"id": item.id, "collection": item.collection}
    return item.properties | columns | {"datetime": item.properties["start_datetime"]}


def _get_search_geometry(search: Any) -> shapely.Geometry | None:
    if search.intersects:
        return shapely.make_valid(shapely.from_geojson(search.intersects.model_dump_json()))
    if not (bbox := search.bbox):
        return None
    west, south, east, north = bbox if len(bbox) == 4 else (*bbox[:2], *bbox[3:5])
    spans = [(west, east)] if west <= east else [(west, 180), (-180, east)]
    return shapely.union_all([shapely.box(w, south, e, north).convex_hull for w, e in spans])


def _filter_items(items: list[CachedItem], expression: Json) -> list[CachedItem]:
    try:
        (predicate := Expr(expression)).validate()
    except Exception as error:
        raise InputError(f"The filter is not valid CQL2: {error}") from None
    is_spatial = "geometry" in predicate.to_text()
    deadline = monotonic() + SEARCH_TIMEOUT_S

    def is_match(item: CachedItem) -> bool:
        if monotonic() > deadline:
            raise TimeoutError(f"it {TIMEOUT_MESSAGE}")
        geometry = {"geometry": item.json["geometry"]} if is_spatial else {}
        # A missing property leaves the expression unreduced, which counts as no match.
        result: object = predicate.reduce(_get_query_fields(item) | geometry).to_json()
        return result is True

    try:
        return list(filter(is_match, items))
    except Exception as error:
        raise InputError(f"The filter cannot be applied: {error}") from None

"""The pgSTAC backend, and the limits, links and application that both backends share."""

from typing import Any

import shapely
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from stac_fastapi.pgstac.app import instantiate_api
from stac_fastapi.pgstac.config import PostgresSettings, ServerSettings, Settings
from stac_fastapi.pgstac.core import CoreCrudClient
from stac_fastapi.pgstac.db import connect_to_db
from stac_fastapi.pgstac.models.extensions import Extensions
from stac_fastapi.types.requests import get_base_url

from treecensus.errors import InputError
from treecensus.server.limits import (
    MAX_PAGE_ITEMS,
    SEARCH_TIMEOUT_S,
    check_filter_text,
    check_search,
)
from treecensus.server.serializers import resolve_assets
from treecensus.typing import Json

STAC_PREFIX = "/stac"
_SORT_CONFORMANCE = "https://api.stacspec.org/v1.0.0/item-search#sort"
_HELP_PAGE = """<!doctype html><html lang="en"><title>treecensus STAC API</title>
<h1>treecensus STAC API</h1><ul><li><a href="api">OpenAPI description</a>
<li><a href="collections">Collections</a><li><a href="search">Search</a>
<li><a href="queryables">Queryables</a><li><a href="../">Dashboard</a></ul></html>"""


class PgstacClient(CoreCrudClient):  # type: ignore[misc]
    async def _search_base(self, search_request: Any, request: Request) -> Json:
        search_request.limit = min(search_request.limit or 10, MAX_PAGE_ITEMS)
        # `conf` would let a request override database settings.
        search_request.conf = None
        check_search(search_request)
        if search_request.intersects:
            try:
                shapely.from_geojson(search_request.intersects.model_dump_json())
            except shapely.errors.GEOSException as error:
                raise InputError(f"`intersects` is not a valid geometry: {error}") from None
        page = await self._fetch_page(search_request, request)
        for item in page["features"]:
            resolve_assets(item, get_base_url(request), public=request.app.state.public)
        return page

    async def _fetch_page(self, search: Any, request: Request) -> Json:
        return dict(await super()._search_base(search, request))

    def _clean_search_args(self, *arguments: Any, **options: Any) -> Json:
        try:
            if text := options.get("filter_query"):
                check_filter_text(text, options.get("filter_lang"))
            return dict(super()._clean_search_args(*arguments, **options))
        except ValueError as error:
            raise InputError(f"Invalid search parameters: {error}") from None


def create_stac_app(
    client_class: type[PgstacClient], *, public: bool, **extensions: Any
) -> FastAPI:
    # Set explicitly, so that no environment variable or .env file can enable writes.
    settings = Settings(
        _env_file=None,
        prefix_path=STAC_PREFIX,
        openapi_url=f"{STAC_PREFIX}/api",
        docs_url="",  # Swagger UI loads from a CDN
        stac_fastapi_title="treecensus",
        stac_fastapi_description="The inputs and current results of treecensus runs.",
        enabled_extensions=["sort", "filter", "pagination"],
        enable_transactions_extensions=False,
        enable_catalogs_extension=False,
        cors_origins=["*"] if public else [],
        use_api_hydrate=True,
    )
    api = instantiate_api(
        client_class, Extensions(settings=settings, **extensions), settings=settings
    )
    api.client.landing_page_id = "treecensus"
    # pystac-client recognizes only this version of the sort class, a subset of the newer one.
    api.client.base_conformance_classes = [*api.client.base_conformance_classes, _SORT_CONFORMANCE]
    app: FastAPI = api.app
    app.state.public = public

    @app.get(f"{STAC_PREFIX}/api.html", name="swagger_ui_html", include_in_schema=False)
    def get_help_page() -> HTMLResponse:
        return HTMLResponse(_HELP_PAGE)

    return app


async def connect_database(app: FastAPI) -> None:
    """Create a lazy read-only pool, so that the dashboard runs while the database is down."""
    server_settings = {
        "pgstac.readonly": "true",
        "default_transaction_read_only": "on",
        "statement_timeout": f"{SEARCH_TIMEOUT_S}s",
        "jit": "off",
    }
    settings = PostgresSettings(
        db_min_conn_size=0, server_settings=ServerSettings(**server_settings)
    )
    await connect_to_db(app, postgres_settings=settings)

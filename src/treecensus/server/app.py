"""The web application: the dashboard at /, the STAC API at /stac, and metrics at /metrics."""

import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import asyncpg
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from stac_fastapi.pgstac.db import close_db_connection

from treecensus.errors import InputError, TreecensusError, format_error
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import is_http
from treecensus.pipeline.prices import PriceConfig
from treecensus.server.assets import add_asset_routes
from treecensus.server.config import check_database_variables, open_served_store
from treecensus.server.dashboard.monitor import (
    BackgroundWorker,
    ResourceNotFoundError,
    StoreMonitor,
)
from treecensus.server.dashboard.routes import add_dashboard_routes
from treecensus.server.limits import TIMEOUT_MESSAGE
from treecensus.server.metrics import RunMetricsCollector
from treecensus.server.middleware import (
    HEALTH_PATH,
    AccessConfig,
    AccessMiddleware,
    make_error_response,
)
from treecensus.server.stac import STAC_PREFIX, PgstacClient, connect_database, create_stac_app
from treecensus.server.static_backend import create_static_app

log = logging.getLogger(__name__)
_ERROR_STATUSES = {ResourceNotFoundError: 404, InputError: 400, TreecensusError: 502}


def create_app(
    store_url: str,
    access: AccessConfig,
    *,
    prices: PriceConfig,
    database: bool = False,
    argo_url: str | None = None,
) -> FastAPI:
    if argo_url and not is_http(argo_url):
        raise InputError(f"The Argo URL {argo_url} must start with http:// or https://.")
    monitor, pool, public = StoreMonitor(open_served_store(store_url)), RasterPool(), access.public
    if database:
        check_database_variables()
        stac = create_stac_app(PgstacClient, public=public)
    else:
        stac = create_static_app(monitor, public=public)

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        BackgroundWorker().start(monitor.get_snapshots)
        if database:
            await connect_database(stac)
        with pool:
            yield
        await close_db_connection(stac)

    app = FastAPI(openapi_url=None, lifespan=manage_lifespan)
    app.add_middleware(AccessMiddleware, access=access)
    add_dashboard_routes(app, monitor, pool, prices, argo_url, public)
    add_asset_routes(app, monitor.store, public=public)
    registry = CollectorRegistry(auto_describe=False)
    registry.register(RunMetricsCollector(monitor, prices))

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get(HEALTH_PATH)
    async def get_health() -> str:
        return "ok"

    @app.get(STAC_PREFIX)
    async def redirect_to_stac() -> Response:
        return RedirectResponse(f"{STAC_PREFIX}/")

    app.mount("", stac)
    for application in (app, stac):
        for error_class, status in _ERROR_STATUSES.items():
            application.add_exception_handler(error_class, _make_error_handler(status))
    # pgSTAC raises these errors for an invalid search.
    for database_error in (asyncpg.RaiseError, asyncpg.DataError, asyncpg.UndefinedFunctionError):
        stac.add_exception_handler(database_error, _make_error_handler(400))
    handle_timeout = _make_error_handler(400, f"The search {TIMEOUT_MESSAGE}")
    stac.add_exception_handler(asyncpg.QueryCanceledError, handle_timeout)
    handle_outage = _make_error_handler(503, "The catalog's database is not available.")
    for database_error in (asyncpg.PostgresError, asyncpg.InterfaceError, OSError):
        stac.add_exception_handler(database_error, handle_outage)
    return app


def _make_error_handler(
    status: int, message: str | None = None
) -> Callable[[Request, Exception], Response]:
    def handle_error(_: Request, error: Exception) -> Response:
        if status >= 500:
            log.error("%s", format_error(error))
        return make_error_response(status, message or format_error(error))

    return handle_error


def run_server(app: FastAPI, host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # Accepted sockets inherit TCP_NODELAY; without it, a delayed ACK adds 40 ms per response.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    log.info("Dashboard: %s/  STAC API: %s%s", url, url, STAC_PREFIX)
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5)
    uvicorn.Server(config).run([listener])

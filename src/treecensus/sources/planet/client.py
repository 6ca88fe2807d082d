"""Planet's Data and Orders APIs, with SDK retries disabled since they could repeat an order."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any, Self

import httpx
import planet
import shapely
import stamina
from planet import data_filter, exceptions
from planet.clients.data import Items
from shapely import Geometry

from treecensus.errors import InputError, StorageError, format_error
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.sources.config import PlanetConfig
from treecensus.typing import Json

ITEM_TYPE, BUNDLE = "PSScene", "analytic_sr_udm2"
ASSETS = ("ortho_analytic_4b_sr", "ortho_udm2")
_PAGE_SIZE = 250
# Per search. One year of one tile is about 30,000 items.
MAX_ITEMS = 100_000
_MAX_ATTEMPTS = 10


class TransientError(StorageError):
    """A retryable error; the request may or may not have taken effect."""


class RequestNotAcceptedError(TransientError):
    """Planet was rate-limited or unreachable, so the request had no effect."""


class RequestRejectedError(StorageError):
    """Planet rejected the request as invalid or not permitted."""


class PlanetNotFoundError(StorageError):
    """The requested resource does not exist at Planet."""


def call_with_retries[T](
    action: Callable[[], T], on: type[Exception] = TransientError, attempts: int = _MAX_ATTEMPTS
) -> T:
    """Call `action` with retries for about five minutes, since a cluster shares one rate limit."""
    for attempt in stamina.retry_context(
        on=on, attempts=attempts, timeout=None, wait_initial=0.5, wait_max=90
    ):
        with attempt:
            return action()
    raise AssertionError("unreachable: the last attempt returns or raises")


class PlanetClient:
    """A blocking, thread-safe Planet client that retries only idempotent requests."""

    def __init__(self, options: PlanetConfig, search_attempts: int = _MAX_ATTEMPTS) -> None:
        self._search_attempts = search_attempts
        # These loggers print signed download URLs at INFO, and the API key at DEBUG.
        for name in ("planet", "planet_auth", "httpx", "httpcore"):
            logging.getLogger(name).setLevel(logging.WARNING)
        self._api_key = os.environ.get("PL_API_KEY", "").strip()
        self._session = planet.Session(self._load_credentials())
        self._session.max_retries = 0
        self._url, self._interval_s = options.url.rstrip("/"), 1 / options.requests_per_s
        self._orders_client = planet.OrdersClient(self._session, f"{self._url}/compute/ops")
        self._rate_limit_lock, self._last_request_time = threading.Lock(), 0.0

    def _load_credentials(self) -> planet.Auth:
        auth = planet.Auth.from_key(self._api_key) if self._api_key else None
        if not (auth := auth or planet.Auth.from_user_default_session()).is_initialized():
            raise InputError(
                "Planet requires an API key: set PL_API_KEY, or run `planet auth login`."
            )
        return auth

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        for coroutine in (self._session.aclose(), self._loop.shutdown_asyncgens()):
            asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def search_scenes(self, area: Geometry, window: DateWindow, max_cloud_pct: float) -> list[Json]:
        """Return all scenes in `window` whose imagery and mask the API key may download."""
        date_range = {"gte": f"{window.first}T00:00:00Z", "lte": f"{window.last}T23:59:59.999999Z"}
        filters = [
            {"type": "DateRangeFilter", "field_name": "acquired", "config": date_range},
            data_filter.geometry_filter(shapely.geometry.mapping(shapely.orient_polygons(area))),
            data_filter.range_filter("cloud_cover", lte=max(max_cloud_pct, 0.1) / 100),
            data_filter.permission_filter(),
            *(data_filter.asset_filter([asset]) for asset in ASSETS),
        ]
        body = {"item_types": [ITEM_TYPE], "filter": data_filter.and_filter(filters)}

        def fetch_page(**request: Any) -> Any:
            return call_with_retries(
                lambda: self._run_request("search", self._session.request(**request)),
                attempts=self._search_attempts,
            )

        async def fetch_page_async(**request: Any) -> Any:
            return await asyncio.to_thread(fetch_page, **request)

        # Avoid DataClient.search, which fetches a spec from a fixed host and has no page size.
        url = f"{self._url}/data/v1/quick-search"
        params = {"_page_size": _PAGE_SIZE}
        first_page = fetch_page(method="POST", url=url, json=body, params=params)
        results = Items(first_page, fetch_page_async, limit=MAX_ITEMS + 1)
        items = self._run_request("search", _collect_items(_trim_items(results)))
        if len(items) > MAX_ITEMS:
            raise InputError(
                f"A Planet search exceeds the limit of {MAX_ITEMS:,} scenes for one tile. Set a "
                "shorter date range."
            )
        return items

    def create_order(self, request: Json) -> Json:
        """Send the order exactly once, without retries."""
        return dict(self._run_request("order", self._orders_client.create_order(request)))

    def find_order(self, name: str) -> Json | None:
        def list_orders() -> list[Json]:
            results = self._orders_client.list_orders(name=name, limit=0)
            return self._run_request("list orders", _collect_items(results))

        orders = [order for order in call_with_retries(list_orders) if order.get("name") == name]
        return min(orders, key=lambda order: order["created_on"], default=None)

    def get_order(self, order_id: str) -> Json:
        def fetch_order() -> Json:
            return dict(self._run_request("get an order", self._orders_client.get_order(order_id)))

        return call_with_retries(fetch_order)

    def download_file(self, location: str, target: Path) -> None:
        """Download in one attempt; the SDK's method fails on responses without Content-Length."""

        async def stream_to_file() -> None:
            async with self._session.stream("GET", location) as response:
                with target.open("wb") as file:
                    async for chunk in response.aiter_bytes():
                        file.write(chunk)

        self._run_request("download", stream_to_file())

    def _run_request[T](self, operation: str, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._rate_limit_lock:
            time.sleep(max(self._last_request_time + self._interval_s - time.monotonic(), 0))
            self._last_request_time = time.monotonic()
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        except (exceptions.PlanetError, httpx.HTTPError, ValueError) as error:
            reason = format_error(error).replace(self._api_key or "\0", "…")
            error_class = _classify_error(error, operation)
            # Do not chain the cause: it may contain a signed URL.
            raise error_class(f"Planet could not {operation}: {reason:.300}") from None


def _classify_error(error: Exception, operation: str) -> type[Exception]:
    if isinstance(error, exceptions.TooManyRequests | httpx.ConnectError | httpx.ConnectTimeout):
        return RequestNotAcceptedError
    if operation == "download":  # After any download error, a fresh URL may work.
        return TransientError
    if isinstance(error, exceptions.InvalidAPIKey):
        return InputError
    if isinstance(error, exceptions.BadQuery | exceptions.NoPermission):
        return RequestRejectedError
    return PlanetNotFoundError if isinstance(error, exceptions.MissingResource) else TransientError


async def _trim_items(items: AsyncIterator[Json]) -> AsyncIterator[Json]:
    """Drop the permission and asset lists, which make up most of each item's size."""
    async for item in items:
        yield {name: item[name] for name in ("id", "geometry", "properties")}


async def _collect_items[T](items: AsyncIterator[T]) -> list[T]:
    return [item async for item in items]

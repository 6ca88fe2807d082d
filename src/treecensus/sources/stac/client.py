"""A STAC API client with retries for transient errors and a limit on pagination."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import pystac
import requests
import stamina
from pystac_client import Client
from pystac_client.errors import ClientTypeError
from pystac_client.exceptions import APIError
from pystac_client.stac_api_io import StacApiIO

from treecensus.errors import InputError, StorageError, format_error
from treecensus.io.store import restore_secrets
from treecensus.sources.signing import RETRY_POLICY, TIMEOUT_S

StacItemDict = dict[str, Any]
# Earth Search fails on responses over 6 MB, the size of about 270 Sentinel-2 items.
PAGE_SIZE = 100
# Per search. All NAIP campaigns of a tile, or a year of Sentinel-2, are about 3,000 items.
MAX_ITEMS = 20_000
# HTTP statuses that indicate an invalid request.
_CLIENT_ERROR_STATUSES = (400, 401, 404, 405, 422)


def _is_truncated_response(error: BaseException) -> bool:
    """Return whether the body was cut off; urllib3 only retries errors before the first byte."""
    cause = error.__context__
    is_stalled = isinstance(cause, requests.ConnectionError) and cause.request is None
    return is_stalled or isinstance(cause, requests.exceptions.ChunkedEncodingError)


class RetryingStacIO(StacApiIO):
    @stamina.retry(on=_is_truncated_response, attempts=5, timeout=None)
    def request(self, *arguments: Any, **options: Any) -> str:
        return super().request(*arguments, **options)


@contextmanager
def connect_client(url: str) -> Iterator[Client]:
    try:
        yield _open_client(url)
    except (APIError, ValueError) as error:
        status = getattr(error, "status_code", "")
        error_class = InputError if status in _CLIENT_ERROR_STATUSES else StorageError
        raise error_class(f"Could not search {url}: {status} {format_error(error):.300}") from None


def _open_client(url: str) -> Client:
    parts = urlsplit(restore_secrets(url))
    try:
        client = Client.open(
            parts._replace(netloc=_get_host(parts), query="", fragment="").geturl(),
            request_modifier=partial(_add_credentials, parts),
            stac_io=RetryingStacIO(max_retries=RETRY_POLICY),
            timeout=TIMEOUT_S,
        )
    except ClientTypeError, pystac.STACError, ValueError, KeyError, AttributeError, TypeError:
        raise InputError(f"{url} is neither the root of a STAC API nor a raster file.") from None
    if not client.conforms_to("ITEM_SEARCH"):
        raise InputError(
            f"{url} is a STAC catalog that does not support item search. Download its items with "
            "their assets, and specify that directory."
        )
    return client


def _add_credentials(api_url: SplitResult, request: requests.Request) -> requests.Request:
    """Add the login and query of `api_url` to `request`, only if it targets the same host."""
    if (target := urlsplit(request.url))[:2] == (api_url.scheme, _get_host(api_url)):
        if api_url.username:
            request.auth = unquote(api_url.username), unquote(api_url.password or "")
        link_params = dict(parse_qsl(target.query))
        request.params |= {
            key: value for key, value in parse_qsl(api_url.query) if key not in link_params
        }
    return request


def _get_host(parts: SplitResult) -> str:
    return parts.netloc.rpartition("@")[2]


def paginate_items(client: Client, **search: Any) -> Iterator[StacItemDict]:
    """Yield each item that has a geometry once, and raise on a pagination loop."""
    methods = {link.extra_fields.get("method", "GET") for link in client.get_links("search")}
    method, seen_ids = "GET" if methods == {"GET"} else "POST", set[str]()
    search.setdefault("limit", PAGE_SIZE)
    for page in client.search(method=method, **search).pages_as_dicts():
        new_items = {item["id"]: item for item in page["features"] if item["id"] not in seen_ids}
        if not new_items:
            raise StorageError(
                f"STAC pagination loop at {client.self_href}: a page returned no new item IDs "
                f"after {len(seen_ids)} items."
            )
        seen_ids.update(new_items)
        item_count = search.get("max_items") or max(len(seen_ids), page.get("numberMatched") or 0)
        if item_count > MAX_ITEMS:
            raise InputError(
                f"A search of {search['collections'][0]} exceeds the limit of {MAX_ITEMS:,} items "
                "for one tile. Set a year or a shorter date range."
            )
        yield from (item for item in new_items.values() if item.get("geometry"))

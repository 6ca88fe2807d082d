"""Planetary Computer's read tokens. Scenes keep bare URLs, which are signed at each open."""

import os
import threading
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

TIMEOUT_S = 60
# Two minutes in total, or as Retry-After specifies, since a cluster shares one rate limit. Searches
# are POST requests, which urllib3 does not retry by default.
RETRY_POLICY = Retry(
    total=8,
    connect=3,
    backoff_factor=0.5,
    backoff_jitter=1,
    status_forcelist=(429, 500, 502, 503, 504),
    allowed_methods=None,
)
_TOKEN_URL = "https://planetarycomputer.microsoft.com/api/sas/v1/token"
_BLOB_HOST_SUFFIX = ".blob.core.windows.net"
_RENEWAL_MARGIN = timedelta(minutes=5)
_tokens: dict[str, tuple[str, datetime]] = {}
_lock = threading.Lock()


def sign_url(href: str, renew: bool = False) -> str:
    """Return `href` with a SAS token for its container; `renew` discards the cached token."""
    parts = urlsplit(href)
    if not (parts.netloc.endswith(_BLOB_HOST_SUFFIX) or "PC_SDK_SAS_URL" in os.environ):
        return href  # Hosted by a mirror, for which Microsoft issues no token.
    account, container = parts.netloc.partition(".")[0], parts.path.split("/")[1]
    url = f"{os.environ.get('PC_SDK_SAS_URL', _TOKEN_URL).rstrip('/')}/{account}/{container}"
    with _lock:
        if renew or url not in _tokens or _tokens[url][1] - datetime.now(UTC) < _RENEWAL_MARGIN:
            _tokens[url] = _fetch_token(url)
        return parts._replace(query=_tokens[url][0]).geturl()


def _fetch_token(url: str) -> tuple[str, datetime]:
    subscription_key = os.environ.get("PC_SDK_SUBSCRIPTION_KEY")
    with requests.Session() as session:
        session.mount(url, HTTPAdapter(max_retries=RETRY_POLICY))
        headers = {"Ocp-Apim-Subscription-Key": subscription_key} if subscription_key else {}
        response = session.get(url, headers=headers, timeout=TIMEOUT_S)
    response.raise_for_status()
    return response.json()["token"], datetime.fromisoformat(response.json()["msft:expiry"])

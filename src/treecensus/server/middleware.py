"""Middleware for authentication, host checks and request size limits."""

import base64
import ipaddress
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treecensus.errors import InputError

HEALTH_PATH = "/healthz"
MAX_BODY_BYTES = 2**20
MAX_URL_BYTES = 2**14
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class AccessConfig:
    host: str = "127.0.0.1"
    # Basic authentication credentials, as USER:PASSWORD.
    login: str | None = None
    public: bool = False
    private_network: bool = False

    def __post_init__(self) -> None:
        if self.login is not None and not all(self.login.partition(":")):
            raise InputError("TREECENSUS_LOGIN must be USER:PASSWORD.")
        if self.is_local_only and not is_loopback(self.host):
            raise InputError(
                f"Serving on {self.host} would expose the imagery, which may be licensed, to "
                "anyone who can connect. Set TREECENSUS_LOGIN=USER:PASSWORD, or pass --public to "
                "exclude the imagery, or --private-network if access is already restricted."
            )

    @property
    def is_local_only(self) -> bool:
        return not (self.login or self.public or self.private_network)


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: AccessConfig) -> None:
        self._app, self._access = app, access
        self._expected_auth = access.login and b"Basic " + base64.b64encode(access.login.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        rejection = self._check_request(scope) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_request(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        host = host if host.endswith("]") else host.rsplit(":", 1)[0]
        # Check the Host header to prevent DNS rebinding from any web page.
        if self._access.is_local_only and not is_loopback(host):
            return make_error_response(
                403, "Invalid Host header: this server accepts only localhost."
            )
        if self._expected_auth and scope["path"] != HEALTH_PATH:
            authorization = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(authorization, self._expected_auth):
                rejection = make_error_response(
                    401, "This server requires a user name and a password."
                )
                rejection.headers["WWW-Authenticate"] = 'Basic realm="treecensus", charset="UTF-8"'
                return rejection
        if len(scope["path"]) + len(scope["query_string"]) > MAX_URL_BYTES:
            return make_error_response(414, f"The URL exceeds {MAX_URL_BYTES:,} bytes. Use POST.")
        if "transfer-encoding" in headers:
            return make_error_response(
                411, "A request must use Content-Length, not Transfer-Encoding."
            )
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return make_error_response(413, f"The request body exceeds {MAX_BODY_BYTES:,} bytes.")
        return None


def make_error_response(status: int, message: str) -> Response:
    return JSONResponse({"code": str(status), "description": message}, status)

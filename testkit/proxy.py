"""Loopback HTTP proxy that adds latency, counts traffic and injects faults.

Use it as a context manager around the upstream URL, point AWS_ENDPOINT_URL at its `url`, and read
`request_count`, `bytes_up` and `bytes_down`.
"""

import socket
import time
from collections.abc import Callable
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from testkit.servers import LoopbackServer

FAULTS = (
    "503",  # throttled, as S3 does under load
    "timeout",  # no response until the client times out
    "cut-request",  # the server receives half of the body before the connection closes
    "lost-reply",  # the server handles the request, but the response is dropped
    "cut-reply",  # the client receives the headers and half of the body
)
_SLOW_DOWN_BODY = (
    b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
)
_HOP_BY_HOP_HEADERS = {"connection", "expect", "keep-alive", "transfer-encoding"}


class HttpExchange(NamedTuple):
    method: str
    path: str
    bytes_up: int
    bytes_down: int = 0


class FaultInjectingProxy(LoopbackServer):
    """`inject_fault` is called for each request and returns one of FAULTS, or None to forward it.

    The Host header is preserved, so signatures stay valid. Byte counts cover bodies only.
    """

    request_queue_size = 256

    def __init__(self, upstream, delay_s=0.0):
        self.upstream = urlsplit(upstream)
        assert self.upstream.hostname in ("127.0.0.1", "localhost")
        super().__init__(_ProxyHandler)
        self.delay_s = delay_s
        self.inject_fault: Callable[[HttpExchange], str | None] = lambda _: None
        self.log: list[HttpExchange] = []

    @property
    def request_count(self):
        return len(self.log)

    @property
    def bytes_up(self):
        return sum(exchange.bytes_up for exchange in self.log)

    @property
    def bytes_down(self):
        return sum(exchange.bytes_down for exchange in self.log)

    def handle_error(self, *_):
        """Ignore connections broken by clients that were killed or timed out."""


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self._upstream = HTTPConnection("127.0.0.1", self.server.upstream.port)

    def finish(self):
        self._upstream.close()
        super().finish()

    def log_message(self, *_):
        pass

    def _relay_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        exchange = HttpExchange(self.command, unquote(self.path), len(body))
        fault = self.server.inject_fault(exchange)
        time.sleep(self.server.delay_s)
        if fault == "503":
            self.server.log.append(exchange)
            return self._write_response(503, {"Content-Type": "application/xml"}, _SLOW_DOWN_BODY)
        self.close_connection |= fault is not None
        if fault in ("timeout", "cut-request"):
            self.server.log.append(exchange)
            if fault == "timeout":
                self.rfile.read()
            elif body:
                self._forward_request(body[: len(body) // 2])
                self._upstream.sock.shutdown(socket.SHUT_WR)
                self._upstream.sock.recv(1)  # wait until the server has handled the request
            return None
        self._forward_request(body)
        response = self._upstream.getresponse()
        content = response.read()
        self.server.log.append(exchange._replace(bytes_down=len(content)))
        if fault == "lost-reply":
            return None
        return self._write_response(
            response.status, response.headers, content, is_truncated=fault == "cut-reply"
        )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay_request  # noqa: N815

    def _forward_request(self, body):
        headers = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_BY_HOP_HEADERS}
        self._upstream.request(self.command, self.path, body or None, headers)

    def _write_response(self, status, headers, content, is_truncated=False):
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in _HOP_BY_HOP_HEADERS:
                self.send_header(name, value)
        if "Content-Length" not in headers:
            self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if is_truncated else content)

"""Process runtime: per-call state, thread pools, the memory allocator and JSON logging."""

import ctypes
import json
import logging
import os
import platform
import re
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from datetime import UTC, datetime
from functools import wraps
from typing import Any, NamedTuple, cast

from treecensus.errors import format_error, redact_secrets

# Object storage requests are I/O-bound, so their concurrency is independent of the core count.
REQUEST_THREADS = 16


class Credentials(NamedTuple):
    """Secrets that were removed from URLs: logins by site, and signed URLs by bare URL."""

    logins: dict[str, str]
    signed_urls: dict[str, str]


_credentials: ContextVar[Credentials] = ContextVar("credentials")
# A missing georeference is reported as an error, and rasterio's warning would only repeat it.
# It is matched by text, because importing its category would load GDAL.
_NOT_GEOREFERENCED = re.compile("Dataset has no geotransform|The given matrix is equal to Affine")
_WARNING_FILTER = ("ignore", _NOT_GEOREFERENCED, UserWarning, None, 0)


def get_credentials() -> Credentials:
    """Return the credentials of the current call or, outside any call, of the current thread."""
    if (credentials := _credentials.get(None)) is None:
        _credentials.set(credentials := Credentials({}, {}))
    return credentials


def create_credentials_context() -> Context:
    """Create a context that is empty except for the current credentials."""
    (context := Context()).run(_credentials.set, get_credentials())
    return context


def isolate_call[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate an entry point so that each call has its own credentials and warning filter."""

    @wraps(function)
    def call_isolated(*args: P.args, **kwargs: P.kwargs) -> R:
        token = _credentials.set(Credentials({}, {}))
        # `catch_warnings` is not thread-safe: it would also undo the filters of concurrent calls.
        cast("list[Any]", warnings.filters).insert(0, _WARNING_FILTER)
        try:
            return function(*args, **kwargs)
        finally:
            _credentials.reset(token)
            with suppress(ValueError):
                cast("list[Any]", warnings.filters).remove(_WARNING_FILTER)

    return call_isolated


class ContextThreadPool(ThreadPoolExecutor):
    """A thread pool whose tasks see the context variables of the thread that submits them."""

    def submit[R](self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        return super().submit(copy_context().run, function, *args, **kwargs)


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


def count_helper_threads(threads: int) -> int:
    """Return the thread count for a cheap downstream stage; more would only buffer windows."""
    return -(-threads // 4)


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R]:
    """Map `function` over `items` in threads, in order, prefetching up to `2 * threads` results."""
    pool = ContextThreadPool(threads)
    try:
        # `map` submits one more item before it yields each result.
        yield from pool.map(function, items, buffersize=2 * threads - 1)
    finally:
        pool.shutdown(cancel_futures=True)


_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def configure_allocator() -> None:
    """Make glibc retain freed blocks, in one arena shared by all threads.

    By default glibc returns each large array to the kernel, which must zero the pages again on
    reuse. Call this before starting threads: per-thread arenas would retain far more than the peak
    usage.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in {_TRIM_THRESHOLD: 2**30, _MMAP_MAX: 0, _ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


# The run, tile and step that the current thread is processing.
log_context: ContextVar[dict[str, str | None] | None] = ContextVar("log_context", default=None)


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info and record.exc_info[1]
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": redact_secrets(record.getMessage()),
            **(log_context.get() or {}),
            **getattr(record, "facts", {}),
            **({"error": format_error(error)} if error else {}),
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def configure_json_logging() -> bool:
    """Install the JSON formatter if the environment enables it, and return whether it does."""
    if is_enabled := os.environ.get("TREECENSUS_LOG_FORMAT", "").lower() == "json":
        (handler := logging.StreamHandler()).setFormatter(_JsonLinesFormatter())
        logger = logging.getLogger("treecensus")
        logger.handlers, logger.propagate = [handler], False
        # DEBUG includes the start and end of each attempt, which a terminal shows as progress bars.
        logger.setLevel(logging.DEBUG)
    return is_enabled

"""Retries for storage calls, distinguishing transient errors from missing files."""

from collections.abc import Callable
from io import BytesIO
from typing import IO, Any

import fsspec
import stamina

from treecensus.errors import StorageError, TreecensusError, format_error

MAX_ATTEMPTS = 5
_PERMANENT_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    NotADirectoryError,
    IsADirectoryError,
    PermissionError,
    TreecensusError,
)


def retry_storage_call[T](action: Callable[[], T], description: str) -> T:
    """Call `action`, retrying transient errors with exponential backoff."""
    try:
        for attempt in stamina.retry_context(
            on=_is_retryable, attempts=MAX_ATTEMPTS, timeout=None, wait_initial=0.3, wait_jitter=0.3
        ):
            with attempt:
                return action()
    except Exception as error:
        if isinstance(error, TreecensusError) or (
            isinstance(error, FileNotFoundError | FileExistsError)
            and not _is_false_not_found(error)
        ):
            raise
        # Do not chain the cause: it may contain a signed URL.
        raise StorageError(
            f"Could not {description}: {format_error(error.__cause__ or error)}"
        ) from None
    raise AssertionError("unreachable: the last attempt returns or raises")


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, Exception) and (
        not isinstance(error, _PERMANENT_ERRORS) or _is_false_not_found(error)
    )


def _is_false_not_found(error: Exception) -> bool:
    """Return whether `error` is a transient failure reported as `FileNotFoundError`.

    fsspec does so for every HTTP failure, and s3fs for an upload whose final response was lost.
    """
    if not isinstance(error, FileNotFoundError) or (cause := error.__cause__) is None:
        return False
    if type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError):
        return getattr(cause, "status", None) != 404
    return "NoSuchUpload" in str(cause)


def open_reader(fs: fsspec.AbstractFileSystem, path: str, **options: Any) -> IO[bytes]:
    """Open `path` with an independent position; memory:// shares one object among readers."""
    file: IO[bytes] = fs.open(path, "rb", **options)
    return BytesIO(file.getvalue()) if isinstance(file, BytesIO) else file


def add_read_retries(file: IO[bytes], description: str) -> IO[bytes]:
    """Add retries to the range requests of `file`, which libraries issue long after opening it."""
    if cache := getattr(file, "cache", None):
        fetch = cache.fetcher
        cache.fetcher = lambda *span: retry_storage_call(lambda: fetch(*span), description)
    return file

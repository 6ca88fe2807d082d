"""Existence and modification time of user-supplied files."""

import os
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from treecensus.io.store.retries import retry_storage_call
from treecensus.io.store.urls import is_local, resolve_filesystem


def find_file_info(url: str) -> dict[str, Any] | None:
    """Return fsspec's info for `url`, or None if it does not exist; raise on other errors."""
    fs, path = resolve_filesystem(url)
    # Unlike pathlib, os.path also returns False for a string too long to be a file name.
    if is_local(url) and not os.path.lexists(path):
        return None
    try:
        info: dict[str, Any] = retry_storage_call(lambda: fs.info(path), f"find {url}")
    except FileNotFoundError:
        return None
    return info


def parse_modified_time(info: dict[str, Any]) -> datetime | None:
    """Return the modification time in fsspec's `info`, or None if the file system reports none."""
    if http_date := info.get("Last-Modified"):
        return parsedate_to_datetime(http_date)
    timestamp = info.get("LastModified") or info.get("mtime") or info.get("created")
    if isinstance(timestamp, int | float):
        return datetime.fromtimestamp(timestamp, UTC)
    return timestamp if isinstance(timestamp, datetime) else None

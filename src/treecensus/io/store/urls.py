"""Resolution of paths and URLs to fsspec file systems."""

import os
import unicodedata
from pathlib import Path
from typing import Any

import fsspec

from treecensus.errors import InputError
from treecensus.io.store.credentials import restore_secrets, strip_secrets
from treecensus.runtime import REQUEST_THREADS


def resolve_filesystem(url: str, **options: Any) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of `url` and the path within it."""
    try:
        # Cached listings never expire and would hide files that other workers write.
        fs, path = fsspec.core.url_to_fs(
            restore_secrets(strip_secrets(url)), use_listings_cache=False, **options
        )
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}") from None
    if "s3" in fs.protocol:
        # s3fs adds its own retries between botocore's and ours. Multiplied together, they would
        # wait for hours on an unresponsive server.
        fs.retries = 1
        fs.config_kwargs.setdefault("max_pool_connections", 2 * REQUEST_THREADS)
    if is_http(url):
        # fsspec's retries would multiply ours, and it logs each with the URL's credentials.
        fs.retries = 0
    if is_local(url) and not path.isascii():  # macOS uses decomposed Unicode (NFD).
        variants = [unicodedata.normalize(normal_form, path) for normal_form in ("NFC", "NFD")]
        path = next(filter(os.path.lexists, [path, *variants]), path)
    return fs, path


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def to_absolute_url(url: str) -> str:
    """Return `url` as an absolute path or URL without credentials."""
    if not is_local(url):
        return strip_secrets(url).rstrip("/")
    path = Path(resolve_filesystem(url)[1])
    # A symlinked file keeps its own name, which may contain its acquisition date.
    return (path.resolve() if path.is_dir() else path.parent.resolve() / path.name).as_posix()

"""File access on any storage backend: URLs, retries and atomic writes."""

from treecensus.io.store.checksums import compute_cache_key, compute_multihash
from treecensus.io.store.credentials import restore_secrets, strip_secrets
from treecensus.io.store.retries import open_reader, retry_storage_call
from treecensus.io.store.store import FileInfo, Store, atomic_write, read_input
from treecensus.io.store.urls import is_http, is_local, resolve_filesystem, to_absolute_url

__all__ = [
    "FileInfo",
    "Store",
    "atomic_write",
    "compute_cache_key",
    "compute_multihash",
    "is_http",
    "is_local",
    "open_reader",
    "read_input",
    "resolve_filesystem",
    "restore_secrets",
    "retry_storage_call",
    "strip_secrets",
    "to_absolute_url",
]

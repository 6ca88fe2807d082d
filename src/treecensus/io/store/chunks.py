"""Cache of aligned chunks of remote files, so that adjacent windows do not refetch them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import pairwise
from typing import IO

import fsspec

from treecensus.io.store.retries import open_reader

_CHUNK_BYTES = 2 * 2**20
# Planning reads only the header of a large file.
_HEADER_BYTES = 2**17
# Enough for the blocks of one row of windows.
_MAX_CHUNKS = 96
RangeFetcher = Callable[[int, int], bytes]


@dataclass
class _Chunk:
    content: bytes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class ChunkCache:
    """LRU chunk cache shared by all threads, whereas fsspec caches per open file."""

    def __init__(self) -> None:
        self._get_chunk = lru_cache(_MAX_CHUNKS)(lambda *_: _Chunk())
        self._lookup_lock = threading.Lock()

    def open(self, fs: fsspec.AbstractFileSystem, path: str) -> IO[bytes]:
        file = open_reader(fs, path, cache_type="none")
        if isinstance(file, fsspec.spec.AbstractBufferedFile):
            # The details include an ETag or modification time, so a replaced file gets a new key.
            identity = f"{fs.unstrip_protocol(path)} {file.details}"
            file.cache.fetcher = partial(self._read_range, identity, file.size, file.cache.fetcher)
        return file

    def clear(self) -> None:
        self._get_chunk.cache_clear()

    def _read_range(
        self, identity: str, size: int, fetch: RangeFetcher, start: int, end: int
    ) -> bytes:
        end = min(end, size)
        edges = [*range(start - start % _CHUNK_BYTES, end, _CHUNK_BYTES)]
        edges.append(min(edges[-1] + _CHUNK_BYTES, size))
        if edges[0] == 0 and size > _CHUNK_BYTES:
            edges.insert(1, _HEADER_BYTES)
        parts = []
        for chunk_start, chunk_end in pairwise(edges):
            if chunk_start < end and start < chunk_end:
                chunk = memoryview(self._load_chunk(identity, fetch, chunk_start, chunk_end))
                parts.append(chunk[max(start - chunk_start, 0) : end - chunk_start])
        return b"".join(parts)

    def _load_chunk(self, identity: str, fetch: RangeFetcher, start: int, end: int) -> bytes:
        with self._lookup_lock:
            chunk = self._get_chunk(identity, start)
        with chunk.lock:
            if chunk.content is None:
                if len(content := fetch(start, end)) != end - start:
                    raise OSError(
                        f"expected {end - start:,} bytes at offset {start:,}, got {len(content):,}"
                    )
                chunk.content = content
            return chunk.content

import os

import numpy as np
import pytest
import s3fs

from testkit.proxy import FaultInjectingProxy
from treecensus.io.store import resolve_filesystem
from treecensus.io.store.chunks import ChunkCache
from treecensus.runtime import prefetch_map

FILE_BYTES = 5 * 2**20 + 77


@pytest.fixture
def proxied_file(bucket, monkeypatch):
    with FaultInjectingProxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        s3fs.S3FileSystem.clear_instance_cache()
        yield proxy, *resolve_filesystem(f"{bucket}/a")


def read_range(chunk_cache, fs, path, start, count):
    with chunk_cache.open(fs, path) as file:
        file.seek(start)
        return file.read(count)


def test_chunk_cache_reads_any_range_and_fetches_each_byte_once(proxied_file):
    (proxy, fs, path), rng, chunk_cache = proxied_file, np.random.default_rng(0), ChunkCache()
    fs.pipe_file(path, content := rng.bytes(FILE_BYTES))
    proxy.log.clear()
    assert read_range(chunk_cache, fs, path, 0, 8) == content[:8]
    assert proxy.bytes_down == 2**17

    edges = [0, 2**17 - 1, 2**17, 2**21, 2**22 + 1, FILE_BYTES - 1, FILE_BYTES, FILE_BYTES + 5]
    byte_ranges = [(start, count) for start in edges for count in (1, 2**21)]
    byte_ranges += rng.integers(FILE_BYTES, size=(8, 2)).tolist()
    results = prefetch_map(
        lambda byte_range: read_range(chunk_cache, fs, path, *byte_range), byte_ranges, 4
    )

    assert list(results) == [content[start : start + count] for start, count in byte_ranges]
    assert proxy.bytes_down == FILE_BYTES


def test_chunk_cache_refetches_replaced_file(proxied_file):
    (_, fs, path), chunk_cache = proxied_file, ChunkCache()
    for content in (b"old", b"new"):
        fs.pipe_file(path, content)
        assert read_range(chunk_cache, fs, path, 0, 3) == content

"""A failed read is retried or raises; it never returns zeros."""

import gc
import itertools

import numpy as np
import pytest
import rasterio
import s3fs

from testkit.imagery import write_scene
from treecensus.errors import StorageError
from treecensus.io.raster.reader import RasterAddress, RasterPool, share_open_files
from treecensus.io.store import restore_secrets, strip_secrets
from treecensus.runtime import isolate_call, prefetch_map


@pytest.fixture
def noise():
    return np.random.default_rng(0).integers(1, 255, (4, 1024, 1024), np.uint8)


def read_raster(href):
    with RasterPool() as pool:
        return pool.apply(RasterAddress(str(href)), lambda dataset: dataset.read())


@pytest.mark.parametrize(
    "options", [{}, {"tiled": True, "compress": "deflate"}, {"compress": "jpeg"}]
)
def test_truncated_file_raises_storage_error(noise, tmp_path, options):
    path = write_scene(tmp_path / "a.tif", noise, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(StorageError, match="Could not read"):
        read_raster(path)


@pytest.mark.parametrize("failure_count", [2, 1000])
def test_s3_error_mid_file_is_retried_then_raised(
    noise, tmp_path, bucket, monkeypatch, failure_count
):
    s3fs.S3FileSystem().put(
        str(write_scene(tmp_path / "a.tif", noise, tiled=True)), f"{bucket}/a.tif"
    )
    fetch, pending_failures = s3fs.S3File._fetch_range, iter(range(failure_count))

    def fetch_with_failures(self, start, end):
        if start > 2**21 and next(pending_failures, None) is not None:
            raise OSError("SlowDown")
        return fetch(self, start, end)

    monkeypatch.setattr(s3fs.S3File, "_fetch_range", fetch_with_failures)
    if failure_count > 5:
        with pytest.raises(StorageError, match="SlowDown"):
            read_raster(f"{bucket}/a.tif")
    else:
        assert (read_raster(f"{bucket}/a.tif") == noise).all()


def test_raster_pool_reads_s3_from_multiple_threads(noise, tmp_path, bucket):
    s3fs.S3FileSystem().put(
        str(write_scene(tmp_path / "a.tif", noise, tiled=True)), f"{bucket}/a.tif"
    )
    with RasterPool() as pool:

        def read_strip(top):
            return pool.apply(
                RasterAddress(f"{bucket}/a.tif"),
                lambda dataset: dataset.read(window=((top, top + 64), (0, 1024))),
            )

        assert (np.hstack(list(prefetch_map(read_strip, range(0, 1024, 64), 4))) == noise).all()


@pytest.mark.parametrize("failing_call", range(4))
def test_error_during_open_leaks_no_dataset(noise, tmp_path, bucket, monkeypatch, failing_call):
    s3fs.S3FileSystem().put(str(write_scene(tmp_path / "a.tif", noise[:1])), f"{bucket}/a.tif")
    info, calls, datasets, real_open = s3fs.S3FileSystem._info, itertools.count(), [], rasterio.open

    async def get_info_with_failure(self, *arguments, **options):
        if next(calls) == failing_call:
            raise OSError("SlowDown")
        return await info(self, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_info", get_info_with_failure)
    monkeypatch.setattr(
        rasterio, "open", lambda *a, **o: datasets.append(real_open(*a, **o)) or datasets[-1]
    )
    s3fs.S3FileSystem.clear_instance_cache()
    assert (read_raster(f"{bucket}/a.tif") == noise[:1]).all()
    assert all(dataset.closed for dataset in datasets)


def test_dataset_opened_after_pool_exit_is_closed_by_gc(noise, tmp_path, bucket):
    s3fs.S3FileSystem().put(str(write_scene(tmp_path / "a.tif", noise[:1])), f"{bucket}/a.tif")
    with RasterPool() as pool:
        pass
    dataset = pool.apply(RasterAddress(f"{bucket}/a.tif"), lambda dataset: dataset)
    del pool
    gc.collect()
    assert dataset.closed


@isolate_call
def test_action_sees_the_callers_credentials(noise, tmp_path):
    bare_url = strip_secrets(url := "sftp://ana:secret@a.example/a.prj")
    address = RasterAddress(str(write_scene(tmp_path / "a.tif", noise[:1])))
    with RasterPool() as pool:
        assert pool.apply(address, lambda _: restore_secrets(bare_url)) == url


def test_jpeg_tiff_stays_open_across_pools_until_modified(noise, tmp_path):
    def open_dataset():
        with RasterPool() as pool:
            return pool.apply(RasterAddress(str(tmp_path / "a.tif")), lambda dataset: dataset)

    write_scene(tmp_path / "a.tif", noise[:, :64], compress="jpeg")
    with share_open_files():
        assert (first := open_dataset()) is open_dataset()
        assert list(prefetch_map(lambda _: open_dataset(), [0], 1)) == [first]
        with share_open_files():
            assert (other_run_file := open_dataset()) is not first
        assert (other_run_file.closed, first.closed) == (True, False)
        write_scene(tmp_path / "a.tif", noise[:, :32], compress="jpeg")
        assert (second := open_dataset()).height == 32
        assert not second.closed
    assert (first.closed, second.closed, open_dataset().closed) == (True, True, True)

import errno
import resource

import numpy as np
import pytest
import rasterio
from rio_cogeo import cog_validate

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow, split_into_windows
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.pyramid import PyramidWriter, list_aligned_windows, write_raster
from treecensus.io.raster.reader import to_rasterio_window
from treecensus.runtime import prefetch_map

GRID = PixelGrid.from_origin("EPSG:32733", 3)
FORMATS = (
    RasterFormat(("red", "green", "blue", "nir"), "uint8", 0, "AVERAGE"),
    RasterFormat(("scene", "date"), "uint16", 0, "NEAREST"),
    RasterFormat(("tree",), "uint8", 255, "AVERAGE", "DEFLATE"),
    RasterFormat(("count",), "float32", -9999, "AVERAGE"),
    RasterFormat(("height", "error", "area"), "float32", -1, "NEAREST", "DEFLATE"),
)


def write_pyramid(path, extent, raster_format, windows, values):
    writer = PyramidWriter(path, GRID, extent, raster_format, {"note": "é & <"}, windows)
    list(
        prefetch_map(
            lambda window: writer.write(window, values[:, *window.to_slices(extent)]), windows, 3
        )
    )
    return writer.finish()


@pytest.mark.parametrize("raster_format", FORMATS, ids=lambda raster_format: raster_format.bands[0])
@pytest.mark.parametrize("shape", [(1, 1), (512, 513), (101, 4301), (1025, 1300)], ids=str)
def test_pyramid_is_valid_cog_with_correct_overviews(tmp_path, raster_format, shape):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 255, (len(raster_format.bands), *shape)).astype(raster_format.dtype)
    values[:, :, 512:][:, rng.random(shape)[:, 512:] < 0.3] = raster_format.nodata
    extent = PixelWindow(0, 0, *shape[::-1]).shift(170_001, -2_900_003)
    windows = split_into_windows(extent.polygon, 700)
    if len(windows) > 1:
        values[:, *windows.pop(1).to_slices(extent)] = raster_format.nodata
    path = write_pyramid(tmp_path / "a.tif", extent, raster_format, windows[::-1], values)

    assert cog_validate(path, strict=True) == (True, [], [])
    assert list(tmp_path.iterdir()) == [path]
    assert (
        path.read_bytes()[2] == {"DEFLATE": 42, "ZSTD": 43}[raster_format.compression]
    )  # TIFF version
    with rasterio.open(path) as dataset:
        assert (dataset.crs, dataset.transform) == (GRID.crs, GRID.get_transform(extent))
        assert (dataset.descriptions, dataset.nodata) == (raster_format.bands, raster_format.nodata)
        assert dataset.tags()["TREECENSUS_NOTE"] == "é & <"
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert "alpha" not in [colour.name for colour in dataset.colorinterp]
        assert np.array_equal(dataset.read(), values)
        level_count = len(dataset.overviews(1))
    for level in range(level_count):
        padding = [(0, 0), *((0, side % 2) for side in values.shape[1:])]
        padded = np.pad(values, padding, constant_values=raster_format.nodata)
        blocks = padded.reshape(len(padded), -1, 2, padded.shape[2] // 2, 2)
        means = np.ma.masked_equal(blocks, raster_format.nodata).mean((2, 4))
        means = (means if raster_format.dtype == "float32" else np.floor(means + 0.5)).filled(
            raster_format.nodata
        )
        values = means if raster_format.overviews == "AVERAGE" else values[:, ::2, ::2]
        with rasterio.open(path, overview_level=level) as dataset:
            assert np.allclose(dataset.read(), values, rtol=1e-6)
    assert max(values.shape[1:]) <= 512


def test_pyramid_bytes_are_independent_of_windows(tmp_path):
    extent = PixelWindow(5, 7, 1300, 1100)
    values = np.random.default_rng(0).integers(0, 256, (4, *extent.shape), np.uint8)
    partitions = list_aligned_windows(extent, 1024), split_into_windows(extent.polygon, 130)
    first, second = (
        write_pyramid(tmp_path / "a.tif", extent, FORMATS[0], partition, values).read_bytes()
        for partition in partitions
    )
    assert first == second


@pytest.mark.parametrize("size_px", [20_000, 400_000])
def test_sparse_file_stores_only_written_blocks(tmp_path, size_px):
    extent = PixelWindow(0, 0, size_px, size_px)
    windows = [
        PixelWindow(size_px - 100, size_px - 100, size_px, size_px),
        PixelWindow(600, 0, 700, 100),
    ]
    writer = PyramidWriter(tmp_path / "a.tif", GRID, extent, FORMATS[2], {}, windows)
    for value, window in enumerate(windows):
        writer.write(window, np.full((1, 100, 100), value, np.uint8))
    path = writer.finish(sparse=True)

    assert path.stat().st_size < 50_000 + 22 * (size_px / 512) ** 2
    with rasterio.open(path) as dataset:
        for value, window in [*enumerate(windows), (255, PixelWindow(5000, 5000, 5100, 5100))]:
            assert (dataset.read(window=to_rasterio_window(window)) == value).all()
        assert set(np.unique(dataset.read(out_shape=(1, 1000, 1000)))) >= {1, 255}


def test_write_error_keeps_its_errno(tmp_path):
    values = np.random.default_rng(0).integers(1, 255, (4, 600, 600), np.uint8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(OSError, check=lambda error: error.errno == errno.EFBIG):
            write_raster(tmp_path / "a.tif", GRID, PixelWindow(0, 0, 600, 600), FORMATS[0], values)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

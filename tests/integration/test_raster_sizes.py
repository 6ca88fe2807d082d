"""Very large input and output rasters."""

import tracemalloc

import numpy as np
import pytest
import rasterio

from testkit.imagery import CRS, shift_transform
from treecensus.io.raster.reader import RasterPool

SIDE_PX, CENTRE_PX = 320_000, 160_000


def write_sparse_vrt(harness):
    source, (height, width) = harness.write_scene(), harness.bands.shape[1:]
    size = f'xSize="{width}" ySize="{height}"'
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}">'
        f"<SimpleSource><SourceFilename>{source}</SourceFilename>"
        f'<SourceBand>{band}</SourceBand><SrcRect xOff="0" yOff="0" {size}/>'
        f'<DstRect xOff="{CENTRE_PX}" yOff="{CENTRE_PX}" {size}/>'
        "</SimpleSource></VRTRasterBand>"
        for band in range(1, 5)
    )
    geotransform = str(shift_transform(harness.transform, -CENTRE_PX, -CENTRE_PX).to_gdal())[1:-1]
    (path := source.with_suffix(".vrt")).write_text(
        f'<VRTDataset rasterXSize="{SIDE_PX}" rasterYSize="{SIDE_PX}"><SRS>{CRS}</SRS>'
        f"<GeoTransform>{geotransform}</GeoTransform>{bands}</VRTDataset>"
    )
    return path


def write_sparse_tiff(harness):
    layout = {"tiled": True, "blockxsize": 1024, "blockysize": 1024, "compress": "deflate"}
    height, width = harness.bands.shape[1:]
    with rasterio.open(
        path := harness.directory / "sparse.tif",
        "w",
        width=SIDE_PX,
        height=SIDE_PX,
        count=4,
        dtype="uint8",
        crs=CRS,
        transform=shift_transform(harness.transform, -CENTRE_PX, -CENTRE_PX),
        bigtiff=True,
        sparse_ok=True,
        **layout,
    ) as dataset:
        dataset.write(
            harness.bands, window=((CENTRE_PX, CENTRE_PX + height), (CENTRE_PX, CENTRE_PX + width))
        )
    return path


@pytest.fixture
def read_sizes(monkeypatch):
    """The pixel count of each array read from any raster."""
    sizes, original_apply = [], RasterPool.apply

    def record_read_size(pool, *arguments):
        result = original_apply(pool, *arguments)
        values = result[0] if isinstance(result, tuple) else result
        sizes.append(values[0].size if isinstance(values, np.ndarray) else 0)
        return result

    monkeypatch.setattr(RasterPool, "apply", record_read_size)
    return sizes


def test_sparse_vrt_reads_only_populated_pixels(harness, read_sizes):
    imagery, baseline = write_sparse_vrt(harness), harness.baseline
    read_sizes.clear()
    tracemalloc.start()
    try:
        result = harness.run_and_export(imagery)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    result.assert_same(baseline)
    assert peak_bytes < 2**28
    assert harness.bands[0].size <= sum(read_sizes) < SIDE_PX**2 / 10_000


def test_sparse_geotiff_plans_only_populated_pixels(dead_trees):
    result = dead_trees.run_and_export(write_sparse_tiff(dead_trees))
    result.assert_same(dead_trees.baseline)
    assert (result.status.imagery_km2 < 1, result.status.totals) == (
        True,
        dead_trees.baseline.status.totals,
    )


def test_output_above_4_gib_is_bigtiff(harness):
    """The two scenes are so far apart that their combined extent exceeds 2³² bytes uncompressed."""
    harness.write_scene("a.tif")
    offset_px = 40_000 if harness.is_dead_trees else 24_000
    distant_path = harness.write_scene(
        "b.tif", transform=shift_transform(harness.transform, offset_px, offset_px)
    )
    assert harness.run_command("run", distant_path.parent)[0] == 0
    layer, output_path = (
        "mosaic" if harness.is_dead_trees else "tree-mask",
        harness.directory / "out.tif",
    )
    assert (
        harness.cli("export", layer, output_path, "--store", harness.store, "--name", "run")[0] == 0
    )
    with output_path.open("rb") as content, rasterio.open(output_path) as dataset:
        assert content.read(4) == b"II+\0"
        assert dataset.width * dataset.height * dataset.count > 2**32
        first, last = (
            dataset.read(window=((top, top + 300), (left, left + 300)))
            for top, left in ((0, 0), (offset_px * round(harness.pixel_m / dataset.res[0]),) * 2)
        )
    assert len(np.unique(first)) > 1
    assert (first == last).mean() > 0.999

import numpy as np
import pytest
import rasterio
import s3fs
import shapely
from pyproj import Transformer
from rasterio.transform import Affine

from testkit.imagery import write_scene, write_split_scene
from treecensus.errors import InputError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.sources.ancillary.rasters import MapSampler, filter_scenes_by_area, find_map_scenes

VALUES = np.arange(1, 40 * 60 + 1, dtype=np.int16).reshape(1, 40, 60)


def sample_map(source, x, y, crs="EPSG:4326", **sampler_options):
    with RasterPool() as pool:
        return MapSampler(
            find_map_scenes(str(source), "map"), pool, **sampler_options
        ).sample_points(np.array(x), np.array(y), crs)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:2227", Affine(100, 0, 6.0e6, 0, -100, 2.1e6)),
        ("EPSG:4326", Affine(0.01, 0, 239.5, 0, 0.01, 37)),  # south up, and from 0 to 360°
        ("+proj=sinu +R=6371007.181", Affine(463.3, 0, 1e6, 0, -463.3, -2e6)),
    ],
)
def test_tiles_in_any_crs_are_sampled_as_one_map(tmp_path, crs, transform):
    directory = write_split_scene(tmp_path, VALUES, transform, crs, [17], [9, 30])
    rows, columns = np.mgrid[-1:41, -1:61].reshape(2, -1) + 0.5
    x, y = Transformer.from_crs(crs, 4326, always_xy=True).transform(*transform @ (columns, rows))
    expected = np.pad(VALUES[0].astype(float), 1, constant_values=np.nan).ravel()
    x = (x + 180) % 360 - 180
    np.testing.assert_array_equal(sample_map(directory, x, y), expected)
    scenes = find_map_scenes(str(directory), "map")
    assert len(filter_scenes_by_area(scenes, shapely.Point(x[130], y[130]).buffer(1e-5))) == 1


def test_sampler_applies_fill_values_masks_and_scales(tmp_path):
    values, transform = np.uint8([[[0, 7, 103, 9]]]), Affine(1, 0, 10, 0, -1, 1)
    points = [10.5, 11.5, 12.5, 13.5], [0.5] * 4
    nodata_path = write_scene(tmp_path / "a.tif", values, transform, "EPSG:4326", nodata=0)
    np.testing.assert_array_equal(
        sample_map(nodata_path, *points, valid_range=(0, 100)), [np.nan, 7, np.nan, 9]
    )
    assert sample_map(nodata_path, *points, zero_is_valid=True)[0] == 0
    masked_path = write_scene(
        tmp_path / "b.tif", values, transform, "EPSG:4326", mask=values[0] != 9
    )
    with rasterio.open(masked_path, "r+") as dataset:
        dataset.scales = [0.5]
    np.testing.assert_array_equal(sample_map(masked_path, *points), [0, 3.5, 51.5, np.nan])


def test_map_is_read_from_bucket_prefix(tmp_path, bucket):
    write_split_scene(tmp_path / "in", VALUES, Affine(1, 0, 0, 0, -1, 40), "EPSG:4326", [17], [])
    s3fs.S3FileSystem().put(f"{tmp_path}/in/", f"{bucket}/map", recursive=True)
    assert sample_map(f"{bucket}/map", [0.5, 20.5], [39.5, 38.5]).tolist() == [1, 81]


def test_multiband_or_duplicate_map_files_are_rejected(tmp_path):
    with pytest.raises(InputError, match="one band, got 2"):
        find_map_scenes(str(write_scene(tmp_path / "a.tif", np.vstack([VALUES] * 2))), "map")
    for year in (2020, 2021):
        write_scene(tmp_path / f"both/{year}.tif", VALUES)
    with pytest.raises(InputError, match="two files with the same extent"):
        find_map_scenes(str(tmp_path / "both"), "map")


def test_worldcover_grid_samples_match_rasterio(data_directory):
    (path,) = (data_directory / "ancillary/worldcover").glob("*.tif")
    grid, window = PixelGrid.from_origin("EPSG:32632", 300), PixelWindow(720, -160, 850, 0)
    with RasterPool() as pool, rasterio.open(path) as dataset:
        sampler = MapSampler(find_map_scenes(str(path), "map"), pool)
        values = sampler.sample_grid(grid, window)
        x, y = grid.to_xy(*np.meshgrid(np.arange(720, 850) + 0.5, np.arange(-160, 0) + 0.5))
        lonlat = Transformer.from_crs(32632, 4326, always_xy=True).transform(x[::9], y[::9])
        expected = np.array(list(dataset.sample(np.reshape(lonlat, (2, -1)).T))).ravel()
    assert len(set(expected)) > 3
    assert (np.nan_to_num(values[::9]).ravel() == expected).mean() > 0.998

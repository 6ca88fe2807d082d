import numpy as np
import pytest
import shapely
from rasterio.transform import Affine

from testkit.imagery import write_scene
from treecensus.errors import InputError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.products.tree_cover.rainfall import RainfallSampler, find_rainfall_scenes

# Six cells in a row, with their centres from 0.25° to 2.75° E.
CELLS = PixelGrid.from_origin("EPSG:4326", 0.5, 0, 0.75), PixelWindow(0, 0, 6, 1)


def sample_rainfall(directory, **files):
    for name, rainfall_mm in files.items():
        values = np.broadcast_to(np.float32(rainfall_mm), (1, 1, 3))
        write_scene(directory / f"{name}.tif", values, Affine(1, 0, 0, 0, -1, 1), "EPSG:4326")
    with RasterPool() as pool:
        return RainfallSampler(
            find_rainfall_scenes(str(directory)), pool, shapely.box(0, 0, 3, 1)
        ).sample_grid(*CELLS)[0]


def test_rainfall_is_bilinear_and_masks_untagged_fill(tmp_path):
    values = sample_rainfall(tmp_path, mean_1982_2018=[100, 500, -9999])
    np.testing.assert_allclose(values, [100, 200, 400, 500, np.nan, np.nan])


def test_yearly_files_are_averaged(tmp_path):
    assert sample_rainfall(tmp_path, chirps_2001=300, chirps_2002=500)[0] == 400


def test_incomplete_year_affects_only_its_months(tmp_path):
    months = {f"rain2001{month:02}": 10 for month in range(1, 13)}
    assert sample_rainfall(tmp_path, **months, rain200201=30)[0] == 130


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["chirps-v2.0.2010.01"], "no file for month 2"),
        (["chirps-v2.0.2010.01.31"], "part of a month"),
        (["rain_2010", "rain_2010_05"], "mixes monthly and annual"),
        (["prec_01", "prec_02"], "two files with the same extent"),
    ],
)
def test_files_without_valid_annual_mean_are_rejected(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        sample_rainfall(tmp_path, **dict.fromkeys(names, 1))

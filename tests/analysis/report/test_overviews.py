import numpy as np
import pytest

from treecensus.analysis.report.overviews import OverviewSource, find_best_cell, read_overview
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.pyramid import write_raster
from treecensus.io.raster.reader import RasterPool

GRID, RASTER_FORMAT = (
    PixelGrid.from_origin("EPSG:5070", 100),
    RasterFormat(("v",), "float32", -1, "AVERAGE"),
)


def test_distant_files_are_downsampled_and_best_cell_is_found(tmp_path):
    windows = {2: PixelWindow(0, 0, 640, 640), 6: PixelWindow(76_736, 76_736, 76_800, 76_800)}
    sources = {"count": [], "area": []}
    for value, window in windows.items():
        count, area = (np.full((1, *window.shape), fill, np.float32) for fill in (value, 10_000))
        count[0, 5, 7], count[0, 9, 9], area[0, 9, 9] = 2 * value, 3 * value, 500
        count[0, :, 32:64] = -1
        for name, values in (("count", count), ("area", area)):
            sources[name].append(
                OverviewSource(window, str(path := tmp_path / f"{name}{value}.tif"), window[:2])
            )
            write_raster(path, GRID, window, RASTER_FORMAT, values)
    with RasterPool() as pool:
        count, area = (
            read_overview(layer_sources, GRID, RASTER_FORMAT, pool)
            for layer_sources in sources.values()
        )
        centre, values = find_best_cell(count, area, lambda bands: bands[0])
    assert count.values.shape == (1, 1200, 1200)
    assert np.isfinite(count.values).sum() == 10 * 10 + 1
    assert count.values[0, [0, -1], [0, -1]] == pytest.approx([2, 6], rel=0.01)
    # The cell with the higher count is barely observed, so it is skipped.
    assert (centre, values) == ((100 * (76_736 + 7.5), -100 * (76_736 + 5.5)), [12])

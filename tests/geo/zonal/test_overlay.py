import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Transformer

from treecensus.geo.grid.cell_coordinates import compute_cell_centres
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.overlay import PolygonOverlay


def sample_shapes(shapes, values, x, y):
    samples = np.zeros(np.shape(x), int)
    for shape, value in zip(shapes, values, strict=True):
        samples[shapely.contains_xy(shape, x, y)] = value
    return samples


@given(st.integers(0, 999))
def test_last_containing_shape_wins_for_points_and_pixels(seed):
    rng = np.random.default_rng(seed)
    points = shapely.points(rng.uniform(-20, 60, (6, 2)))
    shapes = shapely.buffer(points, rng.uniform(4, 70, 6)) - shapely.buffer(points, 3)
    values, window = rng.integers(1, 5, 6), PixelWindow(-7, 0, 30, 25)
    y, x = np.mgrid[0:25, -7:30] + 0.5
    overlay, expected = PolygonOverlay(shapes, values), sample_shapes(shapes, values, x, y)
    assert (overlay.sample_points(x.ravel(), y.ravel()) == expected.ravel()).all()
    assert (overlay.rasterize_window(window) == expected).all()
    mosaic = np.zeros(window.shape, int)
    for value, subwindow, mask in overlay.split_window(window):
        mosaic[subwindow.to_slices(window)] += (value + 1) * (True if mask is None else mask)
    assert (mosaic == expected + 1).all()


def test_subdividing_large_polygon_preserves_raster():
    angles = np.linspace(0, 2 * np.pi, 20_000, endpoint=False)
    radii = 0.01 * (1 + 0.2 * np.sin(50 * angles))
    polygon = shapely.Polygon(np.c_[9 + radii * np.cos(angles), 1 + radii * np.sin(angles)])
    grid, window = (
        PixelGrid.from_origin("EPSG:32632", 10),
        PixelWindow(49_850, -11_200, 50_150, -10_900),
    )
    overlay = PolygonOverlay(np.array([polygon]), [7]).project_to_grid(
        grid, shapely.box(8, 0, 10, 2)
    )
    rows, columns = np.mgrid[window.top : window.bottom, window.left : window.right] + 0.5
    lonlat = Transformer.from_crs(32632, 4326, always_xy=True).transform(10 * columns, -10 * rows)
    assert len(overlay.shapes) > 4
    assert (overlay.rasterize_window(window) == sample_shapes([polygon], [7], *lonlat)).all()


@pytest.mark.parametrize("meridian", [20, 180])
def test_pixel_centres_are_accurate_and_independent_of_window(meridian):
    grid = PixelGrid.from_origin(f"+proj=laea +lat_0=60 +lon_0={meridian} +datum=WGS84", 30)
    window, subwindow = PixelWindow(-100, 50, 120, 140), PixelWindow(-3, 71, 5, 72)
    rows, columns = np.mgrid[50:140, -100:120] + 0.5
    transformer = Transformer.from_crs(grid.crs, 4326, always_xy=True)
    lonlat = np.array(compute_cell_centres(grid, window, "EPSG:4326"))
    assert np.abs(lonlat - transformer.transform(30 * columns, -30 * rows)).max() < 1e-6
    assert (
        lonlat[:, *subwindow.to_slices(window)]
        == compute_cell_centres(grid, subwindow, "EPSG:4326")
    ).all()

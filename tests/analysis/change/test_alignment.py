import numpy as np
import pytest
from scipy import ndimage

from treecensus.analysis.change.alignment import Coregistration
from treecensus.analysis.change.config import ChangeConfig
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow

GRID = PixelGrid.from_origin("EPSG:26911", 0.6)
# A region of 10 x 1 cells within a larger image.
REGION_WINDOW, IMAGE_WINDOW = PixelWindow(0, 0, 1280, 128), PixelWindow(-640, -640, 1920, 768)
WEST_POINT, EAST_POINT = np.array([(64.0, 64)]), np.array([(1216.0, 64)])


@pytest.fixture(scope="module")
def noise_image():
    noise = np.random.default_rng(0).normal(size=(2, *IMAGE_WINDOW.shape))
    return (128 + 120 * ndimage.gaussian_filter(noise, (0, 1.5, 1.5))).clip(1, 255).astype(np.uint8)


def make_reader(image):
    return lambda window: image[:, *window.to_slices(IMAGE_WINDOW)]


def coregister_images(*images):
    return Coregistration(
        list(map(make_reader, images)), GRID, GRID, REGION_WINDOW.polygon, ChangeConfig()
    )


def join_halves(west, east):
    return np.concatenate([west[..., :1280], east[..., 1280:]], axis=2)


def test_shifts_accumulate_and_later_year_fills_gap(noise_image):
    first, second = (
        np.roll(noise_image, 10, 2),
        join_halves(np.roll(noise_image, 4, 1), 0 * noise_image),
    )
    alignment = coregister_images(first, second, noise_image)
    for point in (WEST_POINT, EAST_POINT):
        assert alignment.get_shifts(0, point)[0] == pytest.approx((-10, 0), abs=0.1)
        assert alignment.is_registered(0, 2, point)
    assert alignment.get_shifts(1, WEST_POINT)[0] == pytest.approx((0, -4), abs=0.1)
    assert not alignment.is_registered(0, 1, EAST_POINT)
    assert np.array_equal(
        alignment.read_aligned(0, make_reader(first), REGION_WINDOW),
        make_reader(noise_image)(REGION_WINDOW),
    )


def test_two_years_coregister_where_last_year_has_no_imagery(noise_image):
    alignment = coregister_images(np.roll(noise_image, 10, 2), noise_image, 0 * noise_image)
    assert alignment.get_shifts(0, WEST_POINT)[0] == pytest.approx((-10, 0), abs=0.1)
    assert [alignment.is_registered(0, other_year, WEST_POINT)[0] for other_year in (1, 2)] == [
        True,
        False,
    ]
    assert alignment.estimate_residual_px(0, 2, WEST_POINT) == [15 / 0.6]


def test_residual_near_seam_equals_shift_difference(noise_image):
    alignment = coregister_images(
        join_halves(np.roll(noise_image, 6, 2), np.roll(noise_image, -8, 1)), noise_image
    )
    centres = np.array([(64.0 + 128 * cell, 64) for cell in range(10)])
    assert alignment.estimate_residual_px(1, 0, centres) == pytest.approx(
        [0] * 4 + [10] * 2 + [0] * 4, abs=0.2
    )

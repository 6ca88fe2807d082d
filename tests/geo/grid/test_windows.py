import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st

from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.windows import (
    PixelWindow,
    find_grid_cells,
    group_windows,
    split_into_windows,
)

pixel_windows = st.builds(
    lambda x, y, width, height: PixelWindow(x, y, x + width, y + height),
    *[st.integers(-3000, 3000)] * 2,
    *[st.integers(1, 1500)] * 2,
)
regions = st.lists(pixel_windows, min_size=1, max_size=8).map(
    lambda some: shapely.union_all([window.polygon for window in some])
)


@given(regions, st.sampled_from([64, 300, 1024]), st.sampled_from([1, 8, 32]))
def test_split_into_windows_covers_region_with_disjoint_aligned_windows(region, size, step):
    windows = split_into_windows(region, size, step)
    union = shapely.union_all([window.polygon for window in windows])
    assert union.covers(region)
    assert union.area == sum(window.pixel_count for window in windows)
    assert all(max(window.shape) <= size for window in windows)
    assert not (np.array(windows) % step).any()


@given(regions)
def test_find_grid_cells_returns_exactly_the_intersecting_cells(region):
    candidates = PixelWindow.from_bounds(region.bounds).pad(600).iter_cells(512)
    assert find_grid_cells(region, 512) == [c for c in candidates if (c.polygon & region).area > 0]


@given(regions)
def test_window_groups_are_disjoint_bounded_and_dense(region):
    windows = split_into_windows(region, 400)
    groups = group_windows(windows, 2000)
    extents = [PixelWindow.from_windows(group) for group in groups]
    assert sorted(window for group in groups for window in group) == sorted(windows)
    assert shapely.union_all([e.polygon for e in extents]).area == sum(
        e.pixel_count for e in extents
    )
    for group, extent in zip(groups, extents, strict=True):
        assert max(extent.shape) <= 2000
        assert extent.pixel_count <= max(3 * sum(window.pixel_count for window in group), 512**2)


def test_windows_of_distant_scenes_exclude_the_gap_between_them():
    region = shapely.box(0, 0, 256, 256) | shapely.box(150_000, 180_000, 150_256, 180_256)
    assert sum(window.pixel_count for window in split_into_windows(region, 1024, 8)) == 2 * 256**2


def test_rasterize_mask_selects_pixels_by_centre():
    shape, window = shapely.Point(-7.3, 20.1).buffer(9.2), PixelWindow(-15, 5, 3, 26)
    rows, columns = np.mgrid[window.top : window.bottom, window.left : window.right] + 0.5
    assert (rasterize_mask(shape, window) == shapely.contains_xy(shape, columns, rows)).all()

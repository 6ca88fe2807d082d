import datetime as dt

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely.affinity import rotate

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.geo.mosaic.scene_selection import SceneSelector
from treecensus.geo.mosaic.scoring import SceneQuality, score_date
from treecensus.geo.mosaic.seasons import DateWindow

LAND = shapely.box(0, 0, 600, 600)  # in cells of 30 m: 324 km²


def make_selector(min_clip_km2):
    coverage = CoverageGrid(PixelGrid.from_origin("EPSG:32633", 30), LAND)
    return SceneSelector(coverage, coverage.gap_mask, min_clip_km2)


@pytest.mark.parametrize(
    "defect",
    [
        {"cloud": 0.05},
        {"haze": 0.05},
        {"shadow": 0.05},
        {"confidence": 0.7},
        {"instrument": "PS2"},
        {"is_standard": False},
        {"has_ground_control": False},
    ],
    ids=str,
)
def test_selector_prefers_scene_without_quality_defect(defect):
    scores = [SceneQuality(**defect).score, SceneQuality().score]
    assert [p.candidate_index for p in make_selector(0).select([LAND.buffer(9)] * 2, scores)] == [1]


def test_date_score_peaks_at_window_centre():
    window = DateWindow(dt.date(2019, 12, 12), dt.date(2020, 1, 21))
    scores = [score_date(window.first + dt.timedelta(n), window) for n in (20, 30, 40, 60)]
    assert scores == sorted(set(scores), reverse=True)


@pytest.mark.parametrize(("minimum_km2", "expected"), [(0.01, set(range(1, 10))), (100, {0})])
def test_high_minimum_charge_prefers_one_large_scene(minimum_km2, expected):
    small_footprints = [
        shapely.box(x, y, x + 200, y + 200).buffer(5) for x in (0, 200, 400) for y in (0, 200, 400)
    ]
    selection = make_selector(minimum_km2).select(
        [LAND.buffer(5), *small_footprints], [0.4] + [1] * 9, 0.5
    )
    assert {p.candidate_index for p in selection} == expected
    assert sum(p.charge_km2 for p in selection) == pytest.approx(324, rel=0.1)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([0, 40, 1500]))
def test_clips_cover_gaps_and_meet_order_constraints(seed, cloud_count):
    rng, selector = np.random.default_rng(seed), make_selector(0.01)
    if cloud_count:
        selector.gap_mask[:] = False
        for row, column, side in rng.integers(
            1, (600, 600, 3 + 2000 // cloud_count), (cloud_count, 3)
        ):
            selector.gap_mask[row : row + side, column : column + side] = True
    rows, columns = np.nonzero(selector.gap_mask)
    footprints = [
        rotate(shapely.box(x - 200, y - 120, x + 200, y + 120), rng.uniform(-15, 15))
        for x, y in rng.uniform(-80, 680, (300, 2))
    ]
    selection = selector.select(footprints, rng.uniform(0.5, 1, 300), 0.1)
    assert len({p.candidate_index for p in selection}) == len(selection)
    for index, clip, _ in selection:
        assert clip.is_valid
        assert shapely.get_num_coordinates(clip) < 500
        assert not any(polygon.interiors for polygon in clip.geoms)
        assert footprints[index].buffer(0.01).contains(clip)
    ordered_area = shapely.union_all([p.clip for p in selection])
    is_uncovered = ~shapely.contains_xy(ordered_area, columns - 0.5, rows - 0.5)
    assert is_uncovered.sum() <= 0.001 * 602**2
    assert sum(p.clip.area for p in selection) < 1.2 * LAND.area

import colorsys

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from skimage import measure, morphology, segmentation

from treecensus.geo.crowns.delineation import delineate_crowns
from treecensus.geo.crowns.seams import reconcile_border_crowns
from treecensus.geo.crowns.watershed import segment_watershed
from treecensus.geo.grid.windows import PixelWindow
from treecensus.products.dead_trees.stage import classify_colours


def make_energy_levels(seed, size=200):
    """Return the energy levels of random circular crowns, many of which touch."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:size, :size]
    depth = [
        rng.uniform(2, 7) - np.hypot(rows - y, columns - x)
        for y, x in rng.uniform(0, size, (90, 2))
    ]
    return np.ceil(np.max(depth, axis=0)).clip(0, 5).astype(np.uint8)


def delineate_levels(levels, image=None):
    window = PixelWindow(0, 0, *levels.shape[::-1])
    energy = np.stack([levels, np.full_like(levels, 80)])
    return delineate_crowns(energy, energy if image is None else image, window, window)


@pytest.mark.parametrize("seed", range(5))
def test_watershed_matches_scikit_image_except_for_ties(seed):
    levels = make_energy_levels(seed)
    labels, _, count = segment_watershed(levels)
    seeds = measure.label(morphology.local_maxima(levels, connectivity=2), connectivity=2)
    reference = segmentation.watershed(-levels.astype(int), seeds, connectivity=2, mask=levels > 0)
    assert count == reference.max()
    assert ((labels[1:-1, 1:-1] > 0) == (levels > 0)).all()
    assert (labels[1:-1, 1:-1] == reference)[levels > 0].mean() > 0.995


@given(arrays(np.uint8, (12, 14), elements=st.integers(0, 3), fill=st.nothing()))
def test_crowns_are_valid_and_match_scikit_image_regionprops(levels):
    crowns = delineate_levels(levels)
    regions = measure.regionprops(segment_watershed(levels)[0][1:-1, 1:-1])
    assert shapely.is_valid(crowns.outline).all()
    assert crowns.area_px.tolist() == [ndimage.binary_fill_holes(r.image).sum() for r in regions]
    assert shapely.area(crowns.outline) == pytest.approx(crowns.area_px, rel=0.005)
    assert crowns.eccentricity == pytest.approx([r.eccentricity for r in regions], abs=1e-6)
    assert crowns.centroid.ravel() == pytest.approx(
        [c + 0.5 for r in regions for c in r.centroid[::-1]]
    )


@given(st.integers(0, 100), st.sampled_from([32, 50, 77]))
def test_windowed_delineation_matches_whole_image(seed, size):
    levels, extent = make_energy_levels(seed), PixelWindow(0, 0, 200, 200)
    energy, outlines = np.stack([levels, levels]), []
    for core in extent.iter_cells(size):
        window = core.pad(48).intersect(extent)
        outlines += list(
            delineate_crowns(*[energy[:, *window.to_slices(extent)]] * 2, window, core).outline
        )
    assert sorted(map(str, shapely.set_precision(outlines, 0.01))) == sorted(
        map(str, shapely.set_precision(delineate_levels(levels).outline, 0.01))
    )


def test_colour_is_averaged_over_eroded_crown():
    levels, image = np.zeros((9, 12), np.uint8), np.full((1, 9, 12), 200, np.uint8)
    levels[2:7, 2:7], levels[1:5, 9:11], image[0, 3:6, 3:6] = 1, 1, 50
    assert delineate_levels(levels, image).colour.ravel().tolist() == [
        200,
        50,
    ]  # erosion leaves nothing of the thin crown


@pytest.mark.parametrize(
    ("rgb", "expected"),
    [
        ((150, 95, 100), "brown"),
        ((160, 150, 148), "brown"),
        ((150, 150, 152), "grey"),
        ((60, 120, 60), "green"),
        ((5, 8, 20), "background"),
    ],
)
def test_known_colours_are_classified_correctly(rgb, expected):
    assert classify_colours(np.array([rgb]) / 255) == [expected]


def test_colour_classes_match_colorsys_reference():
    def classify_with_colorsys(rgb):
        h, s, v = colorsys.rgb_to_hsv(*rgb)
        terms = {
            "green": (5, 1 - 6 * abs(h - 1 / 3)),
            "brown": (5, 6 * abs(h - 0.5) - 2),
            "grey": (1e7, 1 - s),
            "background": (1e4, 1 - v),
        }
        return max(
            terms, key=lambda n: (terms[n][0] ** max(terms[n][1], 0) - 1) / (terms[n][0] - 1)
        )

    colours = np.random.default_rng(0).random((2000, 3))
    assert classify_colours(colours).tolist() == list(map(classify_with_colorsys, colours))


@pytest.mark.parametrize(
    ("detections", "expected_count"),
    [
        pytest.param([(0, 0, True), (0.3, 1, True)], 1, id="both claim it"),
        pytest.param([(0.3, 0, False), (0, 1, False)], 1, id="neither claims it"),
        pytest.param(
            [(0, 0, True), (0, 1, False), (9, 0, False), (9, 1, True)], 2, id="they agree"
        ),
        pytest.param([(0, 0, True), (5.5, 1, True)], 2, id="neighbours that only touch"),
        pytest.param([(0, 0, False)], 0, id="its owner saw nothing"),
        pytest.param([(-1, 0, True), (2, 0, False), (0.5, 1, False)], 2, id="one tile split it"),
    ],
)
def test_reconcile_keeps_each_border_tree_once(detections, expected_count):
    positions, tiles, is_owned = map(np.array, zip(*detections, strict=True))
    assert (
        reconcile_border_crowns(
            shapely.buffer(shapely.points(positions, 0), 3), tiles, is_owned
        ).sum()
        == expected_count
    )

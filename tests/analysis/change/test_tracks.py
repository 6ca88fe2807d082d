import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from treecensus.analysis.change.tracks import (
    NO_CROWN,
    CrownFootprints,
    TrackEvidence,
    TrackStatus,
    TrackThresholds,
    classify_tracks,
    link_crowns,
)
from treecensus.geo.grid.windows import PixelWindow


def link_positions(*years, radius=3.0, tolerance=2.0):
    centres = [np.array([(x, 0) for x in year], float).reshape(-1, 2) for year in years]
    return sorted(
        map(
            tuple,
            link_crowns(
                centres, [np.full(len(year_centres), radius) for year_centres in centres], tolerance
            ),
        )
    )


def test_link_distance_is_tolerance_plus_mean_radius():
    assert link_positions([0], [5]) == [(0, 0)]
    assert link_positions([0], [5.1]) == [(NO_CROWN, 0), (0, NO_CROWN)]


def test_links_are_one_to_one_and_nearest_first():
    assert link_positions([0], [-3, 1]) == [(NO_CROWN, 0), (0, 1)]
    assert link_positions([0, 2.5], [-4, 2]) == [(0, 0), (1, 1)]


def test_track_continues_through_missed_detection():
    assert link_positions([1], [], [0]) == [(0, NO_CROWN, 0)]


@given(st.lists(st.lists(st.floats(0, 60), max_size=8), min_size=2, max_size=4))
def test_every_crown_is_in_exactly_one_track(years):
    tracks = np.array(link_positions(*years)).reshape(-1, len(years))
    for year, crown_indices in zip(years, tracks.T, strict=True):
        assert sorted(crown_indices[crown_indices != NO_CROWN]) == list(range(len(year)))


def test_max_mean_searches_shifts_up_to_limit():
    window, values = PixelWindow(100, 200, 120, 220), np.zeros((20, 20), np.uint8)
    values[8:12, 12:16] = 80
    # 4 x 4 pixels, just left of the bright square: each overlapping column adds 20 to the mean.
    footprints = CrownFootprints(np.array([shapely.box(108, 208, 112, 212)] * 3))
    assert list(footprints.compute_max_mean(values, window, np.array([0, 2, 4]))) == [0, 40, 80]


def test_image_correlation_is_minimum_of_brightness_and_colour():
    first, second = np.random.default_rng(0).integers(1, 255, (2, 2, 6, 6), np.uint8)
    second[:, :3] = first[:, :3]
    footprints, window = (
        CrownFootprints(np.array([shapely.box(0, 0, 6, 6)])),
        PixelWindow(0, 0, 6, 6),
    )
    (a, b), (c, d) = first.reshape(2, -1) * 1.0, second.reshape(2, -1) * 1.0
    pairs = (a + b, c + d), ((b - a) / (b + a), (d - c) / (d + c))
    expected = min(np.corrcoef(*pair)[0, 1] for pair in pairs)
    assert footprints.correlate_images(first, second, window) == pytest.approx([expected])
    assert footprints.correlate_images(first, first, window) == pytest.approx([1])


# Values of is_detected, is_observed, confidence and confidence_nearby.
EVIDENCE_CASES = {
    "sure": (True, True, 0.9, 0.9),
    "weak": (True, True, 0.6, 0.6),
    "unlisted": (False, True, 0.8, 0.8),
    "faint": (False, True, 0.2, 0.2),
    "beside": (False, True, 0.0, 0.9),
    "nothing": (False, True, 0.01, 0.01),
    "cloud": (False, False, 0.0, 0.0),
}


@pytest.mark.parametrize(
    ("years", "expected"),
    [
        ("nothing sure", [TrackStatus.NEW]),
        ("sure nothing", [TrackStatus.GONE]),
        ("sure weak", [TrackStatus.STANDING]),
        ("unlisted sure", [TrackStatus.STANDING]),
        ("faint sure", [TrackStatus.UNCERTAIN]),
        ("sure faint", [TrackStatus.UNCERTAIN]),
        ("nothing weak", [TrackStatus.UNCERTAIN]),
        ("weak nothing", [TrackStatus.UNCERTAIN]),
        ("beside sure", [TrackStatus.UNCERTAIN]),
        ("cloud sure", [TrackStatus.NOT_OBSERVED]),
        ("sure cloud", [TrackStatus.NOT_OBSERVED]),
        ("sure nothing sure", [TrackStatus.STANDING, TrackStatus.STANDING]),
        ("sure cloud sure", [TrackStatus.NOT_OBSERVED, TrackStatus.NOT_OBSERVED]),
        ("nothing nothing sure", [NO_CROWN, TrackStatus.NEW]),
        ("nothing sure nothing", [TrackStatus.NEW, TrackStatus.GONE]),
        ("nothing unlisted sure", [TrackStatus.UNCERTAIN, TrackStatus.STANDING]),
    ],
)
def test_track_status_follows_evidence(years, expected):
    columns = zip(*(EVIDENCE_CASES[case] for case in years.split()), strict=True)
    evidence = TrackEvidence(*(np.array([column]) for column in columns))
    thresholds = TrackThresholds(absent=0.05, present=0.4, confident=0.7)
    statuses = [
        classify_tracks(evidence, thresholds, year, year + 1)[0] for year in range(len(expected))
    ]
    assert statuses == expected

import numpy as np
import pytest
from shapely import box

from treecensus.geo.metrics import match_crowns, merge_touching_crowns, score_crowns


def make_crowns(*corners):
    return np.array([box(x, y, x + 10, y + 10) for x, y in corners], object)


def test_crown_scores_match_manual_calculation():
    # 1 ha: a match, a crown offset by 8 m and a false negative. 2 ha: two false positives.
    first_plot = match_crowns(
        box(0, 0, 100, 100), make_crowns((0, 0), (20, 0), (50, 50)), make_crowns((0, 0), (28, 0))
    )
    second_plot = match_crowns(
        box(200, 0, 400, 100), make_crowns(), make_crowns((300, 0), (300, 40), (600, 0))
    )
    assert score_crowns([first_plot, second_plot]) == pytest.approx(
        {
            "plots": 2,
            "area_ha": 3,
            "labelled": 3,
            "predicted": 4,
            "iou": 120 / 580,
            "iou_plot_mean": (120 / 380 + 0) / 2,
            "miou": (120 / 580 + 29_420 / 29_880) / 2,
            "precision": 1 / 4,
            "recall": 1 / 3,
            "mae_per_ha": (1 / 1 + 2 / 2) / 2,
            "rte": 1 / 3,
            "me_per_ha": -1 / 3,
            "bias_pct": -100 / 3,
        }
    )


def test_label_matches_at_most_one_prediction():
    assert (
        match_crowns(box(0, 0, 50, 50), make_crowns((5, 5)), make_crowns((5, 5), (6, 5))).matched
        == 1
    )


def test_scores_without_crowns_are_none():
    scores = score_crowns([match_crowns(box(0, 0, 100, 100), make_crowns(), make_crowns())])
    assert (scores["iou"], scores["recall"], scores["bias_pct"], scores["mae_per_ha"]) == (
        None,
        None,
        None,
        0,
    )


def test_touching_crowns_are_merged():
    clusters = merge_touching_crowns(make_crowns((0, 0), (50, 50), (10, 0), (20, 10)))
    assert sorted(shape.area for shape in clusters) == [100, 300]

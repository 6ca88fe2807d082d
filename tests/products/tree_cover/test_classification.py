import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.class_sums import compute_percentiles
from treecensus.products.tree_cover.classification import (
    FaoClassifier,
    classify_cover,
    compute_cover_pct,
    compute_tree_weights,
)
from treecensus.products.tree_cover.hectare_tables import HECTARE_FRAGMENT_DTYPE, HectareAggregator
from treecensus.products.tree_cover.metrics import (
    build_cover_histogram,
    find_unbiased_threshold,
    score_cover,
)


def make_histogram(true_pos, false_neg, false_pos, true_neg):
    counts = [true_pos, false_neg, false_pos, true_neg, 7, 7]
    truth, probability_pct = np.uint8([[1, 1, 0, 0, 255, 1], [80, 49, 50, 0, 90, 255]]).repeat(
        counts, 1
    )
    return build_cover_histogram(truth, probability_pct)


def test_cover_scores_match_paper_equations():
    """The true covers are 50 and 10 %, and the mapped covers 45 and 20 %."""
    scores = score_cover(
        [make_histogram(40, 10, 5, 45), make_histogram(10, 0, 10, 80), make_histogram(0, 0, 0, 0)],
        50,
    )
    assert scores == pytest.approx(
        {
            "plots": 2,
            "area_ha": 0.02,
            "labelled_cover_pct": 30,
            "predicted_cover_pct": 32.5,
            "iou": 50 / 75,
            "precision": 50 / 65,
            "recall": 50 / 60,
            "cover_rmse": ((25 + 100) / 2) ** 0.5,
            "cover_r2": 1 - 125 / 800,
            "plot_bias_pct": (10 - 100) / 2,
            "bias_pct": -100 * 5 / 60,
        }
    )
    assert score_cover([make_histogram(0, 0, 0, 9)], 50)["iou"] is None


def test_unbiased_threshold_matches_total_cover():
    probability_pct = np.arange(100, dtype=np.uint8)
    assert (
        find_unbiased_threshold(
            [build_cover_histogram((probability_pct >= 30).astype(np.uint8)[::-1], probability_pct)]
        )
        == 30
    )


def test_cover_classes_at_threshold_boundaries():
    """Of 900 pixels, 90 are not under 10 %, and 225 are not over 25 %."""
    pixel_counts = np.float32([0, 89, 90, 225, 226, 900, 0])
    pct = compute_cover_pct(
        pixel_counts * np.float32(1.00080051), np.float32([900.72046] * 6 + [0])
    )
    assert classify_cover(pct, 10, 25).tolist() == [1, 1, 2, 2, 3, 3, 255]
    assert classify_cover(pct, 5, 10, np.arange(7)).tolist() == [1, 2, 2, 6, 7, 8, 255]


def test_fao_classes_require_patch_over_half_hectare():
    """Six cells are 0.54 ha. Cover: F is over 10 %, t is 10 %, w is 5 % and x is unobserved."""
    layout = [
        "FFF.FFF.www.F.",
        "FFF.FF..wwt..F",
        ".......F......",
        "wwwwwx.F.FFFFF",
        ".......F.....w",
    ]
    expected = [
        "222.....111...",
        "222.....111...",
        "..............",
        ".....x...11111",
        ".............1",
    ]
    pct_by_symbol = {"F": 10.2, "t": 10, "w": 5, ".": 4.9, "x": np.nan}
    classes = FaoClassifier(10, 5, 0.5).classify_cells(
        np.array([[pct_by_symbol[cell] for cell in row] for row in layout])
    )
    assert [
        "".join({0: ".", 255: "x"}.get(code, str(code)) for code in row) for row in classes
    ] == expected
    assert [FaoClassifier(10, 5, ha).min_cells for ha in (0, 0.5, 0.54, 1)] == [1, 6, 7, 12]


@given(st.integers(0, 999))
def test_fao_class_ignores_cells_beyond_halo(seed):
    fao, rng = FaoClassifier(10, 5, 0.2), np.random.default_rng(seed)
    pct, other_pct = rng.choice([0.0, 7, 30], (2, 25, 25))
    halo_slices = PixelWindow(8, 8, 17, 17).pad(fao.halo_cells).to_slices(PixelWindow(0, 0, 25, 25))
    other_pct[halo_slices] = pct[halo_slices]
    assert (fao.classify_cells(pct) == fao.classify_cells(other_pct))[8:17, 8:17].all()


def test_patch_over_200_m2_counts_as_several_trees():
    tree_mask = np.zeros((40, 80), bool)
    tree_mask[:2, :3] = tree_mask[2, 3] = tree_mask[:10, 10:30] = tree_mask[:20, 40:65] = True
    weights = compute_tree_weights(tree_mask, 200)
    assert [part.sum() for part in np.hsplit(weights, [8, 35])] == pytest.approx([1, 1, 2.5])


def test_complete_hectares_give_student_t_interval():
    """Counts 2, 4, 4, 4, 5, 5, 7, 9 have mean 5, s = 2.138 and t = 2.365 (7 degrees of freedom)."""
    fragments = np.zeros(16, HECTARE_FRAGMENT_DTYPE)
    fragments["column"], fragments["crop_trees"] = np.arange(16) % 8, [2, 4, 4, 4, 5, 5, 7, 9] * 2
    fragments["crop_trees"] /= 2
    fragments["observed_m2"] = fragments["crop_m2"] = 5000
    aggregators = [HectareAggregator(50, 5), HectareAggregator(50, 5)]
    for aggregator, mask in zip(
        aggregators, (fragments["column"] < 3, fragments["column"] >= 3), strict=True
    ):
        aggregator.add_fragments(fragments[mask])
    aggregators[0].merge_frames(aggregators[1].frames)
    (row,) = aggregators[0].build_cropland_table([], has_rainfall=False).itertuples()
    assert (row.cells, row.observed_ha, row.trees, row.trees_per_ha) == (8, 8, 40, 5)
    statistics = row.trees_per_ha_sd, row.trees_per_ha_low, row.trees_per_ha_high
    assert statistics == pytest.approx((2.138, 3.2125, 6.7875), abs=1e-3)
    (single_aggregator := HectareAggregator(50, 5)).add_fragments(fragments)
    assert single_aggregator.build_sample_table("EPSG:5070").equals(
        aggregators[0].build_sample_table("EPSG:5070")
    )


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 30)), min_size=1))
def test_weighted_percentiles_match_numpy(pairs):
    values, counts = np.array(pairs).T
    expected = np.percentile(values.repeat(counts), [2, 50, 98])
    assert compute_percentiles(values, counts, [2, 50, 98]) == pytest.approx(expected)

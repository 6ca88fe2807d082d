import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from treecensus import InputError, fire
from treecensus.fire.point_statistics import NeighbourPairs, compute_stoyan_half_width_m
from treecensus.fire.stemmap import PlotWindow

MAP_NAMES = ["longleaf", "bei", "waka", "scbi_dbh10"]


def load_stem_map(data, name):
    window_row = pd.read_csv(data / "fire/stemmaps/windows.csv", index_col="pattern").loc[name]
    trees = pd.read_csv(data / "fire/stemmaps" / window_row["file"])
    trees = trees[trees["dbh_cm"] >= 10] if name == "scbi_dbh10" else trees
    return (
        trees["x"].to_numpy(),
        trees["y"].to_numpy(),
        PlotWindow(*window_row[list(PlotWindow._fields)].astype(float)),
    )


def load_spatstat_reference(data, filename, name):
    return pd.read_csv(data / "fire/spatstat" / filename).query("pattern == @name")


def make_full_mask(x):
    return np.ones((len(x), 1), bool)


@pytest.mark.parametrize("name", MAP_NAMES)
def test_k_matches_spatstat(data_directory, name):
    (x, y, window), rows = (
        load_stem_map(data_directory, name),
        load_spatstat_reference(data_directory, "K.csv", name),
    )
    for correction, column in (("none", "none"), ("translation", "trans"), ("isotropic", "iso")):
        k = (
            NeighbourPairs(x, y, 12)
            .compute_curves(make_full_mask(x), window, rows["r"].to_numpy(), 1, correction)
            .k
        )
        np.testing.assert_allclose(k[0], rows[f"K_{column}"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", MAP_NAMES)
def test_g_matches_spatstat(data_directory, name):
    x, y, window = load_stem_map(data_directory, name)
    cases = (
        load_spatstat_reference(data_directory, "pcf.csv", name)
        .query("n_r == 16385")
        .groupby(["bw_rule", "divisor"])
    )
    assert len(cases) == 4
    for (rule, divisor), rows in cases:
        half_width_m = (
            0.5 * 5**0.5 if rule == "fixed" else compute_stoyan_half_width_m(len(x), window)
        )
        for correction, column in (("translation", "g_trans"), ("isotropic", "g_iso")):
            arguments = rows["r"].to_numpy(), half_width_m, correction, divisor
            g = (
                NeighbourPairs(x, y, 10 + half_width_m)
                .compute_curves(make_full_mask(x), window, *arguments)
                .g[0]
            )
            np.testing.assert_allclose(g, rows[column], rtol=1e-4)
            np.testing.assert_allclose(g, rows[f"{column}_exact_py"], rtol=1e-9)


@pytest.mark.parametrize("name", MAP_NAMES)
def test_clumps_match_spatstat(data_directory, name):
    x, y, _ = load_stem_map(data_directory, name)
    for radius_m, rows in load_spatstat_reference(data_directory, "clump_sizes.csv", name).groupby(
        "R"
    ):
        sizes, counts = np.unique(
            NeighbourPairs(x, y, radius_m).compute_clump_sizes(make_full_mask(x))[0],
            return_counts=True,
        )
        assert (list(sizes), list(counts)) == (list(rows["clump_size"]), list(rows["n_clumps"]))


@given(st.integers(0, 10_000), st.integers(1, 130), st.floats(0.5, 12))
def test_thinning_statistics_match_brute_force(seed, thinning_count, radius_m):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, (40, 30), (60, 2)).T
    keep_mask, r_m = rng.random((60, thinning_count)) < 0.6, np.array([0.1, 0.5, 0.75]) * radius_m
    neighbours, half_width_m = NeighbourPairs(x, y, radius_m), radius_m / 5
    curves, clumps = (
        neighbours.compute_curves(keep_mask, PlotWindow(0, 0, 40, 30), r_m, half_width_m),
        neighbours.compute_clump_sizes(keep_mask),
    )
    assert len(clumps) == thinning_count
    for index in {0, thinning_count // 2, thinning_count - 1}:
        dx, dy = (
            np.abs(np.subtract.outer(v[keep_mask[:, index]], v[keep_mask[:, index]]))
            for v in (x, y)
        )
        d, n = np.hypot(dx, dy), len(dx)
        weight = (1 - np.eye(n)) * 1200**2 / ((40 - dx) * (30 - dy) * n * (n - 1))
        kernels = [
            0.75 / half_width_m * (1 - ((d - r) / half_width_m) ** 2).clip(0) / (2 * np.pi * r)
            for r in r_m
        ]
        np.testing.assert_allclose(curves.k[index], [weight[d <= r].sum() for r in r_m])
        np.testing.assert_allclose(
            curves.g[index], [(weight * k).sum() for k in kernels], atol=1e-9
        )
        expected = np.bincount(connected_components(d <= radius_m)[1])
        assert sorted(clumps[index]) == sorted(expected)


def test_pattern_matches_spatstat_for_coordinates_only(data_directory):
    x, y, window = load_stem_map(data_directory, "longleaf")
    result = fire.pattern(pd.DataFrame({"x": x, "y": y}), window=window, correction="isotropic")
    rows = load_spatstat_reference(data_directory, "pcf.csv", "longleaf")
    rows = rows.query("n_r == 16385 and bw_rule != 'fixed' and divisor == 'r' and r % 2.5 == 0")
    g = result.curves.query("pattern == 'pre-fire' and statistic == 'g'").set_index("r_m")["value"]
    np.testing.assert_allclose(g[rows["r"]], rows["g_iso"], rtol=1e-4)
    summary = result.summary.set_index("pattern")
    assert list(summary.loc["pre-fire", ["clumps", "singles", "largest_clump"]]) == [178, 90, 66]
    assert summary["p_value"]["random"] == 0.01


def make_random_stand(seed, tree_count=1500):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform(0, (150, 100), (tree_count, 2)), columns=["x", "y"])
    return table.assign(dead=rng.random(tree_count) < 0.5)


def test_null_models_accept_random_deaths_and_reject_clustered_deaths():
    settings = {"simulations": 19, "window": (0, 0, 150, 100)}
    runs = [
        fire.pattern(make_random_stand(seed), seed=seed + 100, **settings) for seed in range(12)
    ]
    p = pd.concat(run.summary for run in runs).groupby("pattern")["p_value"].mean()
    assert 0.3 < p["random"] < 0.75
    assert 0.3 < p["no change"] < 0.75
    trees = make_random_stand(0)
    result = fire.pattern(trees.assign(dead=np.sin(trees["x"] / 4) * np.sin(trees["y"] / 4) > 0))
    assert list(result.summary["p_value"].dropna()) == [0.01, 0.01]
    curves = result.curves.set_index(["pattern", "statistic", "r_m"]).sort_index()["value"]
    change = curves["post-fire", "g"] - curves["pre-fire", "g"]
    np.testing.assert_allclose(curves["post-fire", "g_change"], change)
    assert change[2.0] > 0.3


def test_simulations_match_predicted_mortality_without_status():
    trees = fire.example(3000)[["species", "x", "y", "dbh_cm", "cvs_pct"]]
    summary = fire.pattern(trees).summary.set_index("pattern")
    survivors = 3000 - fire.predict(trees)["p_mortality"].sum()
    assert summary["trees"]["fofem"] == pytest.approx(survivors, abs=5)
    assert "post-fire" not in summary.index


def test_pattern_is_invariant_to_rotation_and_lonlat_input():
    from pyproj import Transformer

    trees = make_random_stand(1)
    rotated_points = (trees["x"] + 1j * trees["y"]).to_numpy() * np.exp(0.5j) + 500_000 + 4_180_000j
    lon, lat = Transformer.from_crs(32611, 4326, always_xy=True).transform(
        rotated_points.real, rotated_points.imag
    )
    tables = (
        trees,
        trees.assign(x=rotated_points.real, y=rotated_points.imag),
        pd.DataFrame({"lon": lon, "lat": lat}),
    )
    k = [
        fire.pattern(t, simulations=19).curves.query("statistic == 'K'")["value"].iloc[99]
        for t in tables
    ]
    np.testing.assert_allclose(k, k[0], rtol=0.005)


@pytest.mark.parametrize(
    ("modify_table", "message"),
    [
        (lambda t: t[np.hypot(t["x"] - 75, t["y"] - 50) < 50], "do not fill a rectangle"),
        (lambda t: t.assign(x=t["x"] + 900 * (t.index % 2)), "do not fill a rectangle"),
        (lambda t: t.assign(x=t["x"].mask(t.index == 5, 1500)), "mistyped"),
        (lambda t: t.assign(plot=t.index % 2), "plots or fires in the table overlap"),
        (lambda t: t.assign(x=t["x"] / 1e5 - 119, y=t["y"] / 1e5 + 37), "longitude and latitude"),
        (lambda t: t.assign(dead=True), "at least two surviving"),
    ],
)
def test_pattern_rejects_invalid_stem_map(modify_table, message):
    with pytest.raises(InputError, match=message):
        fire.pattern(modify_table(make_random_stand(0)))


def test_pair_limit_is_checked_before_allocation():
    x, y = np.random.default_rng(0).uniform(0, 5, (2, 40_000))
    with pytest.raises(InputError, match="the limit is 200,000,000"):
        NeighbourPairs(x, y, 10)

import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu

from treecensus import InputError, fire
from treecensus.fire.quadrats import generate_quadrats
from treecensus.fire.stemmap import PlotWindow, StemMap


@pytest.fixture(scope="module")
def stand():
    return fire.example(8000)


@pytest.fixture(scope="module")
def validation(stand):
    return fire.validate(stand, models="fofem,cvs,dbh")


def test_scores_match_their_definitions(validation):
    trees = validation.predictions.query("species == 'PILA'")
    p, dead = trees["p_cvs"], trees["dead_yr3"] == 1
    row = validation.table_2.query("species == 'PILA' and model == 'cvs'").iloc[0]
    assert row["sensitivity_pct"] == pytest.approx(100 * (p[dead] >= 0.5).mean())
    assert row["specificity_pct"] == pytest.approx(100 * (p[~dead] < 0.5).mean())
    assert row["accuracy_pct"] == pytest.approx(100 * ((p >= 0.5) == dead).mean())
    assert row["auc"] == pytest.approx(mannwhitneyu(p[dead], p[~dead])[0] / dead.sum() / sum(~dead))
    dbh = trees["dbh_cm"]
    for label, rows in (
        ("10 to 20", dbh.between(10, 20, "left")),
        ("top 5%", dbh >= dbh.quantile(0.95)),
    ):
        error = 100 * (p[rows].sum() - dead[rows].sum()) / rows.sum()
        assert row[f"error_pct {label}"] == pytest.approx(error)
    bins = validation.calibration.query("species == 'PILA' and model == 'cvs'")
    assert bins["trees"] @ bins["observed"] == pytest.approx(dead.sum())
    assert bins["observed"].iloc[-1] == pytest.approx(dead[p >= 0.9].mean())


def test_delta_aic_and_auc_match_r(data_directory):
    trees = pd.read_csv(data_directory / "fire/ftm/ftm_subset_yr1.csv").query("species == 'PSME'")
    r = pd.read_csv(data_directory / "fire/ftm/glm_reference.csv").query("species == 'PSME'")
    r = r.groupby("model").first()
    settings = {"rarefy": False, "degree": 1, "models": "cvs,dbh"}
    scores = fire.validate(trees, fire.fit(trees, **settings), form="dbh", **settings).scores
    scores = scores.query("species == 'PSME'").set_index("model")
    assert scores["delta_aic"]["dbh"] == pytest.approx(r["aic"]["dbh"] - r["aic"]["cvs1"], abs=1e-6)
    assert scores["auc"]["saved"] == pytest.approx(r["auc_in_sample"]["dbh"], abs=1e-9)
    assert scores["calibration_slope"]["saved"] == pytest.approx(1, abs=1e-3)


def test_held_out_prediction_is_independent_of_own_outcome(stand, validation):
    tree_index = stand.query("species == 'ABCO' and dead_yr3 == 0").index[0]
    modified_stand = stand.copy()
    modified_stand.loc[tree_index, "dead_yr3"] = 1
    before, after = validation.predictions, fire.validate(modified_stand, models="dbh").predictions
    is_unchanged = (before["p_dbh"] == after["p_dbh"])[stand["species"] == "ABCO"]
    assert is_unchanged[tree_index]
    assert is_unchanged.mean() == pytest.approx(0.1, abs=0.001)


def test_folds_by_fire_hold_out_entire_fires(stand):
    trees = stand.query("species == 'ABCO'")
    trees = trees.assign(fire=np.array(["Rim", "King", "Moon"])[trees["tag"] % 3])
    predictions = fire.validate(trees, models="dbh", folds_by="fire").predictions
    other_fire_models = fire.fit(trees[trees["fire"] != "Rim"], models="dbh")
    expected = fire.predict(trees[trees["fire"] == "Rim"], other_fire_models)["p_mortality"]
    np.testing.assert_allclose(predictions["p_dbh"][predictions["fire"] == "Rim"], expected)
    with pytest.raises(InputError, match="at least two"):
        fire.validate(trees.assign(fire="Rim"), folds_by="fire")


def test_mortality_kinds_are_counted_separately(stand, validation):
    totals = validation.table_1.iloc[-1]
    assert totals["immediate"] == stand["dead_yr1"].sum()
    assert totals["delayed"] == stand["dead_yr3"].sum() - stand["dead_yr1"].sum()
    assert totals["top_kill"] == stand["resprout"].sum()
    kinds = validation.kinds.query("species == 'QUKE' and model == 'fofem'").set_index("kind")
    assert kinds["trees"]["top_kill"] == stand.query("species == 'QUKE'")["resprout"].sum()
    expected = {
        "tree": (8000, totals["dead"] - totals["top_kill"]),
        "immediate": (8000, totals["immediate"]),
        "delayed": (8000 - totals["immediate"], totals["delayed"]),
    }
    for outcome, counts in expected.items():
        row = fire.validate(stand, models="fofem", outcome=outcome).table_1.iloc[-1]
        assert (row["trees"], row["dead"]) == counts


def test_ambiguous_status_columns_are_rejected(stand):
    trees = stand.rename(columns={"dead_yr1": "status_2013", "dead_yr3": "status_2016"})
    with pytest.raises(InputError, match="status_2013, status_2016 are all status columns"):
        fire.validate(trees)


def test_paper_plot_contains_ten_disjoint_160_m_quadrats():
    x, y = np.random.default_rng(0).uniform(0, (800, 320), (5000, 2)).T
    stem_map = StemMap(np.arange(5000), x, y, PlotWindow.from_points(x, y))
    quadrats = list(generate_quadrats(stem_map, 160, np.random.default_rng(0)))
    assert len(quadrats) == 10
    assert sorted(np.concatenate([rows for _, rows in quadrats])) == list(range(5000))
    for (left, bottom, right, top), rows in quadrats:
        in_quadrat = (left <= x) & (x < right) & (bottom <= y) & (y < top)
        assert list(rows) == list(np.flatnonzero(in_quadrat))


def test_quadrat_error_exceeds_null_only_for_clustered_deaths():
    stand = fire.example()
    shuffled_stand = stand.assign(
        **stand[["x", "y"]].sample(frac=1, random_state=0).reset_index(drop=True)
    )
    sd_ratios = []
    for trees in (stand, shuffled_stand):
        scales = fire.validate(trees, models="cvs").scales
        assert list(scales["area_ha"].unique()) == [0.04, 0.16, 0.36, 0.64, 1, 1.44, 1.96, 2.56]
        error_sd = scales.query("area_ha >= 1")[["error_pct", "null_error_pct"]].std()
        sd_ratios.append(error_sd["error_pct"] / error_sd["null_error_pct"])
    assert sd_ratios[0] > 2.5
    assert 0.6 < sd_ratios[1] < 1.6


def test_ftm_data_reproduces_documented_scores(data_directory):
    trees = pd.read_csv(data_directory / "fire/ftm/ftm_subset_yr1.csv")
    result = fire.validate(trees)
    assert len(result.predictions) == result.table_1["trees"].iloc[-1] == 36_066
    overall_scores = result.scores.query("species == 'all'").set_index("model")
    assert overall_scores["log_loss"].idxmin() == "spline"
    assert (
        overall_scores["accuracy_pct"]["spline"]
        > 94.5
        > 87
        > overall_scores["accuracy_pct"]["fofem"]
    )
    assert any("'2TREE' is not a species of FOFEM" in note for note in result.notes)

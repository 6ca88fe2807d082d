import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from treecensus import InputError, fire
from treecensus.fire.logistic import BinomialGroups, ModelFitError, fit_logistic
from treecensus.fire.model_forms import select_rarefied_rows
from treecensus.fire.models import Models, build_polynomial_design

R_TERMS = {
    "cvs1": [(0, 0), (1, 0)],
    "cvs2": [(0, 0), (1, 0), (2, 0)],
    "cvs3": [(0, 0), (1, 0), (2, 0), (3, 0)],
    "cvs_1_2_8": [(0, 0), (1, 0), (2, 0), (8, 0)],
    "cvs3_x_dbh": [(power, size) for size in (0, 1) for power in range(4)],
    "dbh": [(0, 0), (0, 1)],
}


@pytest.fixture(scope="module")
def ftm_trees(data_directory):
    return pd.read_csv(data_directory / "fire/ftm/ftm_subset_yr1.csv")


@pytest.fixture(scope="module")
def glm_reference(data_directory):
    return pd.read_csv(data_directory / "fire/ftm/glm_reference.csv").groupby(["species", "model"])


def make_stand(logit, tree_count=3000, seed=0, species="PIPO"):
    rng = np.random.default_rng(seed)
    cvs, dbh = rng.integers(0, 21, tree_count) * 5.0, rng.uniform(5, 100, tree_count).round(1)
    dead = rng.random(tree_count) < expit(logit(cvs, dbh))
    return pd.DataFrame({"species": species, "dbh_cm": dbh, "cvs_pct": cvs, "dead": dead})


def fit_terms(trees, terms, status="dead"):
    groups = BinomialGroups.from_trees(
        *(trees[name].to_numpy() for name in ("cvs_pct", "dbh_cm", status))
    )
    return fit_logistic(build_polynomial_design(*groups[:2], terms), groups.dead, groups.alive)


def test_fit_logistic_matches_r_glm(ftm_trees, glm_reference):
    assert len(glm_reference) == 24
    for (species, form), reference in glm_reference:
        fit = fit_terms(ftm_trees[ftm_trees["species"] == species], R_TERMS[form], "dead_yr1")
        np.testing.assert_allclose(fit.coefficients, reference["estimate"], rtol=1e-6)
        np.testing.assert_allclose(np.diag(fit.covariance) ** 0.5, reference["se"], rtol=1e-4)
        assert fit.aic == pytest.approx(reference["aic"].iloc[0], abs=1e-6, rel=0)


def test_fit_matches_r_coefficients_and_aic_selection(ftm_trees, glm_reference):
    trees = ftm_trees[ftm_trees["species"].isin(["PIPO", "PSME", "PICO", "ABCO"])]
    models = fire.fit(trees, rarefy=False, models="cvs,cvs_dbh").species
    for species, forms in models.items():
        candidates = [glm_reference.get_group((species, f"cvs{degree}")) for degree in (1, 2, 3)]
        best_rows = min(candidates, key=lambda rows: rows["aic"].iloc[0])
        np.testing.assert_allclose(forms["cvs"].coefficients, best_rows["estimate"], rtol=1e-6)
    reference = glm_reference.get_group(("PIPO", "cvs3_x_dbh"))["estimate"]
    np.testing.assert_allclose(models["PIPO"]["cvs_dbh"].coefficients, reference, rtol=1e-6)
    linear_model = fire.fit(trees, degree=1, models="dbh").species["PSME"]["dbh"]
    np.testing.assert_allclose(
        linear_model.coefficients, glm_reference.get_group(("PSME", "dbh"))["estimate"], 1e-6
    )


def test_rarefaction_equalizes_cvs_bin_counts():
    cvs = np.repeat([0, 9.9, 10, 29, 30, 50, 70, 89, 90, 100], [30, 30, 4, 3, 20, 9, 5, 5, 1, 500])
    rows = select_rarefied_rows(cvs, [1])
    assert len(set(rows)) == len(rows)
    assert list(np.histogram(cvs[rows], [0, 10, 30, 50, 70, 90, 100])[0]) == [7] * 6


def test_cvs_mono_is_monotonic_and_minimizes_aic():
    trees = make_stand(lambda cvs, _: -2.5 + 0.015 * cvs + 6 * (cvs / 100) ** 9, 20_000)
    forms = fire.fit(trees, rarefy=False, models="cvs,cvs_mono").species["PIPO"]
    cvs_pct, dbh_cm = np.linspace(0, 100, 501), np.full(501, 30.0)
    assert (np.diff(forms["cvs"].predict_probability(cvs_pct, dbh_cm)) < 0).any()
    mono_model = forms["cvs_mono"]
    assert (np.diff(mono_model.predict_probability(cvs_pct, dbh_cm)) > 0).all()
    *lower_terms, (power, _) = mono_model.terms
    assert 8 <= power <= 10
    assert all(
        fit_terms(trees, [*lower_terms, (power + offset, 0)]).aic > mono_model.aic
        for offset in (-1, 1)
    )


def test_cvs_gt10_ignores_trees_under_10_cm():
    trees = make_stand(lambda cvs, _: -3 + 0.06 * cvs)
    modified_trees = trees.assign(dead=trees["dead"] | (trees["dbh_cm"] < 10))
    original_models, modified_models = (
        fire.fit(t, models="cvs,cvs_gt10").species["PIPO"] for t in (trees, modified_trees)
    )
    assert original_models["cvs_gt10"] == modified_models["cvs_gt10"]
    assert original_models["cvs"] != modified_models["cvs"]


@pytest.mark.parametrize("has_ties", [False, True])
def test_separation_and_few_deaths_are_reported_per_species(has_ties):
    separated_trees = make_stand(
        lambda cvs, _: (cvs - (50 if has_ties else 52)) * 1e3, 600, species="ABCO"
    )
    low_mortality_trees = make_stand(lambda cvs, _: -6 + 0 * cvs, 600, species="PILA")
    models = fire.fit(
        pd.concat(
            [make_stand(lambda cvs, _: -3 + 0.06 * cvs), separated_trees, low_mortality_trees]
        )
    )
    assert {name: len(forms) for name, forms in models.species.items()} == {"PIPO": 6, "ABCO": 1}
    notes = " ".join(models.notes)
    assert "ABCO: cvs, cvs_mono, cvs_dbh, cvs_gt10, spline cannot be fitted" in notes
    assert "(separation)" in notes
    assert "PILA: no model can be fitted, because it has too few deaths" in notes
    with pytest.raises(InputError, match="No species could be fitted"):
        fire.fit(low_mortality_trees)
    with pytest.raises(InputError, match="row 0, column species: 'PILA' has no fitted model"):
        fire.predict(low_mortality_trees, models)


def test_separation_is_detected_only_without_overlap():
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(300):
        x, dead = rng.integers(0, 6, 8).astype(float), rng.random(8) < 0.5
        if dead.all() or not dead.any():
            continue
        overlap = x[dead].min() < x[~dead].max() and x[~dead].min() < x[dead].max()
        try:
            fit_logistic(np.column_stack([np.ones(8), x]), 1.0 * dead, 1.0 * ~dead)
        except ModelFitError:
            assert not overlap
        else:
            assert overlap
        outcomes.add(overlap)
    assert len(outcomes) == 2


def compute_u_shaped_logit(cvs, dbh):
    return -3 + 0.03 * cvs + 3 * (cvs / 100) ** 6 + np.log(dbh / 30) ** 2


def test_spline_fits_u_shaped_dbh_and_intervals_cover_true_values():
    cvs, dbh = (
        grid.ravel() for grid in np.meshgrid(np.arange(0, 101.0, 10), [8, 15, 30, 60, 90.0])
    )
    true_p, coverage = expit(compute_u_shaped_logit(cvs, dbh)), []
    for seed in range(8):
        spline = fire.fit(make_stand(compute_u_shaped_logit, seed=seed), models="spline").species[
            "PIPO"
        ]["spline"]
        p, low, high = spline.predict_interval(cvs, dbh).T
        assert np.abs(p - true_p).mean() < 0.04
        assert (high - low).mean() < 0.25
        coverage.append(((low <= true_p) & (true_p <= high)).mean())
    assert np.mean(coverage) >= 0.92


@pytest.mark.parametrize("seed", range(3))
def test_spline_is_monotonic_in_cvs_for_non_monotonic_data(seed):
    trees = make_stand(lambda cvs, dbh: 2 * np.sin(cvs / 12 + dbh / 20) + cvs / 50 - 1, seed=seed)
    spline = fire.fit(trees, models="spline").species["PIPO"]["spline"]
    cvs, dbh = np.meshgrid(np.linspace(0, 100, 201), np.geomspace(1, 300, 40))
    assert (
        np.diff(spline.predict_probability(cvs.ravel(), dbh.ravel()).reshape(cvs.shape)).min()
        > -1e-12
    )


def test_models_round_trip_json_and_clip_out_of_range_predictors():
    trees = make_stand(compute_u_shaped_logit)
    models = fire.fit(trees)
    loaded_models = Models.from_json(models.to_json())
    for form in models.species["PIPO"]:
        expected, actual = (fire.predict(trees, m, form=form) for m in (models, loaded_models))
        pd.testing.assert_frame_equal(expected, actual)
        assert (expected["p_lower"] < expected["p_mortality"]).all()
        assert set(expected["equation"]) == {f"PIPO {form}"}
    large_trees = pd.DataFrame(
        {"species": "ponderosa pine", "dbh_cm": [trees["dbh_cm"].max(), 400]}
    )
    predictions = fire.predict(large_trees, loaded_models, form="dbh")
    assert predictions["p_mortality"][0] == predictions["p_mortality"][1]
    assert list(predictions["out_of_range"]) == [False, True]


def test_from_json_rejects_corrupt_or_newer_file():
    content = json.loads(fire.fit(make_stand(compute_u_shaped_logit), models="cvs").to_json())
    with pytest.raises(InputError, match="Upgrade"):
        Models.from_json(json.dumps(content | {"format_version": 2}))
    content["species"]["PIPO"]["cvs"]["coefficients"].pop()
    for text in (json.dumps(content), "[]", "{", "{}"):
        with pytest.raises(InputError, match="not a valid model file"):
            Models.from_json(text)


def test_fit_detects_inverted_status_coding():
    trees = make_stand(lambda cvs, _: -3 + 0.06 * cvs)
    inverted_trees = trees.assign(status=1 - trees["dead"]).drop(columns="dead")
    with pytest.raises(InputError, match="alive=status"):
        fire.fit(inverted_trees)
    assert fire.fit(inverted_trees, columns="alive=status", models="cvs") == fire.fit(
        trees, models="cvs"
    )

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treecensus import InputError, fire


def predict_tree(species, dbh_cm=40, model="fofem", **columns):
    table = pd.DataFrame([{"species": species, "dbh_cm": dbh_cm, **columns}])
    return fire.predict(table, model, scorch_unit="percent").iloc[0]


@pytest.mark.parametrize("metric", [False, True])
def test_predict_matches_compiled_fofem(data_directory, metric):
    vectors = pd.read_csv(data_directory / "fire/fofem/vectors_compiled.csv")
    trees = vectors[["species", "dbh_in", "height_ft", "crown_ratio", "severity"]].copy()
    for name in ("scorch_height", "flame_length"):
        trees[f"{name}_ft"] = vectors["fire_value_ft"].where(vectors["fire_input"] == name)
    if metric:
        trees["dbh_cm"] = trees.pop("dbh_in") * 2.54
        for name in ("height", "scorch_height", "flame_length"):
            trees[f"{name}_m"] = trees.pop(f"{name}_ft") * 0.3048
    predictions = fire.predict(trees)
    assert len(predictions) == 2688
    np.testing.assert_allclose(predictions["p_mortality"], vectors["p_fofem"], rtol=0, atol=5e-6)
    assert list(predictions["equation"]) == [f"FOFEM {n}" for n in vectors["equation"]]


@pytest.mark.parametrize("scorch", ["cvs_pct", "cls_pct"])
def test_measured_scorch_matches_compiled_fofem(data_directory, scorch):
    vectors = pd.read_csv(data_directory / "fire/fofem/vectors_compiled.csv")
    vectors = vectors[~vectors["equation"].isin([4, 21])]  # These require flame length.
    trees = vectors[["species", "dbh_in", "height_ft"]].assign(
        **{scorch: vectors[f"derived_{scorch}"]}
    )
    p = fire.predict(trees)["p_mortality"]
    np.testing.assert_allclose(p, vectors["p_fofem"], rtol=0, atol=5e-6)


def test_predict_matches_published_percentages(data_directory):
    vectors = pd.read_csv(data_directory / "fire/fofem/vectors_published.csv")
    p = fire.predict(vectors)["p_mortality"]
    assert len(p) == 3717
    assert (np.floor(100 * p + 0.5) == vectors["fofem_percent"]).all()


def test_predict_supports_every_fofem_species(data_directory):
    table = pd.read_csv(data_directory / "fire/fofem/species_crnsch.csv")
    table.loc[table["code"] == "QUMO4", "bark_per_dbh"] = 0.046  # the value FOFEM uses
    measurements = {"dbh_in": 10, "height_m": 20, "crown_ratio": 0.5, "scorch_height_m": 1}
    predictions = fire.predict(pd.DataFrame({"species": table["code"], **measurements}))
    assert list(predictions["equation"]) == [f"FOFEM {n}" for n in table["equation"]]
    assert list(predictions["usda_code"]) == list(table["code"])
    is_equation_1 = table["equation"] == 1
    expected = 1 / (1 + np.exp(-1.941 + 6.316 * (1 - np.exp(-10 * table["bark_per_dbh"]))))
    np.testing.assert_allclose(predictions["p_mortality"][is_equation_1], expected[is_equation_1])


@pytest.mark.parametrize(
    ("species", "cvs_pct", "converted_p", "direct_p"),
    [("ABCO", 85, 0.343, 0.854), ("PILA", 68, 0.372, 0.846), ("CADE27", 92, 0.168, 0.792)],
)
def test_cvs_is_converted_to_cls_except_in_direct_mode(species, cvs_pct, converted_p, direct_p):
    assert predict_tree(species, cvs_pct=cvs_pct).p_mortality == pytest.approx(
        converted_p, abs=5e-4
    )
    direct_result = predict_tree(species, model="fofem-direct", cvs_pct=cvs_pct)
    assert direct_result.p_mortality == pytest.approx(direct_p, abs=5e-4)
    assert direct_result.equation.endswith("direct")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("abco", "ABCO"),
        ("Abies_concolor", "ABCO"),
        ("Abies concolor (Gord.) Lindl.", "ABCO"),
        ("WHITE FIR", "ABCO"),
        ("incense cedar", "CADE27"),
        ("California black oak", "QUKE"),
        ("Pinus contorta var. murrayana", "PICO"),
        ("Pinus ponderosa", "PIPO"),
        ("Quercus sp.", "QUESPP"),
    ],
)
def test_species_lookup_accepts_codes_and_names(name, code):
    assert predict_tree(name, cvs_pct=50).usda_code == code


@pytest.mark.parametrize("name", ["CADE", "Abies grandis or lasiocarpa", "ABC0"])
def test_unknown_species_is_rejected(name):
    with pytest.raises(InputError, match=f"row 0, column species: '{name}' is not a species"):
        predict_tree(name, cvs_pct=50)


def test_predict_flags_trees_outside_fitted_range():
    assert not predict_tree("PILA", 25.6, cvs_pct=5).out_of_range
    for species, dbh_cm in (("PILA", 25), ("PILA", 190), ("QUKE", 9), ("PIAL", 11)):
        tree = predict_tree(species, dbh_cm, cvs_pct=5)
        assert tree.out_of_range
        assert "outside the fitted range" in tree["flags"]
    assert "no sapling rule" in predict_tree("QUKE", 2, cvs_pct=5)["flags"]


def test_aspen_requires_flame_length_or_bole_char():
    with pytest.raises(InputError, match="equation 4, which needs scorch_height_m"):
        predict_tree("POTR5", cvs_pct=50)
    p = predict_tree("POTR5", 20, cvs_pct=50, bole_char_m=0.1).p_mortality
    assert p == pytest.approx(1 / (1 + np.exp(-(2.157 - 0.0858 * 20 + 0.118 * 10))))


def test_predict_preserves_input_rows_and_columns():
    trees = pd.DataFrame(
        {"species": "PIPO", "dbh_cm": [30, -1, 50], "cvs_pct": 40, "flags": "mine"}, [7, 7, 3]
    )
    original_trees = trees.copy()
    predictions = fire.predict(trees, skip_invalid=True)
    pd.testing.assert_frame_equal(trees, original_trees)
    assert list(predictions.index) == [7, 7, 3]
    assert list(predictions["flags_input"]) == ["mine"] * 3
    assert list(predictions["p_mortality"].isna()) == [False, True, False]
    assert "out of range" in predictions["flags"].iloc[1]


@given(
    st.sampled_from(["QUKE", "PIGL", "POTR5", "PIPA2", "PIPO_BH", "ABCO", "LAOC", "PICO"]),
    st.floats(0.1, 300),
    st.floats(0.1, 100),
    st.floats(0.01, 1),
    st.floats(0, 150),
)
def test_probability_is_in_unit_interval_for_valid_trees(
    species, dbh_cm, height_m, ratio, scorch_m
):
    tree = predict_tree(
        species, dbh_cm, height_m=height_m, crown_ratio=ratio, scorch_height_m=scorch_m
    )
    assert 0 <= tree.p_mortality <= 1

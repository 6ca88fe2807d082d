import io

import fsspec
import pandas as pd
import pytest

from treecensus import fire
from treecensus.fire import commands
from treecensus.fire.command_config import ReportJobConfig


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_report_is_deterministic_for_a_seed(cli, tmp_path):
    assert cli("fire", "example", trees_path := tmp_path / "stand.csv", "--stems", 2000)[0] == 0
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        flags = "--out", tmp_path / name, "--seed", seed, "--simulations", 19, "--folds", 3
        assert cli("fire", "report", trees_path, *flags)[0] == 0
    baseline, same_seed, other_seed = (read_directory(tmp_path / name) for name in "abc")
    assert baseline == same_seed
    assert baseline["table_1.csv"] == other_seed["table_1.csv"]
    assert all(baseline[name] != other_seed[name] for name in ("table_2.csv", "pattern_curves.csv"))
    page = baseline["report.html"].decode()
    assert all(f"<h2>{part}." in page for part in ("Table 1", "Table 2", "Figure 2", "Figure 3"))
    assert page.count("data:image/png") == 3
    assert list(pd.read_csv(io.BytesIO(baseline["predictions.csv"]))["tag"]) == list(range(1, 2001))


def test_report_notes_missing_coordinates_and_escapes_html():
    trees = fire.example(1500).drop(columns=["x", "y"]).replace({"ABCO": "<b>$\\x$ 松"})
    report = fire.report(trees, title="<i>mine", models="fofem,cvs", folds=2)
    assert report.patterns is None
    assert "no coordinates" in report.html
    assert "<b>" not in report.html.lower()
    assert "&lt;i&gt;mine" in report.html


def test_fit_and_predict_read_and_write_s3(cli, bucket):
    trees_url, models_url, output_url = (
        f"{bucket}/a b/{name}" for name in ("t.csv", "m.json", "p.csv")
    )
    assert cli("fire", "example", trees_url, "--stems", 9000)[0] == 0
    assert cli("fire", "fit", trees_url, "--out", models_url, "--no-rarefy")[0] == 0
    assert (
        cli(
            "fire",
            "predict",
            trees_url,
            "--model",
            models_url,
            "--form",
            "cvs",
            "--out",
            output_url,
        )[0]
        == 0
    )
    stand = fire.example(9000)
    expected = fire.predict(stand, fire.fit(stand, rarefy=False), form="cvs")
    with fsspec.open(output_url) as file:
        pd.testing.assert_series_equal(pd.read_csv(file)["p_mortality"], expected["p_mortality"])
    flags = "--model", models_url, "--models", "fofem", "--simulations", 19
    exit_code, output = cli("fire", "pattern", trees_url, "--out", f"{bucket}/out", *flags)
    assert (exit_code, "saved" in output) == (0, True)


def test_settings_are_parsed_from_strings_and_yaml(tmp_path):
    assert all(field.description for field in ReportJobConfig.model_fields.values())
    commands.example(tmp_path / "t.csv", 500, 0)
    (config := tmp_path / "c.yaml").write_text("models: [fofem-direct, dbh]\nrarefy: no\n")
    files = {"trees": tmp_path / "t.csv", "out": tmp_path / "out"}
    result = commands.validate(config, folds="2", window="0, 0, 50, 39", **files)
    assert set(result.scores["model"]) == {"fofem-direct", "dbh"}
    assert any("outside the window" in note for note in result.notes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict t.csv", "`out` is required"),
        ("predict none.csv --out o.csv", "does not exist"),
        ("predict t.csv --out o.xlsx", "must be a .csv"),
        ("predict t.csv --out o.csv --model fofm", "may be fofem or fofem-direct"),
        ("predict t.csv --out o.csv --model t.csv", "not a valid model file"),
        ("predict t.csv --out o.csv --form cvs", "only to fitted models, not to fofem"),
        ("validate t.csv --out o --models cubic", "cvs_mono"),
        ("validate t.csv --out o --folds-by fire", "no column for the fire"),
        ("pattern t.csv --out o --window 5,5,1,1", "xmin,ymin,xmax,ymax"),
        ("pattern t.csv --out o --max-r-m 500", "at most half"),
    ],
)
def test_invalid_settings_exit_2_without_writing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    commands.example("t.csv", 300, 0)
    exit_code, output = cli("fire", *arguments.split())
    assert (exit_code, message in output) == (2, True), output
    assert list(read_directory(tmp_path)) == ["t.csv"]

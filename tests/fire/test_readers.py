import csv
import io
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treecensus import InputError, fire
from treecensus.fire.headers import parse_unit
from treecensus.io.tables.numbers import parse_numbers
from treecensus.io.tables.writer import serialize_csv

BASELINE_CSV = "tag,species,dbh_cm,cvs_pct\n007,ABCO,25.4,30\n2,QUKE,6.35,0\n1,PILA,127,92.5\n"
SHEET_VARIANTS = {
    "semicolons": BASELINE_CSV.replace(",", ";").replace(".", ","),
    "tabs with decimal commas": BASELINE_CSV.replace(",", "\t").replace(".", ","),
    "title and gaps": "Rim Fire, plot 3; species and DBH\n\n"
    + BASELINE_CSV.replace("\n2", "\n,,,\n\n2"),
    "sep line": "sep=;\r\n" + BASELINE_CSV.replace(",", ";").replace("\n", "\r\n"),
    "header again": BASELINE_CSV.replace("\n2", "\ntag,species,dbh_cm,cvs_pct\n2"),
    "words": "Tag, SPECIES ,DBH (in),% CVS\n007,white fir,10,30\n2,quke,2.5,0\n"
    "1,Pinus lambertiana,50,92.5",
    "units in cells": 'tag,Spp,DBH,CVS\n007,ABCO,10 in,30%\n2,QUKE,"63,5 mm",0 %\n'
    "1,PILA,127cm,92.5%",
    "units twice": BASELINE_CSV.replace("cvs_pct", "cvs_pct\n-,,cm,%"),
    "plot details on top": "Fire,Rim,Plot,3,Lat,37.7,Long,-119.8,Severity,low\n" + BASELINE_CSV,
    "units row": BASELINE_CSV.replace("dbh_cm,cvs_pct", "dbh,cvs\n,,(cm),%"),
    "fractions": "tag,species,dbh_mm,cvs_frac\n007,ABCO,254,.3\n2,QUKE,63.5,0\n1,PILA,1270,.925",
}


@pytest.fixture
def run_predict(cli, tmp_path):
    def predict_file(content, *flags, filename="trees.csv"):
        (tmp_path / filename).write_bytes(content.encode() if isinstance(content, str) else content)
        output_path = tmp_path / "out.csv"
        output_path.unlink(missing_ok=True)
        exit_code, output = cli(
            "fire", "predict", tmp_path / filename, "--out", output_path, *flags
        )
        if exit_code:
            assert (exit_code, output_path.exists()) == (2, False)
            return output
        with output_path.open(encoding="utf-8", newline="") as file:
            return pd.DataFrame(list(csv.DictReader(file)))

    return predict_file


def assert_matches_baseline(result, run_predict):
    assert list(result.iloc[:, 0]) == ["007", "2", "1"]
    expected = run_predict(BASELINE_CSV, "--model", "fofem")["p_mortality"].astype(float)
    np.testing.assert_allclose(result["p_mortality"].astype(float), expected, rtol=1e-12)


def make_workbook(**worksheets):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on species"])
    for title, rows in worksheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
        for cell in worksheet["D"]:
            cell.number_format = "0%"
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("variant", SHEET_VARIANTS)
def test_sheet_variants_match_baseline(run_predict, variant):
    assert_matches_baseline(run_predict(SHEET_VARIANTS[variant]), run_predict)


def test_decimal_commas_are_written_as_points(run_predict):
    for variant in ("semicolons", "tabs with decimal commas"):
        pd.testing.assert_frame_equal(
            run_predict(SHEET_VARIANTS[variant]), run_predict(BASELINE_CSV)
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_predict_reads_excel_csv_encodings(run_predict, encoding):
    result = run_predict(BASELINE_CSV.replace("tag", "Nº é").encode(encoding))
    assert result.columns[0] == "Nº é"
    assert_matches_baseline(result, run_predict)


def test_predict_reads_workbook_with_title_and_percent_cells(run_predict):
    rows = [["Plot 3"], [], ["Tag", "Species", "DBH_IN", "CVS"]]
    rows += [["007", "ABCO", 10, 0.3], [2, "QUKE", 2.5, 0], [1, "PILA", 50, 0.925]]
    assert_matches_baseline(run_predict(make_workbook(a=rows), filename="trees.XLSX"), run_predict)
    two_sheet_workbook = make_workbook(a=rows[:4], b=rows)
    assert "--sheet: a, b" in run_predict(two_sheet_workbook, filename="trees.xlsx")
    assert_matches_baseline(
        run_predict(two_sheet_workbook, "--sheet", "B", filename="trees.xlsx"), run_predict
    )
    assert "cannot be read as xlsx" in run_predict(two_sheet_workbook[:900], filename="trees.xlsx")


def test_custom_column_and_species_names_can_be_mapped(run_predict):
    sheet = BASELINE_CSV.replace("species,dbh_cm,cvs_pct", "Art,BHD,Krone").replace("ABCO", "WF")
    assert "no header row" in run_predict(sheet)
    flags = "--columns", "species=Art,dbh_cm=BHD", "--columns", "cvs_pct=Krone"
    assert_matches_baseline(run_predict(sheet, *flags, "--species-as", "wf=white fir"), run_predict)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("QUKE", "QUKEE", "row 4, column species: 'QUKEE' is not a species of FOFEM"),
        ("QUKE", "", "row 4, column species: the cell is empty"),
        ("6.35", "-6.35", "row 4, column dbh_cm: '-6.35' is out of range"),
        ("6.35", "", "row 4, column dbh_cm: the cell is empty"),
        ("6.35", "6..3", "row 4, column dbh_cm: '6..3' is not a number"),
        ("6.35", "inf", "row 4, column dbh_cm: 'inf' is not a number"),
        ("6.35", "6 %", "row 4, column dbh_cm: '6 %' has an incompatible unit"),
        ("6.35", "6,35", "row 4: expected 4 cells, got 5"),
        ("QUKE", '"QUKE', "row 4: invalid CSV quoting"),
        ("92.5", "120", "row 5, column cvs_pct: '120' is out of range"),
        ("92.5", "NA", "row 5, column cvs_pct: 'NA' is empty"),
        ("92.5", "0.925", "row 5, column cvs_pct: '0.925' may be a fraction or a percentage"),
        ("dbh_cm", "DBH", "row 3, column DBH: '25.4' has no unit"),
        ("cvs_pct", "scorch", "no column for crown scorch"),
        ("tag", "dbh_in", "disagrees with the column dbh_in"),
    ],
)
def test_invalid_cell_is_reported_with_row_and_column(run_predict, old, new, message):
    assert message in run_predict("A title\n" + BASELINE_CSV.replace(old, new))


def test_fractions_in_percent_column_require_scorch_unit(run_predict):
    sheet = BASELINE_CSV.replace(",30", ",0.3").replace("92.5", "0.925")
    assert "row 2, column cvs_pct: '0.3' may be a fraction" in run_predict(sheet)
    assert_matches_baseline(run_predict(sheet, "--scorch-unit", "fraction"), run_predict)


def test_unquoted_decimal_comma_is_detected_despite_empty_last_column(run_predict):
    sheet = "species,dbh_cm,cvs_pct,note\nABCO,12,30,\nABCO,12,5,30,\n"
    assert "row 3: expected 4 cells, got 5" in run_predict(sheet)


def test_invalid_unused_columns_do_not_block_prediction(run_predict):
    rows = zip(BASELINE_CSV.splitlines(), ("Height,CR", "31,45", "n.m.,50", "0,"), strict=True)
    sheet = "\n".join(map(",".join, rows))
    assert_matches_baseline(run_predict(sheet), run_predict)
    assert "row 2, column Height: '31' has no unit" in run_predict(sheet.replace("25.4", "2"))


def test_status_as_maps_custom_status_codes():
    stand = fire.example(600).drop(columns="dead_yr1")
    coded_stand = stand.assign(status=stand["dead_yr3"] + 1.0).drop(columns="dead_yr3")
    with pytest.raises(InputError, match=r"column status: '2\.0' is not a status"):
        fire.fit(coded_stand)
    models = fire.fit(coded_stand, models="dbh", status_as="1=live,2=dead")
    assert models == fire.fit(stand, models="dbh")


def test_skipped_trees_remain_in_output_with_reason(run_predict):
    result = run_predict(BASELINE_CSV.replace("QUKE", "2TREE"), "--skip-invalid")
    assert [p == "" for p in result["p_mortality"]] == [False, True, False]
    assert "not a species" in result["flags"][1]


def test_input_file_is_never_overwritten(cli, tmp_path):
    (trees_path := tmp_path / "predictions.csv").write_bytes(
        content := serialize_csv(fire.example(300))
    )
    assert cli("fire", "predict", trees_path, "--out", trees_path)[0] == 2
    assert cli("fire", "validate", trees_path, "--out", tmp_path)[0] == 2
    assert cli("fire", "example", trees_path)[0] == 2
    assert trees_path.read_bytes() == content


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ("Status", ("dead", "live")),
        ("STATUS", ("D", "L")),
        ("status", ("1", "0")),
        ("fate", ("Dead.", "a")),
        ("Dead?", ("Y", "n")),
        ("alive", ("0.0", "TRUE")),
    ],
)
def test_status_spelling_variants_are_parsed(header, words):
    stand = fire.example(600).drop(columns="dead_yr1")
    relabelled_stand = stand.assign(**{header: np.where(stand["dead_yr3"], *words)}).drop(
        columns="dead_yr3"
    )
    assert fire.fit(relabelled_stand, models="dbh") == fire.fit(stand, models="dbh")


@pytest.mark.parametrize(
    ("cells", "values", "is_ambiguous"),
    [
        (["4,183,000.5", "1,234"], [4183000.5, 1234], [False, False]),
        (["4.183.000,5", "1.234", "1,234"], [4183000.5, 1234, 1.234], [False] * 3),
        (["1.234", "5"], [1.234, 5], [False, False]),
        (["1,234", "5"], [1.234, 5], [True, False]),
        (["4 183 000", "0,125", "1e2"], [4183000, 0.125, 100], [False] * 3),
    ],
)
def test_decimal_mark_is_inferred_per_column(cells, values, is_ambiguous):
    numbers = parse_numbers(pd.Series(cells), parse_unit)
    assert list(numbers.values) == values
    assert list(np.isfinite(numbers.alternatives)) == is_ambiguous


@given(st.lists(st.text(',"\r\n =-@1aé', max_size=5), min_size=1, max_size=5))
def test_csv_output_preserves_text_and_escapes_formulas(texts):
    content = serialize_csv(pd.DataFrame({"=note": texts, "x": -1.5})).decode()
    header, *rows = csv.reader(io.StringIO(content, newline=""))
    assert header == ["'=note", "x"]
    for text, (note, x) in zip(texts, rows, strict=True):
        is_formula = text.startswith(("=", "@", "\r", "-")) and text.rstrip("1") != "-"
        assert (note, x) == ("'" * is_formula + text, "-1.5")


def test_report_imports_neither_torch_nor_gdal(tmp_path):
    (tmp_path / "t.csv").write_bytes(serialize_csv(fire.example(300)))
    script = (
        "import sys, treecensus.cli.main, treecensus.cli.fire, treecensus.fire.commands as jobs;"
        "jobs.report(trees='t.csv', out='out', models='fofem', simulations=19);"
        "sys.exit(sorted({'torch', 'rasterio', 'pyogrio', 'osgeo'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

"""A command on a partial run writes its results, marks every file, and exits 1."""

import json
import re
import warnings
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pyogrio
import pytest
import rasterio

import treecensus
from testkit.imagery import CRS
from treecensus import PartialRunWarning
from treecensus.fire import commands

RUN = "--store store --name {name}"
COMMANDS = [
    *(f"export crowns out/a.{suffix}" for suffix in ("csv", "geojson", "gpkg", "parquet")),
    "export totals out/a.json",
    "export count-30m out/a.tif",
    "export mosaic out/a.tif --tile N37W119",
    "report out/a.html",
    "change out --crowns --name later",
    "sample out/a.gpkg --points 20 --plots 12",
    "suggest out/a.gpkg --patches 2 --images out",
    "estimate {name}-labels.csv --out out/a.csv --details out/a.parquet",
    f"validate trees stems.csv --crs {CRS} --out out/a.json --details out/a.csv",
    f"fire compare stems.csv --crs {CRS} --plots labels.gpkg#areas --out out",
]

pytestmark = pytest.mark.usefixtures("workspace")


def read_marks(path):
    """Return the run state and area observed, from each row or layer of a file that has them."""
    if path.suffix == ".html":
        found = re.findall(r"Partial run\..*?observed ([\d.]+) ha", path.read_text(), re.DOTALL)
        return [("partial", area) for area in found]
    if path.suffix == ".tif":
        with rasterio.open(path) as raster:
            records = [{k.removeprefix("TREECENSUS_").lower(): v for k, v in raster.tags().items()}]
    elif path.suffix == ".parquet":
        metadata = pq.read_metadata(path).metadata
        records = [
            {k.decode().removeprefix("treecensus:"): v.decode() for k, v in metadata.items()}
        ]
    elif path.suffix == ".csv":
        records = pd.read_csv(path).to_dict("records")
    elif path.suffix == ".json":
        document = json.loads(path.read_text())
        records = document if isinstance(document, list) else [document]
    else:
        infos = [pyogrio.read_info(path, layer=name) for name, _ in pyogrio.list_layers(path)]
        descriptions = [(info["layer_metadata"] or {}).get("DESCRIPTION", "") for info in infos]
        records = [dict(re.findall(r"(\w+): ([\w.]+)", text)) for text in descriptions]
    if not any("run_state" in record for record in records):
        return []
    return [(r["run_state"], r.get("run_observed_ha") or r["observed_ha"]) for r in records]


def list_outputs():
    paths = [path for path in Path("out").rglob("*") if ".treecensus" not in path.parts]
    assert paths
    return [path for path in paths if path.is_file()]


def assert_marked(paths, name="partial"):
    expected_ha = treecensus.status("store", name).totals["observed_ha"]
    for path in paths:
        marks = read_marks(path)
        assert marks, path
        for state, observed_ha in marks:
            assert (state, float(observed_ha)) == ("partial", pytest.approx(expected_ha, rel=0.01))


@pytest.mark.parametrize("command", COMMANDS)
def test_only_a_partial_run_is_marked_and_exits_1(cli, command):
    exit_status, printed = cli(*f"{command} {RUN}".format(name="complete").split())
    assert (exit_status, "is partial" in printed) == (0, False), printed
    assert not any(map(read_marks, list_outputs()))

    with warnings.catch_warnings(action="ignore"):
        exit_status, printed = cli(*f"{command} {RUN}".format(name="partial").split())
    assert (exit_status, "omits N37W120" in printed) == (1, True), printed
    assert re.search("Wrote|expected to die", printed)
    assert_marked(list_outputs())


def test_a_report_of_a_change_against_a_partial_run_is_marked(cli):
    assert cli("change", "change", "--store=store", "--name=complete", "--name=partial")[0] == 1
    report = "report out/a.html --change change --store store --name complete"
    exit_status, printed = cli(*report.split())
    assert (exit_status, "The run partial is partial" in printed) == (1, True)
    assert_marked(list_outputs())


@pytest.mark.parametrize("suffix", ["csv", "geojson", "gpkg", "parquet"])
def test_a_table_without_rows_is_marked(cli, suffix):
    settings = {"store": "store", "name": "empty", "min_area_m2": 1e6}
    assert treecensus.run("dead-trees", imagery="damaged", **settings).totals["dead_trees"] == 0
    assert cli("export", "crowns", f"out/a.{suffix}", "--store=store", "--name=empty")[0] == 1
    assert_marked(list_outputs(), "empty")


def test_stored_findings_are_marked(cli):
    _, printed = cli("estimate", "partial-labels.csv", "--store=store", "--name=partial")
    assert "(partial run: 11." in printed
    findings = treecensus.findings("store", "partial")
    assert {finding.kind for finding in findings} == {"sample", "estimate"}
    assert all(finding.partial_run.missing_tiles == ["N37W120"] for finding in findings)
    assert_marked(list(Path("store/runs/partial/survey").glob("*/*.parquet")))
    assert [finding.partial_run for finding in treecensus.findings("store", "complete")] == [None]


def test_an_estimate_from_a_sample_of_an_earlier_partial_map_is_marked(cli):
    treecensus.run("dead-trees", imagery="imagery", store="store", name="partial")
    estimate = "estimate partial-labels.csv --earlier-map --out a.csv --store store --name partial"
    assert cli(*estimate.split())[0] == 1
    assert {state for state, _ in read_marks(Path("a.csv"))} == {"partial"}


def test_python_warns():
    run = {"store": "store", "name": "partial"}
    for call in (
        lambda: treecensus.export("totals", "a.csv", **run),
        lambda: treecensus.write_report("a.html", **run),
        lambda: treecensus.measure_change("change", "store", ["complete", "partial"]),
        lambda: treecensus.sample("a.gpkg", points=20, plots=0, **run),
        lambda: treecensus.suggest("b.gpkg", patches=1, **run),
        lambda: treecensus.estimate("partial-labels.csv", **run),
        lambda: treecensus.validate("trees", "stems.csv", crs=CRS, **run),
        lambda: treecensus.findings(**run),
        lambda: commands.compare(
            trees="stems.csv", crs=CRS, plots="labels.gpkg#areas", out="out", **run
        ),
        lambda: treecensus.run("dead-trees", imagery="damaged", **run),
    ):
        with pytest.warns(PartialRunWarning, match="omits N37W120") as caught:
            call()
        assert [w.filename for w in caught if w.category is PartialRunWarning] == [__file__]


@pytest.mark.filterwarnings("error::treecensus.PartialRunWarning")
def test_a_stopped_run_is_partial_only_if_a_tile_failed(cli):
    treecensus.run("dead-trees", imagery="imagery", store="store", name="stopped", until="mosaic")
    export = ["export", "mosaic", "a.tif", "--store", "store", "--name", "stopped"]
    assert (cli(*export)[0], read_marks(Path("a.tif"))) == (0, [])
    stopped = "run dead-trees --imagery damaged --until infer --store store --name stopped"
    assert (cli(*stopped.split())[0], cli(*export)[0]) == (1, 1)
    ((state, observed_ha),) = read_marks(Path("a.tif"))
    assert (state, float(observed_ha)) == ("partial", pytest.approx(11.06, rel=0.01))

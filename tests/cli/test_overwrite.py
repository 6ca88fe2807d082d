"""A command replaces its own output, anything else only with --overwrite, and an input never."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import geopandas
import pandas as pd
import pyogrio
import pytest
import rasterio.shutil
import s3fs
import shapely
import typer

import treecensus
from testkit.imagery import CRS, DEFAULT_TRANSFORM, write_layers, write_scene
from treecensus.cli.main import app
from treecensus.io.store import outputs

RUN = "--store store --name complete"
FIRE = "--models fofem --folds 2 --out out"
PLOTS = f"--crs {CRS} --plots labels.gpkg#areas"
TRAIN = "train dead-trees --imagery imagery --labels labels.gpkg --config train.yaml"
# By test id, a command line and one of the files that it writes.
WRITERS = {
    "export table": (f"export totals out/a.csv {RUN}", "out/a.csv"),
    "export raster": (f"export count-30m out/a.tif {RUN}", "out/a.tif"),
    "export geopackage": (f"export crowns out/a.gpkg {RUN}", "out/a.gpkg"),
    "report page": (f"report out/a.html {RUN}", "out/a.html"),
    "report table": (f"report out/a.html {RUN}", "out/a-tables/totals.csv"),
    "change": (f"change out {RUN} --name later --crowns", "out/direction.tif"),
    "sample": (f"sample out/a.gpkg --points 20 --plots 12 {RUN}", "out/a.gpkg"),
    "suggest": (f"suggest out/a.gpkg --patches 2 {RUN}", "out/a.gpkg"),
    "suggest image": (f"suggest a.gpkg --patches 2 --images out {RUN}", "out/a-patch2.tif"),
    "estimate": (f"estimate complete-labels.csv --out out/a.json {RUN}", "out/a.json"),
    "validate": (f"validate trees stems.csv --crs {CRS} --details out/a.csv {RUN}", "out/a.csv"),
    "train": (f"{TRAIN} --out out/a.safetensors", "out/a.safetensors"),
    "fire example": ("fire example out/a.csv --stems 100", "out/a.csv"),
    "fire predict": ("fire predict stand.csv --out out/a.csv", "out/a.csv"),
    "fire fit": ("fire fit stand.csv --models dbh --out out/a.json", "out/a.json"),
    "fire validate": (f"fire validate stand.csv {FIRE}", "out/notes.txt"),
    "fire pattern": (f"fire pattern stand.csv --simulations 19 {FIRE}", "out/pattern_curves.csv"),
    "fire report": (f"fire report stand.csv --simulations 19 {FIRE}", "out/report.html"),
    "fire compare": (f"fire compare stems.csv {PLOTS} --out out {RUN}", "out/crowns_trees.csv"),
}
BOX = shapely.box(
    DEFAULT_TRANSFORM.c, DEFAULT_TRANSFORM.f - 280, DEFAULT_TRANSFORM.c + 380, DEFAULT_TRANSFORM.f
)
WAL_EDITOR = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], autocommit=True)
database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (note TEXT)")
database.execute("INSERT INTO notes VALUES ('kept')")
print(flush=True)
sys.stdin.read()
database.close()
"""


@pytest.fixture
def invoke(cli, workspace):
    return lambda command: cli(*command.split())


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_refused(invoke, command, cause):
    before = read_files()
    exit_status, printed = invoke(command)
    assert (exit_status, cause in printed) == (2, True), printed
    assert read_files() == before


def assert_succeeds(invoke, command):
    exit_status, printed = invoke(command)
    assert exit_status == 0, printed


def count_features(path):
    layers = pyogrio.list_layers(path)
    return {name: pyogrio.read_info(path, layer=name)["features"] for name, _ in layers}


@contextmanager
def open_in_wal_mode(path):
    command = [sys.executable, "-c", WAL_EDITOR, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


def assert_has_wal_edit(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT note FROM notes").fetchall() == [("kept",)]


@pytest.mark.parametrize(("command", "output"), WRITERS.values(), ids=WRITERS)
def test_a_command_replaces_only_its_own_output_without_the_flag(invoke, command, output):
    (path := Path(output)).parent.mkdir(parents=True)
    path.write_bytes(b"user data")
    assert_refused(invoke, command, "pass --overwrite")
    path.chmod(0o444)
    assert_refused(invoke, f"{command} --overwrite", "read-only")
    path.chmod(0o640)

    assert_succeeds(invoke, f"{command} --overwrite")
    assert_succeeds(invoke, command)
    assert path.read_bytes() != b"user data"
    assert path.stat().st_mode & 0o777 == 0o640

    if path.suffix == ".gpkg":
        write_layers(path, crowns=[BOX])
    else:
        path.write_bytes(path.read_bytes() + b"\n")
    assert_refused(invoke, command, "pass --overwrite")


def test_every_command_with_an_output_path_has_the_flag_and_a_test():
    commands = typer.main.get_command(app).commands
    parameters = {name: {p.name for p in command.params} for name, command in commands.items()}
    writing = {name for name in commands if "out" in parameters[name]}
    assert writing == {name for name in commands if "overwrite" in parameters[name]}
    assert writing | {"fire"} == {name.split()[0] for name in WRITERS} | {"demo"}


@pytest.mark.parametrize("name", ["demo.png", "tree-mask.tif", "report-tables/totals.csv"])
def test_the_demo_refuses_before_it_writes(invoke, name):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_bytes(b"user data")
    assert_refused(invoke, "demo --out out", "pass --overwrite")


def test_training_protects_its_checkpoints_and_inputs_and_resumes_with_the_flag(invoke):
    assert_succeeds(invoke, f"{TRAIN} --out a.safetensors")
    (curves,) = Path("a.training").glob("*/curves.png")
    curves.write_bytes(b"annotated")
    assert_refused(invoke, f"{TRAIN} --out a.safetensors", "curves.png exists")
    exit_status, printed = invoke(f"{TRAIN} --out a.safetensors --overwrite")
    assert (exit_status, "Resuming after step 1" in printed) == (0, True)
    assert_refused(invoke, f"{TRAIN} --init a.safetensors --out a.safetensors --overwrite", "input")


def test_a_geopackage_that_is_open_in_wal_mode_is_refused(invoke):
    write_layers("p.gpkg", fieldwork=[BOX])
    with open_in_wal_mode("p.gpkg"):
        assert_refused(invoke, f"export crowns p.gpkg --overwrite {RUN}", "open in another program")
    assert_succeeds(invoke, f"export crowns p.gpkg {RUN}")
    assert_has_wal_edit("p.gpkg")
    assert {"fieldwork", "crowns"} <= count_features("p.gpkg").keys()


def test_the_write_ahead_log_of_a_killed_editor_is_applied(invoke):
    write_layers("p.gpkg", fieldwork=[BOX])
    with open_in_wal_mode("p.gpkg") as editor:
        editor.kill()
    assert Path("p.gpkg-wal").stat().st_size
    assert_succeeds(invoke, f"export crowns p.gpkg {RUN}")
    assert not Path("p.gpkg-wal").exists()
    assert_has_wal_edit("p.gpkg")


def test_the_crowns_layer_of_a_sample_needs_the_flag(invoke):
    assert_succeeds(invoke, sample := f"sample s.gpkg --points 20 --plots 12 {RUN}")
    assert_refused(invoke, export := f"export crowns s.gpkg {RUN}", "layer `crowns`")
    geopandas.GeoDataFrame(geometry=[shapely.MultiPolygon([BOX])] * 5, crs=CRS).to_file(
        "s.gpkg", layer="crowns", mode="a"
    )
    before = count_features("s.gpkg")
    assert before["crowns"] == 5
    for command in (export, sample):
        assert_refused(invoke, command, "layer `crowns`")
    assert_succeeds(invoke, f"{export} --overwrite")
    crown_count = treecensus.status("store", "complete").totals["dead_trees"]
    assert count_features("s.gpkg") == before | {"crowns": crown_count}


def test_a_replaced_layer_equals_a_new_one_and_other_layers_may_be_edited(invoke):
    write_layers("p.gpkg", Crowns=[BOX], fieldwork=[BOX])
    assert_refused(invoke, export := f"export crowns p.gpkg {RUN}", "layer `crowns`")
    assert_succeeds(invoke, f"{export} --overwrite")
    write_layers("p.gpkg", fieldwork=[BOX, BOX])
    assert_succeeds(invoke, export)
    assert_succeeds(invoke, f"export crowns new.gpkg {RUN}")
    assert count_features("p.gpkg") == count_features("new.gpkg") | {"fieldwork": 2}
    for read in (
        geopandas.read_file,
        lambda *a, **k: pd.Series(pyogrio.read_info(*a, **k)).astype(str),
    ):
        assert read("p.gpkg", layer="crowns").equals(read("new.gpkg", layer="crowns"))


def test_a_new_sample_drops_its_obsolete_layers_and_keeps_the_users(invoke):
    assert_succeeds(invoke, f"sample s.gpkg --points 20 --plots 12 {RUN}")
    write_layers("s.gpkg", fieldwork=[BOX])
    assert_refused(invoke, sample := f"sample s.gpkg --points 20 --plots 0 {RUN}", "--overwrite")
    assert_succeeds(invoke, f"{sample} --overwrite")
    assert count_features("s.gpkg").keys() == {"points", "fieldwork"}


def test_an_obsolete_output_is_removed_only_if_it_is_unmodified(invoke):
    assert_succeeds(invoke, f"{(change := f'change out {RUN} --name later')} --crowns")
    write_layers("out/crowns.gpkg", fieldwork=[BOX])
    assert_refused(invoke, change, "crowns.gpkg exists")
    assert_succeeds(invoke, f"{change} --overwrite")
    assert count_features("out/crowns.gpkg") == {"fieldwork": 1}
    assert not Path("out/crowns.parquet").exists()


def test_the_inputs_of_a_run_are_never_replaced(invoke, landscape):
    scene = write_scene(Path("a.tif").resolve(), landscape.bands)
    rasterio.shutil.copy(scene, "county.vrt", driver="VRT")
    Path("state.vrt").write_text(Path("county.vrt").read_text().replace("a.tif", "county.vrt"))
    write_scene(Path("types.tif"), landscape.bands[:1] // 128 + 1)
    write_layers("aoi.gpkg", area=[BOX])
    geopandas.GeoDataFrame({"name": ["a"]}, geometry=[BOX], crs=CRS).to_parquet("zones.parquet")
    Path("names.csv").write_text("code,name\n1,Pine\n2,Fir\n")
    Path("run.json").write_text(
        '{"analysis": {"forest_types": "types.tif", "forest_type_names": "names.csv"}}'
    )
    inputs = "--aoi aoi.gpkg#area --zones zones.parquet --labels labels.gpkg --config run.json"
    for name, flags in {"file": "--imagery a.tif", "vrt": f"--imagery state.vrt {inputs}"}.items():
        assert_succeeds(invoke, f"run dead-trees {flags} --store store --name {name}")
    Path("symbolic.tif").symlink_to("a.tif")
    Path("hard.tif").hardlink_to("a.tif")
    rasters = ["a.tif", "store/../a.tif", f"file://{scene}", "symbolic.tif", "hard.tif"]
    exports = [f"count-30m {path} --name {name}" for path in rasters for name in ("file", "vrt")]
    exports += [
        f"{arguments} --name vrt"
        for arguments in (
            "count-30m types.tif",
            "crowns aoi.gpkg",
            "crowns labels.gpkg",
            "crowns zones.parquet",
            "totals names.csv",
            "totals run.json",
        )
    ]
    for arguments in exports:
        assert_refused(invoke, f"export {arguments} --store store --overwrite", "is an input")


@pytest.mark.parametrize(
    "command",
    [
        f"estimate complete-labels.csv --out complete-labels.csv {RUN}",
        f"validate trees stems.csv --crs {CRS} --out ./stems.csv {RUN}",
        f"suggest labels.gpkg --labels labels.gpkg {RUN}",
        f"suggest labels.gpkg --labels . {RUN}",
        f"sample labels.gpkg --zones labels.gpkg#areas {RUN}",
        "fire predict stand.csv --out stand.csv",
    ],
)
def test_the_inputs_of_a_command_are_never_replaced(invoke, command):
    assert_refused(invoke, f"{command} --overwrite", "is an input")


def test_the_files_of_the_store_are_never_replaced(invoke):
    os.link(table := next(Path("store/data").rglob("totals*.parquet")), "hard.parquet")
    for path in ("store/catalog.json", "store/runs/complete/new.json", table, "hard.parquet"):
        assert_refused(invoke, f"export totals {path} --overwrite {RUN}", "the run's store")
    for _ in range(2):
        assert_succeeds(invoke, f"export totals store/totals.csv {RUN}")


def test_invalid_output_paths_are_refused(invoke):
    Path("directory.csv").mkdir()
    assert_refused(invoke, f"export totals directory.csv --overwrite {RUN}", "not a regular file")
    assert_refused(invoke, f"export totals stand.csv/a.csv {RUN}", "not a writable directory")
    estimate = f"estimate complete-labels.csv --out a.csv --details ./a.csv {RUN}"
    assert_refused(invoke, estimate, "the same file")


def test_the_output_of_another_command_needs_the_flag(invoke):
    assert_succeeds(invoke, "fire example a.csv --stems 100")
    assert_refused(invoke, f"export totals a.csv {RUN}", "pass --overwrite")


def test_a_link_is_written_through_and_stale_sidecars_are_removed(invoke):
    Path("link.tif").symlink_to("maps/a.tif")
    assert_succeeds(invoke, f"export count-30m link.tif {RUN}")
    sidecars = [Path(name) for name in ("link.tif.aux.xml", "maps/a.tif.aux.xml", "maps/a.tif.ovr")]
    for sidecar in sidecars:
        sidecar.write_text("stale")
    assert_succeeds(invoke, f"export count-100m link.tif {RUN}")
    assert Path("link.tif").is_symlink()
    assert not any(sidecar.exists() for sidecar in sidecars)
    with rasterio.open("maps/a.tif") as raster:
        assert raster.res == (100, 100)


def test_an_interrupted_write_can_be_retried(invoke, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    assert_succeeds(invoke, f"export count-30m a.tif {RUN}")
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "_copy_with_permissions", fail)
        assert invoke(f"export count-100m a.tif {RUN}")[0] == 1
    assert_succeeds(invoke, f"export count-100m a.tif {RUN}")


def test_the_same_rules_hold_in_a_bucket(invoke, bucket):
    files = s3fs.S3FileSystem(use_listings_cache=False)
    files.put("imagery/east_2020.tif", f"{bucket}/a.tif")
    rasterio.shutil.copy("imagery/east_2020.tif", "imagery/a.vrt", driver="VRT")
    vrt = Path("imagery/a.vrt").read_text().replace("east_2020.tif", "a.tif")
    files.pipe({f"{bucket}/a.vrt": vrt.encode(), f"{bucket}/b.tif": b"user data"})
    run = f"--store {bucket}/store --name remote"
    assert_succeeds(invoke, f"run dead-trees --imagery {bucket}/a.vrt {run}")
    for url in (f"{bucket}/a.tif", f"{bucket.replace('s3:', 's3a:')}/a.tif"):
        assert_refused(invoke, f"export count-30m {url} --overwrite {run}", "is an input")
    assert_refused(invoke, f"export totals {bucket}/store/catalog.json --overwrite {run}", "store")
    assert_refused(invoke, export := f"export count-30m {bucket}/b.tif {run}", "pass --overwrite")
    assert files.cat(f"{bucket}/a.tif") == Path("imagery/east_2020.tif").read_bytes()
    assert files.cat(f"{bucket}/b.tif") == b"user data"

    files.pipe(f"{bucket}/b.tif.aux.xml", b"stale")
    assert_succeeds(invoke, f"{export} --overwrite")
    assert_succeeds(invoke, export.replace("30m", "100m"))
    assert not files.exists(f"{bucket}/b.tif.aux.xml")

    files.put(write_layers("p.gpkg", fieldwork=[BOX]), f"{bucket}/p.gpkg")
    for _ in range(2):
        assert_succeeds(invoke, f"export crowns {bucket}/p.gpkg {run}")
    files.get(f"{bucket}/p.gpkg", "p.gpkg")
    assert count_features("p.gpkg").keys() == {"fieldwork", "crowns"}


@pytest.mark.usefixtures("workspace")
def test_python_takes_overwrite_as_a_keyword():
    with pytest.raises(treecensus.InputError, match="--overwrite"):
        treecensus.export("totals", "stand.csv", "store", "complete")
    treecensus.export("totals", "stand.csv", "store", "complete", overwrite=True)
    assert "dead_trees" in pd.read_csv("stand.csv")

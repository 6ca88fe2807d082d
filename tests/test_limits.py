"""Oversized input is rejected quickly, and docs/limits.md matches the enforced limits."""

import json
import os
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from testkit.imagery import make_centred_transform, write_scene
from testkit.programs import ROOT
from treecensus import config
from treecensus.geo.grid.tiles import MAX_TILES
from treecensus.io.tables.reader import MAX_ROWS
from treecensus.io.vector import aoi, datasets, polygons
from treecensus.pipeline.planner import MAX_SCENES_PER_TILE
from treecensus.sources.ancillary import zones
from treecensus.sources.files import listing
from treecensus.sources.planet import client as api
from treecensus.sources.stac import client

BANDS = np.random.default_rng(0).integers(20, 200, (4, 8, 8), np.uint8)
# Runs all cases in one process, limited to 2 GiB of data and 30 s of CPU time.
RESOURCE_LIMITED_SCRIPT = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from treecensus.cli.main import main
for arguments in json.load(sys.stdin):
    try:
        with contextlib.redirect_stderr(printed := io.StringIO()):
            main(arguments)
    except SystemExit as stop:
        print(json.dumps([stop.code, printed.getvalue()]))
"""


def write_sparse_file(path, size_bytes):
    with path.open("wb") as file:
        file.truncate(size_bytes)
    return path


def write_text(path, content):
    path.write_text(content)
    return path


def write_geoparquet(path, wkb):
    geo = {"primary_column": "geometry", "columns": {"geometry": {"encoding": "WKB"}}}
    pq.write_table(pa.table({"geometry": wkb}, metadata={"geo": json.dumps(geo)}), path)
    return path


def make_polygon_wkb(vertex_count):
    return struct.pack("<BIII", 1, 3, 1, vertex_count) + bytes(16 * vertex_count)


def write_zip(path, count, declared_bytes):
    with zipfile.ZipFile(path, "w") as file:
        for index in range(count):
            file.writestr(f"{index}.shp", "")
            file.filelist[-1].file_size = declared_bytes
    return path


def make_yaml_alias_bomb(template):
    lines = (f"a{n}: &a{n} " + template.format(f"*a{n - 1}," * 9) for n in range(1, 12))
    return "\n".join(["a0: &a0 {ha: ha}", *lines])


def make_oversized_inputs(directory):
    """Return the expected error message for each oversized (flag, value) pair."""
    return {
        ("--aoi", "-180,-90,180,90"): "the limit is 30,000",
        ("--aoi", write_sparse_file(directory / "a.geojson", 2**30 + 1)): "the limit is 1,024 MiB",
        (
            "--aoi",
            write_geoparquet(directory / "a.parquet", [make_polygon_wkb(10_000_001)]),
        ): "10,000,000 vertices",
        (
            "--aoi",
            write_geoparquet(directory / "b.parquet", [make_polygon_wkb(4)] * 1_000_001),
        ): "1,000,000 features",
        ("--aoi", write_zip(directory / "a.zip", 1, 10**12)): "unzipped area",
        ("--aoi", write_zip(directory / "b.zip", 10_001, 0)): "the limit is 10,000",
        ("--labels", write_sparse_file(directory / "a.gpkg", 2**31 + 1)): "the limit is 2,048 MiB",
        (
            "--labels",
            write_geoparquet(directory / "c.parquet", pa.nulls(5_000_001, pa.binary())),
        ): "features",
        ("--config", write_sparse_file(directory / "a.yaml", 2**33)): "limit of 256 KiB",
        (
            "--config",
            write_text(directory / "b.yaml", make_yaml_alias_bomb("[{}]")),
        ): "alias expansion",
        (
            "--config",
            write_text(directory / "c.yaml", make_yaml_alias_bomb("{{<<: [{}]}}")),
        ): "alias expansion",
        ("--config", write_text(directory / "d.yaml", "aoi: &itself [*itself]")): "alias expansion",
        (
            "--config",
            write_text(directory / "e.yaml", "aoi: " + "[" * 100_000),
        ): "nested too deeply",
    }


def test_oversized_inputs_are_rejected_within_memory_and_cpu_limits(tmp_path):
    imagery, store = write_scene(tmp_path / "a.tif", BANDS), tmp_path / "store"
    plan_command = "plan", "dead-trees", "--imagery", imagery, "--store", store, "--name", "run"
    messages = {
        (*plan_command, *flags): message
        for flags, message in make_oversized_inputs(tmp_path).items()
    }
    tree_table = write_text(
        tmp_path / "a.csv", "species,dbh_cm,cvs_pct\n" + "PIPO,9,9\n" * (MAX_ROWS + 99)
    )
    for table_path, message in {
        tree_table: f"{MAX_ROWS:,}",
        write_sparse_file(tmp_path / "b.csv", 2**33): "GiB",
    }.items():
        messages["fire", "predict", table_path, "--out", tmp_path / "out.csv"] = message
    commands = json.dumps(list(messages), default=str)
    result = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT],
        input=commands,
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # Per-thread buffers count as data.
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for message, line in zip(messages.values(), result.stdout.splitlines(), strict=True):
        exit_code, output = json.loads(line)
        assert (exit_code, message in output) == (2, True), output
    assert not store.exists()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("sources.files.listing.MAX_FILES", "exceeds the limit of 2 files"),
        ("pipeline.planner.MAX_SCENES_PER_TILE", "has 3 scenes; the limit is 2"),
    ],
)
def test_file_and_scene_count_limits_are_enforced(cli, tmp_path, monkeypatch, limit, message):
    for index in range(3):
        write_scene(tmp_path / f"in/{index}.tif", BANDS)
        write_scene(
            tmp_path / f"in/.hidden/{index}.tif",
            BANDS,
            make_centred_transform(-117.5 + index, 37.5),
        )
    flags = "--imagery", tmp_path / "in", "--store", tmp_path / "store", "--name", "run"
    monkeypatch.setattr(f"treecensus.{limit}", 2)
    exit_code, output = cli("plan", "dead-trees", *flags, "--no-estimate")
    assert (exit_code, message in output) == (2, True)
    monkeypatch.setattr(f"treecensus.{limit}", 3)
    assert cli("plan", "dead-trees", *flags, "--no-estimate")[0] == 0


def test_documented_limits_match_constants():
    page = (ROOT / "docs/limits.md").read_text()
    documented_rows = {
        row.split("|")[1].strip(): row for row in page.splitlines() if row.startswith("|")
    }
    limits = {
        "Tiles": [MAX_TILES],
        "An area file": [*aoi.AREA_LIMITS[1:], f"{aoi.AREA_LIMITS.bytes >> 30} GiB"],
        "Any other vector file": [
            *polygons.DEFAULT_LIMITS[1:],
            f"{polygons.DEFAULT_LIMITS.bytes >> 30} GiB",
        ],
        "A zip or KMZ": [datasets.MAX_ARCHIVE_FILES],
        "A folder": [listing.MAX_FILES],
        "Scenes": [MAX_SCENES_PER_TILE],
        "A table": [MAX_ROWS],
        "Zones": [zones.MAX_ZONES],
        "A config": [f"{config.MAX_CONFIG_BYTES >> 10} KiB"],
        "A STAC search": [client.MAX_ITEMS, client.PAGE_SIZE],
        "A Planet search": [api.MAX_ITEMS],
    }
    for name, values in limits.items():
        for value in values:
            assert (f"{value:,}" if isinstance(value, int) else value) in documented_rows[name]

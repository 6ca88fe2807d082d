"""The manual's catalog queries give the crowns of `export crowns`."""

import re
import shutil
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pystac
import pytest
import s3fs
import shapely
from pyproj import Proj
from scipy import ndimage

import treecensus
from testkit.cover import make_farmland, make_farmland_transform
from testkit.imagery import CRS, make_centred_transform, shift_transform, warp_bands, write_scene
from testkit.programs import ROOT
from testkit.results import snapshot_mtimes
from testkit.services import serve_in_thread
from tests.docs.pages import read_code_blocks
from treecensus.pipeline import crown_tables

WEST_CRS, NAME = "EPSG:26910", "sierra"
FLAGS = {"dead-trees": (), "tree-cover": ("--model=bundled", "--crowns", "--precision=fp32")}


def write_border_scenes(directory, product, landscape):
    """Write copies of a tree along 120° W, seen from each UTM zone.

    The eastern scenes are misregistered, so that both tiles own some trees and neither owns others.
    """
    if product == "dead-trees":
        image, transform = landscape.bands, make_centred_transform(-120, 37.5, WEST_CRS)
        centres, radius_px, shift_px = landscape.dead_px, 14, 4
    else:
        image, transform = make_farmland().bands, make_farmland_transform(-120, 37.5, WEST_CRS)
        labels, count = ndimage.label(make_farmland().tree_mask)
        indexes = [index for index in range(1, count + 1) if 50 < (labels == index).sum() < 110]
        centres = np.fliplr(ndimage.center_of_mass(make_farmland().tree_mask, labels, indexes)) / 3
        radius_px, shift_px = 4, 1
    bands, (height, width) = image.copy(), image.shape[1:]

    def get_window(column, row):
        return np.s_[:, row - radius_px : row + radius_px, column - radius_px : column + radius_px]

    centre = min(centres, key=lambda xy: np.hypot(*(xy - (width / 2, height / 2))))
    projection = Proj(WEST_CRS)
    tree = image[get_window(*map(round, centre))]
    for index, row in enumerate(range(radius_px, height - radius_px, 2 * radius_px)):
        _, latitude = projection(*(transform @ (width / 2, row)), inverse=True)
        column = (~transform @ projection(-120, latitude))[0] + (index % 3 - 1) * shift_px * 0.6
        bands[get_window(round(column), row)] = tree
    left, middle = width // 4, height // 2
    write_scene(directory / "west_2020.tif", bands[:, :, : 3 * left], transform, WEST_CRS)
    for top, shift in ((0, shift_px), (middle, -shift_px)):
        half, corner = (
            bands[:, top : top + middle, left:],
            shift_transform(transform, left + shift, top),
        )
        east = warp_bands(half, corner, WEST_CRS, CRS, transform.a)
        write_scene(directory / f"east{top}_2020.tif", *east)


@pytest.fixture(scope="module", params=FLAGS)
def original_run(request, landscape, tmp_path_factory):
    """Make a run as 0.1.0 left it, with border changes that no `crowns` asset includes."""
    directory, product = tmp_path_factory.mktemp("border"), request.param
    write_border_scenes(directory / "in", product, landscape)
    settings = {"model": "bundled", "crowns": True, "compute": {"precision": "fp32"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crown_tables, "save_reconciled_crowns", lambda *_: {})
        treecensus.run(
            product,
            imagery=directory / "in",
            store=directory / "out",
            name=NAME,
            **(settings if FLAGS[product] else {}),
        )
    return product, directory


@pytest.fixture
def run_arguments(original_run, tmp_path, monkeypatch):
    """The command that made the store `out`, of which the working directory has a copy."""
    product, directory = original_run
    shutil.copytree(directory / "out", tmp_path / "out")
    monkeypatch.chdir(tmp_path)
    imagery = f"--imagery={directory / 'in'}"
    return "run", product, imagery, *FLAGS[product], "--store=out", f"--name={NAME}"


def run_command(cli, *arguments):
    code, printed = cli(*arguments)
    assert code == 0, printed


def run_example(page, **replacements):
    (code,) = (
        text for language, text in read_code_blocks(ROOT / "docs" / page) if language == "python"
    )
    for pattern, replacement in replacements.values():
        code, count = re.subn(pattern, replacement, code)
        assert count == 1
    exec(code, namespace := {})
    return namespace["crowns"]


def query_catalog():
    return run_example("catalog.md")


def query_api(server):
    return run_example(
        "services.md",
        url=("http://127.0.0.1:8000", str(server.base_url)),
        bbox=(r"bbox=\[.*\]", "bbox=[-120.1, 37.4, -119.9, 37.6]"),
        name=("'demo'", f"'{NAME}'"),
    )


def export_crowns(cli):
    run_command(cli, "export", "crowns", "crowns.parquet", "--store=out", f"--name={NAME}")
    crowns = geopandas.read_parquet("crowns.parquet").to_crs(4326)
    Path("crowns.parquet").unlink()
    return crowns


def assert_same_rows(actual, expected):
    actual, expected = (rows.sort_values("id", ignore_index=True) for rows in (actual, expected))
    shapes = ["geometry", "bbox"]
    pd.testing.assert_frame_equal(
        *(rows.drop(columns=shapes, errors="ignore") for rows in (actual, expected))
    )
    assert shapely.equals_exact(actual.geometry.array, expected.geometry.array, 1e-8).all()


def list_tile_items():
    run = pystac.Catalog.from_file("out/catalog.json").get_child(NAME)
    return list(run.get_child(f"{NAME}:postprocess").get_items())


def test_both_examples_and_the_dashboard_equal_the_export(run_arguments, cli):
    expected = export_crowns(cli)
    unreconciled_ids = set(query_catalog().id)
    assert unreconciled_ids - set(expected.id)
    if "dead-trees" in run_arguments:
        assert set(expected.id) - unreconciled_ids
    shutil.rmtree("out/data/summarize")
    run_command(cli, *run_arguments)
    assert_same_rows(query_catalog(), expected)
    with serve_in_thread(Path("out").resolve()) as server:
        assert_same_rows(query_api(server), expected)
        bounds = {"west": -120.005, "south": 37.495, "east": -119.995, "north": 37.505}
        shown = server.get(f"/api/runs/{NAME}/crowns", params=bounds).json()
    assert sorted(crown["properties"]["id"] for crown in shown["features"]) == sorted(expected.id)


def test_the_api_equals_the_export_from_a_bucket(run_arguments, cli, bucket):
    s3fs.S3FileSystem().put("out", f"{bucket}/out", recursive=True)
    run_command(cli, "step", "summarize", f"--store={bucket}/out", f"--name={NAME}")
    with serve_in_thread(f"{bucket}/out") as server:
        assert_same_rows(query_api(server), export_crowns(cli))


def test_a_released_run_is_upgraded_without_redoing_a_step(run_arguments, cli):
    hrefs = {asset.href for item in list_tile_items() for asset in item.assets.values()}
    before = snapshot_mtimes("out/data")
    attempts = set(Path("out").glob("runs/*/plans/*/attempts/*"))
    run_command(cli, *run_arguments)
    assert_same_rows(query_catalog(), export_crowns(cli))
    assert hrefs < {asset.href for item in list_tile_items() for asset in item.assets.values()}
    assert set(Path("out").glob("runs/*/plans/*/attempts/*")) == attempts
    written = {path for path, _ in snapshot_mtimes("out/data").items() - before.items()}
    assert {path.parts[2] for path in written} == {"summarize"}

    before = snapshot_mtimes("out")
    run_command(cli, "step", "postprocess", "--store=out", f"--name={NAME}")
    run_command(cli, *run_arguments)
    assert snapshot_mtimes("out") == before
    run_command(cli, "prune", "--store=out", "--delete", "--grace-hours=0")
    run_command(cli, "verify", "--store=out")


def test_a_damaged_reconciled_file_is_reported_and_written_again(run_arguments, cli):
    run_command(cli, *run_arguments)
    next(Path("out").glob("data/summarize/*/crowns-*")).unlink()
    assert cli("verify", "--store=out")[0] == 1
    run_command(cli, *run_arguments)
    assert_same_rows(query_catalog(), export_crowns(cli))


def test_items_follow_the_current_summary_of_their_run(run_arguments, cli):
    """Without its neighbour's output, a tile keeps its item and has nothing to reconcile."""
    run_command(cli, *run_arguments)
    items = sorted(list_tile_items(), key=lambda item: "original-crowns" not in item.assets)
    shutil.rmtree(f"out/data/postprocess/{items[1].properties['treecensus:tile']}")
    cli("step", "summarize", "--store=out", f"--name={NAME}")
    (item,) = list_tile_items()
    assert (item.id, "original-crowns" in item.assets) == (items[0].id, False)
    assert item.assets["crowns"].href == items[0].assets["original-crowns"].href
    run_command(cli, *run_arguments)
    assert_same_rows(query_catalog(), export_crowns(cli))

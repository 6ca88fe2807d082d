import json
import shutil

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely

import treecensus
from testkit.cover import make_farmland, make_farmland_transform, run_tree_cover
from testkit.imagery import (
    CRS,
    DEFAULT_TRANSFORM,
    SHAPE,
    make_centred_transform,
    shift_transform,
    warp_bands,
    write_scene,
)
from testkit.results import read_exported_crowns, read_exported_grid, run_dead_trees
from treecensus.api.change import measure_change
from treecensus.cli.demo.landscape import generate_landscape

TRACK_STATUSES = ["newly_dead", "still_standing", "gone", "uncertain", "not_observed"]
# A 6 m shift: 4.8 m east and 3.6 m south.
SHIFTED_TRANSFORM = shift_transform(DEFAULT_TRANSFORM, 8, 6)
HALF_AREA_HA = SHAPE[0] * SHAPE[1] / 2 * 0.36 / 1e4


@pytest.fixture(scope="module")
def landscape():
    return generate_landscape(*SHAPE, seed=0)


@pytest.fixture(scope="module")
def later_landscape():
    return generate_landscape(*SHAPE, seed=0, years_later=2)


@pytest.fixture(scope="module")
def runs(landscape, later_landscape, tmp_path_factory):
    """Runs in one store, by name."""
    directory = tmp_path_factory.mktemp("years")
    clouded_bands = later_landscape.bands.copy()
    clouded_bands[:, :, 320:] = 0
    scenes = {
        "moved": (2018, landscape.bands, SHIFTED_TRANSFORM),
        "first": (2020, landscape.bands, DEFAULT_TRANSFORM),
        "clouded": (2021, clouded_bands, DEFAULT_TRANSFORM),
        "later": (2022, later_landscape.bands, SHIFTED_TRANSFORM),
    }
    return {
        name: run_dead_trees(write_scene(directory / f"{name}_{year}.tif", *scene), directory, name)
        for name, (year, *scene) in scenes.items()
    }


def compare_runs(runs, output_directory, names, **settings):
    return measure_change(output_directory, runs["first"].store, names.split(), **settings)


def read_bands(path):
    with rasterio.open(path) as dataset:
        return dataset.read(masked=True)


def to_map_points(pixels, transform):
    return geopandas.GeoSeries.from_xy(*(transform @ pixels.T), crs=CRS)


def test_years_are_sorted_and_compared_on_jointly_observed_land(runs, tmp_path, cli):
    names = ("--name", "clouded", "--name", "first")
    exit_code, output = cli("change", tmp_path, "--store", runs["first"].store, *names)
    assert exit_code == 0
    assert "From first to clouded" in output
    row = pd.read_csv(tmp_path / "changes.csv").iloc[0]
    before, after = read_exported_crowns(runs["first"]), read_exported_crowns(runs["clouded"])
    shared_crowns = before[before.centroid.x < (DEFAULT_TRANSFORM @ (320, 0))[0]]
    assert len(before) > len(shared_crowns) > 5
    assert (row.dead_trees_before, row.dead_trees_after) == (len(shared_crowns), len(after))
    assert row.dead_canopy_ha_before == pytest.approx(shared_crowns.area_m2.sum() / 1e4, abs=1e-4)
    assert row.compared_ha == row.not_observed_after_ha == pytest.approx(HALF_AREA_HA, rel=3e-3)
    assert row.not_observed_before_ha == 0

    counts, direction = (
        read_bands(tmp_path / "count.tif"),
        read_bands(tmp_path / "direction.tif")[0],
    )
    assert list(counts.sum(axis=(1, 2))) == [len(shared_crowns), len(after)]
    assert np.ma.allequal(read_bands(tmp_path / "count-change.tif")[0], counts[1] - counts[0])
    assert (
        counts[1].compressed().tolist()
        == read_exported_grid(runs["clouded"], "count-100m")[0].compressed().tolist()
    )
    observed_ha = read_bands(tmp_path / "observed-ha.tif")
    is_unobserved = observed_ha[1] < observed_ha[0] / 2
    expected = np.where(is_unobserved, 5, 2 + np.sign(counts[1] - counts[0]).filled(0))
    assert np.ma.allequal(direction, expected)
    assert {3, 5} <= set(direction.compressed())
    hectares = pd.read_parquet(tmp_path / "hectares.parquet")
    assert hectares.groupby("year").dead_trees.sum().to_dict() == {
        2020: len(shared_crowns),
        2021: len(after),
    }


def test_six_metre_shift_is_recovered_and_not_reported_as_change(runs, tmp_path):
    (row,) = compare_runs(runs, tmp_path, "first moved", crowns=True).changes
    assert np.abs(read_bands(tmp_path / "shift-east-m.tif") + 4.8).max() < 0.1
    assert np.abs(read_bands(tmp_path / "shift-north-m.tif") - 3.6).max() < 0.1
    assert (row["registered_pct"], row["shift_rms_m"]) == (100, pytest.approx(6, abs=0.05))
    assert row["not_observed_before_ha"] == row["not_observed_after_ha"] == 0
    assert row["newly_dead"] == row["gone"] == row["not_observed"] == 0
    assert row["still_standing"] > 0.9 * runs["first"].totals["dead_trees"]

    (row,) = compare_runs(runs, tmp_path, "first moved").changes
    assert row["not_observed_before_ha"] == pytest.approx(
        (640 * 480 - 632 * 474) * 0.36e-4, rel=3e-3
    )
    assert not (tmp_path / "crowns.gpkg").exists()


def test_deaths_and_falls_are_detected_despite_shift_and_cloud(
    runs, landscape, later_landscape, tmp_path
):
    result = compare_runs(runs, tmp_path, "later first clouded", crowns=True)
    crowns = geopandas.read_file(tmp_path / "crowns.gpkg").to_crs(CRS)
    full_interval = crowns.query("from_run == 'first' and to_run == 'later'")
    before, after = ({*map(tuple, land.dead_px)} for land in (landscape, later_landscape))
    expected = {
        "newly_dead": after - before,
        "gone": before - after,
        "still_standing": before & after,
    }
    for status, pixels in expected.items():
        trees, reported_crowns = (
            to_map_points(np.array(list(pixels)), SHIFTED_TRANSFORM),
            full_interval[full_interval.fate == status],
        )
        is_correct = reported_crowns.intersects(trees.union_all().buffer(1))
        assert is_correct.mean() > (0.99 if status != "still_standing" else 0.8), status
        assert is_correct.sum() >= 0.5 * len(trees), status
    assert [result.changes[2][status] for status in TRACK_STATUSES] == [
        (full_interval.fate == f).sum() for f in TRACK_STATUSES
    ]
    assert read_bands(tmp_path / "newly-dead.tif")[2].sum() == result.changes[2]["newly_dead"]

    clouded_crowns = crowns.query("to_run == 'clouded'")
    east_m = clouded_crowns.centroid.x - (SHIFTED_TRANSFORM @ (320, 0))[0]
    assert set(clouded_crowns.fate[east_m > 5]) == {"not_observed"}
    assert "not_observed" not in set(clouded_crowns.fate[east_m < -10])
    assert clouded_crowns.confidence_after[east_m > 5].isna().all()


def test_results_are_independent_of_tiling_threads_and_zones(landscape, later_landscape, tmp_path):
    """Compare identical pixels inside one tile and across four, at the same grid offset."""
    rows = {}
    for case, lonlat, threads in (("one", (-118.5, 37.5), 1), ("four", (-119, 37), 3)):
        transform = make_centred_transform(*lonlat)
        transform = shift_transform(
            transform, -round(transform.c / 0.6) % 128, round(transform.f / 0.6) % 128
        )
        years = {
            2020: (landscape.bands, transform),
            2022: (later_landscape.bands, shift_transform(transform, 8, 6)),
        }
        for year, scene in years.items():
            status = run_dead_trees(
                write_scene(tmp_path / f"{case}_{year}.tif", *scene), tmp_path, f"{case}{year}"
            )
        assert len(status.tiles) == {"one": 1, "four": 4}[case]
        corners = [transform @ (-50, -50), transform @ (300, 250)]
        zones = geopandas.GeoDataFrame(
            {"name": ["=A1"]}, geometry=[shapely.box(*np.ravel(corners))], crs=CRS
        )
        zones.to_file(zones_path := tmp_path / f"{case}.gpkg")
        names = [f"{case}{year}" for year in years]
        measure_change(
            tmp_path / case, status.store, names, crowns=True, threads=threads, zones=zones_path
        )
        rows[case] = pd.read_csv(tmp_path / case / "changes.csv", index_col="zone").iloc[:, 4:]
        assert geopandas.read_parquet(tmp_path / case / "crowns.parquet").track.is_unique
    one_tile, four_tiles = rows.values()
    count_columns = [*TRACK_STATUSES, "dead_trees_before", "dead_trees_after"]
    assert list(one_tile.index) == ["all", "'=A1", "outside zones"]
    assert one_tile[count_columns].equals(four_tiles[count_columns])
    assert np.allclose(one_tile, four_tiles, rtol=1e-3, atol=0.011)
    additive_columns = four_tiles[[*count_columns, "compared_ha"]]
    assert np.allclose(additive_columns.iloc[0], additive_columns.iloc[1:].sum(), atol=2e-4)
    assert four_tiles.compared_ha.iloc[1] == pytest.approx(292 * 244 * 0.36e-4, rel=3e-3)


def test_change_supports_different_utm_zone_grid_and_store(runs, landscape, tmp_path, bucket):
    bands, transform = warp_bands(landscape.bands, SHIFTED_TRANSFORM, CRS, "EPSG:26910", 0.6)
    scene = write_scene(tmp_path / "a_2016.tif", bands, transform, "EPSG:26910")
    other_run = treecensus.run(
        "dead-trees", imagery=scene, store=bucket, name="other", equal_area_crs="EPSG:3310"
    )
    stores = [runs["first"].store, other_run.store]
    (row,) = measure_change(f"{bucket}/change", stores, ["first", "other"], crowns=True).changes
    assert (row["shift_east_m"], row["shift_north_m"]) == pytest.approx((-4.8, 3.6), abs=0.3)
    assert row["compared_ha"] == pytest.approx(2 * HALF_AREA_HA, rel=0.01)
    assert row["newly_dead"] == row["gone"] == 0


def test_tree_cover_change_detects_felled_trees(tmp_path):
    bands = make_farmland().bands.copy()
    first = run_tree_cover(
        write_scene(tmp_path / "a_2019.tif", bands, make_farmland_transform()),
        tmp_path,
        "a",
        crowns=True,
    )
    crowns = read_exported_crowns(first)
    isolated_crowns = crowns[
        [crowns.distance(crown).nsmallest(2).iloc[1] > 20 for crown in crowns.geometry]
    ]
    felled_crowns = isolated_crowns.nlargest(2, "area_m2")
    is_cut = rasterio.features.geometry_mask(
        felled_crowns.buffer(6), bands.shape[1:], make_farmland_transform(), invert=True
    )
    bands[:, is_cut] = np.array([[113], [131], [88], [180]])
    shifted_scene = write_scene(
        tmp_path / "b_2021.tif", bands, shift_transform(make_farmland_transform(), 2, 0)
    )
    second = run_tree_cover(shifted_scene, tmp_path, "b", crowns=True)
    (row,) = measure_change(tmp_path / "out", first.store, ["a", "b"], crowns=True).changes
    assert (row["shift_east_m"], row["shift_north_m"]) == pytest.approx((6, 0), abs=0.3)
    for side, status in (("before", first), ("after", second)):
        assert row[f"tree_cover_ha_{side}"] == pytest.approx(
            status.totals["tree_cover_ha"], rel=3e-3
        )
    tracks = geopandas.read_file(tmp_path / "out/crowns.gpkg")
    assert set(tracks.id_before[tracks.fate == "gone"]) == set(felled_crowns.id)
    assert row["new"] == 0


def test_incompatible_runs_are_rejected_with_reason(runs, landscape, tmp_path, cli):
    shutil.copytree(runs["first"].store, store := tmp_path / "store")
    scene = write_scene(tmp_path / "a_2020.tif", landscape.bands)
    run_dead_trees(scene, tmp_path, "strict", min_confidence=0.8)
    west, south, east, north = read_exported_crowns(runs["first"]).to_crs(4326).total_bounds
    run_dead_trees(scene, tmp_path, "east", aoi=[east - 0.0005, south, east, north])
    run_dead_trees(scene, tmp_path, "west", aoi=[west, south, west + 0.0005, north])
    treecensus.run("tree-cover", imagery=scene, store=store, name="cover")
    treecensus.run("tree-cover", imagery=scene, store=store, name="again")

    def run_change(names, *flags):
        name_flags = [f"--name={name}" for name in names.split()]
        return cli("change", tmp_path / "out", "--store", store, *name_flags, *flags)

    for names, flags, message in [
        ("first", [], "Expected 2 to"),
        ("first first", [], "given twice"),
        ("first nowhere", [], "no run named nowhere"),
        ("first cover", [], "different products"),
        ("first strict", [], "min_confidence (0.5 and 0.8)"),
        ("east west", [], "do not overlap"),
        ("cover again", ["--crowns"], "no crowns to track"),
    ]:
        exit_code, output = run_change(names, *flags)
        assert (exit_code, message in output) == (2, True), output
    assert not (tmp_path / "out").exists()
    assert run_change("first strict", "--mixed-models")[0] == 0
    assert json.loads((tmp_path / "out/change.json").read_text())["settings"]["mixed_models"]


def test_missing_tile_counts_as_unobserved_and_exits_1(landscape, tmp_path, cli):
    scene = write_scene(
        tmp_path / "a_2020.tif", landscape.bands, make_centred_transform(-119, 37.5)
    )
    status = run_dead_trees(scene, tmp_path, "whole")
    treecensus.plan("dead-trees", imagery=scene, store=status.store, name="part", estimate=False)
    names = ("--store", status.store, "--name=whole", "--name=part")
    assert "no results yet" in cli("change", tmp_path / "out", *names)[1]
    for step in ("mosaic", "infer", "postprocess", "summarize"):
        treecensus.step(step, status.store, "part", ["N37W120"])
    exit_code, output = cli("change", tmp_path / "out", *names, "--crowns")
    assert (exit_code, "omits N37W119" in output) == (1, True)
    row = pd.read_csv(tmp_path / "out/changes.csv").iloc[0]
    assert row.not_observed_after_ha == pytest.approx(HALF_AREA_HA, rel=0.01)
    assert row.dead_trees_change == row.gone == 0
    assert row.not_observed == status.totals["dead_trees"] - row.still_standing > 0


def test_three_naip_years_coregister_with_additive_shifts(data_directory, tmp_path):
    years = ["2016", "2018", "2020"]
    for year in years:
        (directory := tmp_path / year).mkdir()
        for first_scene in (data_directory / "naip-urban/2016").glob("*.tif"):
            scene = data_directory / "naip-urban" / year / first_scene.name.replace("2016", year)
            (directory / scene.name).symlink_to(scene)
        store = run_dead_trees(directory, tmp_path, year).store
    changes = measure_change(tmp_path / "out", store, years, crowns=True).changes
    for row in changes:
        assert row["registered_pct"] > 90
        assert 0.2 < row["shift_rms_m"] < 1.5
        assert row["newly_dead"] + row["gone"] < 0.1 * row["compared_ha"]
    measure_change(tmp_path / "direct", store, years[::2], co_register=True)
    for name in ("shift-east-m.tif", "shift-north-m.tif"):
        difference_m = np.abs(
            read_bands(tmp_path / "out" / name)[2] - read_bands(tmp_path / "direct" / name)
        )
        assert np.percentile(difference_m.compressed(), 80) < 0.6


def test_change_does_not_overwrite_unrelated_files(runs, cli, tmp_path):
    (tmp_path / "count.tif").write_bytes(b"mine")
    flags = "--store", runs["first"].store, "--name", "first", "--name", "later"

    exit_code, output = cli("change", tmp_path, *flags)

    assert (exit_code, (tmp_path / "count.tif").read_bytes()) == (2, b"mine")
    assert "count.tif exists" in output

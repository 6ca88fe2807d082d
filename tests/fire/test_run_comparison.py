import shutil

import geopandas
import numpy as np
import pandas as pd
import pystac
import pytest
import rasterio
import shapely
from rio_cogeo import cog_validate

import treecensus
from testkit.imagery import (
    CRS,
    DEFAULT_TRANSFORM,
    make_centred_transform,
    write_layers,
    write_scene,
)
from testkit.results import read_exported_crowns, read_exported_grid
from treecensus import InputError, fire
from treecensus.fire import commands

LEFT, TOP = DEFAULT_TRANSFORM.c, DEFAULT_TRANSFORM.f


@pytest.fixture(scope="module")
def stems(landscape):
    """The landscape's dead trees (large, scorched), plus large living and small dead trees."""
    other_px = np.random.default_rng(0).uniform(2, (638, 478), (3000, 2))
    columns, rows = np.vstack([landscape.dead_px + 0.5, other_px]).T
    kinds = np.repeat([0, 1, 2], [len(landscape.dead_px), 200, 2800])
    return pd.DataFrame(
        {
            "species": "PIPO",
            "x": LEFT + 0.6 * columns,
            "y": TOP - 0.6 * rows,
            "dbh_cm": np.where(kinds == 2, 8, 70),
            "cvs_pct": np.where(kinds == 1, 0, 100),
            "status": np.where(kinds == 1, "live", "dead"),
        }
    )


@pytest.fixture
def run_compare(clean_run, tmp_path):
    shutil.copytree(clean_run.store, store := tmp_path / "store")

    def compare_table(table, **settings):
        table.to_csv(tmp_path / "stems.csv", index=False)
        files = {"trees": tmp_path / "stems.csv", "out": tmp_path / "out", "store": store}
        return commands.compare(name="clean", **files, **{"crs": CRS} | settings)

    return compare_table


def test_plot_counts_match_geopandas(run_compare, clean_run, stems):
    crowns = read_exported_crowns(clean_run)
    split_x = np.sort(crowns.centroid.x)[len(crowns) // 2] + 2
    stems = stems.assign(plot=np.where(stems["x"] < split_x, "west", "east"))
    result = run_compare(stems)
    plots = result.comparison.plots.set_index("plot")
    for name, plot_trees in fire.predict(stems).groupby("plot"):
        points = geopandas.GeoSeries.from_xy(plot_trees["x"], plot_trees["y"], crs=CRS)
        distance_m, is_large = (
            crowns.centroid.distance(points.union_all().convex_hull),
            plot_trees["dbh_cm"] >= 40,
        )
        assert plots["crowns"][name] == (distance_m == 0).sum() > 3
        assert plots["crowns_buffered"][name] == (distance_m <= 6).sum()
        assert plots["expected_deaths"][name] == pytest.approx(
            plot_trees["p_mortality"][is_large].sum()
        )
        is_dead = is_large & (plot_trees["status"] == "dead")
        assert plots["observed_deaths"][name] == is_dead.sum()
        near_count = (points[is_dead].distance(crowns.union_all()) <= 6).sum()
        assert plots["observed_near_crown"][name] == near_count > 0.7 * is_dead.sum()
    assert plots["crowns_buffered"].sum() > plots["crowns"].sum()
    quadrats = result.comparison.quadrats
    assert list(result.comparison.scales["area_ha"]) == [
        0.04,
        0.16,
        0.36,
        0.64,
        1,
        1.44,
        1.96,
        2.56,
    ]
    small_quadrats = quadrats[quadrats["area_ha"] == 0.16]
    assert np.corrcoef(small_quadrats["crowns"], small_quadrats["observed_deaths"])[0, 1] > 0.9


def test_expected_mortality_is_published_as_cog_on_run_grid(
    run_compare, clean_run, stems, tmp_path
):
    run_compare(stems, min_dbh_cm=5)
    run_compare(stems)
    treecensus.step("summarize", tmp_path / "store", "clean")
    shutil.move(tmp_path / "store", tmp_path / "moved")
    catalog = pystac.Catalog.from_file(tmp_path / "moved/catalog.json")
    (item,) = catalog.get_child("clean-fire").get_items(recursive=True)
    assert item.properties["treecensus:parameters"]["min_dbh_cm"] == 40
    source = item.get_single_link("derived_from").resolve_stac_object().target
    assert source.id == clean_run.items["summarize"][0]
    (asset,) = item.assets.values()
    assert cog_validate(asset.get_absolute_href(), quiet=True)[0]
    trees = fire.predict(stems)
    with rasterio.open(asset.get_absolute_href()) as dataset:
        deaths, count, percent, large_deaths = dataset.read(masked=True)
        _, transform, crs = read_exported_grid(clean_run, "count-30m")
        assert (dataset.crs, dataset.res) == (crs, (30, 30))
        assert (
            (dataset.transform.c - transform.c) % 30
            == (dataset.transform.f - transform.f) % 30
            == 0
        )
        points = geopandas.GeoSeries.from_xy(trees["x"], trees["y"], crs=CRS).to_crs(dataset.crs)
        cells = rasterio.transform.rowcol(dataset.transform, points.x, points.y)
    expected = np.zeros(deaths.shape)
    np.add.at(expected, cells, trees["p_mortality"])
    np.testing.assert_allclose(deaths.filled(0), expected, rtol=1e-5)
    np.testing.assert_allclose(percent, 100 * deaths / count, rtol=1e-5)
    assert (deaths.mask == (expected == 0)).all()
    assert large_deaths.sum() == pytest.approx(
        trees.query("dbh_cm >= 40")["p_mortality"].sum(), rel=1e-5
    )


def test_unobserved_plot_has_no_counts(run_compare, stems):
    unobserved_stems = stems.assign(x=stems["x"] + 500, plot="away")
    plots = run_compare(
        pd.concat([stems.assign(plot="here"), unobserved_stems])
    ).comparison.plots.set_index("plot")
    assert plots.loc["away", ["crowns", "expected_deaths"]].isna().all()
    assert plots["trees_unseen"]["away"] == plots["trees"]["here"] == (stems["dbh_cm"] >= 40).sum()
    with pytest.raises(InputError, match="observed none of the trees"):
        run_compare(stems, crs="EPSG:26910")
    with pytest.raises(InputError, match="x and y with their --crs"):
        run_compare(stems, crs=None)
    with pytest.raises(InputError, match="are scattered over"):
        run_compare(pd.concat([stems, stems.assign(x=stems["x"] + 5000)]))


def test_compare_accepts_degrees_feet_and_plot_outlines(run_compare, clean_run, stems, tmp_path):
    circle = shapely.Point(LEFT + 190, TOP - 130).buffer(70)
    plots = write_layers(tmp_path / "plots.gpkg", plots=[circle])
    points, table = (
        geopandas.GeoSeries.from_xy(stems["x"], stems["y"], crs=CRS),
        stems.drop(columns=["x", "y"]),
    )
    degrees, feet = points.to_crs(4326), points.to_crs(2228)
    results = [
        run_compare(table.assign(lon=degrees.x, lat=degrees.y), crs=None, plots=plots),
        run_compare(table.assign(x_ft=feet.x, y_ft=feet.y), crs="EPSG:2228", plots=plots),
        run_compare(table.assign(x=feet.x, y=feet.y), crs="EPSG:2228", plots=plots),
    ]
    for result in results:
        (plot,) = result.comparison.plots.itertuples()
        assert plot.crowns == read_exported_crowns(clean_run).centroid.within(circle).sum()
        assert plot.trees == (points.dwithin(circle, 1) & (stems["dbh_cm"] >= 40)).sum()
        assert len(result.trees) == len(stems)


def test_compare_handles_plot_across_four_tiles_clipped_by_aoi_on_s3(
    cli, bucket, landscape, stems, tmp_path
):
    corner = make_centred_transform(-118, 38)
    imagery = write_scene(tmp_path / "m_corner_20200715.tif", landscape.bands, corner)
    aoi = "-118.1,37.9,-117.999,38.1"
    run = treecensus.run("dead-trees", imagery=imagery, store=bucket, name="corner", aoi=aoi)
    assert len(run.tiles) == 4
    shifted_stems = stems.assign(x=stems["x"] - LEFT + corner.c, y=stems["y"] - TOP + corner.f)
    shifted_stems.to_csv(trees_path := tmp_path / "stems.csv", index=False)
    flags = "--store", bucket, "--name", "corner", "--crs", CRS, "--out", tmp_path / "out"
    exit_code, output = cli("fire", "compare", trees_path, *flags)
    assert (exit_code, "outside the run's observed area" in output) == (0, True)
    # Observation status is per pixel, so test the pixel centres.
    centres = ((shifted_stems[axis] // 0.6 + 0.5) * 0.6 for axis in "xy")
    in_aoi = geopandas.GeoSeries.from_xy(*centres, crs=CRS).to_crs(4326).x < -117.999
    assert list(pd.read_csv(tmp_path / "out/crowns_trees.csv")["seen"]) == list(in_aoi)
    plots = pd.read_csv(tmp_path / "out/crowns_plots.csv")
    assert plots["crowns_buffered"][0] == len(read_exported_crowns(run)) > 5

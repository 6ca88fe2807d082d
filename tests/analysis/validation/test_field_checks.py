import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from rasterio.transform import Affine

import treecensus
from testkit.imagery import CRS, write_scene
from testkit.results import read_exported_grid
from treecensus import InputError
from treecensus.analysis.validation.agreement import compute_count_agreement, flag_detected_trees
from treecensus.api import validation


def test_detection_requires_point_or_half_of_crown_within_buffer():
    crowns = np.array([shapely.box(0, 0, 4, 40), shapely.box(24, 0, 28, 40)])
    trees = [
        shapely.Point(-5.9, 20),
        shapely.Point(-6.1, 20),
        shapely.box(-10.9, 10, -0.9, 20),  # 51 % is within 6 m
        shapely.box(-11.1, 10, -1.1, 20),
        shapely.box(5, 10, 23, 20),  # 28 % is within 6 m of each of two crowns
    ]
    assert flag_detected_trees(np.array(trees), crowns, 6).tolist() == [
        True,
        False,
        True,
        False,
        True,
    ]


def test_count_agreement_matches_cheng_equations():
    metrics = compute_count_agreement(*np.array([[5000.0, 10_000, 20_000], [4, 10, 6], [5, 6, 4]]))
    assert metrics == pytest.approx(
        {
            "plots": 3,
            "area_ha": 3.5,
            "reference": 20,
            "mapped": 15,
            "bias_pct": 25,
            "direction": "too low",
            "mae_per_ha": (2 + 4 + 1) / 3,
            "me_per_ha": 5 / 3.5,
            "rte": 0.25,
            "r2": 20**2 / (26 * 32),  # densities 8, 10, 3 against 10, 6, 2 per ha
        }
    )


@pytest.fixture
def field_trees(dead_run):
    """Random trees with expected results computed independently from the exported crowns."""
    rng = np.random.default_rng(1)
    west, south, east, north = dead_run.observed_area.bounds
    points = shapely.points(rng.uniform((west - 20, south), (east, north), (300, 2)))
    trees = geopandas.GeoDataFrame(geometry=points, crs=CRS)
    trees["seen"] = (
        trees.buffer(6).intersection(dead_run.observed_area).area > 0.99 * trees.buffer(6).area
    )
    trees["found"] = trees.distance(dead_run.prediction.union_all()) <= 6
    return trees.assign(
        Year=np.repeat([2016, 2020], [100, 200]), Dataset=np.repeat(list("abc"), [100, 50, 150])
    )


def test_tree_validation_groups_by_year_dataset_and_fire(
    dead_run, field_trees, save_vector, data_directory
):
    # A real 2017 fire perimeter, translated so that its edge crosses the forest.
    fire = geopandas.read_file(data_directory / "ancillary/calfire/thomas_fire.shp").to_crs(CRS)
    edge = shapely.get_coordinates(fire.geometry)[0]
    fire.geometry = fire.translate(
        *shapely.get_coordinates(dead_run.observed_area.centroid)[0] - edge
    )
    other_fires = [
        fire.assign(year_=year, geometry=[dead_run.observed_area]) for year in ("1990", "2021")
    ]
    fires = pd.concat([fire.astype({"year_": str}), *other_fires]).to_crs(3310)
    fires.to_file(dead_run.store / "fires.gpkg")
    path = save_vector(
        "trees.gpkg",
        field_trees.geometry,
        target_crs=4326,
        Year=field_trees["Year"],
        Dataset=field_trees["Dataset"],
    )

    result = validation.validate(
        "trees", path, fires=dead_run.store / "fires.gpkg", **dead_run.run_kwargs
    )

    table, observed_trees = (
        result.table.set_index(["by", "group"]),
        field_trees[field_trees["seen"]],
    )
    assert result.details["found"].tolist() == (field_trees["seen"] & field_trees["found"]).tolist()
    assert table.loc[("all", "all")].tolist() == pytest.approx(
        [
            len(observed_trees),
            observed_trees["found"].sum(),
            100 - 100 * observed_trees["found"].mean(),
            300 - len(observed_trees),
        ]
    )
    missed_pct = 100 - 100 * observed_trees.groupby("Dataset")["found"].mean()
    assert table.loc["year", "missed_pct"].to_dict() == pytest.approx(
        {"2016": missed_pct["a"], "2020": (missed_pct["b"] + missed_pct["c"]) / 2}
    )
    fire_class = observed_trees.intersects(fire.geometry[0]).map({True: "inside", False: "outside"})
    assert (
        table.loc["fire", "found"].to_dict()
        == observed_trees.groupby(fire_class)["found"].sum().to_dict()
    )
    assert fire_class.nunique() == 2


def test_tree_validation_reads_spreadsheets(dead_run, field_trees, tmp_path):
    field_trees = field_trees[field_trees["seen"]].head(30)
    degrees = field_trees.to_crs(4326).geometry
    lines = [f"{p.y:.8f};{p.x:.8f};15.07.2019;Dead".replace(".", ",", 2) for p in degrees]
    lines += [f"{lines[0][:-4]}alive", ";;;"]
    csv_path = tmp_path / "snags.csv"
    csv_path.write_text("Snag survey\n\nLat;Long;Date;STATUS\n" + "\n".join(lines), "utf-16")
    xlsx_path = tmp_path / "utm.xlsx"
    pd.DataFrame({"Easting": field_trees.geometry.x, "Northing": field_trees.geometry.y}).to_excel(
        xlsx_path
    )

    details = validation.validate("trees", csv_path, **dead_run.run_kwargs).details
    assert (details["found"].tolist(), set(details["year"])) == (
        field_trees["found"].tolist(),
        {"2019"},
    )
    details = validation.validate("trees", xlsx_path, crs=CRS, **dead_run.run_kwargs).details
    assert details["found"].tolist() == field_trees["found"].tolist()
    for text, message in {
        "longitude,latitude\n,37": "row 2: the longitude '' is missing",
        "x,y\n1,2": "their --crs",
        "longitude,latitude\n37,-119": "row 2: the latitude '-119' is out of range",
        "longitude,latitude,status\n-119,37,1": "neither dead nor live",
        "longitude,latitude,date\n-119,37,7/15/19": "no four-digit year",
        "longitude,latitude\n119,37": "observed none of the field trees",
    }.items():
        csv_path.write_text(text)
        with pytest.raises(InputError, match=message):
            validation.validate("trees", csv_path, **dead_run.run_kwargs)


def test_plot_validation_counts_centroids_within_buffer(
    dead_run, dead_points, save_vector, tmp_path
):
    squares = [
        dead_run.make_box(260, 20, 360, 70),
        dead_run.make_box(150, 60, 250, 160),
        dead_run.make_box(250, 200, 350, 280),
    ]
    # A circular plot whose edge is 3 m from a crown centroid.
    inner_centroid = dead_run.prediction[
        dead_run.prediction.within(dead_run.observed_area.buffer(-45))
    ].centroid.iloc[0]
    circle = shapely.Point(inner_centroid.x + 21, inner_centroid.y)
    polygons = save_vector(
        "2018.gpkg", squares, target_crs=3310, COUNT=[7, 30, 99], survey_year=[2018] * 3
    )
    centres = save_vector("2016.shp", [circle], area_ha=[0.1], dead_trees=[2], year=[2016])

    result = validation.validate("plots", [polygons, centres], **dead_run.run_kwargs)

    plots, centroids = (
        [*squares[:2], circle.buffer((1000 / np.pi) ** 0.5)],
        dead_run.prediction.centroid,
    )
    mapped_counts = np.array([(centroids.distance(plot) <= 6).sum() for plot in plots])
    row = result.table.iloc[0]
    assert (row["plots"], row["unobserved"], row["reference"]) == (3, 1, 39)
    assert result.details["mapped"].dropna().tolist() == mapped_counts.tolist()
    assert (
        row["mapped_unbuffered"]
        == sum(centroids.within(plot).sum() for plot in plots)
        < mapped_counts.sum()
    )
    assert row["bias_pct"] == pytest.approx(100 * (39 - mapped_counts.sum()) / 39)
    assert row["mae_per_ha"] == pytest.approx(
        np.mean(abs([7, 30, 2] - mapped_counts) / [0.5, 1, 0.1]), 3e-3
    )
    assert (
        result.table.set_index(["by", "group"]).loc[("year", "2016"), "mapped"] == mapped_counts[2]
    )

    uncounted_plots, stems = (
        save_vector("bare.gpkg", squares[:2]),
        save_vector("stems.gpkg", dead_points),
    )
    with pytest.raises(InputError, match="no column `count`"):
        validation.validate("plots", uncounted_plots, **dead_run.run_kwargs)
    details = validation.validate(
        "plots", uncounted_plots, trees=stems, **dead_run.run_kwargs
    ).details
    assert details["reference"].tolist() == [
        shapely.within(dead_points, s).sum() for s in squares[:2]
    ]


def test_stage_validation_counts_brown_crowns_in_survey_polygons(dead_run, save_vector):
    crowns = dead_run.prediction[
        dead_run.prediction.centroid.within(dead_run.observed_area.buffer(-5))
    ]
    brown_areas, grey_areas = (
        crowns[crowns["stage"] == stage].centroid.buffer(0.5) for stage in ("brown", "grey")
    )
    empty_point = (
        dead_run.observed_area.buffer(-20) - dead_run.prediction.buffer(3).union_all()
    ).representative_point()
    rows = [
        (brown_areas.iloc[0], 2020, 2),
        (brown_areas.iloc[0], 2020, 2),  # the same polygon, for a second agent
        (brown_areas.iloc[1], 2020, 11),
        (grey_areas.iloc[0], 2020, 2),
        (empty_point.buffer(1), 2020, 2),
        (grey_areas.iloc[1], 2019, 2),
        (grey_areas.iloc[2], 2020, 1),  # defoliation
        (dead_run.make_box(300, 240, 380, 280), 2020, 2),
        (empty_point.buffer(0.1), 2020, 2),
    ]
    shapes, years, codes = zip(*rows, strict=True)
    agents = [11002] + [11050] * 8
    survey = save_vector(
        "ids.gpkg",
        shapes,
        target_crs=5070,
        SURVEY_YEAR=years,
        DAMAGE_TYPE_CODE=codes,
        DCA_CODE=agents,
    )

    table = validation.validate("stage", survey, min_area_ha=5e-5, **dead_run.run_kwargs).table

    assert table.iloc[0].to_dict() == {
        "year": 2020,
        "polygons": 4,
        "with_brown": 2,
        "without_brown_pct": 50,
        "only_grey": 1,
        "without_crowns": 1,
        "too_small": 1,
        "unobserved": 1,
    }
    with pytest.raises(InputError, match="no mortality polygon of at least 1 ha for 2020"):
        validation.validate("stage", survey, **dead_run.run_kwargs)


def test_snag_validation_uses_only_jointly_observed_land(dead_run, save_vector, tmp_path):
    snag_transform = Affine(30, 0, dead_run.transform.c - 300, 0, -30, dead_run.transform.f + 300)
    snags = write_scene(tmp_path / "snags.tif", np.full((1, 40, 40), 4, np.float32), snag_transform)
    fires = save_vector(
        "fires.shp",
        [dead_run.make_box(-99, -99, 200, 400), dead_run.observed_area],
        YEAR_=[2021, 2020],
    )

    full_result = validation.validate(
        "snags", snags, unit="per-acre", **dead_run.run_kwargs
    ).table.iloc[0]
    unburned_result = validation.validate(
        "snags", snags, unit="per-ha", fires=fires, survey_year=2021, **dead_run.run_kwargs
    ).table.iloc[0]

    assert full_result["mapped"] == len(dead_run.prediction)
    assert full_result["reference"] == pytest.approx(
        4 * 2.47105 * dead_run.observed_area.area / 1e4, rel=3e-3
    )
    counts, transform, crs = read_exported_grid(
        treecensus.status(**dead_run.run_kwargs), "count-30m"
    )
    centres = geopandas.points_from_xy(
        *rasterio.transform.xy(transform, *np.nonzero(~counts.mask)), crs=crs
    )
    assert (
        unburned_result["mapped"]
        == counts.compressed()[centres.to_crs(CRS).x > dead_run.transform.c + 200].sum()
    )
    assert unburned_result["reference"] == pytest.approx(4 * unburned_result["area_ha"])
    assert unburned_result["area_ha"] == pytest.approx((184 * 288 - 90 * 60) / 1e4, rel=0.05)
    with pytest.raises(InputError, match="`unit` is required"):
        validation.validate("snags", snags, **dead_run.run_kwargs)


def test_validate_help_lists_kinds_of_each_product(cli):
    exit_code, output = cli("validate", "--help")
    assert (exit_code, "dead-trees:" in output, "tree-cover:" in output) == (0, True, True)
    assert "detection." in output

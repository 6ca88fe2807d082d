"""End-to-end tests of sampling and estimation."""

import geopandas
import numpy as np
import pandas as pd
import pyogrio
import pytest
import s3fs
import shapely
from scipy import stats

import treecensus
from testkit.cover import make_farmland
from testkit.imagery import CRS
from treecensus import InputError
from treecensus.analysis.validation import sampling_frame
from treecensus.api import validation


def read_sample_layers(path):
    return [geopandas.read_file(path, layer=name) for name in ("points", "plots")]


def find_pixel_indices(cover_run, points):
    return (cover_run.transform.f - points.geometry.y).astype(int), (
        points.geometry.x - cover_run.transform.c
    ).astype(int)


def label_sample(points, plots, true_crowns):
    """Label `points` and `plots` in place from `true_crowns`."""
    points["label"] = np.where(points.intersects(shapely.union_all(true_crowns)), "yes", "no")
    plots["count"] = [
        shapely.intersects(plot, shapely.centroid(true_crowns)).sum() for plot in plots.geometry
    ]


def save_layers(path, **layers):
    for name, layer in layers.items():
        layer.to_file(path, layer=name)
    return path


def get_zone_estimates(result, zone="all"):
    return result.table[result.table["zone"] == zone].set_index("quantity")


def test_sample_is_blind_reproducible_and_on_observed_land(sampled_run, tmp_path, monkeypatch, cli):
    dead_run, points, plots = sampled_run
    assert (len(points), len(plots)) == (80, 40)
    assert list(points) == ["id", "label", "note", "longitude", "latitude", "geometry"]
    assert points.within(dead_run.observed_area.buffer(0.01)).all()
    assert plots.within(dead_run.observed_area.buffer(0.01)).all()
    assert plots.area.sum() == pytest.approx(plots.union_all().area)
    (design,) = validation.findings(**dead_run.run_kwargs)
    units, strata = design.details, design.table.groupby("units")
    is_mapped = units.query("units == 'points'")["stratum"] == "mapped"
    assert points.intersects(dead_run.prediction.union_all()).tolist() == is_mapped.tolist()
    assert strata["size"].sum()["points"] == pytest.approx(dead_run.observed_area.area, rel=3e-3)
    assert strata["mapped_count"].sum()["plots"] == len(dead_run.prediction)
    assert strata["mapped_m2"].sum().tolist() == pytest.approx([dead_run.prediction.area.sum()] * 2)

    options = "--points", 80, "--plots", 40, "--plot-m", 30, *dead_run.flags
    assert cli("sample", tmp_path / "same.gpkg", *options)[0] == 0
    assert read_sample_layers(tmp_path / "same.gpkg")[0].equals(points)
    assert cli("sample", tmp_path / "same.gpkg", *options, "--seed", 1)[0] == 0
    assert not read_sample_layers(tmp_path / "same.gpkg")[0].equals(points)

    monkeypatch.setattr(sampling_frame, "_WINDOW_CELLS", 4)
    small_window_sample = validation.sample(
        tmp_path / "cut.gpkg", points=80, plots=40, plot_m=30, **dead_run.run_kwargs
    )
    pd.testing.assert_frame_equal(small_window_sample.table, design.table)
    counts = [
        dead_run.prediction.centroid.within(plot).sum()
        for plot in read_sample_layers(tmp_path / "cut.gpkg")[1].geometry
    ]
    assert counts == small_window_sample.details.query("units == 'plots'")["mapped_count"].tolist()


def test_points_are_uniform_within_stratum(cover_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling_frame, "_WINDOW_CELLS", 8)
    result = validation.sample(tmp_path / "s.gpkg", points=600, plots=0, **cover_run.run_kwargs)
    rows, columns = find_pixel_indices(cover_run, geopandas.read_file(tmp_path / "s.gpkg"))
    is_mapped = result.details["stratum"] == "mapped"
    assert cover_run.prediction[rows, columns].tolist() == is_mapped.tolist()
    for indices, axis in ((columns, 0), (rows, 1)):
        cdf = (cover_run.prediction == 1).sum(axis).cumsum() / (cover_run.prediction == 1).sum()
        assert stats.kstest(cdf[indices[is_mapped]], "uniform").pvalue > 0.01


def test_labelling_every_plot_gives_exact_zone_counts(dead_run, dead_points, save_vector, tmp_path):
    zones = save_vector("zones.gpkg", [dead_run.make_box(-99, -99, 200, 400)], name=["=West"])
    validation.sample(path := tmp_path / "s.gpkg", points=10, zones=zones, **dead_run.run_kwargs)
    points, plots = read_sample_layers(path)
    true_crowns = shapely.buffer(
        dead_points[shapely.within(dead_points, dead_run.observed_area)], 2
    )
    label_sample(points, plots, true_crowns)
    crowns = geopandas.GeoDataFrame(geometry=true_crowns, crs=CRS)
    save_layers(path, plots=plots, crowns=crowns)

    result = validation.estimate(path, zones=zones, **dead_run.run_kwargs)

    totals = get_zone_estimates(result)
    assert totals.loc["count", ["mapped", "estimate", "low", "high"]].tolist() == pytest.approx(
        [len(dead_run.prediction), *[len(true_crowns)] * 3]
    )
    assert totals.loc["crown_area_ha", "estimate"] == pytest.approx(
        crowns.area.sum() / 1e4, rel=3e-3
    )
    zone_counts = result.table.query("quantity == 'count'").set_index("zone")["estimate"]
    assert zone_counts["=West"] + zone_counts["outside zones"] == pytest.approx(zone_counts["all"])
    west_plots = plots[
        validation.findings(**dead_run.run_kwargs)[0]
        .details.query("units == 'plots'")["zone"]
        .to_numpy()
        == "=West"
    ]
    assert zone_counts["=West"] == pytest.approx(west_plots["count"].sum())
    assert west_plots.centroid.x.max() < dead_run.transform.c + 200 + 50

    save_layers(path, crowns=crowns.head(3))
    assert (
        "crown_area_ha"
        not in get_zone_estimates(validation.estimate(path, **dead_run.run_kwargs)).index
    )
    with pytest.raises(InputError, match="stratified by different zones"):
        validation.estimate(
            path, zones=save_vector("other.gpkg", [dead_run.observed_area]), **dead_run.run_kwargs
        )


def test_cover_estimate_matches_olofsson_and_supports_post_hoc_zones(
    cover_run, save_vector, tmp_path
):
    sample = validation.sample(path := tmp_path / "s.gpkg", points=300, **cover_run.run_kwargs)
    points, _ = read_sample_layers(path)
    is_tree = make_farmland().tree_mask[find_pixel_indices(cover_run, points)]
    save_layers(path, points=points.assign(label=np.where(is_tree, "Tree", "no tree")))
    zones = save_vector(
        "z.gpkg",
        [cover_run.make_box(-99, -99, 240, 500), cover_run.make_box(240, -99, 600, 500)],
        name=["a", "b"],
    )

    result = validation.estimate(path, zones=zones, **cover_run.run_kwargs)

    sizes = sample.table.query("units == 'points'").set_index("stratum")["size"] / 1e4
    by_stratum = pd.Series(is_tree).groupby(sample.details["stratum"])
    p, n = by_stratum.mean(), by_stratum.size()
    area = get_zone_estimates(result).loc["area_ha"]
    assert area["mapped"] == pytest.approx((cover_run.prediction == 1).sum() / 1e4, rel=3e-3)
    assert area["estimate"] == pytest.approx((sizes * p).sum())
    assert area["standard_error"] == pytest.approx((sizes**2 * p * (1 - p) / (n - 1)).sum() ** 0.5)
    assert (
        area["low"]
        < make_farmland().tree_mask[cover_run.prediction != 255].sum() / 1e4
        < area["high"]
    )
    assert get_zone_estimates(result).loc["users_accuracy", "estimate"] == pytest.approx(
        p["mapped"]
    )
    zone_sum = (
        get_zone_estimates(result, "a").loc["area_ha"]
        + get_zone_estimates(result, "b").loc["area_ha"]
    )
    for column in ("mapped", "estimate", "labelled"):
        assert zone_sum[column] == pytest.approx(area[column])
    small_zone = save_vector("small.gpkg", [cover_run.make_box(0, 0, 60, 60)], name=["c"])
    assert (
        get_zone_estimates(
            validation.estimate(path, zones=small_zone, **cover_run.run_kwargs), "c"
        )["low"]
        .isna()
        .all()
    )


def test_estimate_is_independent_of_label_file_format(sampled_run, dead_points, tmp_path):
    dead_run, points, plots = sampled_run
    label_sample(points, plots, shapely.buffer(dead_points, 3))
    points, plots = points.head(60), plots.head(30)
    expected = validation.estimate(
        save_layers(tmp_path / "a.gpkg", points=points, plots=plots), **dead_run.run_kwargs
    ).table
    assert set(expected["labelled"]) == {60, 30}
    assert expected["estimate"].notna().all()
    blank_points = sampled_run[1].tail(20).assign(label=["unsure", "?", " ", None] * 5)

    words = points["label"].map({"yes": " Dead ", "no": "N"})
    edited_points = pd.concat([points.assign(label=words), blank_points, points.head(2)]).sample(
        frac=1, random_state=0
    )
    path = save_layers(
        tmp_path / "gis.gpkg",
        mine=edited_points.rename(columns=str.upper).set_geometry("GEOMETRY").to_crs(4326),
        plots=plots,
    )
    pyogrio.write_dataframe(
        pd.DataFrame({"id": [1], "styleName": ["a"]}), path, layer="layer_styles"
    )
    points.assign(label=points["label"] == "yes").to_file(tmp_path / "points.shp")
    plots.astype({"count": float}).drop(columns="geometry").to_excel(tmp_path / "plots.xlsx")
    table = pd.concat([points.assign(label=1.0 * (points["label"] == "yes")), plots])[
        ["note", "id", "label", "count"]
    ]
    text = table.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    (tmp_path / "both.csv").write_text(f"Sample of 2020;;;\n\n{text};;;\n", "utf-8-sig")

    for names in (["gis.gpkg"], ["points.shp", "plots.xlsx"], ["both.csv"]):
        result = validation.estimate([tmp_path / name for name in names], **dead_run.run_kwargs)
        pd.testing.assert_frame_equal(result.table, expected)


def test_estimate_rejects_invalid_labels(sampled_run, tmp_path, cli):
    dead_run, points, plots = sampled_run
    point_id, plot_id = points["id"][0], plots["id"][0]
    positives_only = points.assign(
        label=np.where(points.intersects(dead_run.prediction.union_all()), "yes", "")
    )
    for text, message in {
        points.to_csv(): "No sample unit is labelled",
        positives_only.to_csv(): "A blank means unlabelled",
        f"id,label\n{point_id},maybe so": "expected yes or no (or `unsure`), got 'maybe so'",
        f"id,label\n{point_id},tree": "expected yes or no (or `unsure`), got 'tree'",
        f"id,label\n{point_id},2": "expected yes or no",
        f"id,count\n{plot_id},-1": "expected a whole number",
        f"id,count\n{plot_id},2.5": "expected a whole number",
        f"id,label\n{point_id},yes\n{point_id},no": "has conflicting labels: 0 and 1",
        f"id,label\n{point_id},yes\n17,no": "'17', which is not a valid sample unit id",
        f"id,label\n{point_id}9,yes": "The sample has no",
        "id,label\n00000000-point0001,yes": "was not drawn from the run",
        "id,label\n1,yes": "the ids that `sample` wrote",
        f"id,verdict\n{point_id},yes": "no column `label` or `count`",
    }.items():
        (csv_path := tmp_path / "labels.csv").write_text(text)
        exit_code, output = cli("estimate", csv_path, *dead_run.flags)
        assert (exit_code, message in output) == (2, True), output
    exit_code, output = cli("estimate", csv_path, "--out", csv_path, *dead_run.flags)
    assert (exit_code, "is an input" in output, csv_path.read_text()) == (2, True, text)

    points.head(3).assign(label="no").to_csv(csv_path)
    exit_code, output = cli(
        "estimate", csv_path, "--out", output_path := tmp_path / "out.parquet", *dead_run.flags
    )
    assert (exit_code, points["id"][3] in output) == (0, True)
    assert pd.read_parquet(output_path)["estimate"].isna().all()


def test_samples_can_be_combined_but_are_tied_to_map_version(sampled_run, dead_points, tmp_path):
    dead_run, *first_layers = sampled_run
    validation.sample(
        tmp_path / "b.gpkg", points=40, plots=40, plot_m=30, seed=1, **dead_run.run_kwargs
    )
    files = []
    for name, (points, plots) in {
        "a": first_layers,
        "b": read_sample_layers(tmp_path / "b.gpkg"),
    }.items():
        label_sample(points, plots, shapely.buffer(dead_points, 3))
        files.append(save_layers(tmp_path / f"{name}.gpkg", points=points, plots=plots))
    combined_result = validation.estimate(files, **dead_run.run_kwargs)
    distinct_count = pd.concat([first_layers[1], plots]).to_wkb()["geometry"].nunique()
    assert get_zone_estimates(combined_result).loc[["area_ha", "count"], "labelled"].tolist() == [
        120,
        distinct_count,
    ]
    assert distinct_count < 80
    validation.sample(
        same_seed_path := tmp_path / "c.gpkg", points=9, plots=0, **dead_run.run_kwargs
    )
    with pytest.raises(InputError, match="have duplicate points"):
        validation.estimate([*files, same_seed_path], **dead_run.run_kwargs)

    treecensus.run("dead-trees", imagery=dead_run.imagery, min_area_m2=15, **dead_run.run_kwargs)
    with pytest.raises(InputError, match="has changed since the sample was drawn"):
        validation.estimate(files, **dead_run.run_kwargs)
    earlier_result = validation.estimate(files, earlier_map=True, **dead_run.run_kwargs)
    pd.testing.assert_frame_equal(earlier_result.table, combined_result.table)
    assert validation.findings(**dead_run.run_kwargs) == []


def test_sample_size_follows_target_precision(cover_run, tmp_path):
    def get_sample_size(precision_pct):
        path = tmp_path / f"{precision_pct}.gpkg"
        return len(
            validation.sample(
                path, precision_pct=precision_pct, plots=0, **cover_run.run_kwargs
            ).details
        )

    assert get_sample_size(100) == 100 < get_sample_size(12) < 400
    with pytest.raises(InputError, match="the limit is 100,000"):
        get_sample_size(0.1)


def test_sample_and_estimate_work_on_s3(dead_run, dead_points, bucket, tmp_path):
    s3fs.S3FileSystem().put(f"{dead_run.store}/", f"{bucket}/store", recursive=True)
    run_kwargs = {"store": f"{bucket}/store", "name": "run"}
    validation.sample(f"{bucket}/s.gpkg", points=8, **run_kwargs)
    s3fs.S3FileSystem().get(f"{bucket}/s.gpkg", str(path := tmp_path / "s.gpkg"))
    points, plots = read_sample_layers(path)
    label_sample(points, plots, dead_run.prediction.geometry.to_numpy())
    s3fs.S3FileSystem().put(str(save_layers(path, points=points, plots=plots)), f"{bucket}/l.gpkg")

    result = get_zone_estimates(validation.estimate(f"{bucket}/l.gpkg", **run_kwargs))

    assert result.loc["count", "estimate"] == len(dead_run.prediction)
    assert result.loc["overall_accuracy", "estimate"] == 1

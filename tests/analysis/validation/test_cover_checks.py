import numpy as np
import pandas as pd
import pystac
import pytest
import rasterio
import shapely
from rasterio.transform import Affine
from scipy import stats

import treecensus
from testkit.imagery import write_scene
from testkit.results import snapshot_mtimes
from treecensus.api import validation


@pytest.fixture
def heights(cover_run):
    """Canopy heights of 2.5 to 7.5 m from west to east, offset by 2 m, with a nodata hole."""
    height_m = np.roll(cover_run.prediction == 1, 2, axis=1) * np.float32(
        2.5 + np.arange(480) // 80
    )
    height_m[10:30, 10:50] = -9999
    return height_m


def write_heights(path, cover_run, height_m, left=0, **options):
    transform = Affine(1, 0, cover_run.transform.c + left, 0, -1, cover_run.transform.f)
    return write_scene(path, height_m[None], transform, **options)


def test_plot_cover_metrics_match_reiner_equations(cover_run, heights, save_vector, tmp_path, cli):
    corners = [(left, top) for top in (0, 120, 240) for left in (0, 120, 240, 360)]
    plots = save_vector(
        "plots.gpkg",
        [cover_run.make_box(x, y, x + 120, y + 120) for x, y in corners],
        target_crs=4326,
    )
    write_heights(tmp_path / "chm/west.tif", cover_run, heights[:, :200])
    write_heights(tmp_path / "chm/east.tif", cover_run, heights[:, 200:], 200)
    output_path = tmp_path / "table.csv"

    exit_code, output = cli(
        "validate",
        "heights",
        tmp_path / "chm",
        "--plots",
        plots,
        "--out",
        output_path,
        *cover_run.flags,
    )

    table = pd.read_csv(output_path).set_index("height_m")
    assert (exit_code, list(table.index), "too high" in output) == (0, [3, 4, 5, 6, 7], True)
    is_valid = (cover_run.prediction != 255) & (heights >= 0)
    slices = [np.s_[y : y + 120, x : x + 120] for x, y in corners]
    area_m2, mapped_m2 = (
        np.array([m[c].sum() for c in slices])
        for m in (is_valid, is_valid & (cover_run.prediction == 1))
    )
    for threshold_m, row in table.iterrows():
        reference_m2 = np.array([(is_valid & (heights >= threshold_m))[c].sum() for c in slices])
        reference_pct, mapped_pct = 100 * reference_m2 / area_m2, 100 * mapped_m2 / area_m2
        expected = {
            "area_ha": (480 * 360 - 90 * 60 - 20 * 40) / 1e4,
            "r2": stats.linregress(reference_pct, mapped_pct).rvalue ** 2,
            "r2_identity": 1 - np.mean((reference_pct - mapped_pct) ** 2) / reference_pct.var(),
            "rmse_points": np.mean((reference_pct - mapped_pct) ** 2) ** 0.5,
            "plot_bias_pct": 100
            * np.mean(1 - mapped_pct[reference_m2 > 0] / reference_pct[reference_m2 > 0]),
            "total_bias_pct": 100 * (1 - mapped_m2.sum() / reference_m2.sum()),
        }
        assert row[list(expected)].to_dict() == pytest.approx(expected)


def test_automatic_plots_cover_entire_survey_area(cover_run, heights, tmp_path):
    chm = write_heights(
        tmp_path / "chm.tif", cover_run, np.where(heights < 0, np.nan, heights * 100)
    )
    with pytest.raises(treecensus.InputError, match="not in metres"):
        validation.validate("heights", chm, **cover_run.run_kwargs)

    result = validation.validate(
        "heights", chm, plot_ha=1, chm_unit="cm", heights_m=[2], **cover_run.run_kwargs
    )

    is_valid = (cover_run.prediction != 255) & (heights >= 0)
    (row,) = result.table.to_dict("records")
    assert row["area_ha"] == pytest.approx(is_valid.sum() / 1e4, rel=5e-3)
    assert row["reference_cover_pct"] == pytest.approx(
        100 * (heights[is_valid] > 0).mean(), rel=5e-3
    )
    assert 17 <= row["plots"] == len(result.details)
    assert result.details["area_ha"].max() <= 1


def test_detection_rates_are_grouped_by_crown_size(cover_run, save_vector):
    rng = np.random.default_rng(0)
    sides = rng.choice([3, 4, 5, 6, 9, 12, 15], 400)
    lefts, tops = rng.integers(0, 460, 400), rng.integers(0, 340, 400)
    squares = list(zip(lefts, tops, lefts + sides, tops + sides, strict=True))
    crowns = save_vector(
        "crowns.shp", [cover_run.make_box(*square) for square in squares], target_crs=5070
    )

    table = validation.validate("detection", crowns, **cover_run.run_kwargs).table.set_index(
        "crown_m2"
    )

    pixels = [cover_run.prediction[top:bottom, left:right] for left, top, right, bottom in squares]
    is_observed, is_detected = (
        np.array([(p == exit_code).any() for p in pixels]) for exit_code in (255, 1)
    )
    is_observed = ~is_observed
    names = [
        "under 10",
        "10 to 20",
        "20 to 30",
        "30 to 50",
        "50 to 100",
        "100 to 200",
        "200 or more",
    ]
    groups = {name: sides == side for name, side in zip(names, np.unique(sides), strict=True)}
    for name, in_class in (groups | {"under 30": sides < 6, "30 or more": sides >= 6}).items():
        counts = table.loc[name, ["crowns", "detected", "unobserved"]].tolist()
        assert counts == [
            (in_class & is_observed).sum(),
            (in_class & is_observed & is_detected).sum(),
            (in_class & ~is_observed).sum(),
        ]
    assert table.loc["all", "detected_pct"] == pytest.approx(100 * is_detected[is_observed].mean())
    assert 0 < is_detected[is_observed].mean() < 1
    assert not is_observed.all()


def test_results_are_tied_to_map_version_and_never_overwritten(cover_run, heights, tmp_path):
    chm = write_heights(tmp_path / "chm.tif", cover_run, heights)
    first = validation.validate("heights", chm, **cover_run.run_kwargs)
    store_snapshot = snapshot_mtimes(cover_run.store)
    assert validation.validate("heights", chm, **cover_run.run_kwargs).id == first.id
    assert snapshot_mtimes(cover_run.store) == store_snapshot
    second = validation.validate("heights", chm, heights_m=[4], **cover_run.run_kwargs)

    catalog = pystac.Catalog.from_file(cover_run.store / "catalog.json")
    items = {item.id: item for item in catalog.get_child("run").get_child("run:survey").get_items()}
    assert items.keys() == {first.id, second.id}
    stored_table = pd.read_parquet(items[first.id].assets["table"].get_absolute_href())
    pd.testing.assert_frame_equal(stored_table, first.table)
    assert str(tmp_path) not in str(items[first.id].properties)
    assert {result.id for result in validation.findings(**cover_run.run_kwargs)} == items.keys()

    treecensus.run(
        "tree-cover", imagery=cover_run.imagery, min_confidence=0.9, **cover_run.run_kwargs
    )
    assert validation.findings(**cover_run.run_kwargs) == []
    assert len(validation.findings(earlier=True, **cover_run.run_kwargs)) == 2


def test_validate_rejects_invalid_arguments(cover_run, heights, save_vector, tmp_path, cli):
    distant_chm = write_heights(tmp_path / "far.tif", cover_run, heights, 300_000)
    gap_crowns = save_vector(
        "gap.gpkg", [shapely.centroid(cover_run.make_box(390, 300, 480, 360)).buffer(3)]
    )
    for arguments, message in {
        ("heights", distant_chm): "has no heights on land",
        ("detection", gap_crowns): "observed none of the crowns",
        ("trees", gap_crowns): "Its validations are heights, detection",
        ("height", distant_chm): "Unknown validation height for",
        ("heights", distant_chm, gap_crowns): "expects one file or directory",
        ("heights", distant_chm, "--buffer-m", 3): "buffer_m",
        ("heights", distant_chm, "--heights-m", "3,-1"): "heights_m",
        ("heights", distant_chm, "--out", "table.tif"): "Use .csv",
    }.items():
        exit_code, output = cli("validate", *arguments, *cover_run.flags)
        assert (exit_code, message in output) == (2, True), output
    assert validation.findings(**cover_run.run_kwargs) == []


def test_reference_cover_matches_neon_lidar(data_directory, tmp_path):
    """The NEON imagery has no near-infrared band, so the green band is substituted."""
    for path in (data_directory / "neon-lidar/images").glob("*.tif"):
        with rasterio.open(path) as image:
            bands = image.read((1, 2, 3, 2))[:, ::10, ::10]
            transform_1m = image.transform * Affine.scale(10)
            write_scene(tmp_path / "images" / path.name, bands, transform_1m, image.crs)
    run_kwargs = {"store": tmp_path / "store", "name": "neon"}
    treecensus.run("tree-cover", imagery=tmp_path / "images", **run_kwargs)

    table = validation.validate("heights", data_directory / "neon-lidar/chm", **run_kwargs).table

    lidar = []
    for path in (data_directory / "neon-lidar/chm").glob("*.tif"):
        with rasterio.open(path) as chm:
            lidar.append(chm.read(1, masked=True).compressed())
    lidar = np.concatenate(lidar)
    assert set(table["plots"]) == {10}
    assert table["area_ha"][0] == pytest.approx(len(lidar) / 1e4, rel=0.06)
    expected = [100 * (lidar >= threshold_m).mean() for threshold_m in range(3, 8)]
    assert table["reference_cover_pct"].tolist() == pytest.approx(expected, abs=0.5)

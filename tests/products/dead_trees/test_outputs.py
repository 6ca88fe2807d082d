import datetime as dt

import numpy as np
import pytest
import shapely

from testkit.imagery import (
    CRS,
    DEFAULT_TRANSFORM,
    shift_transform,
    warp_bands,
    write_layers,
    write_scene,
)
from testkit.results import read_exported_crowns, read_exported_grid, run_dead_trees
from treecensus.errors import InputError

SCENE_POLYGON = shapely.box(
    DEFAULT_TRANSFORM.c, DEFAULT_TRANSFORM.f - 288, DEFAULT_TRANSFORM.c + 384, DEFAULT_TRANSFORM.f
)
WEST_HALF = shapely.box(
    DEFAULT_TRANSFORM.c, DEFAULT_TRANSFORM.f - 288, DEFAULT_TRANSFORM.c + 192, DEFAULT_TRANSFORM.f
)


def test_synthetic_dead_trees_are_detected_with_stage_and_date(clean_run, landscape):
    crowns = read_exported_crowns(clean_run)
    true_points = shapely.points(
        np.array([DEFAULT_TRANSFORM.c, DEFAULT_TRANSFORM.f]) + landscape.dead_px * (0.6, -0.6)
    )
    tree_index, crown_index = crowns.sindex.query(true_points, "intersects")
    assert len(tree_index) > 0.7 * len(true_points)
    assert len(set(crown_index)) > 0.8 * len(crowns)
    assert (
        crowns.stage.to_numpy()[crown_index][landscape.is_brown[tree_index]] == "brown"
    ).mean() > 0.9
    assert (
        crowns.stage.to_numpy()[crown_index][~landscape.is_brown[tree_index]] == "grey"
    ).mean() > 0.5
    assert set(crowns.geom_type) == {"Polygon"}
    assert crowns.is_valid.all()
    assert crowns.area_m2.to_numpy() == pytest.approx(crowns.area.to_numpy(), rel=1e-3)
    assert crowns.eccentricity.between(0, 1).all()
    assert crowns.confidence.between(0.5, 1).all()
    assert set(crowns.image_date) == {dt.date(2020, 7, 15)}
    assert crowns.centroid.to_crs(4326).x.to_numpy() == pytest.approx(
        crowns.longitude.to_numpy(), abs=1e-6
    )


def test_grids_count_crowns_by_centroid(clean_run):
    counts, transform, crs = read_exported_grid(clean_run, "count-100m")
    centroids = read_exported_crowns(clean_run).centroid.to_crs(crs)
    expected = np.zeros(counts.shape)
    np.add.at(
        expected,
        (
            ((transform.f - centroids.y) // 100).astype(int),
            ((centroids.x - transform.c) // 100).astype(int),
        ),
        1,
    )
    assert (counts.filled(0) == expected).all()
    assert (counts.mask == read_exported_grid(clean_run, "observed-area-100m")[0].mask).all()
    assert counts.mask.any()  # the rotated corners are nodata, not zero
    assert clean_run.totals["observed_ha"] == pytest.approx(SCENE_POLYGON.area / 1e4, rel=1e-3)
    assert read_exported_grid(clean_run, "dead-canopy-area-100m")[0].sum() == pytest.approx(
        clean_run.totals["dead_canopy_ha"] * 1e4, abs=1
    )


@pytest.mark.parametrize(
    ("forest_code", "crop_code", "crs"), [(10, 40, "EPSG:4326"), (42, 82, "EPSG:5070")]
)
def test_land_cover_mask_keeps_whole_crowns_in_forest(
    clean_run, landscape, tmp_path, forest_code, crop_code, crs
):
    classes = np.full((1, 1200, 1400), crop_code, np.uint8)
    classes[..., : 320 + 400] = forest_code
    values, transform = warp_bands(
        classes, shift_transform(DEFAULT_TRANSFORM, -400, -400), CRS, crs
    )
    values = np.where(values > (forest_code + crop_code) / 2, crop_code, forest_code).astype(
        np.uint8
    )
    landcover = write_scene(tmp_path / "cover.tif", values, transform, crs)
    status = run_dead_trees(
        write_scene(tmp_path / "a.tif", landscape.bands), tmp_path, landcover=landcover
    )
    crowns, all_crowns = (
        read_exported_crowns(status).set_index("id"),
        read_exported_crowns(clean_run).set_index("id"),
    )
    assert set(all_crowns.index[all_crowns.centroid.x < DEFAULT_TRANSFORM.c + 187]) <= set(
        crowns.index
    )
    assert crowns.centroid.x.max() < DEFAULT_TRANSFORM.c + 197
    assert crowns.area_m2.equals(all_crowns.area_m2[crowns.index])
    assert status.totals["observed_ha"] == pytest.approx(WEST_HALF.area / 1e4, rel=0.03)
    assert len(status.items["ancillary"]) == 1


def test_masked_area_is_not_read(landscape, tmp_path):
    imagery = write_scene(tmp_path / "a.tif", landscape.bands, tiled=True)
    lake = write_scene(
        tmp_path / "cover.tif",
        np.full((1, 900, 900), 80, np.uint8),
        shift_transform(DEFAULT_TRANSFORM, -100, -100),
    )
    status = run_dead_trees(imagery, tmp_path, landcover=lake, copy_imagery=True)
    assert (status.state, status.totals["observed_ha"], status.totals["dead_trees_per_ha"]) == (
        "complete",
        0,
        None,
    )
    assert {path.name.partition("-")[0] for path in (tmp_path / "store").rglob("*.tif")} == {"land"}
    assert read_exported_crowns(status).empty


def test_unknown_legend_is_rejected_without_landcover_keep(clean_run, landscape, tmp_path):
    imagery = write_scene(tmp_path / "a.tif", landscape.bands)
    landcover = write_scene(
        tmp_path / "cover.tif",
        np.full((1, 900, 900), 111, np.uint8),
        shift_transform(DEFAULT_TRANSFORM, -100, -100),
    )
    with pytest.raises(InputError, match="neither WorldCover nor NLCD"):
        run_dead_trees(imagery, tmp_path, landcover=landcover)
    assert (
        run_dead_trees(imagery, tmp_path, landcover=landcover, landcover_keep=[111]).totals
        == clean_run.totals
    )


def test_labels_add_corrected_counts_and_keep_raw_counts(clean_run, landscape, tmp_path):
    crowns = read_exported_crowns(clean_run)
    missed_crowns = [
        shapely.Point(DEFAULT_TRANSFORM.c + 20 + 15 * step, DEFAULT_TRANSFORM.f - 20).buffer(2)
        for step in range(6)
    ]
    outside_crown = shapely.Point(DEFAULT_TRANSFORM.c - 50, DEFAULT_TRANSFORM.f - 50).buffer(2)
    # The labelled area extends beyond the imagery; that part must be ignored.
    area = WEST_HALF | shapely.box(
        DEFAULT_TRANSFORM.c - 200,
        DEFAULT_TRANSFORM.f - 288,
        DEFAULT_TRANSFORM.c,
        DEFAULT_TRANSFORM.f,
    )
    labels = write_layers(
        tmp_path / "labels.gpkg",
        trees=[*crowns.geometry, *missed_crowns, outside_crown],
        areas=[area],
    )
    status = run_dead_trees(
        write_scene(tmp_path / "a.tif", landscape.bands), tmp_path, labels=labels
    )
    assert "dead_trees_corrected" not in clean_run.totals
    assert status.totals["dead_trees"] == len(crowns)
    assert status.totals["mean_error_per_ha"] == pytest.approx(6 / (WEST_HALF.area / 1e4), abs=1e-3)
    assert status.totals["dead_trees_corrected"] == len(crowns) + 12
    for size in (30, 100, 240):
        assert read_exported_grid(status, f"count-corrected-{size}m")[0].sum() == pytest.approx(
            len(crowns) + 12, abs=0.01
        )


def test_changed_labels_update_correction(landscape, tmp_path):
    imagery = write_scene(tmp_path / "a.tif", landscape.bands)
    for count in (3, 5):
        trees = [SCENE_POLYGON.centroid.buffer(1 + step) for step in range(count)]
        labels = write_layers(tmp_path / "labels.gpkg", trees=trees, areas=[SCENE_POLYGON])
        assert (
            run_dead_trees(imagery, tmp_path, labels=labels).totals["dead_trees_corrected"] == count
        )

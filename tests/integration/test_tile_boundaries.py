"""Results are independent of window, worker, file, tile and UTM zone boundaries."""

import numpy as np
import pytest
import shapely

from testkit.imagery import (
    CRS,
    make_centred_transform,
    shift_transform,
    warp_bands,
    write_split_scene,
)
from testkit.results import read_exported_grid


@pytest.mark.parametrize("flags", [("--window-px", 96, "--threads", 5), ("--window-px", 67)])
def test_result_is_independent_of_window_size(harness, flags):
    """The image size is not a multiple of either window size."""
    harness.run_and_export(harness.write_scene(), *flags).assert_same(harness.baseline)


@pytest.mark.parametrize("copy_imagery", [False, True])
def test_result_is_independent_of_file_boundaries(harness, copy_imagery):
    directory = write_split_scene(
        harness.directory / "in", harness.bands, harness.transform, CRS, [37, 101], [93]
    )
    (config := harness.directory / "run.yaml").write_text(f"copy_imagery: {copy_imagery}")
    result = harness.run_and_export(directory, "--config", config)
    result.assert_same(harness.baseline)
    if harness.is_dead_trees:
        assert sorted(result.shapes.id) == sorted(harness.baseline.shapes.id)
        assert result.status.totals == harness.baseline.status.totals


@pytest.mark.parametrize(
    ("longitude", "latitude", "crs", "tiles"),
    [
        (-119, 37, CRS, ["N36W120", "N36W119", "N37W120", "N37W119"]),
        (-120, 38, "EPSG:26910", ["N37W121", "N37W120", "N38W121", "N38W120"]),
    ],
)
def test_result_is_independent_of_tile_and_utm_zone_boundaries(
    harness, longitude, latitude, crs, tiles
):
    transform = harness.make_transform(longitude, latitude, crs)
    result = harness.run_and_export(
        write_split_scene(harness.directory / "in", harness.bands, transform, crs, [70], [])
    )
    assert list(result.status.tiles) == tiles
    harness.translate_to_default(result, transform).assert_same(harness.baseline)
    for size in (30, 100):
        observed_m2 = read_exported_grid(result.status, f"observed-area-{size}m")[0].sum()
        assert observed_m2 == pytest.approx(result.observed_ha * 1e4, rel=1e-5)
    if harness.is_dead_trees:
        crowns = result.shapes
        assert (crowns.tile.nunique(), crowns.id.nunique()) == (4, len(crowns))
        for name in ("dead_trees", "brown_stage"):
            assert result.status.totals[name] == harness.baseline.status.totals[name]
        for size in (30, 100, 240):
            assert read_exported_grid(result.status, f"count-{size}m")[0].sum() == len(crowns)


def test_border_crowns_are_counted_once_with_per_zone_files(dead_trees):
    """As in real NAIP; a row of trees lies on the border, where the files' pixels differ."""
    bands, west_crs = dead_trees.bands.copy(), "EPSG:26910"
    transform = make_centred_transform(-120, 37.5, west_crs)
    baseline_crowns = dead_trees.baseline.shapes
    largest = baseline_crowns.geometry[baseline_crowns.area_m2.idxmax()].centroid
    column, row = map(round, ~dead_trees.transform @ (largest.x, largest.y))
    padded = np.pad(bands, ((0, 0), (14, 14), (14, 14)), "reflect")
    tree = padded[:, row : row + 28, column : column + 28]
    for row in range(40, 440, 40):
        column = round(320 + (row - 240) * 0.0319)  # grid convergence is 1.83°
        bands[:, row - 14 : row + 14, column - 14 : column + 14] = tree
    single_file_crowns = dead_trees.run_and_export(
        dead_trees.write_scene("whole.tif", bands, transform, west_crs)
    ).shapes

    east = warp_bands(bands[:, :, 160:], shift_transform(transform, 160, 0), west_crs, CRS, 0.6)
    dead_trees.write_scene("two/east.tif", *east)
    result = dead_trees.run_and_export(
        dead_trees.write_scene("two/west.tif", bands[:, :, :480], transform, west_crs).parent
    )
    crowns, grid_count = result.shapes, read_exported_grid(result.status, "count-30m")[0].sum()
    assert crowns.crs == "EPSG:5070"
    border_crowns = single_file_crowns[(single_file_crowns.longitude + 120).abs() < 2e-5].to_crs(
        crowns.crs
    )
    assert len(border_crowns) >= 8
    assert [crowns.contains(tree).sum() for tree in border_crowns.centroid] == [1] * len(
        border_crowns
    )
    assert shapely.union_all(crowns.geometry).area == pytest.approx(crowns.area.sum(), rel=2e-3)
    assert result.status.totals["dead_trees"] == len(crowns) == grid_count


def test_tree_cover_with_per_zone_files_matches_single_file(tree_cover):
    transform = tree_cover.make_transform(-120, 37.5, "EPSG:26910")
    expected = tree_cover.run_and_export(
        tree_cover.write_scene("whole.tif", transform=transform, crs="EPSG:26910")
    )
    east = warp_bands(
        tree_cover.bands[:, :, 40:], shift_transform(transform, 40, 0), "EPSG:26910", CRS, 3
    )
    tree_cover.write_scene("two/east.tif", *east)
    west = tree_cover.write_scene(
        "two/west.tif", tree_cover.bands[:, :, :120], transform, "EPSG:26910"
    )
    tree_cover.run_and_export(west.parent).assert_similar(expected)


def test_adjacent_aois_partition_crowns_without_splitting(dead_trees):
    imagery = dead_trees.write_scene()
    west, east = (
        dead_trees.run_and_export(imagery, "--aoi", f"{w},37,{w + 0.5},38") for w in (-119, -118.5)
    )
    results = (west, east, dead_trees.baseline)
    areas_by_id = [dict(zip(m.shapes.id, m.shapes.area_m2, strict=True)) for m in results]
    assert min(map(len, areas_by_id)) > 0
    assert len(areas_by_id[0]) + len(areas_by_id[1]) == len(areas_by_id[2])
    assert areas_by_id[0] | areas_by_id[1] == areas_by_id[2]
    assert west.observed_ha + east.observed_ha == pytest.approx(
        dead_trees.baseline.observed_ha, abs=2e-4
    )


def test_overlapping_files_match_single_file(harness):
    bands, overlap_px = np.tile(harness.bands, 2), round(400 / harness.pixel_m)
    start = (bands.shape[2] - overlap_px) // 2
    directory = write_split_scene(
        harness.directory / "two", bands, harness.transform, CRS, [start], [], overlap_px
    )
    harness.run_and_export(directory).assert_same(
        harness.run_and_export(harness.write_scene(bands=bands))
    )


def test_image_smaller_than_stride_is_fully_observed(harness):
    result = harness.run_and_export(harness.write_scene(bands=harness.bands[:, :7, :50]))
    assert result.observed_ha == pytest.approx(7 * 50 * harness.pixel_m**2 / 1e4, rel=2e-3)

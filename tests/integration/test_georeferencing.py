"""Other CRSs and pixel sizes are resampled, and areas remain in true square metres."""

import numpy as np
import pytest
import rasterio
import rasterio.warp
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from testkit.imagery import CRS, shift_transform, warp_bands, write_scene
from testkit.mapping import set_pixel_size

LOCAL_MERCATOR = "+proj=tmerc +lat_0=37 +lon_0=-118 +k=1 +ellps=GRS80 +units=m +no_defs"


def write_warped_scene(harness, crs, units_per_m, name="a.tif"):
    bands, transform = warp_bands(
        harness.bands, harness.transform, CRS, crs, harness.pixel_m * units_per_m
    )
    return harness.write_scene(name, bands, transform, crs)


@pytest.mark.parametrize(
    ("crs", "units_per_m"), [("EPSG:4326", 8.3e-6), ("EPSG:2228", 2.5), (CRS, 1 / 0.6)]
)
def test_degrees_feet_and_coarser_pixels_are_resampled(harness, crs, units_per_m):
    harness.run_and_export(write_warped_scene(harness, crs, units_per_m)).assert_similar(
        harness.baseline
    )


def test_finer_pixels_match_baseline(harness):
    fine_transform = set_pixel_size(harness.transform, harness.pixel_m / 2, harness.pixel_m / 2)
    imagery = harness.write_scene(
        bands=harness.bands.repeat(2, 1).repeat(2, 2), transform=fine_transform
    )
    harness.run_and_export(imagery).assert_same(harness.baseline)


@pytest.mark.parametrize("crs", ["EPSG:3857", LOCAL_MERCATOR])
def test_web_mercator_and_custom_crs_are_resampled(tree_cover, crs):
    tree_cover.run_and_export(write_warped_scene(tree_cover, crs, 1)).assert_similar(
        tree_cover.baseline
    )


def test_compound_crs_uses_its_horizontal_crs(tree_cover):
    tree_cover.run_and_export(tree_cover.write_scene(crs="EPSG:26911+5703")).assert_same(
        tree_cover.baseline
    )


def test_flipped_transposed_and_non_square_pixels_are_resampled(tree_cover):
    pixel_m, (left, top) = tree_cover.pixel_m, (tree_cover.transform.c, tree_cover.transform.f)
    variants = (
        (tree_cover.bands[:, ::-1], Affine(pixel_m, 0, left, 0, pixel_m, top - 120 * pixel_m)),
        (tree_cover.bands[:, :, ::-1], Affine(-pixel_m, 0, left + 160 * pixel_m, 0, -pixel_m, top)),
        (tree_cover.bands.swapaxes(1, 2), Affine(0, pixel_m, left, -pixel_m, 0, top)),
        (tree_cover.bands.repeat(2, 1), set_pixel_size(tree_cover.transform, pixel_m, pixel_m / 2)),
    )
    for index, (bands, transform) in enumerate(variants):
        tree_cover.run_and_export(
            tree_cover.write_scene(f"{index}.tif", bands, transform)
        ).assert_similar(tree_cover.baseline)


def test_rotated_grid_is_resampled(tree_cover):
    rotated_transform = (
        shift_transform(tree_cover.transform, 80, 60)
        @ Affine.rotation(30)
        @ Affine.translation(-105, -105)
    )
    bands = np.zeros((4, 210, 210), np.uint8)
    rasterio.warp.reproject(
        tree_cover.bands,
        bands,
        src_transform=tree_cover.transform,
        src_crs=CRS,
        dst_transform=rotated_transform,
        dst_crs=CRS,
        src_nodata=0,
        dst_nodata=0,
        resampling=rasterio.warp.Resampling.lanczos,
    )
    tree_cover.run_and_export(
        tree_cover.write_scene(bands=bands, transform=rotated_transform)
    ).assert_similar(tree_cover.baseline)


@pytest.mark.parametrize("west", [241.5, 179.998, -180.002])
def test_longitudes_beyond_180_are_wrapped(tree_cover, west):
    def measure_observed_ha(name, longitude):
        transform = Affine(3e-5, 0, longitude, 0, -3e-5, -16.5)
        return tree_cover.run_and_export(
            tree_cover.write_scene(name, transform=transform, crs="EPSG:4326")
        ).observed_ha

    # 160 by 120 pixels of 3.203 m by 3.320 m
    assert measure_observed_ha("a.tif", west) == pytest.approx(20.42, rel=0.01)


def test_mixed_crs_and_pixel_sizes_are_mosaicked(tree_cover):
    bands, transform = warp_bands(tree_cover.bands, tree_cover.transform, CRS, "EPSG:4326", 2.5e-5)
    tree_cover.write_scene("degrees.tif", bands, transform, "EPSG:4326")
    fine_bands = tree_cover.bands[:, :60].repeat(3, 1).repeat(3, 2)
    tree_cover.write_scene("fine.tif", fine_bands, set_pixel_size(tree_cover.transform, 1, 1))
    tree_cover.run_and_export(
        tree_cover.write_scene("own.tif", tree_cover.bands[:, :, :80]).parent
    ).assert_similar(tree_cover.baseline)


def test_too_coarse_pixels_and_missing_crs_are_rejected(harness):
    coarse_transform = set_pixel_size(harness.transform, 30, 30)
    assert "too coarse" in harness.run_expecting_input_error(
        harness.write_scene(transform=coarse_transform)
    )
    assert "no CRS" in harness.run_expecting_input_error(harness.write_scene(crs=None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crs": "EPSG:4326"}, "outside the valid range of its CRS"),
        ({"crs": 'LOCAL_CS["site",UNIT["metre",1]]'}, "no CRS"),
        ({"transform": None}, "no geotransform"),
        ({"transform": Affine(5e-6, 0, -118.5, 0, -5e-6, 37.5)}, "too fine"),
        ({"transform": None, "gcps": [GroundControlPoint(0, 0, 3e5, 4e6)]}, "Orthorectify"),
    ],
)
def test_invalid_georeferencing_is_rejected(dead_trees, options, message):
    assert message in dead_trees.run_expecting_input_error(
        write_scene(dead_trees.directory / "a.tif", dead_trees.bands, **options)
    )

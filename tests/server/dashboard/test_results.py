"""Tests of map tiles, crown queries and quality flags."""

import io

import morecantile
import numpy as np
import pytest
import rasterio
import rasterio.warp
from PIL import Image
from rasterio.transform import from_bounds
from scipy import ndimage

import treecensus
from testkit.cover import make_farmland, make_farmland_transform, run_tree_cover
from testkit.imagery import make_centred_transform, shift_transform, write_scene
from testkit.programs import wait_until
from testkit.results import read_exported_crowns
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.server.dashboard.layers import query_crowns
from treecensus.server.dashboard.monitor import StoreMonitor
from treecensus.server.dashboard.quality import QualityChecker, has_discontinuity
from treecensus.server.dashboard.tiles import describe_layers, render_tile

MERCATOR = morecantile.tms.get("WebMercatorQuad")


@pytest.fixture
def pool():
    with RasterPool() as pool:
        yield pool


def get_snapshot(store, name):
    return StoreMonitor(Store(str(store))).get_run(name).get_snapshot()


def render_to_array(snapshot, pool, layer, tile):
    content = render_tile(snapshot, pool, layer, tile.z, tile.x, tile.y)
    return np.moveaxis(np.array(Image.open(io.BytesIO(content))), 2, 0)


def warp_with_gdal(path, bands, tile):
    result = np.zeros((len(bands), 256, 256), np.uint8)
    destination = {
        "dst_transform": from_bounds(*MERCATOR.xy_bounds(tile), 256, 256),
        "dst_crs": 3857,
    }
    with rasterio.open(path) as dataset:
        rasterio.warp.reproject(rasterio.band(dataset, bands), result, **destination)
    return result


def get_flag_kinds(status, pool):
    snapshot, checker = get_snapshot(status.store, status.name), QualityChecker(pool)
    wait_until(lambda: checker.get_flags(snapshot)[1] == 0, 60)
    return {t: {flag.kind for flag in flags} for t, flags in checker.get_flags(snapshot)[0].items()}


@pytest.mark.parametrize("name", ["good", "mixed"], ids=["copied", "in place"])
def test_imagery_tile_matches_gdal_warp(store, pool, name):
    snapshot, tile = get_snapshot(store, name), MERCATOR.tile(-118.5, 37.5, 18)
    expected = warp_with_gdal(store.parent / "good/east_20200715.tif", [1, 2, 3], tile)
    assert (render_to_array(snapshot, pool, "imagery", tile)[:3] == expected).mean() > 0.97
    assert render_tile(snapshot, pool, "imagery", 18, 0, 0) is None


def test_every_listed_layer_renders_with_transparent_nodata(store, pool):
    snapshot, tile = get_snapshot(store, "good"), MERCATOR.tile(-118.5, 37.5, 13)
    layers = describe_layers(snapshot, with_imagery=True)["layers"]
    assert layers[0]["title"] == "Dead trees, 30 m"
    for layer in layers:
        assert 0 < (render_to_array(snapshot, pool, layer["name"], tile)[3] > 0).mean() < 0.2


def test_query_crowns_matches_export(store):
    crowns = read_exported_crowns(treecensus.status(store, "good"))
    features = query_crowns(get_snapshot(store, "good"), (-118.6, 37.4, -118.5, 37.6))["features"]
    assert {f["properties"]["id"] for f in features} == set(crowns[crowns.longitude <= -118.5].id)
    assert 0 < len(features) < len(crowns)


def test_clean_run_has_no_quality_flags(store, pool):
    assert get_flag_kinds(treecensus.status(store, "good"), pool) == {}


def test_low_coverage_and_skewed_crowns_are_flagged(landscape, tmp_path, pool):
    bands = ndimage.zoom(landscape.bands, (1, 0.7, 1.35), order=1)
    bands[:, :, :200] = 0
    imagery = write_scene(tmp_path / "a_2020.tif", bands)
    status = treecensus.run("dead-trees", imagery=imagery, store=tmp_path / "store", name="a")
    assert get_flag_kinds(status, pool) == {"N37W119": {"low coverage", "skewed crowns"}}


def test_border_discontinuity_and_domain_shift_are_flagged(landscape, tmp_path, pool):
    forest = np.tile(landscape.bands[:, ::3, ::3], (1, 7, 1))[:, :1000, :200]
    transform = shift_transform(
        make_centred_transform(-119, 37.5), 320, 240
    ) @ rasterio.Affine.scale(5)
    # Grid north is 1.2° from the meridian at this location.
    columns = np.arange(400) - 200 + (np.arange(1000)[:, None] - 500) * 0.0212
    bands = np.where(columns < 0, np.tile(forest, 2), 254).astype(np.uint8)
    imagery = write_scene(tmp_path / "a_2020.tif", bands, shift_transform(transform, -200, -500))
    status = treecensus.run("tree-cover", imagery=imagery, store=tmp_path / "store", name="a")
    assert "border step" in get_flag_kinds(status, pool)["N37W120"]
    assert "unfamiliar imagery" in get_flag_kinds(status, pool)["N37W119"]
    treecensus.export("tree-mask", tmp_path / "mask.tif", status.store, "a")
    tile = MERCATOR.tile(-119.002, 37.5, 18)
    expected = warp_with_gdal(tmp_path / "mask.tif", [1], tile)[0] == 1
    assert expected.any()
    assert (
        (render_to_array(get_snapshot(status.store, "a"), pool, "tree-mask", tile)[3] > 0)
        == expected
    ).mean() > 0.97


@pytest.mark.parametrize(
    ("means", "expected"),
    [((9, 9, 9, 9), False), ((3, 6, 9, 12), False), ((9, 9, 14, 14), True), ((9, 9, 0, 0), True)],
)
def test_has_discontinuity_ignores_noise_and_slope(means, expected):
    for seed in range(20):
        counts = np.random.default_rng(seed).poisson(np.array(means)[:, None], (4, 300))
        assert has_discontinuity(counts.astype(np.float32)) == expected


def test_class_and_hotspot_tiles_match_legend_colours(store, pool, tmp_path):
    status = run_tree_cover(
        write_scene(tmp_path / "a.tif", make_farmland().bands, make_farmland_transform()), tmp_path
    )
    snapshot, tile = get_snapshot(status.store, status.name), MERCATOR.tile(-118.5, 37.5, 15)
    legends = {
        legend["name"]: legend for legend in describe_layers(snapshot, with_imagery=True)["layers"]
    }
    for layer in ("tree-mask", "cover-class-30m", "fao-class-30m"):
        treecensus.export(layer, path := tmp_path / "layer.tif", status.store, status.name)
        expected_mask = warp_with_gdal(path, [1], tile)[0] == len(legends[layer]["keys"]) - (
            "fao" in layer
        )
        colour = list(bytes.fromhex(legends[layer]["keys"][-1][0][1:]))
        rendered_mask = (colour == render_to_array(snapshot, pool, layer, tile).T).all(axis=2).T
        assert (
            (rendered_mask & expected_mask).sum() > 0.8 * (rendered_mask | expected_mask).sum() > 0
        )
    treecensus.export("hotspots-100m", path := tmp_path / "hot.tif", store, "good")
    expected = warp_with_gdal(path, [1, 2, 3], tile)
    assert expected.any()
    assert (
        render_to_array(get_snapshot(store, "good"), pool, "hotspots-100m", tile)[:3] == expected
    ).mean() > 0.97

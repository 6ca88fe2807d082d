"""Ancillary layer edge cases: S3, the antimeridian, unobserved runs and invalid settings."""

import numpy as np
import pytest
import s3fs
import shapely
from rasterio.transform import Affine

import treecensus
from testkit.imagery import write_scene
from testkit.planted import (
    make_transform_around,
    read_exported_table,
    run_with_stub_crowns,
    run_with_stub_mask,
    write_features,
)
from treecensus.pipeline.results import RunResults
from treecensus.products.registry import open_run

UTM, MASK = "EPSG:32760", np.tile(np.pad(np.ones((10, 10), np.uint8), 10), (12, 12))
RASTER_LAYERS = {
    "tree-cover": ("canopy_height", "rainfall", "landcover", "hansen", "other_cover"),
    "dead-trees": ("forest_types", "live_trees", "hansen"),
}


def run_at_antimeridian(product, directory, mask, layers_url):
    """Run `product` at the antimeridian, with one global raster for every raster layer."""
    write_scene(
        directory / "in/world.tif",
        np.full((1, 18, 36), 40, np.uint8),
        Affine(10, 0, -180, 0, -10, 90),
        4326,
    )
    island = shapely.box(700_000, 8_100_000, 900_000, 8_200_000)
    write_features(directory / "in/island.shp", [island], UTM, name=["Taveuni"], year=[2019])
    if layers_url.startswith("s3://"):
        s3fs.S3FileSystem().put(f"{directory}/in/", layers_url, recursive=True)
    analysis = dict.fromkeys(RASTER_LAYERS[product], f"{layers_url}/world.tif")
    settings = {"zones": f"{layers_url}/island.shp", "analysis": analysis}
    if product == "tree-cover":
        return run_with_stub_mask(
            directory, mask, make_transform_around(180, -16.8, UTM, mask.shape, 1), UTM, **settings
        )
    analysis |= {"fires": settings["zones"], "live_trees_per": "hectare"}
    return run_with_stub_crowns(
        directory,
        mask,
        True,
        make_transform_around(180, -16.8, UTM, mask.shape, 0.6),
        UTM,
        **settings,
    )


@pytest.mark.parametrize("product", RASTER_LAYERS)
def test_s3_layers_cover_both_sides_of_antimeridian(tmp_path, bucket, product):
    status = run_at_antimeridian(product, tmp_path, MASK, f"{bucket}/maps")
    results = RunResults(*open_run(status.store, status.name))
    assert len(status.tiles) == 2
    for name in results.table_names:
        table = results.read_table(name).to_pandas()
        assert table.observed_ha.sum() > 0
        assert not table.isin(["not covered", "no record"]).any(axis=None), name
    assert (
        read_exported_table(status, "zones", "zone").observed_ha["Taveuni"]
        == status.totals["observed_ha"]
    )


@pytest.mark.parametrize("product", RASTER_LAYERS)
def test_fully_unobserved_run_has_null_statistics(tmp_path, monkeypatch, product):
    monkeypatch.setattr(
        "treecensus.pipeline.steps.tile_mask.TileMask.read_mask",
        lambda _, window: np.zeros(window.shape, bool),
    )
    status = run_at_antimeridian(product, tmp_path, 0 * MASK, f"{tmp_path}/in")
    results = RunResults(*open_run(status.store, status.name))
    assert len(results.table_names) > 7
    assert [
        read_exported_table(status, name).observed_ha.sum() for name in results.table_names
    ] == [0] * len(results.table_names)
    assert read_exported_table(status, "zones").iloc[:, 3:].isna().all(axis=None)


def test_worldcover_is_fetched_from_provider(tmp_path, provider):
    transform = make_transform_around(179, -16.5, UTM, MASK.shape, 1)
    crops = write_scene(
        tmp_path / "map.tif",
        np.full((1, 90, 90), 40, np.uint8),
        transform @ Affine.translation(-99, -99) @ Affine.scale(10),
        UTM,
    )
    provider.add_raster(
        crops, "esa-worldcover", "map", **{"esa_worldcover:product_version": "2.0.0"}
    )
    settings = {"naip": {"url": provider.url}, "analysis": {"landcover": "worldcover"}}
    status = run_with_stub_mask(tmp_path, MASK, transform, UTM, **settings)
    assert read_exported_table(status, "cropland").trees.tolist() == [144]


@pytest.mark.parametrize(
    ("product", "settings", "message"),
    [
        ("dead-trees", {"zone_field": "name"}, "requires `zones`"),
        ("dead-trees", {"zones": "far.gpkg"}, "do not overlap the imagery"),
        ("dead-trees", {"analysis": {"forest_types": "far.tif"}}, "does not overlap the imagery"),
        ("dead-trees", {"analysis": {"live_trees": "near.tif"}}, "hectare, acre or km2"),
        ("dead-trees", {"analysis": {"survey_points": "far.gpkg"}}, "requires `forest_types`"),
        ("dead-trees", {"analysis": {"fires": "far.gpkg"}}, "requires the year of the imagery"),
        ("dead-trees", {"analysis": {"rainfall": "near.tif"}}, "unknown key `analysis.rainfall`"),
        ("tree-cover", {"analysis": {"heights_m": "10,5"}}, "strictly increasing"),
        ("tree-cover", {"analysis": {"forest_pct": 5}}, "must not exceed"),
        ("tree-cover", {"analysis": {"landcover": "near.tif"}}, "cropland_codes"),
        ("tree-cover", {"analysis": {"hansen": "lossyear.tif"}}, "no file with treecover"),
    ],
)
def test_invalid_layers_are_rejected_before_any_write(
    tmp_path, monkeypatch, product, settings, message
):
    monkeypatch.chdir(tmp_path)
    values = np.full((4, 30, 30), 111, np.uint8)
    for name in ("near.tif", "lossyear.tif"):
        write_scene(tmp_path / name, values[:1])
    write_scene(tmp_path / "far.tif", values[:1], Affine(1, 0, 0, 0, -1, 30), 4326)
    write_features("far.gpkg", [shapely.box(0, 0, 1, 1)], 4326, year=[2020])
    imagery = write_scene(tmp_path / "a.tif", values)
    with pytest.raises(treecensus.InputError, match=message):
        treecensus.plan(product, imagery=imagery, store="store", name="a", **settings)
    assert not (tmp_path / "store").exists()

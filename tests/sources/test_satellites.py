"""Directories of delivered scenes, and STAC collections."""

import json
import shutil

import numpy as np
import pytest
import rasterio
import s3fs
import shapely
from rasterio.transform import Affine
from rio_cogeo import cog_validate

import treecensus
from testkit.imagery import warp_bands, write_scene
from testkit.satellites import (
    CRS,
    RGBN,
    FakePlanetScene,
    PublishedMosaic,
    ReflectanceLandscape,
    from_lonlat,
    make_offset_box,
    to_aoi_string,
    to_lonlat,
)
from treecensus.errors import InputError
from treecensus.geo.mosaic.histogram_matching import decode_reflectance
from treecensus.io.raster.reader import RasterPool
from treecensus.sources.config import StacCollectionConfig
from treecensus.sources.files.scenes import read_imagery_scenes
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.stac import items

BANDS = ("red", "green", "blue", "nir")
FULL_EXTENT, CLOUD = make_offset_box(0, 0, 1800, 1800), make_offset_box(300, 300, 780, 780)
BEST_ID, OTHER_ID = "20191010_090000_10_2400", "20191230_090000_10_2400"


@pytest.fixture(scope="module")
def land():
    return ReflectanceLandscape(600)


@pytest.fixture
def delivery(land, tmp_path):
    """A partly cloudy scene, and a later, lower-quality one with a different calibration."""
    FakePlanetScene(BEST_ID, FULL_EXTENT, cloud=CLOUD).write_bundle(
        land, tmp_path / "in/order 1/PSScene"
    )
    poor_scene = FakePlanetScene(
        OTHER_ID, FULL_EXTENT, 0.8, 0.04, properties={"quality_category": "test"}
    )
    poor_scene.write_bundle(land, tmp_path / "in/order 2/PSScene", FULL_EXTENT)
    return tmp_path / "in"


def run_mosaic(imagery, directory, **settings):
    defaults = {"store": directory / "store", "name": "run", "until": "mosaic", "landcover": "none"}
    return PublishedMosaic.from_status(
        treecensus.run("tree-cover", imagery=imagery, **defaults | settings)
    )


def read_scene(source):
    (scene,) = read_imagery_scenes(str(source), InputSpec(BANDS, 3, accepts_any_resolution=True))
    with RasterPool() as pool:
        return scene, decode_reflectance(scene.to_layer(pool).read(scene.extent))


def test_delivery_is_mosaicked_without_api_key_or_network(land, delivery, tmp_path):
    mosaic = run_mosaic(delivery, tmp_path)
    assert (mosaic.scene_names, mosaic.results["clear_pct"]) == ([BEST_ID, OTHER_ID], 100)
    assert mosaic.compute_errors(land).max() < 0.01
    assert all(
        cog_validate(mosaic.get_asset_path(layer), strict=True)[0] for layer in ("imagery", "scene")
    )
    assert run_mosaic(delivery, tmp_path, reference="none").compute_errors(land).max() > 0.03


@pytest.mark.parametrize("has_metadata", [False, True])
def test_scene_collar_is_excluded_from_clear_percentage(land, tmp_path, has_metadata):
    swath = shapely.affinity.rotate(make_offset_box(300, 300, 1500, 1500), 30)
    cloud = make_offset_box(700, 700, 1000, 1000)
    files = FakePlanetScene(BEST_ID, swath, cloud=cloud).write_bundle(land, tmp_path / "in")
    if not has_metadata:
        files[None].unlink()
    clear_pct = run_mosaic(tmp_path / "in", tmp_path).results["clear_pct"]
    assert clear_pct == pytest.approx(100 * (1 - cloud.area / swath.area), abs=0.1)


def test_cloud_edge_is_used_only_without_better_scene(land, delivery, tmp_path):
    (scene, _), _ = run_mosaic(delivery, tmp_path).read("scene")
    assert (scene[180, 95], scene[180, 50]) == (2, 1)
    shutil.rmtree(delivery / "order 2")
    mosaic = run_mosaic(delivery, tmp_path)
    assert np.array_equal(mosaic.read("scene")[0][0] == 0, land.rasterize_mask(CLOUD))
    assert mosaic.results["flags"] == ["low-coverage"]


def test_date_window_across_new_year_selects_delivered_scenes(delivery, tmp_path):
    assert run_mosaic(delivery, tmp_path, dates="2019-12-20/2020-01-20", year=2020).scene_names == [
        OTHER_ID
    ]
    with pytest.raises(InputError, match="The scenes are from 2019-10-10/2019-12-30"):
        run_mosaic(delivery, tmp_path, dates="2017-01-01/2017-02-01")


def test_delivery_is_read_from_bucket(land, delivery, tmp_path, bucket):
    s3fs.S3FileSystem().put(str(delivery), f"{bucket}/in", recursive=True)
    assert run_mosaic(f"{bucket}/in", tmp_path).compute_errors(land).max() < 0.01


def test_scene_in_adjacent_utm_zone_is_warped_and_keeps_priority(land, delivery, tmp_path):
    for path in (delivery / "order 1").rglob("*.tif"):
        with rasterio.open(path) as dataset:
            bands, transform = warp_bands(dataset.read(), dataset.transform, CRS, "EPSG:32632", 3)
        write_scene(path, bands, transform, "EPSG:32632")
    mosaic = run_mosaic(delivery, tmp_path)
    assert (mosaic.read("scene")[0][0] == 1).sum() > 0.7 * land.crown_mask.size
    assert np.median(mosaic.compute_errors(land)) < 0.004


@pytest.mark.parametrize(("cloud", "flags"), [(CLOUD, []), (FULL_EXTENT, ["no-reference"])])
def test_reference_clouds_are_masked_or_flagged(land, tmp_path, cloud, flags):
    FakePlanetScene(BEST_ID, FULL_EXTENT, 0.8, 0.04).write_bundle(land, tmp_path / "in")
    land.write_landsat(tmp_path / "landsat", cloud=cloud)
    mosaic = run_mosaic(tmp_path / "in", tmp_path, reference=tmp_path / "landsat")
    assert mosaic.results["flags"] == flags
    assert (mosaic.compute_errors(land).max() < 0.01) == (not flags)


def test_eight_band_uppercase_files_match_four_band_scene(land, tmp_path):
    files = FakePlanetScene(BEST_ID, FULL_EXTENT, cloud=CLOUD).write_bundle(land, tmp_path)
    _, expected = read_scene(files["ortho_analytic_4b_sr"])
    with rasterio.open(files["ortho_analytic_4b_sr"]) as dataset:
        eight_bands = dataset.read()[[3, 0, 0, 1, 1, 2, 2, 3]]
    eight_bands[[0, 2, 4, 6]] //= 2
    write_scene(
        tmp_path / f"in/{BEST_ID}_3B_ANALYTICMS_SR_8B.TIF", eight_bands, land.transform, CRS
    )
    shutil.copy(files["ortho_udm2"], tmp_path / f"in/{BEST_ID}_3B_UDM2.TIF")
    assert np.array_equal(read_scene(tmp_path / "in")[1], expected)


def test_invalid_deliveries_are_rejected_or_flagged(land, tmp_path):
    files = FakePlanetScene(BEST_ID, FULL_EXTENT).write_bundle(land, tmp_path / "in")
    write_scene(files["ortho_udm2"], np.ones((8, 9, 9), np.uint8), land.transform, CRS)
    with pytest.raises(InputError, match="does not cover the same pixels"):
        read_scene(tmp_path / "in")
    files["ortho_udm2"].unlink()
    assert run_mosaic(tmp_path / "in", tmp_path).results["flags"] == ["no-cloud-mask"]
    files["ortho_analytic_4b_sr"].rename(tmp_path / f"in/{BEST_ID}_3B_AnalyticMS.tif")
    with pytest.raises(InputError, match="contains radiance"):
        read_scene(tmp_path / "in")


def test_reflectance_requires_explicit_model_and_reuses_mosaic(delivery, tmp_path):
    mosaic = run_mosaic(delivery, tmp_path)
    for imagery in (delivery, mosaic.get_asset_path("imagery")):
        with pytest.raises(InputError, match="own-model"):
            run_mosaic(imagery, tmp_path, until=None)
    small_settings = {
        "aoi": to_aoi_string(make_offset_box(300, 300, 900, 900)),
        "store": tmp_path / "store",
        "name": "map",
    }
    first_mosaic = run_mosaic(delivery, tmp_path, **small_settings)
    status = treecensus.run("tree-cover", imagery=delivery, model="bundled", **small_settings)
    assert (status.state, PublishedMosaic.from_status(status).item.id) == (
        "complete",
        first_mosaic.item.id,
    )


def test_fully_clouded_tile_is_unobserved(land, tmp_path):
    FakePlanetScene(BEST_ID, FULL_EXTENT, cloud=FULL_EXTENT).write_bundle(land, tmp_path / "in")
    status = treecensus.run(
        "tree-cover", imagery=tmp_path / "in", model="bundled", store=tmp_path / "s", name="a"
    )
    assert (status.state, PublishedMosaic.from_status(status).results["clear_pct"]) == (
        "complete",
        0,
    )


def test_real_planet_and_landsat_files_are_decoded(data_directory, tmp_path):
    scene, values = read_scene(data_directory / "planetscope/harvey")
    with rasterio.open(scene.href) as dataset:
        radiance = dataset.read(4)
    is_observed = values[3] > 0
    assert (str(scene.date), 0.55 < is_observed.mean() < 0.65) == ("2017-08-31", True)
    assert values[3][is_observed] == pytest.approx(
        radiance[is_observed] * 3.22221688359e-05, abs=0.003
    )

    scene, values = read_scene(data_directory / "ancillary/landsat-c2l2")
    with rasterio.open(scene.reflectance.mask.href) as dataset:
        bits = dataset.read(1)
    # The USGS "clear" bit, which unlike our mask includes shadow, cirrus and snow.
    assert np.array_equal(values[0] > 0, (bits >> 6 & 1 == 1) & (bits & 0b110100 == 0))
    assert 0.02 < np.median(values[0][values[0] > 0]) < 0.1 < np.median(values[3][values[0] > 0])

    mask = next((data_directory / "planetscope/order").glob("*udm2_clip.tif"))
    with rasterio.open(mask) as dataset:
        bands, transform, crs = dataset.read(), dataset.transform, dataset.crs
    name = mask.name.replace("udm2", "AnalyticMS_SR")
    write_scene(tmp_path / name, np.full(bands[:4].shape, 900, np.uint16), transform, crs)
    for path in mask.parent.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert np.array_equal(
        read_scene(tmp_path)[1][0] > 0, (bands[1:6].sum(0) == 0) & (bands[7] == 0)
    )


def make_stac_item(name, day, assets, **properties):
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": name,
        "collection": properties.pop("collection"),
        "geometry": to_lonlat(FULL_EXTENT).__geo_interface__,
        "properties": {"datetime": f"{day}T09:00:00Z"} | properties,
        "assets": assets,
        "links": [],
    }


def serve_sentinel(provider, land, directory, day, cloud, gain):
    """Serve a 15 m scene as Planetary Computer does, with an undeclared offset in the pixels."""
    means = land.bands.reshape(4, 120, 5, 120, 5).mean((2, 4))
    cloud_mask = land.rasterize_mask(cloud)[2::5, 2::5]
    values = (np.where(cloud_mask, 0.6, means * gain) * 10_000 + 1000).astype(np.uint16)
    layers = dict(zip(("B02", "B03", "B04", "B08"), values, strict=True))
    layers["SCL"] = np.where(cloud_mask, 9, 4).astype(np.uint8)[::2, ::2]
    assets = {}
    for (key, band), name in zip(
        layers.items(), ("blue", "green", "red", "nir", None), strict=True
    ):
        transform = land.transform * Affine.scale(600 / len(band))
        write_scene(directory / f"{key}.tif", band[None], transform, CRS)
        assets[key] = {"href": f"{key}.tif", "eo:bands": [{"name": key, "common_name": name}]}
    properties = {"s2:processing_baseline": "05.00", "eo:cloud_cover": 20 * cloud_mask.mean()}
    provider.add_item(
        make_stac_item(day, day, assets, collection="sentinel-2-l2a", **properties), directory
    )


def test_sentinel_2_is_matched_to_landsat_from_same_provider(provider, land, tmp_path):
    serve_sentinel(provider, land, tmp_path, "2019-10-10", CLOUD, 0.9)
    serve_sentinel(provider, land, tmp_path, "2019-11-10", make_offset_box(0, 0, 0, 0), 1.2)
    serve_sentinel(provider, land, tmp_path, "2019-12-20", make_offset_box(0, 0, 0, 0), 1)
    files = land.write_landsat(tmp_path / "landsat")
    scaling = {"raster:bands": [{"scale": 2.75e-5, "offset": -0.2}]}
    keys = ("blue", "green", "red", "nir08", "qa_pixel")
    assets = {
        key: {"href": path.name} | scaling for key, path in zip(keys, files.values(), strict=True)
    }
    landsat = make_stac_item("LC08", "2019-10-12", assets, collection="landsat-c2-l2")
    provider.add_item(landsat, tmp_path / "landsat")
    settings = {"aoi": to_aoi_string(FULL_EXTENT.buffer(-60)), "dates": "2019-10-01/2019-10-20"}
    mosaic = run_mosaic("sentinel-2", tmp_path, stac={"url": provider.url}, **settings)
    assert mosaic.scene_names == ["2019-10-10", "2019-11-10"]
    assert (mosaic.results["matched_to"], mosaic.results["flags"]) == ({"reference": 2}, [])
    source_items = [
        link.resolve_stac_object().target for link in mosaic.item.get_links("derived_from")
    ]
    items_by_title = {item.properties["title"]: item for item in source_items}
    assert items_by_title.keys() >= {*mosaic.scene_names, "LC08"}
    assert (
        items_by_title["2019-10-10"].assets["mask"].href
        == f"{provider.url}/blobs/2019-10-10/SCL.tif"
    )
    values, transform = mosaic.read_reflectance()
    assert transform.a == 15
    assert values[:, values[0] > 0].mean(1) == pytest.approx(land.bands[RGBN].mean((1, 2)), 0.02)
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "store").rglob("*.json"))
    with pytest.raises(InputError, match="too coarse"):
        run_mosaic("sentinel-2", tmp_path, stac={"url": provider.url}, model="bundled", **settings)
    with pytest.raises(InputError, match="no imagery of the area"):
        run_mosaic("sentinel-2", tmp_path, stac={"url": provider.url}, aoi="1,1,2,2", year=2019)


def test_custom_collection_requires_gain_and_mask_settings(provider, land, tmp_path):
    provider.requires_signature = False
    write_scene(tmp_path / "sr.tif", land.bands.astype(np.float32), land.transform, CRS)
    write_scene(
        tmp_path / "q.tif",
        7 + land.rasterize_mask(CLOUD)[None].astype(np.uint8),
        land.transform,
        CRS,
    )
    bands = [{"eo:common_name": name} for name in ("blue", "green", "red", "nir")]
    assets = {"data": {"href": "sr.tif", "bands": bands}, "quality": {"href": "q.tif"}}
    provider.add_item(make_stac_item("a", "2019-10-10", assets, collection="own"), tmp_path)
    assets["data"]["href"] += "?sig=SECRET"

    def run_collection(**stac):
        url = f"{provider.url}/collections/own"
        return run_mosaic(url, tmp_path, aoi=to_aoi_string(FULL_EXTENT), year=2019, stac=stac)

    with pytest.raises(InputError, match=r"stac\.gain"):
        run_collection()
    with pytest.raises(InputError, match=r"stac\.mask"):
        run_collection(gain=1)
    result = run_collection(gain=1, mask="quality", clear_values=[7])
    assert result.compute_errors(land).max() < 0.003
    assert result.compute_errors(land).size == (~land.rasterize_mask(CLOUD)).sum()
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "store").rglob("*.json*"))


@pytest.mark.parametrize(
    ("name", "raw_value", "suffixes", "gain", "offset"),
    [
        ("pc_item_sentinel-2-l2a", 1400, ("_B04_10m", "_B08_10m", "_SCL_20m"), 1e-4, 0),
        ("es_item_sentinel-2-c1-l2a", 1400, ("/B04", "/B08", "/SCL"), 1e-4, -0.1),
        ("es_item_sentinel-2-l2a", 400, ("/B04", "/B08", "/SCL"), 1e-4, 0),
        ("pc_item_landsat-c2-l2", 9000, ("SR_B4", "SR_B5", "QA_PIXEL"), 2.75e-5, -0.2),
        ("es_item_landsat-c2-l2", 9000, ("SR_B4", "SR_B5", "QA_PIXEL"), 2.75e-5, -0.2),
    ],
)
def test_recorded_items_resolve_assets_gain_and_offset(
    data_directory, tmp_path, name, raw_value, suffixes, gain, offset
):
    item = json.loads((data_directory / f"replies/stac/{name}.json").read_text())
    stub_path = write_scene(tmp_path / "a.tif", np.full((1, 9, 9), raw_value, np.uint16))

    class Pool:
        def apply(self, _, action):
            with rasterio.open(stub_path) as dataset:
                return action(dataset)

    item["geometry"] = None
    if name == "es_item_landsat-c2-l2":
        with pytest.raises(InputError, match="requester-pays"):
            items.build_reflectance_scene(item, BANDS, StacCollectionConfig(), False, Pool())
    options = StacCollectionConfig(requester_pays=True)
    assets = items.build_reflectance_scene(item, BANDS, options, False, Pool()).reflectance
    for asset, suffix in zip(
        (assets.bands["red"], assets.bands["nir"], assets.mask), suffixes, strict=True
    ):
        assert asset.href.lower().endswith(f"{suffix}.tif".lower())
    assert (assets.bands["red"].gain, assets.bands["red"].offset) == pytest.approx((gain, offset))


def measure_seam_differences(mosaics):
    """Return the mean per-band difference across seams between scenes of different dates."""
    differences, lengths = [], []
    for mosaic in mosaics:
        values, (scene, day) = mosaic.read_reflectance()[0], mosaic.read("scene")[0].astype(int)
        layers = np.concatenate([[scene, day], values])
        pairs = np.concatenate(
            [
                np.stack([array[:, 1:], array[:, :-1]]).reshape(2, 6, -1)
                for array in (layers, layers.mT)
            ],
            axis=2,
        )
        pairs = pairs[..., (pairs[:, 0] > 0).all(0) & (pairs[0, 1] != pairs[1, 1])]
        first, second = np.where(pairs[0, 0] < pairs[1, 0], pairs, pairs[::-1])
        for key in np.unique(keys := 100 * first[0] + second[0]):
            differences.append(np.abs((first - second)[2:, keys == key].mean(1)))
            lengths.append(np.sum(keys == key))
    return np.average(differences, axis=0, weights=lengths)


def test_real_sentinel_2_reaches_full_coverage_and_halves_seams(data_directory, tmp_path):
    directory, mosaics = data_directory / "sentinel2-overlap", {}
    for reference in ("none", "scenes"):
        status = treecensus.run(
            "tree-cover", imagery=directory, aoi="15.001,45,16,46", reference=reference,
            until="mosaic", store=tmp_path, name=reference,
        )  # fmt: skip
        mosaics[reference] = PublishedMosaic.from_status(status)
    before, after = (measure_seam_differences([mosaic]) for mosaic in mosaics.values())
    print(f"Seam steps: {before.round(4)} unmatched, {after.round(4)} matched")
    assert (after < before / 2).all()

    values, transform = mosaics["scenes"].read_reflectance()
    assert 0.025 < np.median(values[0][values[0] > 0]) < 0.06  # The offset is not subtracted twice.
    clear_in_any_scene = np.zeros(values.shape[1:], np.uint8)
    for path in directory.glob("*/*.json"):
        grid = json.loads(path.read_text())["assets"]["scl"]["proj:transform"]
        with rasterio.open(path.with_name("SCL.tif")) as dataset:
            clear = np.isin(dataset.read(1), (2, 4, 5, 6, 7)).astype(np.uint8)
        rasterio.warp.reproject(
            clear, clear_in_any_scene, src_transform=Affine(*grid) * Affine.scale(6), src_crs=CRS,
            dst_transform=transform, dst_crs=CRS, src_nodata=0, init_dest_nodata=False,
        )  # fmt: skip
    tile = from_lonlat(shapely.box(15.001, 45, 16, 46).segmentize(0.01))
    in_tile = rasterio.features.geometry_mask(
        [tile], clear_in_any_scene.shape, transform, invert=True
    )
    clear = (values[0] > 0)[(clear_in_any_scene > 0) & in_tile].mean()
    print(f"Clear: {mosaics['scenes'].results['clear_pct']} %, and {clear:.2%} of what is possible")
    assert clear >= 0.99


def test_single_collection_api_needs_no_collection_name(provider, land, tmp_path):
    def serve_collections(*names):
        extent = {"spatial": {"bbox": [[0, 0, 20, 20]]}, "temporal": {"interval": [[None, None]]}}
        document = {"collections": [{"id": name, "extent": extent} for name in names], "links": []}
        provider.files["/collections"] = json.dumps(document).encode()

    provider.requires_signature = False
    provider.root["conformsTo"].append("https://api.stacspec.org/v1.0.0/collections")
    provider.root["links"].append({"rel": "data", "href": f"{provider.url}/collections"})
    serve_sentinel(provider, land, tmp_path, "2019-10-10", CLOUD, 1)
    serve_collections("sentinel-2-l2a")
    assert run_mosaic(
        provider.url, tmp_path, aoi=to_aoi_string(FULL_EXTENT), year=2019
    ).scene_names == ["2019-10-10"]
    serve_collections("sentinel-2-l2a", "naip")
    with pytest.raises(InputError, match="/collections/NAME"):
        run_mosaic(provider.url, tmp_path, aoi=to_aoi_string(FULL_EXTENT), year=2019)

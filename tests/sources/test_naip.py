import json
from itertools import count

import numpy as np
import pytest
import rasterio
import s3fs
from aiobotocore.client import AioBaseClient
from rasterio.vrt import WarpedVRT

import treecensus
from testkit.imagery import (
    CRS,
    DEFAULT_TRANSFORM,
    make_centred_transform,
    shift_transform,
    write_scene,
    write_split_scene,
)
from testkit.results import assert_same_crowns
from treecensus.errors import InputError

AOI = "-118.51,37.49,-118.49,37.51"
VERMONT_AOI = "-73.21,43.99,-73.12,44.05"


def make_settings(provider, directory, **overrides):
    naip = {"url": provider.url} | overrides.pop("naip", {})
    return {
        "imagery": "naip",
        "naip": naip,
        "aoi": AOI,
        "year": 2020,
        "landcover": "none",
        "store": directory / "store",
        "name": "run",
    } | overrides


@pytest.fixture
def naip_provider(provider, landscape, tmp_path):
    """A provider with two overlapping 2020 campaign scenes flown in 2021, and one of 2018."""
    for path in write_split_scene(
        tmp_path / "in", landscape.bands, DEFAULT_TRANSFORM, CRS, [200], [], overlap=250
    ).iterdir():
        provider.add_raster(path, **{"naip:year": "2020", "datetime": "2021-01-04T16:00:00Z"})
    provider.add_raster(
        write_scene(tmp_path / "old.tif", landscape.bands[:, ::-1]), **{"naip:year": "2018"}
    )
    return provider


def read_stored_json(directory):
    return b"".join(path.read_bytes() for path in (directory / "store").rglob("*.json")).decode()


def test_naip_search_paginates_signs_and_masks_by_default(clean_run, naip_provider, tmp_path):
    for version, code in (("1.0.0", 10), ("2.0.0", 80)):
        landcover_path = write_scene(
            tmp_path / f"cover{code}.tif",
            np.full((1, 900, 900), code, np.uint8),
            shift_transform(DEFAULT_TRANSFORM, -99, -99),
        )
        naip_provider.add_raster(
            landcover_path, "esa-worldcover", "map", **{"esa_worldcover:product_version": version}
        )
    status = treecensus.run("dead-trees", **make_settings(naip_provider, tmp_path, landcover=None))
    assert_same_crowns(clean_run, status)
    ancillary = [name.partition("-")[0] for name in status.items["ancillary"]]
    assert (status.scenes, ancillary) == (2, ["cover10", "aoi"])
    assert naip_provider.searches[0]["query"] == {"naip:year": {"eq": "2020"}}
    assert len(naip_provider.tokens) == 1
    assert "SECRET" not in read_stored_json(tmp_path)


@pytest.mark.parametrize("token_limits", [{"token_minutes": 1}, {"reads_per_token": 4}])
def test_expired_tokens_are_renewed(clean_run, naip_provider, tmp_path, token_limits):
    vars(naip_provider).update(token_limits)
    assert_same_crowns(
        clean_run,
        treecensus.run(
            "dead-trees", **make_settings(naip_provider, tmp_path, compute={"threads": 1})
        ),
    )
    assert len(naip_provider.tokens) > 1


def test_transient_http_errors_are_retried(clean_run, naip_provider, tmp_path):
    request_counters = {}
    naip_provider.inject_fault = lambda path, start: (
        None
        if next(request_counters.setdefault((path, start > 0), count()))
        else 429
        if "token" in path
        else 503
    )
    assert_same_crowns(
        clean_run, treecensus.run("dead-trees", **make_settings(naip_provider, tmp_path))
    )


def test_persistent_error_fails_tile_without_leaking_token(naip_provider, tmp_path, cli):
    naip_provider.inject_fault = lambda path, start: 403 if start else None
    (config := tmp_path / "run.yaml").write_text(
        json.dumps(make_settings(naip_provider, tmp_path), default=str)
    )
    exit_code, output = cli("run", "dead-trees", "--config", config)
    assert exit_code == 1
    assert "N37W119 failed: Could not read" in output
    assert "SECRET" not in output + read_stored_json(tmp_path)
    assert not list((tmp_path / "store").rglob("*.tif"))


def test_requester_pays_requires_opt_in(
    clean_run, provider, landscape, tmp_path, bucket, monkeypatch
):
    path = write_scene(tmp_path / "a.tif", landscape.bands)
    s3fs.S3FileSystem().mkdir("naip-analytic")
    s3fs.S3FileSystem().put(str(path), "naip-analytic/ca/a.tif")
    provider.add_raster(path, href="s3://naip-analytic/ca/a.tif", **{"naip:year": "2020"})
    with pytest.raises(InputError, match="--requester-pays"):
        treecensus.run(
            "dead-trees", **make_settings(provider, tmp_path, naip={"provider": "earth-search"})
        )

    payers, original_call = [], AioBaseClient._make_api_call

    async def record_payer(self, operation, parameters):
        if parameters.get("Bucket") == "naip-analytic":
            payers.append(parameters.get("RequestPayer"))
        return await original_call(self, operation, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", record_payer)
    naip_settings = {"provider": "earth-search", "requester_pays": True}
    assert_same_crowns(
        clean_run,
        treecensus.run("dead-trees", **make_settings(provider, tmp_path, naip=naip_settings)),
    )
    assert set(payers) == {"requester"}
    assert not provider.tokens


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"year": None}, "2018, 2020. Select one with --year"),
        ({"year": 2012}, "no imagery"),
        ({"aoi": "10,10,11,11"}, "no imagery"),
        ({"aoi": None}, "--aoi"),
    ],
)
def test_invalid_search_settings_raise_input_error(naip_provider, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        treecensus.plan("dead-trees", **make_settings(naip_provider, tmp_path, **overrides))


def load_recorded_response(data, name):
    return json.loads((data / "replies/stac" / f"{name}.json").read_text())


@pytest.mark.parametrize(("year", "scene_count"), [(2023, 6), (2021, 6), (2018, 6), (2016, 2)])
def test_plan_parses_recorded_planetary_computer_pages(
    data_directory, provider, tmp_path, year, scene_count
):
    pages = {
        None: load_recorded_response(data_directory, "pc_naip_search_page1"),
        "next:naip:vt_m_4307307_nw_18_060_20211029": load_recorded_response(
            data_directory, "pc_naip_search_page2"
        ),
    }
    provider.root = load_recorded_response(data_directory, "pc_root")
    provider.replay = lambda body: pages.get(
        body.get("token"), {"type": "FeatureCollection", "features": []}
    )
    status = treecensus.plan(
        "dead-trees", **make_settings(provider, tmp_path, aoi=VERMONT_AOI, year=year)
    )
    assert status.scenes == scene_count
    assert set(status.tiles) <= {"N43W074", "N44W074"}
    plan = json.loads(next((tmp_path / "store").rglob("tiles.jsonl")).read_text().splitlines()[0])
    assert plan["lattice"] == ["EPSG:26918", [0.6, 0, 0, 0, -0.6, 0]]
    assert {scene["access"] for scene in plan["scenes"]} == {"signed"}
    assert plan["scenes"][0]["bands"] == {"red": 1, "green": 2, "blue": 3, "nir": 4}


def test_plan_follows_recorded_earth_search_pagination(data_directory, provider, tmp_path):
    """Use Planetary Computer's items in the page, since no Earth Search NAIP item was recorded."""
    first_items, second_items = (
        load_recorded_response(data_directory, f"pc_naip_search_page{number}")["features"]
        for number in (1, 2)
    )
    page = load_recorded_response(data_directory, "es_search_page")
    provider.root = load_recorded_response(data_directory, "es_root")
    provider.replay = lambda body: (
        page
        | ({"features": second_items, "links": []} if "next" in body else {"features": first_items})
    )
    run_settings = make_settings(
        provider, tmp_path, aoi=VERMONT_AOI, year=2021, naip={"provider": "earth-search"}
    )
    assert treecensus.plan("dead-trees", **run_settings).scenes == 6


def test_recorded_worldcover_masks_sea_and_keeps_forest(data_directory, provider, tmp_path):
    """Use the real WorldCover map of São Tomé."""
    item = load_recorded_response(data_directory, "worldcover_item_2020_v100_GENERATED")
    item["assets"]["map"]["href"] = f"{provider.url}/blobs/map.tif"
    (source,) = (data_directory / "ancillary/worldcover").glob("*.tif")
    provider.files["/blobs/map.tif"] = source.read_bytes()
    provider.items = [item | {"collection": "esa-worldcover"}]
    for name, lonlat in {"forest": (6.58, 0.2), "sea": (6.78, 0.2)}.items():
        write_scene(
            tmp_path / f"in/{name}.tif",
            np.full((4, 480, 640), 90, np.uint8),
            make_centred_transform(*lonlat, "EPSG:32632"),
            "EPSG:32632",
        )
    run_settings = make_settings(
        provider, tmp_path, imagery=tmp_path / "in", aoi=None, landcover="worldcover"
    )
    with rasterio.open(source) as cover, rasterio.open(tmp_path / "in/forest.tif") as scene:
        grid = {"crs": scene.crs, "transform": scene.transform, "width": 640, "height": 480}
        with WarpedVRT(cover, **grid) as warped_cover:
            expected_ha = np.isin(warped_cover.read(), (10, 20, 30)).sum() * 0.36e-4
    assert 5 < expected_ha < 11
    observed_ha = treecensus.run("dead-trees", **run_settings).totals["observed_ha"]
    assert observed_ha == pytest.approx(expected_ha, rel=0.01)

import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from shapely.affinity import translate

import treecensus
from testkit.imagery import write_scene
from testkit.planet import API_KEY, FakePlanetServer
from testkit.satellites import (
    FakePlanetScene,
    PublishedMosaic,
    ReflectanceLandscape,
    make_offset_box,
    to_aoi_string,
)
from treecensus.api.maintenance import verify
from treecensus.errors import InputError
from treecensus.io.store import Store
from treecensus.sources.planet import purchase

AREA = make_offset_box(500, 500, 3100, 3100)
WEST, EAST, FULL_EXTENT = (
    make_offset_box(0, 0, 2000, 3600),
    make_offset_box(1700, 0, 3600, 3600),
    make_offset_box(0, 0, 3600, 3600),
)
CLOUD = make_offset_box(900, 900, 1500, 1500)
WEST_ID, EAST_ID, FILL_ID, LATE_ID = (
    f"2019{day}_090000_10_2400" for day in ("1010", "1011", "1018", "1201")
)
LOW_QUALITY = {"quality_category": "test"}


@pytest.fixture(scope="module")
def land():
    return ReflectanceLandscape()


@pytest.fixture(scope="module")
def reference(land, tmp_path_factory):
    return land.write_landsat(tmp_path_factory.mktemp("landsat"))["QA_PIXEL"].parent


def make_scenes():
    return [
        FakePlanetScene(WEST_ID, WEST, 0.85, 0.03, CLOUD),
        FakePlanetScene(EAST_ID, EAST, 1.15, 0.01),
        FakePlanetScene(FILL_ID, FULL_EXTENT, 0.9, 0.02, properties=LOW_QUALITY),
        FakePlanetScene(LATE_ID, FULL_EXTENT, 1.2),
    ]


@pytest.fixture
def planet(land, monkeypatch):
    monkeypatch.setenv("PL_API_KEY", API_KEY)
    # Disable the SDK's rate limit, which would slow every test.
    monkeypatch.setattr("planet.http.RATE_LIMIT", 0)
    data = os.environ.get("TREECENSUS_DATA")
    with FakePlanetServer(land, make_scenes(), data and Path(data, "replies/planet")) as server:
        yield server


@pytest.fixture
def settings(planet, reference, tmp_path):
    def make_settings(**overrides):
        fast_settings = {
            "poll_s": 0.01,
            "settle_s": 0.3,
            "requests_per_s": 1000,
            "min_clip_km2": 0.01,
        }
        return {
            "imagery": "planet",
            "planet": {"url": planet.url} | fast_settings | overrides.pop("planet", {}),
            "aoi": to_aoi_string(AREA),
            "dates": "2019-10-01/2019-10-20",
            "budget_km2": 30,
            "reference": str(reference),
            "landcover": "none",
            "until": "mosaic",
            "store": str(tmp_path / "store"),
            "name": "run",
        } | overrides

    return make_settings


@pytest.fixture
def run(settings):
    return lambda **overrides: treecensus.run("tree-cover", **settings(**overrides))


def make_fault_sequence(**responses_by_action):
    """Return a fault hook with which each action fails as listed, in order, and then succeeds."""
    pending_faults = {action: list(responses) for action, responses in responses_by_action.items()}
    return lambda action, _: pending_faults[action].pop(0) if pending_faults.get(action) else None


def assert_mosaic_matches_land(status, land):
    mosaic = PublishedMosaic.from_status(status)
    assert (mosaic.results["clear_pct"] > 99.5, mosaic.results["flags"]) == (True, [])
    assert np.quantile(mosaic.compute_errors(land), 0.999) < 0.015
    return mosaic


def test_run_with_faults_and_crash_orders_each_scene_once(planet, land, settings, tmp_path):
    partial_scene = FakePlanetScene("20191010_090001_10_2400", EAST)
    filler_scenes = [
        FakePlanetScene(
            f"20191002_09{n:04}_10_2400", make_offset_box(0, 0, 900, 900), properties=LOW_QUALITY
        )
        for n in range(120)
    ]
    # The relevant scenes are on the second page.
    planet.scenes = {scene.id: scene for scene in [*filler_scenes, *make_scenes(), partial_scene]}
    planet.order_outcomes[partial_scene.id] = "partial"
    next_fault = make_fault_sequence(
        search=[429], list=[429], create=[429], get=[429], download=[None, "cut"]
    )
    (config := tmp_path / "run.yaml").write_text(json.dumps(settings()))
    command = [sys.executable, "-m", "treecensus", "run", "tree-cover", "--config", config]

    def inject_fault(action, detail):
        if action == "created" and len(planet.orders) == 2:
            killed_process.kill()  # Killed before it receives the order's response.
            killed_process.wait()
        return 502 if action == "created" and len(planet.orders) < 3 else next_fault(action, detail)

    planet.inject_fault = inject_fault
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as killed_process:
        output = killed_process.communicate()[1]
    assert killed_process.returncode == -9, output
    resumed_process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert resumed_process.returncode == 0, resumed_process.stderr

    assert Counter(planet.ordered_scene_ids) == dict.fromkeys(
        [WEST_ID, partial_scene.id, EAST_ID, FILL_ID], 1
    )
    mosaic = assert_mosaic_matches_land(treecensus.status(tmp_path / "store", "run"), land)
    assert mosaic.scene_names == [WEST_ID, EAST_ID, FILL_ID]
    assert f"{partial_scene.id} was not delivered" in resumed_process.stderr
    stored_bytes = b"".join(
        path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file()
    )
    assert (
        "SECRET"
        not in output
        + resumed_process.stdout
        + resumed_process.stderr
        + stored_bytes.decode("latin-1")
    )


def test_only_gaps_are_purchased_and_pixel_provenance_is_recorded(planet, land, run):
    mosaic = assert_mosaic_matches_land(run(), land)
    assert sorted(planet.ordered_scene_ids) == [WEST_ID, EAST_ID, FILL_ID]
    assert planet.list_clips(FILL_ID)[0].area < planet.list_clips(WEST_ID)[0].area / 5
    with_margin_km2 = AREA.buffer(384, join_style="mitre").area / 1e6
    assert planet.compute_charged_km2() <= mosaic.results["bought_km2"] < 1.3 * with_margin_km2
    (scene, day), transform = mosaic.read("scene")
    for shape, name, date in (
        (CLOUD, FILL_ID, "2019-10-18"),
        (make_offset_box(0, 0, 5000, 2000), EAST_ID, "2019-10-11"),
    ):
        column, row = map(int, ~transform @ shape.centroid.coords[0])
        assert mosaic.scene_names[scene[row, column] - 1] == name
        assert np.datetime64(int(day[row, column]), "D") == np.datetime64(date)


def test_purchased_scenes_stay_in_catalog_after_store_move(run, tmp_path):
    status = run()
    moved_store = Path(shutil.move(status.store, tmp_path / "moved"))
    mosaic = PublishedMosaic.from_status(treecensus.status(moved_store, "run")).item
    sources = [link.resolve_stac_object().target for link in mosaic.get_links("derived_from")]
    purchased_items = [item for item in sources if item.collection_id == "run:scenes"]
    assert sorted(item.properties["title"] for item in purchased_items) == [
        WEST_ID,
        EAST_ID,
        FILL_ID,
    ]
    assert {item.id for item in purchased_items} == set(status.items["scenes"])
    for asset in (item.assets[name] for item in purchased_items for name in ("image", "mask")):
        digest = hashlib.sha256(Path(asset.get_absolute_href()).read_bytes()).hexdigest()
        assert asset.extra_fields["file:checksum"] == f"1220{digest}"
    assert not verify(moved_store).problems


def test_plan_estimates_cost_by_search_without_reservations(planet, settings, run, tmp_path):
    contract = {"planet": {"min_clip_km2": 5.5}}
    estimate = treecensus.plan("tree-cover", **settings(**contract)).estimate
    assert set(planet.requests) == {"search"}
    assert not (tmp_path / "store/planet").exists()
    run(**contract)
    assert estimate.scenes == len(planet.orders) == 3
    assert estimate.planet_km2 == pytest.approx(planet.compute_charged_km2(5.5), rel=0.02)


def test_missing_download_permission_is_distinguished_from_cloud(planet, run):
    planet.scenes = {EAST_ID: FakePlanetScene(EAST_ID, FULL_EXTENT, cloud=FULL_EXTENT)}
    assert PublishedMosaic.from_status(run()).results["flags"] == ["low-coverage"]
    planet.scenes = {}
    assert (
        "this API key may download" in run(placement={"widen_days": 9}).failures["N10E015"].message
    )


def test_unexpected_manifest_does_not_trigger_replacement_order(planet, run):
    planet.omits_masks = True
    for _ in range(2):
        assert "No replacement is ordered" in run().failures["N10E015"].message
    assert sorted(planet.ordered_scene_ids) == [WEST_ID, EAST_ID]


def test_search_fails_above_item_limit(planet, run, monkeypatch):
    monkeypatch.setattr("treecensus.sources.planet.client.MAX_ITEMS", 2)
    planet.page_size = 1
    assert "exceeds the limit of 2 scenes" in run().failures["N10E015"].message
    assert (planet.requests.count("search"), planet.orders) == (3, {})


def test_adopted_reservations_stay_charged_to_adopting_run(planet, run):
    contract = {"min_clip_km2": 5.5}
    planet.inject_fault = lambda action, _: 401 if action == "create" else None
    assert run(name="first", planet=contract).failures
    planet.inject_fault = lambda *_: None
    for widen_days in (14, 9):
        status = run(budget_km2=14, planet=contract, placement={"widen_days": widen_days})
        assert "budget-spent" in PublishedMosaic.from_status(status).results["flags"]
    assert 11 <= planet.compute_charged_km2(5.5) <= 14


def test_date_window_widens_only_when_coverage_requires(planet, land, run):
    del planet.scenes[FILL_ID]
    assert assert_mosaic_matches_land(run(), land).results["dates"] == "2019-10-10/2019-12-01"
    assert planet.ordered_scene_ids[-1] == LATE_ID


def test_other_runs_and_versions_reuse_purchased_scenes(planet, land, run, tmp_path, monkeypatch):
    run()
    ordered_scenes = list(planet.ordered_scene_ids)
    shutil.rmtree(tmp_path / "store/data")
    # Simulate a later version that selects and clips scenes differently.
    monkeypatch.setattr("treecensus.geo.mosaic.scoring._TEST_QUALITY_WEIGHT", 5)
    monkeypatch.setattr("treecensus.geo.mosaic.clips.OVERLAP_CELLS", 5)
    assert_mosaic_matches_land(run(), land)
    assert_mosaic_matches_land(run(name="other", budget_km2=0, placement={"widen_days": 9}), land)
    assert_mosaic_matches_land(run(dates="2019-10-05/2019-10-25"), land)
    next((tmp_path / "store/planet").rglob("*SR_clip.tif")).unlink()
    assert_mosaic_matches_land(run(placement={"widen_days": 8}), land)
    assert planet.ordered_scene_ids == ordered_scenes


def test_new_store_recovers_existing_orders_from_planet(planet, land, run, tmp_path):
    run()
    assert_mosaic_matches_land(run(store=str(tmp_path / "new")), land)
    assert len(planet.ordered_scene_ids) == 3


def test_larger_aoi_purchases_only_new_area(planet, land, run):
    run(aoi=to_aoi_string(make_offset_box(500, 2000, 1200, 3100)))
    assert_mosaic_matches_land(run(), land)
    for scene in set(planet.ordered_scene_ids):
        for clip, other_clip in combinations(planet.list_clips(scene), 2):
            assert (clip & other_clip).area < 1e-3 * clip.area


def test_concurrent_workers_do_not_duplicate_orders(planet, land, settings, tmp_path):
    treecensus.plan("tree-cover", estimate=False, **settings(planet={"settle_s": 30}))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: treecensus.step("mosaic", tmp_path / "store", "run"), range(3)))
    assert sorted(planet.ordered_scene_ids) == [WEST_ID, EAST_ID, FILL_ID]


def test_bucket_store_orders_each_scene_once(planet, run, bucket):
    for widen_days in (14, 7):
        assert not run(store=f"{bucket}/store", placement={"widen_days": widen_days}).failures
    assert sorted(planet.ordered_scene_ids) == [WEST_ID, EAST_ID, FILL_ID]


def test_store_without_create_only_writes_is_rejected(planet, run, monkeypatch):
    monkeypatch.setattr(Store, "create", lambda *arguments: Store.write(*arguments) or True)
    assert "create-only" in run().failures["N10E015"].message
    assert not planet.orders


def test_order_listed_late_is_not_resubmitted(planet, land, run):
    lookup_counts = Counter()
    planet.inject_fault = make_fault_sequence(created=[504])
    planet.is_listed = lambda order: (
        lookup_counts.update([order["id"]]) or lookup_counts[order["id"]] > 5
    )
    assert_mosaic_matches_land(run(planet={"settle_s": 30}), land)
    assert sorted(planet.ordered_scene_ids) == [WEST_ID, EAST_ID, FILL_ID]


def test_lost_order_is_resubmitted(planet, land, run):
    planet.inject_fault = make_fault_sequence(create=[502])
    assert_mosaic_matches_land(run(), land)
    assert sorted(planet.ordered_scene_ids) == [WEST_ID, EAST_ID, FILL_ID]


def test_corrupt_downloads_and_expired_urls_are_retried(planet, land, run, caplog):
    next_fault = make_fault_sequence(download=["unsized", "garbled", "cut", 503])

    def inject_fault(action, detail):
        planet.token += planet.requests.count("download") == 6 and action == "download"
        return next_fault(action, detail)

    planet.inject_fault = inject_fault
    caplog.set_level(logging.WARNING, "stac_geoparquet")  # Its debug lines cannot be formatted.
    caplog.set_level(logging.DEBUG)
    assert_mosaic_matches_land(run(), land)
    assert planet.token
    assert "SECRET" not in caplog.text + str([vars(record) for record in caplog.records])


@pytest.mark.parametrize("order_state", ["failed", "refused"])
def test_undelivered_scene_is_replaced(planet, land, run, order_state):
    planet.order_outcomes[EAST_ID] = order_state
    assert EAST_ID not in assert_mosaic_matches_land(run(), land).scene_names
    run(placement={"widen_days": 9})
    assert planet.ordered_scene_ids.count(EAST_ID) == (order_state == "failed")


def test_order_timeout_fails_tile_and_rerun_resumes(planet, land, run):
    planet.order_outcomes[EAST_ID] = "running"
    assert "not ready" in run(planet={"wait_hours": 1e-4}).failures["N10E015"].message
    planet.order_outcomes.clear()
    assert_mosaic_matches_land(run(), land)
    assert sorted(planet.ordered_scene_ids) == [WEST_ID, EAST_ID, FILL_ID]


def test_ordering_stops_after_max_empty_rounds(planet, run):
    planet.scenes = {
        (name := f"20191010_09000{n}_10_2400"): FakePlanetScene(name, FULL_EXTENT) for n in range(9)
    }
    planet.order_outcomes = dict.fromkeys(planet.scenes, "failed")
    assert "delivered no scenes" in run(budget_km2=500).failures["N10E015"].message
    assert len(planet.orders) == purchase._MAX_EMPTY_ROUNDS


def test_permanently_masked_area_stops_at_purchase_limit(planet, run):
    names = [f"20191010_09000{n}_10_2400" for n in range(9)]
    planet.scenes = {name: FakePlanetScene(name, FULL_EXTENT, cloud=CLOUD) for name in names}
    assert PublishedMosaic.from_status(run()).results["flags"] == ["low-coverage"]
    assert len(planet.orders) == purchase._MAX_PURCHASES_PER_CELL


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"budget_km2": None}, "without a budget"),
        ({"until": None}, "own-model.md"),
        ({"dates": None, "year": 2019}, "requires dates"),
        ({"aoi": None}, "requires an area"),
        ({"dates": "01/10/2019-20/10/2019"}, "year first"),
        ({"planet": {"url": "http://planet.example"}}, "planet.url"),
    ],
)
def test_invalid_settings_are_rejected_before_any_request(planet, run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(**overrides)
    assert not planet.requests


def test_plan_needs_no_api_key_and_step_requires_budget(planet, settings, tmp_path, monkeypatch):
    monkeypatch.delenv("PL_API_KEY")
    treecensus.plan("tree-cover", **settings(budget_km2=None))
    with pytest.raises(InputError, match="without a budget"):
        treecensus.step("mosaic", tmp_path / "store", "run")
    assert not planet.requests


@pytest.mark.parametrize(("key", "message"), [("", "PL_API_KEY"), ("WRONGSECRET", "bad key")])
def test_missing_or_invalid_api_key_is_input_error(run, monkeypatch, tmp_path, key, message):
    monkeypatch.setenv("PL_API_KEY", key)
    monkeypatch.setenv("HOME", str(tmp_path))
    status = run()
    assert status.exit_status == 2
    assert message in status.failures["N10E015"].message
    assert "SECRET" not in status.failures["N10E015"].message


def test_minimum_charge_applies_and_raised_budget_fills_gaps(planet, land, run):
    contract = {"min_clip_km2": 5.5}
    assert "Raise `budget_km2`" in run(budget_km2=9, planet=contract).failures["N10E015"].message
    assert not planet.orders
    for _ in range(2):
        partial_mosaic = PublishedMosaic.from_status(run(budget_km2=14, planet=contract))
        assert partial_mosaic.results["flags"] == ["low-coverage", "budget-spent"]
        assert planet.compute_charged_km2(5.5) <= 14
    full_mosaic = assert_mosaic_matches_land(run(budget_km2=20, planet=contract), land)
    assert planet.compute_charged_km2(5.5) <= 20
    assert (
        PublishedMosaic.from_status(run(budget_km2=99, planet=contract)).item.id
        == full_mosaic.item.id
    )


def test_reduced_budget_withholds_reserved_orders(planet, run):
    planet.inject_fault = lambda action, _: 401 if action == "create" else None
    assert run().failures
    planet.inject_fault = lambda *_: None
    assert run(budget_km2=1).failures
    assert not planet.orders


def test_masked_water_is_not_purchased(planet, run, tmp_path, land):
    codes = np.where(land.rasterize_mask(make_offset_box(1600, 0, 3600, 3600)), 80, 30).astype(
        np.uint8
    )
    landcover_path = write_scene(tmp_path / "cover.tif", codes[None], land.transform, "EPSG:32633")
    assert PublishedMosaic.from_status(run(landcover=landcover_path)).results["clear_pct"] > 99
    assert EAST_ID not in planet.ordered_scene_ids
    assert planet.compute_charged_km2() < 9


@pytest.mark.parametrize(("west", "south"), [(179.93, -16.9), (-179.999, 65.2), (-60.07, -0.07)])
def test_clips_are_valid_at_antimeridian_and_south_of_equator(planet, run, west, south):
    """Use a scene that spans the tile edge; its order fails, since only the clip is checked."""
    scene_bounds = shapely.box(west - 0.05, south - 0.05, west + 0.2, south + 0.2)
    world = shapely.box(-180, -90, 180, 90)
    outline = shapely.union_all(
        [translate(scene_bounds, lon_offset) & world for lon_offset in (-360, 0, 360)]
    )
    item = make_scenes()[1].item | {"geometry": outline.__geo_interface__}
    planet.scenes, planet.order_outcomes = (
        {EAST_ID: SimpleNamespace(item=item)},
        {EAST_ID: "failed"},
    )
    area = shapely.box(west, south, west + 0.069, south + 0.069)
    run(aoi=",".join(map(str, area.bounds)), budget_km2=99, reference="none")
    (clip,) = planet.list_clips()
    assert clip.contains(area.buffer(-1e-3))
    assert clip.area < 1.5 * area.area

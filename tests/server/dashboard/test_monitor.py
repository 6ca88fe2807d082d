"""Tests of run snapshots, against `treecensus.status` and hand-computed statistics."""

import shutil
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

import treecensus
from testkit.programs import wait_until
from testkit.services import PRICES, add_attempt
from treecensus.errors import StorageError
from treecensus.io.store import Store
from treecensus.pipeline.plan import Run
from treecensus.pipeline.task import TileTasks
from treecensus.products.registry import PRODUCTS
from treecensus.server.dashboard.monitor import StoreMonitor
from treecensus.server.dashboard.progress import build_overview, get_tile_history

EAST, WEST = "N37W119", "N37W120"


@pytest.fixture
def store_copy(store, tmp_path):
    return shutil.copytree(store, tmp_path / "store")


@pytest.fixture
def planned_run(store, tmp_path):
    treecensus.plan("dead-trees", imagery=store.parent / "mixed", store=tmp_path, name="new")
    return Run.open(str(tmp_path), "new")


def get_snapshot(store, name):
    return StoreMonitor(Store(str(store))).get_run(name).get_snapshot()


def get_task_states(snapshot):
    return {t: {s: task.state for s, task in steps.items()} for t, steps in snapshot.tiles.items()}


def assert_matches_status(snapshot):
    status = treecensus.status(snapshot.index.run.store.url, snapshot.index.run.plan.name)
    assert get_task_states(snapshot) == {name: tile.steps for name, tile in status.tiles.items()}
    assert snapshot.item_ids == {part: ids for part, ids in status.items.items() if ids}
    assert snapshot.state == status.state


@pytest.mark.parametrize("name", ["good", "mixed"])
def test_snapshot_of_finished_run_matches_status(store, name):
    assert_matches_status(get_snapshot(store, name))


def test_replanned_run_keeps_items_with_unchanged_keys(store, store_copy):
    settings = {"imagery": store.parent / "good", "store": store_copy, "copy_imagery": True}
    monitor = StoreMonitor(Store(str(store_copy))).get_run("good")
    for overrides, expected_state in (
        ({"min_area_m2": 7}, "partial"),
        ({"min_area_m2": 40}, "complete"),
    ):
        treecensus.plan("dead-trees", name="good", **settings, **overrides)
        assert_matches_status(snapshot := monitor.get_snapshot())
        assert snapshot.state == expected_state


def test_second_scan_rereads_no_items(store, monkeypatch):
    monitor, read, paths = StoreMonitor(Store(str(store))).get_run("mixed"), Store.read, []
    snapshot = monitor.get_snapshot()
    assert monitor.try_load_attempts(snapshot)
    monkeypatch.setattr(Store, "read", lambda s, path, *a: paths.append(path) or read(s, path, *a))
    assert snapshot.index.scan_tasks() == snapshot.task_states
    assert monitor.try_load_attempts(snapshot)
    assert paths == ["runs/mixed/collection.json"]


def test_slow_scan_runs_in_background_unless_waiting(store, store_copy, monkeypatch):
    monkeypatch.setattr("treecensus.server.dashboard.monitor._SLOW_SCAN_S", 0)
    monitor = StoreMonitor(Store(str(store_copy))).get_run("good")
    settings = {"imagery": store.parent / "good", "store": store_copy, "name": "good"}
    first = monitor.get_snapshot()
    assert monitor.get_snapshot() is first
    treecensus.plan("dead-trees", min_area_m2=7, **settings)
    assert monitor.get_snapshot(wait=False) is first
    assert monitor.get_snapshot().state != first.state


def make_mosaic_task(run, function):
    product = PRODUCTS["dead-trees"]
    return TileTasks(product, run, EAST).build_task(
        replace(product.tile_steps[0], function=function)
    )


def test_running_task_reports_progress_in_heartbeats(planned_run, monkeypatch):
    monkeypatch.setattr("treecensus.pipeline.heartbeat.HEARTBEAT_INTERVAL_S", 0.05)
    release = threading.Event()

    def run_blocking_step(parameters, context):
        context.on_progress(1, 4)
        release.wait(30)
        return PRODUCTS["dead-trees"].tile_steps[0].function(parameters, context)

    def list_attempts():
        history = get_tile_history(get_snapshot(planned_run.store.url, "new"), EAST, PRICES, None)
        return [
            (attempt["state"], attempt["progress"]) for attempt in history["steps"][0]["attempts"]
        ]

    (
        worker := threading.Thread(target=make_mosaic_task(planned_run, run_blocking_step).execute)
    ).start()
    wait_until(lambda: list_attempts() == [("running", 0.25)], 20)
    assert get_snapshot(planned_run.store.url, "new").state == "running"
    release.set()
    worker.join()
    assert list_attempts() == [("done", 1)]


def test_interrupted_task_returns_to_pending(planned_run):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_mosaic_task(planned_run, raise_interrupt).execute()
    assert get_task_states(get_snapshot(planned_run.store.url, "new"))[EAST]["mosaic"] == "pending"


def test_heartbeat_write_error_does_not_fail_task(planned_run, monkeypatch):
    write = Store.write

    def write_except_attempts(self, path, content):
        if "/attempts/" in path:
            raise StorageError("refused")
        write(self, path, content)

    monkeypatch.setattr(Store, "write", write_except_attempts)
    treecensus.step("mosaic", planned_run.store.url, "new")
    assert_matches_status(get_snapshot(planned_run.store.url, "new"))


def test_attempt_without_heartbeat_is_stalled_then_lost_on_retry(store_copy):
    run, now = Run.open(str(store_copy), "mixed"), datetime.now(UTC)
    assert get_task_states(get_snapshot(store_copy, "mixed"))[WEST]["infer"] == "failed"
    add_attempt(run, WEST, "infer", now, now, argo_node="mixed-abc-0-123")
    assert get_task_states(get_snapshot(store_copy, "mixed"))[WEST]["infer"] == "running"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treecensus.pipeline.heartbeat.STALL_TIMEOUT", timedelta())
        assert get_snapshot(store_copy, "mixed").state == "stalled"
    retry_time = datetime.now(UTC)
    add_attempt(run, WEST, "infer", retry_time, retry_time)
    history = get_tile_history(
        get_snapshot(store_copy, "mixed"), WEST, PRICES, "https://argo.example/workflows/trees"
    )
    first, second, third = history["steps"][1]["attempts"]
    assert [first["state"], second["state"], third["state"]] == ["failed", "lost", "running"]
    assert "Could not read" in first["error"]
    assert (
        second["argo"] == "https://argo.example/workflows/trees/mixed-abc-0?nodeId=mixed-abc-0-123"
    )


def test_overview_computes_throughput_remaining_time_and_cost(planned_run):
    """Two workers each finish half a mosaic in 100 s, so a tile takes 3 steps x 200 s."""
    now = datetime.now(UTC)
    for tile in (EAST, WEST):
        add_attempt(planned_run, tile, "mosaic", now - timedelta(seconds=100), now, progress=0.5)
    monitor = StoreMonitor(planned_run.store).get_run("new")
    statistics = build_overview(
        snapshot := monitor.get_snapshot(), PRICES, monitor.try_load_attempts(snapshot)
    )
    assert (statistics["cost_usd"], statistics["busy_s"]) == (2 * 100 * 4, 100)
    assert statistics["left_s"] == pytest.approx(500, rel=1e-3)
    assert statistics["km2_per_hour"] == pytest.approx(
        planned_run.plan.imagery_km2 * 3600 / 600, rel=1e-3
    )


def test_corrupt_run_does_not_hide_other_runs(store_copy):
    (store_copy / "runs/mixed/run.json").write_text("{")
    (store_copy / "runs/.DS_Store").touch()
    snapshots, errors = StoreMonitor(Store(str(store_copy))).get_snapshots()
    assert (list(snapshots), list(errors)) == (["good"], ["mixed"])

"""Task caching, invalidation and failure recovery."""

import errno
import itertools
import json
import math
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

import treecensus
from testkit.imagery import make_centred_transform, write_scene
from testkit.processes import make_inference_nondeterministic
from testkit.results import (
    assert_same_crowns,
    read_exported_crowns,
    run_dead_trees,
    snapshot_mtimes,
)
from treecensus.api.maintenance import verify
from treecensus.errors import InputError, NotReadyError, StorageError
from treecensus.pipeline.plan import Run
from treecensus.pipeline.task import TileTasks
from treecensus.products.registry import PRODUCTS

STEPS = ("mosaic", "infer", "postprocess", "summarize")


@pytest.fixture
def imagery(landscape, tmp_path):
    """A scene in each of two tiles."""
    for name, longitude in {"east": -118.5, "west": -119.5}.items():
        write_scene(
            tmp_path / f"in/{name}.tif", landscape.bands, make_centred_transform(longitude, 37.5)
        )
    return tmp_path / "in"


def count_recomputed_tasks(before, after):
    return [len(set(after.items[step]) - set(before.items[step])) for step in STEPS]


def test_rerun_writes_nothing(imagery, tmp_path):
    first_status = run_dead_trees(imagery, tmp_path)
    before = snapshot_mtimes(tmp_path / "store")
    assert (
        run_dead_trees(imagery, tmp_path)
        == run_dead_trees(tmp_path / "store/../in", tmp_path)
        == first_status
    )
    assert snapshot_mtimes(tmp_path / "store") == before


def test_second_run_reuses_cached_outputs(imagery, tmp_path):
    first_status = run_dead_trees(imagery, tmp_path)
    before = snapshot_mtimes(tmp_path / "store/data")
    assert (
        run_dead_trees(imagery, tmp_path, "again", compute={"window_px": 200}).items
        == first_status.items
    )
    assert snapshot_mtimes(tmp_path / "store/data") == before


def test_threshold_change_does_not_rerun_inference(imagery, tmp_path):
    first_status, second_status = (
        run_dead_trees(imagery, tmp_path),
        run_dead_trees(imagery, tmp_path, min_area_m2=40),
    )
    assert count_recomputed_tasks(first_status, second_status) == [0, 0, 2, 1]
    assert read_exported_crowns(second_status).area_m2.min() >= 40


def test_changed_scene_recomputes_only_its_tile(imagery, landscape, tmp_path):
    first_status = run_dead_trees(imagery, tmp_path)
    write_scene(
        imagery / "west.tif", landscape.bands[:, ::-1], make_centred_transform(-119.5, 37.5)
    )
    assert count_recomputed_tasks(first_status, run_dead_trees(imagery, tmp_path)) == [1, 1, 1, 1]


def test_scene_modified_after_planning_raises_error(imagery, landscape, tmp_path):
    treecensus.plan("dead-trees", imagery=imagery, store=tmp_path / "store", name="run")
    treecensus.step("mosaic", tmp_path / "store", "run")
    write_scene(
        imagery / "west.tif", landscape.bands[:, ::-1], make_centred_transform(-119.5, 37.5)
    )
    with pytest.raises(treecensus.TreecensusError, match="changed since"):
        treecensus.step("infer", tmp_path / "store", "run")


def test_deleted_output_is_recomputed(imagery, tmp_path):
    first_status = run_dead_trees(imagery, tmp_path)
    (deleted_file := next((tmp_path / "store").rglob("energy-*.tif"))).unlink()
    assert treecensus.status(first_status.store, "run").state == "partial"
    assert run_dead_trees(imagery, tmp_path).totals == first_status.totals
    assert deleted_file.exists()


def test_failed_tile_leaves_run_partial_and_other_tiles_done(imagery, tmp_path, cli):
    original_bytes = (imagery / "west.tif").read_bytes()
    (imagery / "west.tif").write_bytes(original_bytes[: len(original_bytes) * 9 // 10])
    run_flags = ("--store", tmp_path / "store", "--name", "run")
    exit_code, output = cli("run", "dead-trees", "--imagery", imagery, *run_flags)
    assert exit_code == 1
    assert "is partial" in output
    assert "N37W120 failed: Could not read" in output
    partial_status = treecensus.status(tmp_path / "store", "run")
    assert set(partial_status.tiles["N37W119"].steps.values()) == {"done"}
    assert partial_status.totals["state"] == "partial"
    collection = json.loads((tmp_path / "store/runs/run/collection.json").read_text())
    assert (collection["treecensus:state"], collection["treecensus:unfinished_tiles"]) == (
        "partial",
        ["N37W120"],
    )
    assert cli("status", *run_flags)[0] == 1
    exit_code, output = cli("export", "totals", tmp_path / "totals.csv", *run_flags)
    assert (exit_code, "omits N37W120" in output) == (1, True)
    assert '"N37W120","missing",,' in (tmp_path / "totals.csv").read_text()

    (imagery / "west.tif").write_bytes(original_bytes)
    repaired_status = run_dead_trees(imagery, tmp_path)
    assert (repaired_status.state, repaired_status.failures) == ("complete", {})
    assert count_recomputed_tasks(partial_status, repaired_status) == [1, 1, 1, 1]


def test_individual_steps_match_full_run(imagery, tmp_path, cli):
    run_flags = ("--store", tmp_path / "stepped", "--name", "run")
    assert cli("plan", "dead-trees", "--imagery", imagery, *run_flags)[0] == 0
    assert treecensus.status(tmp_path / "stepped", "run").state == "planned"
    exit_code, output = cli("step", "infer", "--tile", "N37W119", *run_flags)
    assert (exit_code, "requires mosaic" in output) == (1, True)
    with pytest.raises(NotReadyError):
        treecensus.export("crowns", tmp_path / "a.gpkg", tmp_path / "stepped", "run")
    for step in STEPS[:3]:
        for tile in ("N37W119", "n37w120"):
            assert cli("step", step, "--tile", tile, *run_flags)[0] == 0
    assert cli("step", "summarize", *run_flags)[0] == 0
    assert (
        treecensus.status(tmp_path / "stepped", "run").items
        == run_dead_trees(imagery, tmp_path).items
    )


KILL_AFTER_UPLOAD_SCRIPT = """
import os, signal, sys, treecensus
from treecensus.io.store import Store
upload = Store.upload
def fatal(self, source, path):
    upload(self, source, path)
    if "energy" in path:
        os.kill(os.getpid(), signal.SIGKILL)
Store.upload = fatal
treecensus.run("dead-trees", imagery=sys.argv[1], store=sys.argv[2], name="run")
"""


def test_killed_step_commits_nothing_and_resumes(clean_run, landscape, tmp_path):
    imagery = write_scene(tmp_path / "a.tif", landscape.bands)
    command = [sys.executable, "-c", KILL_AFTER_UPLOAD_SCRIPT, imagery, tmp_path / "store"]
    assert (
        subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}).returncode
        == -signal.SIGKILL
    )
    steps = treecensus.status(tmp_path / "store", "run").tiles["N37W119"].steps
    assert steps == {"mosaic": "done", "infer": "pending", "postprocess": "pending"}
    assert_same_crowns(clean_run, run_dead_trees(imagery, tmp_path))


def test_run_supports_fsspec_memory_store(clean_run, landscape, tmp_path):
    imagery = write_scene(tmp_path / "a.tif", landscape.bands)
    assert_same_crowns(
        clean_run,
        treecensus.run(
            "dead-trees", imagery=imagery, store=f"memory://{tmp_path.name}", name="run"
        ),
    )


@pytest.mark.parametrize(
    ("root", "message"),
    [({"treecensus:format_version": 2}, "Upgrade"), ({"id": "mine"}, "not written by treecensus")],
)
def test_newer_store_or_foreign_catalog_is_rejected_unmodified(imagery, tmp_path, root, message):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/catalog.json").write_text(json.dumps(root))
    before = snapshot_mtimes(tmp_path / "store")
    with pytest.raises(InputError, match=message):
        run_dead_trees(imagery, tmp_path)
    assert snapshot_mtimes(tmp_path / "store") == before


def test_item_is_rewritten_after_another_run_recomputes_its_assets(imagery, tmp_path, monkeypatch):
    run_dead_trees(imagery, tmp_path)
    for deleted_file in (tmp_path / "store").rglob("energy-*.tif"):
        deleted_file.unlink()
    make_inference_nondeterministic(monkeypatch.setattr)
    run_dead_trees(imagery, tmp_path, "other")
    assert treecensus.status(tmp_path / "store", "run").state == "partial"
    assert run_dead_trees(imagery, tmp_path).state == "complete"
    assert verify(tmp_path / "store", quick=True).problems == []


@pytest.fixture
def mosaic_task(imagery, tmp_path):
    treecensus.plan("dead-trees", imagery=imagery, store=tmp_path / "store", name="run")
    product = PRODUCTS["dead-trees"]
    chain = TileTasks(product, Run.open(str(tmp_path / "store"), "run"), "N37W119")
    return chain.build_task(product.tile_steps[0])


def fail_hard_links(monkeypatch, error_number, failure_count=math.inf):
    """Make the first `failure_count` exclusive creates on a local disk raise `error_number`."""
    link, call_counter = os.link, itertools.count()

    def link_or_raise(source, target):
        if next(call_counter) < failure_count:
            raise OSError(error_number, os.strerror(error_number))
        link(source, target)

    monkeypatch.setattr(os, "link", link_or_raise)


def test_record_create_error_is_reported_without_overwrite(mosaic_task, monkeypatch):
    fail_hard_links(monkeypatch, errno.EIO)
    with pytest.raises(StorageError, match=r"Could not create .*output\.json"):
        mosaic_task.execute()
    assert mosaic_task.read_cached_output() is None
    assert "output.json" in mosaic_task.read_failure().message


def test_transient_record_create_error_is_retried(mosaic_task, monkeypatch):
    fail_hard_links(monkeypatch, errno.EIO, failure_count=1)
    assert mosaic_task.execute() == mosaic_task.read_committed_output()


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.ENOSYS])
def test_record_is_written_without_exclusive_create(mosaic_task, monkeypatch, error_number):
    fail_hard_links(monkeypatch, error_number)
    assert mosaic_task.execute() == mosaic_task.read_committed_output()


@pytest.mark.parametrize("has_exclusive_create", [True, False])
def test_concurrent_record_is_kept(mosaic_task, monkeypatch, has_exclusive_create):
    if not has_exclusive_create:
        fail_hard_links(monkeypatch, errno.EPERM)
    entries = []

    def compute_after_other_worker(parameters, context):
        entries.append(mosaic_task.execute())
        return mosaic_task.step.function(parameters, context) | {"worker": "second"}

    step = replace(mosaic_task.step, function=compute_after_other_worker)
    assert (
        [replace(mosaic_task, step=step).execute()] == entries == [mosaic_task.read_cached_output()]
    )


def test_damaged_record_is_replaced(mosaic_task):
    mosaic_task.run.store.overwrite(f"{mosaic_task.output_prefix}/output.json", b"{")
    assert mosaic_task.execute() == mosaic_task.read_cached_output()

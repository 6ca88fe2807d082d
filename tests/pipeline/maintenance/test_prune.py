"""Tests of which files pruning deletes and in what order, and of plan history."""

import json
import os
import shutil
from datetime import UTC, datetime

import pytest
import s3fs

import treecensus
from testkit.results import read_exported_crowns, snapshot_mtimes
from testkit.services import add_attempt
from treecensus.api.maintenance import history, prune, restore, verify
from treecensus.errors import TreecensusError
from treecensus.io.store import Store
from treecensus.pipeline.plan import Run

CHANGED_SETTINGS = {"min_area_m2": 30}


def list_files(store):
    return {str(path.relative_to(store)) for path in store.rglob("*") if path.is_file()}


def list_result_files(store):
    """List all files except attempt records and indexes, whose names depend on the time."""
    return {
        name for name in list_files(store) if "/attempts/" not in name and "/items-" not in name
    }


def backdate_files(store):
    for path in store.rglob("*"):
        os.utime(path, (1e9, 1e9))


def test_prune_lists_then_deletes_only_superseded_files(store, rerun, settings, tmp_path, cli):
    second_status = rerun(**CHANGED_SETTINGS)
    before = snapshot_mtimes(store)
    exit_code, cli_output = cli("prune", "--store", store)
    assert (exit_code, snapshot_mtimes(store)) == (0, before)
    listed_paths, initial_paths = set(cli_output.splitlines()[:-1]), list_files(store)
    assert cli("prune", "--store", store, "--delete")[0] == 0
    assert initial_paths - list_files(store) == listed_paths
    treecensus.run(
        "dead-trees", name="run", **settings | CHANGED_SETTINGS | {"store": tmp_path / "fresh"}
    )
    assert list_result_files(store) == list_result_files(tmp_path / "fresh")
    assert len(list(store.glob("runs/run/items-*"))) == 1
    assert all(any(path.iterdir()) for path in store.rglob("*") if path.is_dir())
    assert verify(store, quick=True).problems == []
    assert len(read_exported_crowns(second_status)) == second_status.totals["dead_trees"]
    assert "nothing to prune" in cli("prune", "--store", store, "--grace-hours=0")[1]


@pytest.mark.parametrize("command", ["run", "plan"])
def test_prune_keeps_outputs_shared_with_other_runs(
    store, initial_status, rerun, settings, command
):
    options = {"estimate": False} if command == "plan" else {}
    getattr(treecensus, command)("dead-trees", name="twin", **settings, **options)
    rerun(**CHANGED_SETTINGS)
    deleted_files = prune(store, delete=True, grace_hours=0).files
    assert deleted_files
    assert not [path for path in deleted_files if path.startswith("data/")]
    assert rerun(name="twin").items == initial_status.items


def test_prune_keeps_earlier_results_until_new_plan_completes(store, settings):
    treecensus.plan("dead-trees", name="run", estimate=False, **settings, **CHANGED_SETTINGS)
    result = prune(store, grace_hours=0)
    assert (result.files, list(result.kept)) == ({}, ["run"])


def test_prune_keeps_files_of_running_earlier_plan(store, rerun):
    earlier_run, now = Run.open(str(store), "run"), datetime.now(UTC)
    rerun(**CHANGED_SETTINGS)
    add_attempt(earlier_run, "N37W119", "infer", now, now)
    assert prune(store).files == {}
    backdate_files(store)
    assert prune(store).files


def test_prune_never_deletes_user_files_or_planet_orders(store, rerun):
    old_directory = min(store.glob("data/postprocess/*/*"))
    protected_paths = [
        *(store / name for name in ("notes.txt", "data/mine.tif", "runs/run/infer/notes.json")),
        store / "planet/ledgers/N37W119/000001.json",
        store / "planet/orders/a/scene.0123abcd.tif",
        store / "data/expected-mortality/0123456789abcdef/grid.0123abcd.tif",
        store / "runs/run/survey/sample-0123456789abcdef/table.0123abcd.parquet",
        min(store.glob("runs/run/plans/*")) / "notes.txt",
        old_directory / "crowns.0123abcd.parquet.aux.xml",
    ]
    rerun(**CHANGED_SETTINGS)
    for path in protected_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    backdate_files(store)
    prune(store, delete=True)
    assert all(path.exists() for path in protected_paths)
    assert list(old_directory.iterdir()) == protected_paths[-1:]


def test_prune_keeps_derived_from_sources(store, initial_status, rerun):
    summary = store / f"runs/run/summarize/{initial_status.items['summarize'][0]}.json"
    source = {"rel": "derived_from", "href": f"../../run/summarize/{summary.name}"}
    (item := store / "runs/run-fire/expected-mortality/plots-0123abcd.json").parent.mkdir(
        0o777, True
    )
    item.write_text(json.dumps({"links": [source]}))
    rerun(**CHANGED_SETTINGS)
    assert [path for path in prune(store).files if "/plans/" not in path] == [
        path for path in prune(store).files if "/items-" in path
    ]


def test_prune_deletes_orphaned_files_after_grace_period(store):
    output_directory = min(store.glob("data/infer/*/*"))
    orphans = [
        output_directory / "energy-001.0123abcd.tif",
        output_directory / f".{'0' * 32}.partial",
    ]
    orphans.append(store / f"data/infer/N37W119/{'0' * 16}/energy-001.0123abcd.tif")
    for path in orphans:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert prune(store).files == {}
    backdate_files(store)
    assert {store / path for path in prune(store).files} == set(orphans)
    shutil.rmtree(store / "runs/run")
    prune(store, delete=True)
    assert list_files(store) == {"catalog.json"}


def test_prune_deletes_items_before_their_link_targets(store, rerun):
    rerun(**CHANGED_SETTINGS)
    order = [store / path for path in prune(store).files]
    items = [path for path in order if path.parent.name in ("postprocess", "summarize")]
    assert len(items) == 3
    for path in items:
        item = json.loads(path.read_text())
        for reference in (*item["assets"].values(), *item["links"]):
            if (target := (path.parent / reference["href"]).resolve()) in order:
                assert order.index(path) < order.index(target)


def test_prune_aborts_when_run_is_planned_concurrently(store, initial_status, rerun):
    rerun(**CHANGED_SETTINGS)
    with pytest.raises(TreecensusError, match="planned concurrently"):
        prune(store, delete=True, on_progress=lambda *_: rerun(name="twin"))
    assert treecensus.status(store, "twin").items == initial_status.items
    assert verify(store, quick=True).problems == []


@pytest.mark.parametrize("pattern", ["run.json", "infer/N*.json"])
def test_prune_deletes_nothing_if_any_run_is_unreadable(store, rerun, pattern, cli):
    rerun(name="twin")
    rerun(**CHANGED_SETTINGS)
    min(store.glob(f"runs/twin/{pattern}")).write_text("{")
    before = list_files(store)
    exit_code, cli_output = cli("prune", "--store", store, "--delete")
    assert (exit_code, "twin" in cli_output, list_files(store)) == (1, True, before)


def test_prune_on_s3_matches_local_prune(store, rerun, bucket):
    rerun(**CHANGED_SETTINGS)
    s3fs.S3FileSystem().put(f"{store}/", f"{bucket}/[a] store/", recursive=True)
    prune(store, delete=True)
    prune(f"{bucket}/[a] store", delete=True)
    assert Store(f"{bucket}/[a] store").walk("").keys() == list_files(store)


def test_restore_reinstates_earlier_results_by_plan_key(store, initial_status, rerun, cli):
    data = snapshot_mtimes(store / "data/postprocess")
    second_status = rerun(**CHANGED_SETTINGS)
    old_plan, new_plan = history(store, "run")
    assert (old_plan.totals, new_plan.totals, new_plan.is_current) == (
        initial_status.totals,
        second_status.totals,
        True,
    )
    assert initial_status.totals != second_status.totals
    exit_code, cli_output = cli(
        "history", "--store", store, "--name", "run", "--restore", old_plan.key
    )
    assert (exit_code, "min_area_m2" in cli_output, "product" in cli_output) == (0, True, False)
    restored_status = treecensus.status(store, "run")
    assert (restored_status.items, len(read_exported_crowns(restored_status))) == (
        initial_status.items,
        initial_status.totals["dead_trees"],
    )
    assert verify(store, quick=True).problems == []
    assert {p: t for p, t in data.items() if p.is_file()}.items() <= snapshot_mtimes(store).items()
    assert restore(store, "run", new_plan.key).totals == second_status.totals
    assert cli("history", "--store", store, "--name", "run", "--restore", "../x")[0] == 2

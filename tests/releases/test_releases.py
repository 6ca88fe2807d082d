"""Stores and models of earlier releases still open, and newer formats are rejected."""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.numpy
import typer

import treecensus
from testkit.cover import read_tree_mask
from testkit.results import read_exported_crowns, snapshot_mtimes
from testkit.services import serve_in_thread
from treecensus.api.maintenance import history, prune, verify
from treecensus.cli.main import app
from treecensus.products.registry import PRODUCTS

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def release(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


def check_results(release):
    store, expected = release / "store", json.loads((release / "expected.json").read_text())
    runs = {product: treecensus.status(store, product) for product in PRODUCTS}
    for product, status in runs.items():
        assert status.state == "complete"
        assert status.totals == expected[product]["totals"]
        assert status.items == expected[product]["items"]
    assert (
        len(read_exported_crowns(runs["dead-trees"])) == runs["dead-trees"].totals["dead_trees"] > 0
    )
    assert (read_tree_mask(runs["tree-cover"]) == 1).sum() == expected["tree-cover"]["tree_px"] > 0
    return store, expected


def test_released_store_is_readable_and_not_modified(release, tmp_path):
    assert ARCHIVES
    before = snapshot_mtimes(release)
    store, expected = check_results(release)
    for name, layer in {"dead-trees": "count-100m", "tree-cover": "cover-pct-100m"}.items():
        for export_layer, suffix in {layer: "tif", "mosaic": "tif", "totals": "csv"}.items():
            treecensus.export(export_layer, tmp_path / f"{export_layer}.{suffix}", store, name)
        assert [plan.is_current for plan in history(store, name)] == [True]
    assert (verify(store).problems, prune(store).files) == ([], {})
    with serve_in_thread(store) as server:
        runs = server.get("/api/runs").json()["runs"]
        assert {run["name"]: run["state"] for run in runs} == dict.fromkeys(PRODUCTS, "complete")
        items = server.get("/stac/search?limit=99").json()["features"]
        assert len(items) == sum(
            len(ids) for run in expected.values() for ids in run["items"].values()
        )
        for asset in (a for item in items for a in item["assets"].values() if "file:size" in a):
            assert len(server.get(asset["href"]).content) == asset["file:size"]
        for name, layer in {"dead-trees": "imagery", "tree-cover": "tree-mask"}.items():
            assert (
                server.get(f"/api/runs/{name}/layers/{layer}/13/1399/3174.png").status_code == 200
            )
    assert snapshot_mtimes(release) == before


@pytest.mark.parametrize("product", PRODUCTS)
def test_released_model_reproduces_totals(release, tmp_path, product):
    totals = json.loads((release / "expected.json").read_text())[product]["totals"]
    status = treecensus.run(
        product,
        imagery=release / f"{product}_20200715.tif",
        model=release / f"{product}.safetensors",
        store=release / "store",
        name="again",
        compute={"precision": "fp32"},
    )
    metric = {"dead-trees": "dead_trees", "tree-cover": "tree_cover_pct"}[product]
    assert status.totals[metric] == pytest.approx(totals[metric], rel=0.02)


def test_newer_step_versions_read_store_but_reject_its_plan(release, monkeypatch, cli):
    def bump_version(step):
        def build_parameters(*args):
            old_parameters = step.build_parameters(*args)
            return type("Grown", (type(old_parameters),), {"__annotations__": {"new": int}})(
                **dict(old_parameters), new=1
            )

        return replace(step, version=step.version + 1, build_parameters=build_parameters)

    for name, product in PRODUCTS.items():
        steps = [bump_version(step) for step in product.tile_steps]
        new_product = replace(
            product, tile_steps=steps, summary_step=bump_version(product.summary_step)
        )
        monkeypatch.setitem(PRODUCTS, name, new_product)
    store, _ = check_results(release)
    assert prune(store, grace_hours=0).files == {}
    shutil.rmtree(store / "data/infer")
    exit_code, cli_output = cli("step", "infer", "--store", store, "--name=dead-trees")
    assert (exit_code, "planned by another version" in cli_output) == (2, True)


def find_commands_with_flag(flag):
    commands = typer.main.get_command(app).commands
    return {
        name for name, command in commands.items() if any(flag in p.opts for p in command.params)
    }


def test_every_command_rejects_newer_store_format(release, cli, monkeypatch):
    root = json.loads((path := release / "store/catalog.json").read_text())
    path.write_text(json.dumps(root | {"treecensus:format_version": 99}))
    monkeypatch.chdir(release)
    name, imagery = "--name=dead-trees", "--imagery=dead-trees_20200715.tif"
    commands = {
        "run": ("dead-trees", imagery, name),
        "plan": ("dead-trees", imagery, name),
        "step": ("infer", name),
        "status": (name,),
        "export": ("crowns", "out.gpkg", name),
        "serve": ("--port=0",),
        "index": (),
        "verify": ("--repair",),
        "prune": ("--delete",),
        "history": (name,),
        "change": ("out", name, "--name=other"),
        "validate": ("heights", "tree-cover_20200715.tif", "--name=tree-cover"),
        "sample": ("out.gpkg", name),
        "estimate": ("expected.json", name),
        "suggest": ("out.gpkg", name),
        "report": (name,),
    }
    before = snapshot_mtimes(release)
    for command in find_commands_with_flag("--store"):
        exit_code, cli_output = cli(command, *commands[command], "--store=store")
        assert (exit_code, "store format 99" in cli_output) == (2, True), (command, cli_output)
    assert snapshot_mtimes(release) == before


def test_every_command_rejects_newer_model_format(release, cli, monkeypatch):
    monkeypatch.chdir(release)
    card = json.dumps({"format_version": 99, "from_the_future": True})
    safetensors.numpy.save_file({}, "new.safetensors", {"treecensus": card})
    imagery, model = "--imagery=tree-cover_20200715.tif", "--model=new.safetensors"
    store_args, chm_arg = ("--store=out", "--name=a"), "--chm=tree-cover_20200715.tif"
    for command, *arguments in (
        ("run", imagery, model, *store_args),
        ("run", imagery, "--forest-model=new.safetensors", *store_args),
        ("plan", imagery, model, *store_args),
        ("evaluate", imagery, chm_arg, model),
        ("train", imagery, chm_arg, "--init=new.safetensors", "--out=next.safetensors"),
        ("card", model),
    ):
        exit_code, cli_output = cli(command, "tree-cover", *arguments)
        assert (exit_code, "model format 99" in cli_output) == (2, True), (command, cli_output)

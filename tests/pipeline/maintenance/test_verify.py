"""Tests that verify detects each kind of corruption, and that repair plus a rerun fixes it."""

import hashlib
import json

import numpy as np
import pytest
import rasterio.shutil
import s3fs

import treecensus
from testkit.imagery import write_scene
from testkit.results import snapshot_mtimes
from treecensus.api.maintenance import verify


def find_first(store, pattern):
    return min(store.glob(pattern))


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-40] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def remove_file(path):
    path.unlink()


def make_json_editor(mutate):
    def edit_file(path):
        mutate(document := json.loads(path.read_text()))
        path.write_text(json.dumps(document))

    return edit_file


def test_verify_passes_intact_store_without_writing(store, cli):
    for name in ("runs/notes.txt", "runs/run/infer/notes.json", "runs/run/.DS_Store"):
        (store / name).write_text("mine")
    before = snapshot_mtimes(store)
    exit_code, cli_output = cli("verify", "--store", store, "--repair")
    assert (exit_code, "Problems: none" in cli_output) == (0, True), cli_output
    files = [p for p in store.rglob("*") if p.suffix in (".tif", ".parquet", ".safetensors")]
    assert verify(store).files == len(files) + len(list(store.rglob("manifest*")))
    assert snapshot_mtimes(store) == before


ITEM_PATTERN = "runs/run/infer/N*.json"
CORRUPTIONS = {
    "a flipped bit": ("data/infer/*/*/*.tif", flip_bit, "checksum"),
    "a cut table": ("data/postprocess/*/*/crowns*", truncate_file, "size"),
    "a lost grid": ("data/summarize/*/*.tif", remove_file, "missing"),
    "a spoilt model": ("data/model/*/*", flip_bit, "checksum"),
    "a spoilt index": ("runs/run/items-*", flip_bit, "checksum"),
    "a cut record": ("data/mosaic/*/*/output.json", truncate_file, "incomplete"),
    "a cut item": (ITEM_PATTERN, truncate_file, "stac"),
    "no geometry": (ITEM_PATTERN, make_json_editor(lambda item: item.pop("geometry")), "stac"),
    "no extensions": (
        ITEM_PATTERN,
        make_json_editor(lambda item: item.pop("stac_extensions")),
        "stac",
    ),
    "a bad field": (
        ITEM_PATTERN,
        make_json_editor(lambda i: i["properties"].update({"proj:code": 5})),
        "stac",
    ),
    "a lost scene": ("runs/run/scenes/east*", remove_file, "catalog"),
    "an unlisted item": (
        "runs/run/infer/coll*",
        make_json_editor(lambda c: c["links"].pop()),
        "catalog",
    ),
    "an unlisted run": ("catalog.json", make_json_editor(lambda c: c["links"].pop()), "catalog"),
    "a lost root": ("catalog.json", remove_file, "stac"),
    "a cut plan": ("runs/run/plans/*/tiles.jsonl", truncate_file, "plan"),
    "a cut pointer": ("runs/run/run.json", truncate_file, "plan"),
}


@pytest.mark.parametrize(
    ("pattern", "corrupt_file", "expected_kind"), CORRUPTIONS.values(), ids=CORRUPTIONS
)
def test_corruption_is_detected_and_repaired(
    store, initial_status, rerun, pattern, corrupt_file, expected_kind
):
    corrupt_file(find_first(store, pattern))
    quick = expected_kind != "checksum"
    assert expected_kind in {problem.kind for problem in verify(store, quick=quick).problems}
    verify(store, quick=quick, repair=True)
    assert rerun().items == initial_status.items
    assert verify(store, quick=quick).problems == []


def test_repair_covers_all_runs_and_rerun_recreates_only_damaged_files(
    store, initial_status, rerun, cli
):
    rerun(name="twin")
    flip_bit(raster := find_first(store, "data/infer/*/*/*.tif"))
    assert cli("verify", "--store", store, "--quick")[0] == 0
    exit_code, cli_output = cli("verify", "--store", store, "--name", "run")
    assert (exit_code, raster.name in cli_output, "--repair" in cli_output) == (1, True, True)
    exit_code, cli_output = cli("verify", "--store", store, "--name", "run", "--repair")
    assert (exit_code, "has not finished 1 of 2 tiles" in cli_output) == (1, True)
    assert [(p.kind, p.path) for p in verify(store).problems] == [
        ("incomplete", "runs/run"),
        ("incomplete", "runs/twin"),
    ]
    before = {path for path in store.glob("data/**/*") if path.is_file()}
    assert rerun().totals == rerun(name="twin").totals == initial_status.totals
    new_paths = {path for path in store.glob("data/**/*") if path.is_file()} - before
    assert new_paths == {raster, raster.with_name("output.json")}
    assert cli("verify", "--store", store)[0] == 0


@pytest.mark.parametrize("defect", ["layout", "place"])
def test_verify_rejects_invalid_cog_with_matching_checksum(store, defect):
    item = json.loads((path := find_first(store, ITEM_PATTERN)).read_text())
    (asset,) = item["assets"].values()
    raster = path.parent / asset["href"]
    if defect == "place":
        asset["proj:transform"][2] += 0.6
    else:
        rasterio.shutil.copy(raster, plain_tiff := store / "plain.tif", driver="GTiff")
        with rasterio.open(plain_tiff, "r+") as dataset:
            dataset.build_overviews([2])
        content = plain_tiff.replace(raster).read_bytes()
        asset["file:checksum"] = "1220" + hashlib.sha256(content).hexdigest()
        asset["file:size"] = len(content)
    path.write_text(json.dumps(item))
    assert "cog" in {problem.kind for problem in verify(store).problems}


def test_repair_removes_corrupt_file_on_s3(store, bucket, cli):
    flip_bit(raster := find_first(store, "data/mosaic/*/*/imagery*"))
    s3fs.S3FileSystem().put(f"{store}/", f"{bucket}/a store/", recursive=True)
    exit_code, cli_output = cli("verify", "--store", f"{bucket}/a store", "--json", "--repair")
    assert (exit_code, json.loads(cli_output)["removed"]) == (1, [str(raster.relative_to(store))])


def test_verify_and_prune_reject_unknown_store_or_run(store, tmp_path, cli):
    for command in ("verify", "prune"):
        for arguments in (
            [tmp_path],
            [tmp_path / "typo"],
            [store, "--name=other"],
            [store, "--name=.."],
        ):
            assert cli(command, "--store", *arguments)[0] == 2


def test_verify_accepts_raster_exactly_one_block_wide(tmp_path):
    imagery = write_scene(tmp_path / "a.tif", np.full((4, 600, 512), 90, np.uint8))
    settings = {"store": tmp_path / "store", "name": "a", "copy_imagery": True, "until": "mosaic"}
    treecensus.run("dead-trees", imagery=imagery, **settings)
    with rasterio.open(find_first(tmp_path, "store/data/mosaic/*/*/imagery-*.tif")) as file:
        assert file.shape == (600, 512)

    assert verify(tmp_path / "store").problems == []

import numpy as np
import pandas
import pyogrio
import pystac
import pytest
import rasterio
import rasterio.features
from pyproj import Transformer
from rio_cogeo import cog_validate
from scipy import ndimage

import treecensus
from testkit.cover import (
    compute_mask_iou,
    make_farmland,
    make_farmland_transform,
    read_tree_mask,
    run_tree_cover,
)
from testkit.imagery import shift_transform, write_scene, write_split_scene
from testkit.results import read_exported_crowns, read_exported_grid, snapshot_mtimes


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cover")
    return run_tree_cover(
        write_scene(directory / "a.tif", make_farmland().bands, make_farmland_transform()),
        directory,
        crowns=True,
    )


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path / "a.tif", make_farmland().bands, make_farmland_transform())


def test_tree_mask_is_1_m_cog_matching_true_trees(cli, baseline_run, tmp_path):
    out = tmp_path / "mask.tif"
    assert (
        cli("export", "tree-mask", out, "--store", baseline_run.store, "--name", baseline_run.name)[
            0
        ]
        == 0
    )
    assert cog_validate(out, strict=True, quiet=True)[0]
    with rasterio.open(out) as dataset:
        assert (dataset.transform, dataset.nodata, dataset.dtypes) == (
            make_farmland_transform(pixel_m=1),
            255,
            ("uint8",),
        )
        mask = dataset.read(1)
    assert np.unique(mask).tolist() == [0, 1]
    assert compute_mask_iou(mask, make_farmland().tree_mask) > 0.7
    assert baseline_run.totals["tree_cover_ha"] == pytest.approx(mask.sum() / 1e4, rel=1e-3)
    assert baseline_run.totals["observed_ha"] == pytest.approx(mask.size / 1e4, rel=1e-3)


def test_every_output_records_model_training_data(baseline_run, tmp_path):
    training_data = treecensus.model_card("tree-cover").training_data
    assert "NAIP" in training_data
    outputs = {
        "tree-mask": "a.tif",
        "cover-pct-100m": "b.tif",
        "totals": "c.csv",
        "crowns": "d.gpkg",
    }
    for layer, name in outputs.items():
        treecensus.export(layer, tmp_path / name, baseline_run.store, baseline_run.name)
    items = pystac.Catalog.from_file(f"{baseline_run.store}/catalog.json").get_items(recursive=True)
    steps = ("infer", "postprocess", "summarize")
    items = [item for item in items if item.properties.get("treecensus:step") in steps]
    assert [item.properties["treecensus:results"]["trained_on"] for item in items] == [
        training_data
    ] * 3
    hrefs = [asset.get_absolute_href() for item in items for asset in item.assets.values()]
    for path in (
        tmp_path / "a.tif",
        tmp_path / "b.tif",
        *(href for href in hrefs if href[-4:] == ".tif"),
    ):
        with rasterio.open(path) as dataset:
            assert dataset.tags()["TREECENSUS_TRAINED_ON"] == training_data
    assert set(pandas.read_csv(tmp_path / "c.csv")["trained_on"]) == {training_data}
    assert training_data in pyogrio.read_info(tmp_path / "d.gpkg")["layer_metadata"]["DESCRIPTION"]


def test_fine_imagery_is_mapped_up_to_its_edges(baseline_run, tmp_path):
    """On each side, the file covers only 1.2 m of the outermost mosaic pixel."""
    transform = shift_transform(make_farmland_transform(pixel_m=0.6), 3, 3)
    fine_scene = write_scene(
        tmp_path / "a.tif", make_farmland().fine_bands[:, 3:-3, 3:-3], transform
    )
    mask = read_tree_mask(run_tree_cover(fine_scene, tmp_path))[1:-1, 1:-1]
    assert (mask != 255).all()
    assert compute_mask_iou(mask, read_tree_mask(baseline_run)[2:-2, 2:-2]) > 0.97


def test_results_are_independent_of_tile_file_and_window_splits(baseline_run, tmp_path):
    """Split the input into four tiles, nine files and 64-pixel windows."""
    transform = make_farmland_transform(-118, 37)
    files = write_split_scene(
        tmp_path / "in", make_farmland().bands, transform, "EPSG:26911", [50, 99], [33, 70]
    )
    split_run = run_tree_cover(
        files, tmp_path, crowns=True, compute={"precision": "fp32", "window_px": 64}
    )
    assert len(split_run.tiles) == 4
    assert (
        read_tree_mask(split_run) != read_tree_mask(baseline_run)
    ).sum() <= 2  # rounding, at the threshold
    assert split_run.totals["observed_ha"] == pytest.approx(
        baseline_run.totals["observed_ha"], rel=1e-3
    )
    assert sorted(read_exported_crowns(split_run).area_m2) == pytest.approx(
        sorted(read_exported_crowns(baseline_run).area_m2), abs=1
    )

    rows, columns = np.indices((mask := read_tree_mask(split_run)).shape) + 0.5
    for cell_m in (30, 100, 1000):
        cover_pct, grid_transform, crs = read_exported_grid(split_run, f"cover-pct-{cell_m}m")
        observed_m2, *_ = read_exported_grid(split_run, f"observed-area-{cell_m}m")
        x, y = Transformer.from_crs("EPSG:26911", crs).transform(
            transform.c + columns.ravel(), transform.f - rows.ravel()
        )
        cells = (
            ((grid_transform.f - y) // cell_m).astype(int),
            ((x - grid_transform.c) // cell_m).astype(int),
        )
        sums = np.zeros((2, *cover_pct.shape))
        np.add.at(sums[0], cells, mask.ravel())
        np.add.at(sums[1], cells, 1)
        assert observed_m2.sum() == pytest.approx(split_run.totals["observed_ha"] * 1e4, abs=1)
        observed_m2 *= mask.size / observed_m2.sum()
        assert (cover_pct * observed_m2).sum() / 100 == pytest.approx(mask.sum(), rel=1e-4)
        assert np.abs(observed_m2.filled(0) - sums[1]).max() <= 5
        assert np.abs((cover_pct * observed_m2).filled(0) / 100 - sums[0]).max() <= 5
        assert (cover_pct.mask == observed_m2.mask).all()
        assert observed_m2.min() > 0


def test_crowns_are_small_connected_components_of_mask(baseline_run):
    labels, count = ndimage.label(read_tree_mask(baseline_run) == 1, np.ones((3, 3)))
    small_areas = [
        ndimage.binary_fill_holes(labels[slices] == label).sum()
        for label, slices in enumerate(ndimage.find_objects(labels), start=1)
        if (labels == label).sum() <= 2000 and max(labels[slices].shape) <= 96
    ]
    crowns = read_exported_crowns(baseline_run)
    assert 10 < len(small_areas) < count
    assert sorted(crowns.area_m2) == sorted(small_areas)
    assert crowns.is_valid.all()
    assert crowns.trees.tolist() == pytest.approx(np.maximum(crowns.area_m2 / 200, 1), abs=0.006)
    assert baseline_run.totals["crowns"] == len(crowns)


def test_mask_across_utm_zones_uses_equal_area_crs(baseline_run, tmp_path):
    for longitude, crs in ((-120.5, "EPSG:26910"), (-119.5, "EPSG:26911")):
        write_scene(
            tmp_path / f"in/{crs[5:]}.tif",
            make_farmland().bands,
            make_farmland_transform(longitude, 37.5, crs),
            crs,
        )
    status = run_tree_cover(tmp_path / "in", tmp_path)
    treecensus.export("tree-mask", out := tmp_path / "mask.tif", status.store, status.name)
    with rasterio.open(out) as dataset:
        assert (dataset.crs, dataset.res) == ("EPSG:5070", (1, 1))
        counts = np.zeros(256, int)
        for (row, column), window in dataset.block_windows():
            if dataset.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", bidx=1):
                counts += np.bincount(dataset.read(1, window=window).ravel(), minlength=256)
    assert counts[:2] == pytest.approx(
        2 * np.bincount(read_tree_mask(baseline_run).ravel()), rel=0.005
    )
    assert out.stat().st_size < 1e6
    treecensus.export("tree-mask", out, status.store, status.name, tiles=["n37w120"])
    with rasterio.open(out) as dataset:
        assert (dataset.crs, dataset.shape) == ("EPSG:26911", (360, 480))


def test_water_and_gaps_are_unobserved(baseline_run, tmp_path):
    bands = make_farmland().bands.copy()
    bands[:, 80:100, 20:50] = 0
    codes = np.full((1, 60, 80), 40, np.uint8)
    codes[:, 10:20, 30:60], codes[:, 30:, 40:] = 80, 50
    landcover = write_scene(tmp_path / "worldcover.tif", codes, make_farmland_transform(pixel_m=6))
    status = run_tree_cover(
        write_scene(tmp_path / "a.tif", bands, make_farmland_transform()),
        tmp_path,
        landcover=landcover,
    )
    expected = np.zeros((360, 480), bool)
    expected[240:300, 60:150] = expected[60:120, 180:360] = True
    mask = read_tree_mask(status)
    assert ((mask == 255) == expected).all()
    assert compute_mask_iou(mask[~expected], read_tree_mask(baseline_run)[~expected]) > 0.98
    assert status.totals["observed_ha"] == pytest.approx((~expected).sum() / 1e4, rel=1e-3)


def test_crowns_are_optional_and_reuse_inference(cli, scene, tmp_path):
    first_run = run_tree_cover(scene, tmp_path)
    run_flags = "--store", first_run.store, "--name", first_run.name
    exit_code, output = cli("export", "crowns", tmp_path / "c.gpkg", *run_flags)
    assert (exit_code, "--crowns" in output) == (2, True)
    assert run_tree_cover(scene, tmp_path, crowns=True).items["infer"] == first_run.items["infer"]
    strict_run = run_tree_cover(scene, tmp_path, min_confidence=0.95)
    assert strict_run.totals["tree_cover_ha"] < 0.95 * first_run.totals["tree_cover_ha"]
    initial_files = snapshot_mtimes(tmp_path)
    run_tree_cover(scene, tmp_path, min_confidence=0.95)
    assert snapshot_mtimes(tmp_path) == initial_files


def test_treeless_scene_has_no_crowns_and_zero_cover(tmp_path):
    meadow = np.broadcast_to(np.uint8([128, 148, 96, 200])[:, None, None], (4, 20, 20))
    status = run_tree_cover(
        write_scene(tmp_path / "a.tif", meadow, make_farmland_transform()), tmp_path, crowns=True
    )
    assert (status.totals["tree_cover_pct"], len(read_exported_crowns(status))) == (0, 0)
    assert read_exported_grid(status, "cover-pct-30m")[0].max() == 0


def test_reflectance_requires_explicit_model_except_for_mosaic(cli, tmp_path):
    values = np.rint(make_farmland().bands * (10000 / 255)).astype(np.uint16)
    imagery_flags = (
        "--imagery",
        write_scene(tmp_path / "a.tif", values, make_farmland_transform()),
        "--scale",
        10000,
    )
    run_flags = "--store", tmp_path / "store", "--name", "a"
    for command in ("plan", "run"):
        exit_code, output = cli(command, "tree-cover", *imagery_flags, *run_flags)
        assert (exit_code, "docs/own-model.md" in output) == (2, True)
    assert not (tmp_path / "store").exists()

    exit_code, output = cli("run", "tree-cover", *imagery_flags, *run_flags, "--until", "mosaic")
    assert (exit_code, "is stopped" in output) == (0, True)
    assert cli("step", "infer", *run_flags)[0] == 2
    assert cli("export", "tree-mask", tmp_path / "mask.tif", *run_flags)[0] == 1
    assert cli("export", "mosaic", tmp_path / "mosaic.tif", *run_flags)[0] == 0
    with rasterio.open(tmp_path / "mosaic.tif") as dataset:
        assert np.abs(dataset.read() - values).max() < 1
    mosaics = snapshot_mtimes(tmp_path / "store/data/mosaic")

    assert cli("run", "tree-cover", *imagery_flags, *run_flags, "--model", "bundled")[0] == 0
    assert snapshot_mtimes(tmp_path / "store/data/mosaic") == mosaics
    assert read_tree_mask(treecensus.status(tmp_path / "store", "a")).max() == 1


@pytest.mark.parametrize("source", ["planet", "sentinel-2"])
def test_satellite_source_requires_explicit_model_before_any_request(cli, tmp_path, source):
    run_flags = "--store", tmp_path / "store", "--name", "a", "--aoi", "9,0,9.1,0.1", "--year", 2019
    exit_code, output = cli("run", "tree-cover", "--imagery", source, *run_flags)
    assert (exit_code, "docs/own-model.md" in output) == (2, True)


def test_all_water_run_has_no_observed_area(scene, tmp_path):
    lake = write_scene(
        tmp_path / "lake.tif",
        np.full((1, 60, 80), 80, np.uint8),
        make_farmland_transform(pixel_m=6),
    )
    status = run_tree_cover(scene, tmp_path, landcover=lake, crowns=True)
    assert (status.state, status.totals["tree_cover_pct"]) == ("complete", None)
    with pytest.raises(treecensus.InputError, match="masked"):
        read_tree_mask(status)


@pytest.mark.parametrize("step", ["infer", "postprocess"])
def test_until_stops_run_after_given_step(scene, tmp_path, step):
    stopped_run = run_tree_cover(scene, tmp_path, until=step)
    assert (stopped_run.state, stopped_run.exit_status, stopped_run.totals) == ("stopped", 0, None)
    assert (tmp_path / "store/data/postprocess").exists() == (step == "postprocess")
    assert run_tree_cover(scene, tmp_path).items[step] == stopped_run.items[step]
    with pytest.raises(treecensus.InputError, match="no step mosiac"):
        run_tree_cover(scene, tmp_path, until="mosiac")

"""The workflow of docs/own-model.md, on synthetic PlanetScope scenes and LiDAR."""

import datetime as dt

import numpy as np
import rasterio
from rasterio.transform import Affine

from testkit.cover import compute_mask_iou
from testkit.imagery import write_scene
from testkit.satellites import (
    CRS,
    LEFT,
    TOP,
    FakePlanetScene,
    ReflectanceLandscape,
    make_offset_box,
)


def test_workflow_from_delivered_scenes_and_lidar_produces_map(cli, tmp_path):
    terrain, scenes = ReflectanceLandscape(240), tmp_path / "scenes"
    FakePlanetScene("20191010_090000_10_2400", make_offset_box(0, 0, 420, 720)).write_bundle(
        terrain, scenes
    )
    FakePlanetScene(
        "20191011_090000_10_2400", make_offset_box(300, 0, 720, 720), 1.15, 0.01
    ).write_bundle(terrain, scenes)
    trees, transform_1m = (
        terrain.crown_mask.repeat(3, 0).repeat(3, 1),
        Affine(1, 0, LEFT, 0, -1, TOP),
    )
    chm = write_scene(tmp_path / "chm.tif", np.float32(9 * trees[None, :360]), transform_1m, CRS)
    run_flags = "--store", tmp_path / "store", "--name", "a"
    command = "run", "tree-cover", "--imagery", scenes, "--reference", "scenes", *run_flags
    mosaic, model = tmp_path / "mosaic.tif", tmp_path / "mine.safetensors"

    assert cli(*command)[0] == 2
    assert cli(*command, "--until", "mosaic")[0] == 0
    assert cli("export", "mosaic", mosaic, *run_flags)[0] == 0
    assert cli("export", "date", tmp_path / "date.tif", *run_flags)[0] == 0
    with rasterio.open(tmp_path / "date.tif") as dataset:
        days = dataset.read(1)[100, [10, 230]].tolist()
    assert days == [(dt.date(2019, 10, day) - dt.date(1970, 1, 1)).days for day in (10, 11)]
    exit_code, output = cli("run", "tree-cover", "--imagery", mosaic, *run_flags[:3], "b")
    assert (exit_code, "docs/own-model.md" in output) == (2, True)

    config = tmp_path / "train.yaml"
    config.write_text(
        "steps: 120\nvalidations: 1\nbatch_size: 8\npatch_px: 16\nlearning_rate: 0.02\n"
        "network: {design: subpixel, widths: [12, 16]}"
    )
    label_flags = "--imagery", mosaic, "--chm", chm
    assert cli("train", "tree-cover", *label_flags, "--config", config, "--out", model)[0] == 0
    mosaic_paths = list(tmp_path.glob("store/data/mosaic/*/*"))
    exit_code, output = cli(*command, "--model", model)
    assert (exit_code, "satellite reflectance" in output) == (0, True)
    assert list(tmp_path.glob("store/data/mosaic/*/*")) == mosaic_paths
    assert cli("export", "tree-mask", tmp_path / "mask.tif", *run_flags)[0] == 0
    with rasterio.open(tmp_path / "mask.tif") as dataset:
        assert compute_mask_iou(dataset.read(1)[360:], trees[360:]) > 0.8

    linear_scene = write_scene(
        tmp_path / "linear.tif", np.float32(terrain.bands), terrain.transform, CRS
    )
    other_flags = "--imagery", linear_scene, "--scale", 1, "--model", model
    exit_code, output = cli("run", "tree-cover", *other_flags, *run_flags)
    assert (exit_code, "same encoding" in output) == (2, True)

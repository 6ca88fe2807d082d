import shutil

import geopandas
import pandas as pd
import pytest
import shapely

import treecensus
from testkit.imagery import (
    DEFAULT_TRANSFORM,
    make_centred_transform,
    shift_transform,
    write_layers,
    write_scene,
)


def write_labelled_sample(path, store, name):
    treecensus.sample(path.with_suffix(".gpkg"), store, name, points=40, plots=0)
    points = geopandas.read_file(path.with_suffix(".gpkg"), layer="points")
    points.assign(label="no")[["id", "label"]].to_csv(path, index=False)


@pytest.fixture(scope="package")
def _workspace(landscape, tmp_path_factory):
    directory = tmp_path_factory.mktemp("workspace")
    imagery, store = directory / "imagery", directory / "store"
    write_scene(imagery / "east_2020.tif", landscape.bands, tiled=True, compress="deflate")
    west = imagery / "west_2020.tif"
    write_scene(
        west, landscape.bands, make_centred_transform(-119.5, 37.5), tiled=True, compress="deflate"
    )
    for name in ("complete", "later"):
        treecensus.run("dead-trees", imagery=imagery, store=store, name=name)
    damaged = shutil.copytree(imagery, directory / "damaged") / west.name
    damaged.write_bytes(west.read_bytes()[: west.stat().st_size * 9 // 10])
    treecensus.run("dead-trees", imagery=damaged.parent, store=store, name="partial")
    for name in ("complete", "partial"):
        write_labelled_sample(directory / f"{name}-labels.csv", store, name)
    x, y = DEFAULT_TRANSFORM @ (landscape.dead_px + 0.5).T
    stems = pd.DataFrame({"species": "PIPO", "x": x, "y": y, "dbh_cm": 70, "cvs_pct": 100})
    stems.to_csv(directory / "stems.csv", index=False)
    treecensus.fire.example(1500).to_csv(directory / "stand.csv", index=False)
    areas = [
        shapely.box(
            *shift_transform(DEFAULT_TRANSFORM, column, row) @ (0, 240),
            *shift_transform(DEFAULT_TRANSFORM, column, row) @ (210, 0),
        )
        for column in (0, 210, 420)
        for row in (0, 240)
    ]
    write_layers(
        directory / "labels.gpkg", crowns=shapely.buffer(shapely.points(x, y), 3), areas=areas
    )
    (directory / "train.yaml").write_text(
        "{steps: 1, validations: 1, patch_px: 64, batch_size: 2, pretrained: false,"
        " min_confidence: 0.6, split: {validation: 0.25, test: 0}}"
    )
    return directory


@pytest.fixture
def workspace(_workspace, tmp_path, monkeypatch):
    """The working directory: inputs, and a store with the runs `complete`, `later` and `partial`.

    Each has two tiles, and the scene of N37W120 is damaged in `partial`.
    """
    monkeypatch.chdir(directory := shutil.copytree(_workspace, tmp_path / "workspace"))
    return directory

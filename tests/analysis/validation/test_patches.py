import geopandas
import numpy as np
import pytest
import rasterio
import shapely

import treecensus
from testkit.imagery import CRS
from treecensus import InputError
from treecensus.analysis.validation.patch_selection import (
    PatchCandidates,
    compute_uncertainty,
    select_patches,
)
from treecensus.api import validation
from treecensus.io.vector.labels import read_areas
from treecensus.products.dead_trees.training.config import CrownTrainingConfig
from treecensus.products.dead_trees.training.datasets import load_labelled_plots
from treecensus.sources.input_spec import InputSpec


def test_uncertainty_peaks_at_threshold():
    assert compute_uncertainty(np.array([0, 30, 60, 80, 100], np.uint8), 60) == pytest.approx(2 / 5)


def test_patch_selection_alternates_criteria_and_keeps_spacing():
    x, uncertainty, features = np.array(
        [
            (0, 0.9, 0),
            (15, 0.8, 0),  # adjacent to the first
            (500, 0.5, 0),
            (1000, 0, 9),
            (1500, 0, 8),  # similar to the previous one
            (2000, 0, -3),
            (2500, 1, 20),  # labelled
            (505, 0.4, 0),  # overlaps the third
        ]
    ).T
    candidates = PatchCandidates(shapely.box(x, 0, x + 10, 10), uncertainty, features[:, None])
    choices = list(select_patches(candidates, np.zeros(1), candidates.shapes[6:7], 100))
    assert [choice.candidate_index for choice in choices] == [0, 3, 2, 5, 1, 4]
    assert [choice.reason[0] for choice in choices] == list("dududu")
    assert [choices[index].novelty for index in (1, 3, 5)] == [9, 3, 1]


def label_patches(path, crowns, patch_count):
    areas = geopandas.read_file(path, layer="areas")
    areas["done"] = areas["patch"] <= patch_count
    areas.to_file(path, layer="areas")
    labelled_crowns = crowns[shapely.intersects(crowns, areas[areas["done"]].union_all())]
    geopandas.GeoDataFrame(geometry=labelled_crowns, crs=CRS).to_file(path, layer="crowns")
    return areas[areas["done"]]


def test_dead_tree_training_uses_only_completed_patches(dead_run, dead_points, tmp_path, cli):
    path, images = tmp_path / "next.gpkg", tmp_path / "patches"
    exit_code, output = cli(
        "suggest", path, "--patches", 6, "--patch-m", 60, "--images", images, *dead_run.flags
    )
    areas = geopandas.read_file(path, layer="areas")
    assert (exit_code, "unfamiliar" in output) == (0, True)
    assert areas.area.tolist() == pytest.approx([3600] * 6)
    assert areas.union_all().area == pytest.approx(6 * 3600)
    assert (areas.intersection(dead_run.observed_area).area >= 1800).all()
    assert areas["doubt"].idxmax() == 0
    assert dead_run.prediction.intersects(areas.geometry[0]).sum() > 3
    with (
        rasterio.open(images / "next-patch1.tif") as chip,
        rasterio.open(dead_run.imagery) as scene,
    ):
        bounds = areas.geometry[0].bounds
        chip_pixels, scene_pixels = (
            f.read(window=f.window(*bounds).round()) for f in (chip, scene)
        )
        assert np.array_equal(chip_pixels, scene_pixels)

    model = tmp_path / "mine.safetensors"
    options = {"imagery": images, "labels": path, "out": model, "init": "bundled"}
    with pytest.raises(InputError, match="is marked as `done`"):
        treecensus.train("dead-trees", **options)
    completed_areas = label_patches(path, shapely.buffer(dead_points, 2.5), 4)
    plots = load_labelled_plots(
        CrownTrainingConfig(**options), InputSpec(("red", "green", "blue", "nir"), 0.6)
    )
    training_area = shapely.union_all([plot.grid.to_map(plot.area) for plot in plots])
    assert (training_area ^ completed_areas.union_all()).area < 0.01 * training_area.area
    card = treecensus.train(
        "dead-trees", steps=2, validations=1, batch_size=2, patch_px=64, **options
    )
    assert card.training_data.split()[1:3] == ["outlines", "in"]

    validation.suggest(
        later_path := tmp_path / "later.gpkg", patch_m=60, labels=path, **dead_run.run_kwargs
    )
    assert (
        not geopandas.read_file(later_path, layer="areas")
        .intersects(completed_areas.union_all())
        .any()
    )


def test_suggested_tree_cover_patches_support_evaluate_and_train(cover_run, tmp_path):
    table = validation.suggest(
        path := tmp_path / "next.gpkg", patches=5, patch_m=90, **cover_run.run_kwargs
    )
    assert table["reason"].tolist() == ["doubtful", "unfamiliar"] * 2 + ["doubtful"]
    assert 0 < table["doubt"][0] < 1
    centres = geopandas.read_file(path, layer="areas").centroid
    completed_areas = label_patches(path, centres.buffer(10).to_numpy(), 3)

    inputs = {"imagery": cover_run.imagery, "labels": path}
    scores = treecensus.evaluate("tree-cover", **inputs)
    card = treecensus.train(
        "tree-cover",
        out=tmp_path / "m.safetensors",
        init="bundled",
        steps=2,
        validations=1,
        batch_size=2,
        patch_px=16,
        **inputs,
    )

    assert scores["area_ha"] == pytest.approx(
        completed_areas.intersection(cover_run.observed_area).area.sum() / 1e4, 0.01
    )
    assert card.scores["validation"]["labelled_cover_pct"] >= 3.8


def test_done_column_accepts_common_boolean_spellings(save_vector):
    squares = shapely.box(np.arange(6) * 10, 0, np.arange(6) * 10 + 5, 5)
    for done_values in (["Yes", "no", None, " x", "", "FALSE"], [1, 0, np.nan, 1, 0, 0]):
        areas = read_areas(str(save_vector("areas.shp", squares, Done=done_values)))
        assert shapely.equals(areas.shapes, squares[[0, 3]]).all()
    with pytest.raises(InputError, match=r"'half'\. Expected yes or no"):
        read_areas(str(save_vector("areas.shp", squares[:1], done=["half"])))

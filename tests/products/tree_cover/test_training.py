import json

import numpy as np
import pytest
import rasterio
import rasterio.features
import shapely
import torch

import treecensus
from testkit.cover import (
    compute_mask_iou,
    make_farmland,
    make_farmland_transform,
    read_tree_mask,
    run_tree_cover,
)
from testkit.imagery import CRS, warp_bands, write_layers, write_scene
from treecensus.errors import InputError
from treecensus.products.tree_cover.training.config import CoverDatasetConfig, CoverTrainingConfig
from treecensus.products.tree_cover.training.datasets import load_cover_plots
from treecensus.products.tree_cover.training.losses import compute_cover_loss, find_crown_gaps
from treecensus.products.tree_cover.training.sampler import CoverBatchSampler
from treecensus.sources.input_spec import NAIP_BANDS, InputSpec

FAST_SETTINGS = {
    "steps": 60,
    "validations": 2,
    "batch_size": 8,
    "patch_px": 16,
    "learning_rate": 0.01,
}
SMALL_NETWORK = {"design": "subpixel", "widths": [12, 16]}
INPUT_SPEC = InputSpec(NAIP_BANDS, 3)
TRANSFORM_1M = make_farmland_transform(pixel_m=1)
SCENE_POLYGON = shapely.box(*rasterio.transform.array_bounds(360, 480, TRANSFORM_1M))


def make_heights():
    """Return a height raster with 12 m trees, 3 m shrubs and bare ground."""
    shrubs = 3 * (np.indices((360, 480)).sum(axis=0) % 7 == 0)
    return np.where(make_farmland().tree_mask, 12, shrubs).astype(np.float32)[None]


@pytest.fixture(scope="module")
def lidar_inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lidar")
    return {
        "imagery": str(
            write_scene(directory / "image.tif", make_farmland().bands, make_farmland_transform())
        ),
        "chm": str(write_scene(directory / "chm.tif", make_heights(), TRANSFORM_1M)),
    }


def load_truth(**settings):
    (plot,) = load_cover_plots(CoverDatasetConfig(**settings), INPUT_SPEC)
    return plot.truth


def test_lidar_training_produces_working_model_and_ensemble(cli, lidar_inputs, tmp_path):
    (config := tmp_path / "train.yaml").write_text(
        json.dumps(FAST_SETTINGS | {"network": SMALL_NETWORK})
    )
    input_flags = (
        "--imagery",
        lidar_inputs["imagery"],
        "--chm",
        lidar_inputs["chm"],
        "--min-height-m",
        4,
    )
    model, forest_model = tmp_path / "a.safetensors", tmp_path / "forest.safetensors"
    assert cli("train", "tree-cover", *input_flags, "--config", config, "--out", model)[0] == 0
    card = treecensus.model_card("tree-cover", model)
    assert "canopy heights of 4 m" in card.training_data
    assert str(tmp_path.parent) not in card.model_dump_json()
    assert list(tmp_path.glob("a.training/*/examples.png"))
    single_mask = read_tree_mask(run_tree_cover(lidar_inputs["imagery"], tmp_path, model=model))
    assert compute_mask_iou(single_mask, make_farmland().tree_mask) > 0.75

    coarse_network = SMALL_NETWORK | {"design": "attention", "is_coarse": True}
    treecensus.train(
        "tree-cover", **lidar_inputs, **FAST_SETTINGS, network=coarse_network, out=forest_model
    )
    ensemble_mask = read_tree_mask(
        run_tree_cover(lidar_inputs["imagery"], tmp_path, model=model, forest_model=forest_model)
    )
    assert (ensemble_mask >= single_mask).all()
    assert (ensemble_mask > single_mask).any()
    model_flags = "--model", model, "--forest-model", forest_model, "--precision", "fp32"
    exit_code, output = cli("evaluate", "tree-cover", *input_flags, *model_flags, "--json")
    scores = json.JSONDecoder().raw_decode(output)[0]
    assert (exit_code, scores["iou"]) == (
        0,
        pytest.approx(compute_mask_iou(ensemble_mask, make_farmland().tree_mask), abs=1e-4),
    )


def test_model_for_10_m_imagery_predicts_at_1_m(lidar_inputs, tmp_path):
    bands, transform = warp_bands(
        make_farmland().bands[:3], make_farmland_transform(), CRS, CRS, 10
    )
    imagery = write_scene(tmp_path / "a.tif", np.tile(bands, (1, 2, 2)), transform)
    chm = write_scene(tmp_path / "chm.tif", np.tile(make_heights(), (1, 2, 2)), TRANSFORM_1M)
    settings = FAST_SETTINGS | {"network": SMALL_NETWORK, "use_bands": "R,G,B", "batch_size": 2}
    out = tmp_path / "a.safetensors"
    card = treecensus.train("tree-cover", imagery=imagery, chm=chm, out=out, **settings)
    assert (card.pixel_m, card.bands) == (10, NAIP_BANDS[:3])
    mask = read_tree_mask(run_tree_cover(imagery, tmp_path, model=out))
    assert compute_mask_iou(mask, np.tile(make_farmland().tree_mask, (2, 2))) > 0.6


def test_fine_tuning_improves_bundled_model_on_new_labels(lidar_inputs, tmp_path):
    out, settings = tmp_path / "a.safetensors", FAST_SETTINGS | {"steps": 30, "learning_rate": None}
    card = treecensus.train("tree-cover", **lidar_inputs, **settings, init="bundled", out=out)
    assert "Fine-tuned from" in card.training_data
    base_scores, tuned_scores = (
        treecensus.evaluate("tree-cover", **lidar_inputs, model=model) for model in (None, out)
    )
    assert abs(tuned_scores["bias_pct"]) < 5 < -base_scores["bias_pct"]
    assert tuned_scores["iou"] > base_scores["iou"]


def test_outlines_and_heights_give_same_truth_mask(lidar_inputs, tmp_path):
    trees = make_farmland().tree_mask
    features = rasterio.features.shapes(trees.view(np.uint8), trees, transform=TRANSFORM_1M)
    outlines = [shapely.geometry.shape(outline) for outline, _ in features]
    labels = write_layers(tmp_path / "a.gpkg", trees=outlines, areas=[SCENE_POLYGON])
    assert (load_truth(imagery=lidar_inputs["imagery"], labels=labels) == trees).all()
    assert (load_truth(**lidar_inputs) == trees).all()
    assert (load_truth(**lidar_inputs, min_height_m=2) == (make_heights()[0] > 0)).all()


@pytest.mark.parametrize("encoding", ["cm", "scaled", "feet", "untagged gap", "nan", "zero nodata"])
def test_chm_units_scales_and_nodata_are_decoded(lidar_inputs, tmp_path, encoding):
    values, expected, settings = make_heights(), make_farmland().tree_mask.astype(np.uint8), {}
    if encoding in ("cm", "scaled"):
        values = (100 * values).astype(np.uint16)
    if encoding in ("untagged gap", "nan"):
        values[:, :50], expected[:50] = np.nan if encoding == "nan" else -9999, 255
    chm = write_scene(
        tmp_path / "a.tif", values / 0.3048 if encoding == "feet" else values, TRANSFORM_1M
    )
    with rasterio.open(chm, "r+") as dataset:
        dataset.scales = (0.01 if encoding == "scaled" else 1,)
        dataset.units = ("Feet" if encoding == "feet" else "",)
        dataset.nodata = 0 if encoding == "zero nodata" else None
    if encoding in ("cm", "zero nodata"):
        with pytest.raises(InputError, match="chm_unit" if encoding == "cm" else "--areas"):
            load_truth(imagery=lidar_inputs["imagery"], chm=chm)
        areas = write_layers(tmp_path / "areas.gpkg", surveyed=[SCENE_POLYGON])
        settings = {"chm_unit": "cm"} if encoding == "cm" else {"areas": areas}
    assert (load_truth(imagery=lidar_inputs["imagery"], chm=chm, **settings) == expected).all()


@pytest.mark.parametrize(
    ("make_chm", "message"),
    [
        (lambda: (make_heights() + 900, TRANSFORM_1M), "above sea level"),
        (lambda: (make_heights() + 40, TRANSFORM_1M), "All labelled pixels are tree"),
        (lambda: (make_heights() * 0, TRANSFORM_1M), "at least two separate areas"),
        (
            lambda: (make_heights(), make_farmland_transform(-118.2, pixel_m=1)),
            "do not overlap the imagery",
        ),
        (lambda: (make_heights(), make_farmland_transform(pixel_m=30)), "too coarse"),
        (lambda: (make_farmland().bands, make_farmland_transform()), "one band"),
    ],
)
def test_invalid_chm_is_rejected_before_training(lidar_inputs, tmp_path, make_chm, message):
    chm = write_scene(tmp_path / "chm.tif", *make_chm())
    with pytest.raises(InputError, match=message):
        treecensus.train(
            "tree-cover", imagery=lidar_inputs["imagery"], chm=chm, out=tmp_path / "a.safetensors"
        )
    assert list(tmp_path.iterdir()) == [chm]


def test_gaps_are_where_dilated_crowns_overlap():
    """Discs of radius 6 dilate by 3; their gaps are 4 and 9 pixels, and a ring is isolated."""
    rows, columns = np.indices((40, 100))
    distances = [np.hypot(rows - 20, columns - centre) for centre in (10, 27, 49, 80)]
    tree_mask = (np.min(distances, axis=0) <= 6) & (distances[3] > 2)
    gap_mask, max_distance = find_crown_gaps(tree_mask), np.maximum(*distances[:2])
    assert gap_mask[20, 18:20].all()
    assert not gap_mask[max_distance > 9.5].any()


def test_cover_loss_is_weighted_focal_tversky_plus_cross_entropy():
    probability, target, weight = torch.tensor([[0.8, 0.4, 0.1, 0.9], [1, 0, 0, 0], [1, 5, 1, 0]])
    tversky = (1 - 0.8 / (0.8 + 0.4 * (5 * 0.4 + 0.1) + 0.6 * 0.2)) ** 0.5
    entropy = -(np.log(0.8) + 5 * np.log(0.6) + np.log(0.9)) / 7
    loss = compute_cover_loss(
        *(tensor.view(1, 1, 2, 2) for tensor in (probability.logit(), target, weight)), alpha=0.4
    )
    assert float(loss) == pytest.approx(tversky + entropy, abs=1e-5)


def test_batches_keep_imagery_and_labels_aligned(tmp_path):
    blocks = np.random.default_rng(0).random((15, 20)) < 0.4
    image = np.where(blocks, 60, 200).astype(np.uint8).repeat(8, 0).repeat(8, 1)
    options = CoverTrainingConfig(
        imagery=write_scene(
            tmp_path / "a.tif", np.array([image] * 4), make_farmland_transform(), names=NAIP_BANDS
        ),
        chm=write_scene(
            tmp_path / "b.tif",
            np.float32(9 * blocks[None].repeat(24, 1).repeat(24, 2)),
            TRANSFORM_1M,
        ),
        out="a.safetensors",
    )
    sampler = CoverBatchSampler(load_cover_plots(options, INPUT_SPEC), options)
    image, target, weight = sampler(3)
    assert all(map(torch.equal, sampler(3), (image, target, weight), strict=True))
    assert weight.max() == options.gap_weight
    for bands, tree_fraction in zip(image, torch.nn.functional.avg_pool2d(target, 3), strict=True):
        assert np.corrcoef(bands[0][bands[0] > 0], tree_fraction[0][bands[0] > 0])[0, 1] < -0.96

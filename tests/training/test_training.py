import json

import numpy as np
import pytest
import safetensors.torch
import shapely
import torch
from scipy import ndimage

import treecensus
from testkit.imagery import CRS, DEFAULT_TRANSFORM, write_layers, write_scene
from testkit.results import run_dead_trees
from treecensus.geo.grid.lonlat import reproject_geometry
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.products.dead_trees.training.augmentations import CrownAugmenter
from treecensus.products.dead_trees.training.datasets import CrownPlot
from treecensus.products.dead_trees.training.losses import (
    build_ordinal_targets,
    compute_edge_distance_px,
    compute_energy_loss,
)
from treecensus.training.config import SplitConfig
from treecensus.training.loop import choose_checkpoint
from treecensus.training.losses import compute_focal_tversky
from treecensus.training.splits import split_plots

FAST_SETTINGS = {
    "pretrained": False,
    "patch_px": 64,
    "batch_size": 4,
    "validations": 2,
    "split": {"validation": 0.25, "test": 0.2},
}


@pytest.fixture(scope="module")
def training_inputs(landscape, tmp_path_factory):
    """The synthetic landscape with six labelled areas, in a different CRS from the imagery."""
    directory = tmp_path_factory.mktemp("labelled")
    trees = shapely.buffer(
        shapely.points(
            np.array([DEFAULT_TRANSFORM.c, DEFAULT_TRANSFORM.f]) + landscape.dead_px * (0.6, -0.6)
        ),
        3.6,
    )
    areas = [
        shapely.box(
            DEFAULT_TRANSFORM.c + x,
            DEFAULT_TRANSFORM.f - y - 144,
            DEFAULT_TRANSFORM.c + x + 128,
            DEFAULT_TRANSFORM.f - y,
        )
        for x in (0, 128, 256)
        for y in (0, 144)
    ]
    layers = {
        name: reproject_geometry(np.array(shapes), CRS, "EPSG:4326")
        for name, shapes in {"trees": trees, "areas": areas}.items()
    }
    return {
        "imagery": write_scene(directory / "a.tif", landscape.bands),
        "labels": write_layers(directory / "labels.gpkg", "EPSG:4326", **layers),
    }


def to_flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name}", value)]


def test_model_trained_from_scratch_detects_crowns(cli, training_inputs, landscape, tmp_path):
    (config := tmp_path / "train.yaml").write_text(
        json.dumps(FAST_SETTINGS | {"learning_rate": 0.004})
    )
    roofs = write_scene(tmp_path / "roofs.tif", np.full((4, 99, 99), 170, np.uint8))
    model = tmp_path / "mine.safetensors"
    exit_code, output = cli(
        "train",
        "dead-trees",
        *to_flags(training_inputs),
        "--control",
        roofs,
        "--out",
        model,
        "--steps",
        200,
        "--config",
        config,
    )
    assert (exit_code, "Scores on the test plots" in output) == (0, True)
    card = treecensus.model_card("dead-trees", model)
    assert card.scores["test"]["iou"] > 0.5
    assert "1 control plots" in card.training_data
    assert str(tmp_path) not in card.model_dump_json()
    assert {"curves.png", "examples.png", "history.json"} <= {
        path.name for path in tmp_path.glob("mine.training/*/*")
    }
    exit_code, output = cli("evaluate", "dead-trees", *to_flags(training_inputs), "--model", model)
    assert (exit_code, "recall" in output) == (0, True)
    crown_count = run_dead_trees(training_inputs["imagery"], tmp_path, model=model).totals[
        "dead_trees"
    ]
    assert crown_count == pytest.approx(len(landscape.dead_px), rel=0.4)


def test_resumed_training_matches_uninterrupted_training(training_inputs, tmp_path):
    def interrupt_training(step, _):
        if step == 5:
            raise KeyboardInterrupt

    settings, reported_steps = (
        training_inputs | FAST_SETTINGS | {"steps": 8, "init": "bundled", "min_confidence": 0.6},
        [],
    )
    treecensus.train("dead-trees", out=tmp_path / "whole.safetensors", **settings)
    with pytest.raises(KeyboardInterrupt):
        treecensus.train(
            "dead-trees",
            out=tmp_path / "broken.safetensors",
            on_progress=interrupt_training,
            **settings,
        )
    card = treecensus.train(
        "dead-trees",
        out=tmp_path / "broken.safetensors",
        on_progress=lambda step, _: reported_steps.append(step),
        **settings,
    )
    assert reported_steps == [5, 6, 7, 8]
    assert card.min_confidence == 0.6
    assert "Fine-tuned from dead-trees-naip" in card.training_data
    assert card.scores["validation"]["iou"] > 0.3  # eight steps from scratch would detect nothing
    expected_weights, resumed_weights = (
        safetensors.torch.load_file(next(tmp_path.glob(f"{name}.training/*/step-8.*")))
        for name in ("whole", "broken")
    )
    torch.testing.assert_close(expected_weights, resumed_weights, rtol=0, atol=0)
    with pytest.raises(treecensus.InputError, match="--overwrite"):
        treecensus.train(
            "dead-trees", out=tmp_path / "whole.safetensors", **settings | {"steps": 9}
        )


def test_training_is_seeded_and_restores_global_torch_state(training_inputs, tmp_path):
    thread_count, weights = torch.get_num_threads(), []
    settings = (
        training_inputs | FAST_SETTINGS | {"steps": 1, "validations": 1, "min_confidence": 0.5}
    )
    settings["network"] = {"encoder": "resnet18", "depth": 2, "decoder_widths": [8]}
    for caller_seed in (1, 2):
        rng_state = torch.manual_seed(caller_seed).get_state()
        path = tmp_path / f"seed-{caller_seed}.safetensors"
        treecensus.train("dead-trees", out=path, compute={"threads": thread_count + 1}, **settings)
        assert torch.equal(torch.get_rng_state(), rng_state)
        assert torch.get_num_threads() == thread_count
        weights.append(safetensors.torch.load_file(path))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_efficientunet_trains_and_runs_on_fixed_windows(training_inputs, tmp_path):
    out = tmp_path / "paper.safetensors"
    card = treecensus.train(
        "dead-trees",
        out=out,
        network="efficientunet-b0",
        steps=2,
        **training_inputs,
        **FAST_SETTINGS,
    )
    assert card.lattice_px == 256
    assert run_dead_trees(training_inputs["imagery"], tmp_path, model=out).state == "complete"


def test_neighbouring_plots_stay_in_same_split():
    grid, crown = PixelGrid.from_origin(CRS, 1), np.array([shapely.box(0, 0, 1, 1)])
    plots = [
        CrownPlot(grid, shapely.box(x, 0, x + 99, 99), [], crown) for x in range(0, 40_000, 500)
    ]
    splits = split_plots(plots, SplitConfig(), seed=1)
    blocks = [{plot.window.left // 2000 for plot in subset} for subset in splits]
    assert [len(subset) for subset in splits] == [64, 8, 8]
    assert sum(map(len, blocks)) == len(set().union(*blocks)) == 20


def test_checkpoint_has_lowest_count_error_within_iou_tolerance():
    history = [
        {"step": step, "iou": iou, "mae_per_ha": mae}
        for step, iou, mae in ((1, 0.3, 1.0), (2, 0.495, 1.4), (3, 0.5, 1.5))
    ]
    assert choose_checkpoint(history, "mae_per_ha", 0.01)["step"] == 2


def test_checkpoint_selection_without_iou_uses_only_the_error():
    history = [{"step": step, "rmse_m": rmse_m} for step, rmse_m in ((1, 3.0), (2, 1.0), (3, 2.0))]
    assert choose_checkpoint(history, "rmse_m", None)["step"] == 2


def test_energy_levels_are_ceiling_of_edge_distance():
    left, right = shapely.box(2, 2, 15, 15), shapely.box(15, 2, 20, 15)
    distance = compute_edge_distance_px(np.array([left, right]), PixelWindow(0, 0, 24, 18))
    levels = build_ordinal_targets(torch.from_numpy(distance)[None], 5)[0].sum(0).numpy()
    assert levels[8].tolist() == [
        0,
        0,
        1,
        2,
        3,
        4,
        5,
        5,
        5,
        5,
        5,
        4,
        3,
        2,
        1,
        1,
        2,
        3,
        2,
        1,
        0,
        0,
        0,
        0,
    ]


def test_focal_tversky_matches_manual_calculation():
    probability, target = torch.tensor([0.8, 0.5, 0.1]), torch.tensor([1.0, 0.0, 1.0])
    expected = (1 - 0.9 / (0.9 + 0.4 * 0.5 + 0.6 * 1.1)) ** (1 / 2)
    assert compute_focal_tversky(
        probability.view(1, 1, 1, 3), target.view(1, 1, 1, 3)
    ).item() == pytest.approx(expected)


def test_unlabelled_pixels_have_zero_gradient():
    logits, label_mask = torch.zeros(1, 3, 4, 4, requires_grad=True), torch.eye(4)[None]
    compute_energy_loss(logits, torch.full((1, 4, 4), 2.0), label_mask).backward()
    assert torch.equal(logits.grad[0, 0] != 0, label_mask[0] > 0)


@pytest.mark.parametrize("seed", range(20))
def test_augmentation_keeps_labels_aligned_with_crowns(seed):
    crown = np.zeros((108, 108), bool)
    crown[40:56, 58:68] = True
    distance = torch.from_numpy(ndimage.distance_transform_edt(crown)).float()
    image = torch.from_numpy(0.2 + 0.6 * crown).float().expand(4, -1, -1)
    image, distance, label_mask = CrownAugmenter(torch.Generator().manual_seed(seed), 64)(
        image, distance, torch.ones(108, 108)
    )
    is_bright = image[0] > (image[0].max() + image[0].median()) / 2
    assert label_mask.min() > 0.99
    assert (is_bright & (distance > 0.5)).sum() / (is_bright | (distance > 0.5)).sum() > 0.8

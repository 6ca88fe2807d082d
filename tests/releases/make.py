"""Build this release's fixture from synthetic imagery: `python -m tests.releases.make`.

The archive holds a store with one run and one sample per product, the two tiny models and the
imagery used, and the expected results for later releases. Regenerate it just before a release.
"""

import json
import shutil
import tempfile
from collections import Counter
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

import fsspec
import numpy as np
import shapely

import treecensus
from testkit.cover import make_farmland, make_farmland_transform, read_tree_mask
from testkit.imagery import DEFAULT_TRANSFORM, write_layers, write_scene
from treecensus.api.maintenance import prune
from treecensus.api.validation import sample
from treecensus.cli.demo.landscape import generate_landscape

CARD = {"name": "tiny", "training_data": "A synthetic landscape.", "limits": "For tests only."}
SAMPLES = {"dead-trees": {"plots": 4, "plot_m": 30}, "tree-cover": {"points": 20}}
COMPUTE = {"precision": "fp32", "threads": 1}


def make_dead_trees_inputs():
    landscape = generate_landscape(480, 640, seed=3)
    left, top = DEFAULT_TRANSFORM.c, DEFAULT_TRANSFORM.f
    trees = shapely.buffer(shapely.points([left, top] + landscape.dead_px * (0.6, -0.6)), 3.6)
    areas = [shapely.box(left + x, top - 288, left + x + 96, top) for x in range(0, 384, 96)]
    settings = {
        "imagery": write_scene(Path("forest.tif"), landscape.bands),
        "labels": write_layers(Path("labels.gpkg"), trees=trees, areas=areas),
        "network": {"encoder": "resnet18", "depth": 2, "decoder_widths": [8]},
        "split": {"validation": 0.25, "test": 0},
        "pretrained": False,
        "patch_px": 64,
        "steps": 150,
    }
    # Crop to the 160 px square with the most dead trees.
    column, row = 160 * np.array(
        Counter(map(tuple, landscape.dead_px // 160)).most_common(1)[0][0], int
    )
    return settings, landscape.bands[:, row : row + 160, column : column + 160], DEFAULT_TRANSFORM


def make_tree_cover_inputs():
    heights = 12 * make_farmland().tree_mask.astype(np.float32)[None]
    settings = {
        "imagery": write_scene(
            Path("farmland.tif"), make_farmland().bands, make_farmland_transform()
        ),
        "chm": write_scene(Path("heights.tif"), heights, make_farmland_transform(pixel_m=1)),
        "network": {"design": "subpixel", "widths": [8, 8]},
        "patch_px": 16,
        "steps": 100,
    }
    return settings, make_farmland().bands[:, :64, :64], make_farmland_transform()


def build_fixture(directory):
    expected = {}
    for product, make_inputs in {
        "dead-trees": make_dead_trees_inputs,
        "tree-cover": make_tree_cover_inputs,
    }.items():
        settings, bands, transform = make_inputs()
        train_options = {
            "validations": 1,
            "batch_size": 6,
            "learning_rate": 0.01,
            "compute": COMPUTE,
        }
        model = f"{product}.safetensors"
        treecensus.train(product, out=model, card=CARD, **train_options, **settings)
        shutil.copy(model, directory)
        image = write_scene(
            directory / f"{product}_20200715.tif", bands, transform, compress="zstd"
        )
        # Read from memory://, so that the store contains no local path.
        fsspec.filesystem("memory").put(image, href := f"memory://imagery/{image.name}")
        status = treecensus.run(
            product,
            imagery=href,
            model=model,
            store=directory / "store",
            name=product,
            compute=COMPUTE,
        )
        assert status.state == "complete"
        sample(f"{product}.gpkg", status.store, product, **SAMPLES[product])
        status = treecensus.status(status.store, product)
        expected[product] = {"totals": status.totals, "items": status.items}
    expected["tree-cover"]["tree_px"] = int((read_tree_mask(status) == 1).sum())
    prune(directory / "store", delete=True)
    (directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    # Attempt records contain the hostname; anonymize it.
    for path in directory.glob("store/runs/*/plans/*/attempts/*"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"worker": "worker"}))


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(version("treecensus"))
    if Path(f"{archive}.tar.xz").exists():
        raise SystemExit(f"{archive}.tar.xz exists. Raise the version in pyproject.toml first.")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        (release := Path(scratch, "release")).mkdir()
        build_fixture(release)
        print(shutil.make_archive(archive, "xztar", release, owner="nobody", group="nogroup"))

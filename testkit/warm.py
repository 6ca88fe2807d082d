"""Runs both products once on import, so that forked processes start with warm caches."""

import gc
import tempfile
from pathlib import Path

import s3fs  # noqa: F401

import treecensus.cli.main
from testkit.imagery import write_scene
from treecensus.cli.demo.landscape import generate_landscape

with tempfile.TemporaryDirectory() as directory:
    image = write_scene(Path(directory, "a.tif"), generate_landscape(160, 160).bands)
    for product in ("dead-trees", "tree-cover"):
        # Use one thread, because a thread pool does not survive a fork.
        settings = {"store": Path(directory, "store"), "name": product, "compute": {"threads": 1}}
        treecensus.run(product, imagery=image, copy_imagery=True, **settings)
gc.freeze()

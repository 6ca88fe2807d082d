"""Helpers that run treecensus for the benchmarks."""

from pathlib import Path

import numpy as np

import treecensus
from benchmarks.timing import Measurement, time_command
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.pipeline.catalog.entries import CatalogEntry


def run_and_export(product: str, imagery: Path, layer: str, output_path: Path) -> Measurement:
    """Time `run` plus `export`, with the store next to `output_path`."""
    store_args = "--store", output_path.with_suffix(".store"), "--name", "a"
    run_cost = time_command("treecensus", "run", product, "--imagery", imagery, *store_args)
    return run_cost.combine_with(
        time_command("treecensus", "export", layer, output_path, *store_args)
    )


def prepare_store(step: str, product: str, imagery: Path, store: Path, **settings: object) -> Path:
    """Plan run `a` in `store`, and execute the steps before `step`."""
    treecensus.plan(product, imagery=imagery, store=store, name="a", estimate=False, **settings)
    steps = ["mosaic", "infer", "postprocess"]
    for upstream_step in steps[: steps.index(step)]:
        treecensus.step(upstream_step, store, "a")
    return store


def read_step_output(store: Path, step: str) -> CatalogEntry:
    """Read the output record of `step` from a single-tile store."""
    (record,) = store.glob(f"data/{step}/*/*/output.json")
    return CatalogEntry.model_validate_json(record.read_bytes())


def read_layer(store: Path, step: str, layer: str, corner: tuple, shape: tuple) -> np.ndarray:
    """Read `shape` pixels of `layer`, from the top-left map coordinate `corner` (x, y)."""
    entry = read_step_output(store, step)
    part = entry.get_parts(layer)[0][0]
    window = PixelWindow(0, 0, *shape[::-1]).shift(*map(round, part.lattice.to_column_row(*corner)))
    with RasterPool() as pool:
        return entry.open_raster(layer, part.form, Store(str(store)), pool).read(window)

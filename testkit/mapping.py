"""CLI harness for both mapping products, with a common result type."""

from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

import geopandas
import pytest
import rasterio
import rasterio.features
import shapely
from rasterio.transform import Affine

import treecensus
from testkit.cover import make_farmland, make_farmland_transform
from testkit.imagery import (
    CRS,
    DEFAULT_TRANSFORM,
    make_centred_transform,
    shift_transform,
    write_scene,
)
from testkit.results import compute_iou
from treecensus.cli.demo.landscape import generate_landscape

PRODUCTS = ("dead-trees", "tree-cover")


@cache
def _make_forest_bands():
    return generate_landscape(480, 640, seed=3).bands


@dataclass
class MappingResult:
    """Result of a run. `shapes` are the exported crowns, or the polygons of the tree mask."""

    status: object
    shapes: geopandas.GeoDataFrame
    output: str

    @property
    def observed_ha(self):
        return self.status.totals["observed_ha"]

    @property
    def canopy_ha(self):
        totals = self.status.totals
        return totals["dead_canopy_ha" if "dead_trees" in totals else "tree_cover_ha"]

    def assert_same(self, other):
        assert len(self.shapes) == len(other.shapes) > 10
        assert compute_iou(self.shapes, other.shapes) >= 0.999
        # The ground area of a pixel varies slightly across a UTM zone.
        is_moved = list(self.status.tiles) != list(other.status.tiles)
        assert self.observed_ha == pytest.approx(other.observed_ha, rel=3e-3 if is_moved else 2e-5)

    def assert_similar(self, other):
        """Assert equality within the tolerance expected for resampled imagery."""
        assert compute_iou(self.shapes, other.shapes) > 0.7
        assert self.observed_ha == pytest.approx(other.observed_ha, rel=0.015)
        assert self.canopy_ha == pytest.approx(other.canopy_ha, rel=0.2)


class ProductHarness:
    """A product, a synthetic scene suited to its bundled model, and a working directory."""

    def __init__(self, product, cli, directory, baseline_cache):
        self.product, self.cli, self.directory, self._baseline_cache = (
            product,
            cli,
            directory,
            baseline_cache,
        )
        self.is_dead_trees = product == "dead-trees"
        self.bands = _make_forest_bands() if self.is_dead_trees else make_farmland().bands
        self.transform = DEFAULT_TRANSFORM if self.is_dead_trees else make_farmland_transform()
        self.pixel_m = self.transform.a
        self.store, self._run_counter = directory / "store", count()

    def make_transform(self, longitude, latitude, crs=CRS):
        """Return a transform near a point, offset from the default by whole network strides."""
        if not self.is_dead_trees:
            return make_farmland_transform(longitude, latitude, crs)
        transform = make_centred_transform(longitude, latitude, crs)
        return shift_transform(
            transform,
            round((DEFAULT_TRANSFORM.c - transform.c) / 0.6) % 32,
            round((transform.f - DEFAULT_TRANSFORM.f) / 0.6) % 32,
        )

    def write_scene(self, name="a.tif", bands=None, transform=None, crs=CRS, **options):
        bands = self.bands if bands is None else bands
        return write_scene(
            self.directory / "in" / name, bands, transform or self.transform, crs, **options
        )

    def run_command(self, subcommand, imagery, *flags, name="run"):
        run_flags = "--store", self.store, "--name", name
        # Below fp32, mask pixels near the threshold are not reproducible.
        default_flags = () if self.is_dead_trees else ("--model", "bundled", "--precision", "fp32")
        return self.cli(
            subcommand, self.product, "--imagery", imagery, *run_flags, *default_flags, *flags
        )

    def run_and_export(self, imagery, *flags, name=None):
        name = name or f"run{next(self._run_counter)}"
        exit_code, output = self.run_command("run", imagery, *flags, name=name)
        assert exit_code == 0, output
        layer, filename = ("crowns", "a.parquet") if self.is_dead_trees else ("tree-mask", "a.tif")
        output_path = self.directory / ".exports" / name / filename
        exit_code, export_output = self.cli(
            "export", layer, output_path, "--store", self.store, "--name", name
        )
        assert exit_code == 0, export_output
        shapes = (
            geopandas.read_parquet(output_path)
            if self.is_dead_trees
            else _vectorize_tree_mask(output_path)
        )
        return MappingResult(treecensus.status(self.store, name), shapes, output)

    def plan_run(self, imagery, *flags):
        exit_code, output = self.run_command("plan", imagery, "--no-estimate", *flags)
        assert exit_code == 0, output
        return treecensus.status(self.store, "run")

    def run_expecting_input_error(self, imagery, *flags):
        """Assert that a run exits with code 2 before writing anything; return its output."""
        exit_code, output = self.run_command("run", imagery, *flags)
        assert (exit_code, self.store.exists()) == (2, False), output
        return output

    @property
    def baseline(self):
        """The cached result for the scene as one plain GeoTIFF."""
        if self.product not in self._baseline_cache:
            directory = self._baseline_cache["folder"] / self.product
            harness = ProductHarness(self.product, self.cli, directory, self._baseline_cache)
            self._baseline_cache[self.product] = harness.run_and_export(harness.write_scene())
        return self._baseline_cache[self.product]

    def translate_to_default(self, result, transform):
        shapes = result.shapes.translate(
            self.transform.c - transform.c, self.transform.f - transform.f
        )
        return MappingResult(result.status, shapes.set_crs(CRS, allow_override=True), result.output)


def _vectorize_tree_mask(path: Path):
    with rasterio.open(path) as dataset:
        tree_mask = dataset.read(1) == 1
        features = rasterio.features.shapes(
            tree_mask.view("uint8"), tree_mask, transform=dataset.transform
        )
        shapes = [shapely.geometry.shape(outline) for outline, _ in features]
        return geopandas.GeoDataFrame(geometry=shapes, crs=dataset.crs)


def set_pixel_size(transform, width, height):
    return Affine(width, 0, transform.c, 0, -height, transform.f)

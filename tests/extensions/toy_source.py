"""A provider that renders one synthetic scene on request. Importing this module registers it."""

import numpy as np
import rasterio

from treecensus.config import BaseConfig
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.sources.base import ImagerySource, OrderCost
from treecensus.sources.registry import register_source
from treecensus.sources.scene import Scene


class ToyOptions(BaseConfig):
    seed: int = 0


class ToySource(ImagerySource):
    options_type = ToyOptions

    def search(self, options, area, spec):
        grid = PixelGrid.from_origin("EPSG:26911", spec.pixel_m, 367_500, 4_151_400)
        bands = {name: index for index, name in enumerate(spec.bands, start=1)}
        fields = {
            "lattice": grid,
            "extent": PixelWindow(0, 0, 128, 128),
            "bands": bands,
            "year": 2020,
        }
        return [Scene(name="toy", href="memory://toy/scene.tif", identity="v1", **fields)]

    def estimate_cost(self, request):
        return OrderCost(len(request.scenes), 2.5 * len(request.scenes))

    def fetch(self, request, context):
        (scene,), seed = request.scenes, request.source.options["seed"]
        path = f"toy/{seed}/{request.tile_id}-{scene.lattice.pixel_m}.tif"
        context.store.write(path, render_geotiff(scene, seed))
        yield [scene.model_copy(update={"href": context.store.get_href(path)})]


register_source("toy", ToySource)


def render_geotiff(scene, seed):
    """Return the scene's file, as the provider's API would."""
    count, transform = len(scene.bands), scene.lattice.get_transform(scene.extent)
    pixels = np.random.default_rng(seed).integers(1, 255, (count, 128, 128), np.uint8)
    with rasterio.MemoryFile() as file:
        with file.open("GTiff", 128, 128, count, scene.lattice.crs, transform, "uint8") as raster:
            raster.write(pixels)
        return file.read()

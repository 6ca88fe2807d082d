"""Time and peak memory of postprocessing one full tile of 37,000 x 37,000 pixels at 3 m.

The tile is synthetic. To skip inference, its prediction repeats the bundled model's output on a
block of real imagery.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import rasterio

import treecensus
from benchmarks.inputs import COVER_GEOREF, write_cover_scene
from benchmarks.table import ResultRow
from benchmarks.timing import time_command
from treecensus.geo.grid.mask_grid import to_fine_geometry, to_fine_grid
from treecensus.geo.grid.windows import split_into_windows
from treecensus.pipeline.plan import Run
from treecensus.pipeline.steps.mosaic import MosaicReader
from treecensus.pipeline.task import TileTasks
from treecensus.products.tree_cover import inference
from treecensus.products.tree_cover.pipeline import TREE_COVER

SIDE_PX, BLOCK_PX, TILE = 37_400, 1100, "N00E009"


def write_vrt(block: Path, path: Path) -> Path:
    """Write a VRT that repeats `block` over the tile plus a small margin."""
    size = f'xSize="{BLOCK_PX}" ySize="{BLOCK_PX}"'
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}">'
        + "".join(
            f"<SimpleSource><SourceFilename>{block}</SourceFilename><SourceBand>{band}</SourceBand>"
            f'<SrcRect xOff="0" yOff="0" {size}/><DstRect xOff="{x}" yOff="{y}" {size}/>'
            "</SimpleSource>"
            for x, y in product(range(0, SIDE_PX, BLOCK_PX), repeat=2)
        )
        + "</VRTRasterBand>"
        for band in (1, 2, 3, 4)
    )
    geotransform = ",".join(map(str, COVER_GEOREF["transform"].to_gdal()))
    path.write_text(
        f'<VRTDataset rasterXSize="{SIDE_PX}" rasterYSize="{SIDE_PX}">'
        f"<SRS>{COVER_GEOREF['crs']}</SRS>"
        f"<GeoTransform>{geotransform}</GeoTransform>{bands}</VRTDataset>"
    )
    return path


def commit_prediction(store: Path, mask: np.ndarray) -> None:
    def write_repeated_mask(_, context):
        mosaic = MosaicReader(context)
        windows = split_into_windows(to_fine_geometry(mosaic.region, mosaic.grid), len(mask))

        def produce_blocks(part_windows):
            return ([mask[None, : window.shape[0], : window.shape[1]]] for window in part_windows)

        layers = {inference.LAYER: inference.MASK_FORMAT}
        context.save_rasters(layers, to_fine_grid(mosaic.grid), windows, produce_blocks)
        return {}

    tile_tasks = TileTasks(TREE_COVER, Run.open(str(store), "tile"), TILE)
    tile_tasks.execute_step(TREE_COVER.get_tile_step("mosaic"))
    tile_tasks.execute_step(
        replace(TREE_COVER.get_tile_step("infer"), function=write_repeated_mask)
    )


def benchmark_cover_tile(directory: Path) -> Iterator[ResultRow]:
    store, block = directory / "store", write_cover_scene(directory, BLOCK_PX)
    treecensus.run("tree-cover", imagery=block, store=store, name="block")
    treecensus.export("tree-mask", directory / "mask.tif", store, "block")
    tile_settings = {"imagery": write_vrt(block, directory / "tile.vrt"), "aoi": "9,0,10,1"}
    treecensus.plan("tree-cover", **tile_settings, store=store, name="tile", estimate=False)
    with rasterio.open(directory / "mask.tif") as dataset:
        commit_prediction(store, dataset.read(1))
    for step in ("postprocess", "summarize"):
        cost = time_command("treecensus", "step", step, "--store", store, "--name", "tile")
        yield ResultRow(f"`{step}` of tree cover, a full tile of 12.3 Gpx", cost)

"""A regression product: a float raster of canopy height, and the canopy volume as its total."""

import math
from functools import partial

import numpy as np

from treecensus.analysis.dashboard import DashboardSpec, LayerStyle
from treecensus.io.raster.cog import RasterFormat
from treecensus.pipeline.step import PredictionSpec, StepResources, TileStep
from treecensus.pipeline.steps import infer, summary
from treecensus.pipeline.steps.mosaic import MOSAIC_STEP, MosaicReader
from treecensus.pipeline.steps.tile_mask import plan_padded_windows
from treecensus.products.base import Product
from treecensus.sources.input_spec import InputSpec

HEIGHT_FORMAT = RasterFormat(("height_m",), "float32", math.nan, "AVERAGE")
RESOURCES = StepResources(cores=1, memory_gib=2, scratch_gib=1, timeout_hours=1)


def measure_tile(parameters, context):
    mosaic, sums = MosaicReader(context), {"observed_ha": 0.0, "volume_m3": 0.0}
    raster = context.get_upstream_output("infer").open_raster(
        "height", HEIGHT_FORMAT, context.store, context.pool
    )
    for window, _ in plan_padded_windows(mosaic.region, 1024):
        heights = raster.read(window)[0][mosaic.tile_mask.read_mask(window)]
        heights = heights[~np.isnan(heights)]
        sums["observed_ha"] += heights.size * mosaic.grid.pixel_m**2 / 10_000
        sums["volume_m3"] += float(heights.sum()) * mosaic.grid.pixel_m**2
    return sums


def summarize_run(parameters, context):
    tiles = context.upstream
    sums = {summary.get_tile_name(tile): tile.properties["treecensus:results"] for tile in tiles}
    return summary.save_totals(context, parameters, sums, dict)


TOY_PRODUCT = Product(
    name="toy-height",
    description="Map canopy height.",
    default_imagery="toy",
    input_spec=InputSpec(("red", "green", "blue", "nir"), 0.6),
    prediction=PredictionSpec("height"),
    tile_steps=(
        MOSAIC_STEP,
        infer.create_infer_step(partial(infer.save_prediction, "height", HEIGHT_FORMAT)),
        TileStep(
            name="measure",
            version=1,
            upstream=("mosaic", "infer"),
            resources=RESOURCES,
            function=measure_tile,
        ),
    ),
    summary_step=summary.create_summary_step(summarize_run, "measure", RESOURCES),
    tile_rasters={"height": "infer"},
    load_dashboard_spec=lambda: DashboardSpec({"height": LayerStyle("Height", "m", 40, "viridis")}),
)

"""The infer step: predict energy levels from a mosaic."""

from functools import partial

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.crowns import energy
from treecensus.io.raster.cog import RasterFormat
from treecensus.pipeline.steps.infer import create_infer_step, save_prediction

ENERGY_LAYER = "energy"
ENERGY_FORMAT = RasterFormat(energy.ENERGY_BANDS, "uint8", UNOBSERVED, "NEAREST")
INFER = create_infer_step(partial(save_prediction, ENERGY_LAYER, ENERGY_FORMAT), version=2)

"""The infer step: predict a binary tree mask at 1 m from a mosaic."""

from collections.abc import Iterator

import numpy as np

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.aggregation import sum_blocks
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.models.windows import plan_windows
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.step import StepResults
from treecensus.pipeline.steps import infer
from treecensus.pipeline.steps.mosaic import MosaicReader
from treecensus.products.tree_cover.config import TreeCoverInferParameters
from treecensus.products.tree_cover.probability import stream_cover
from treecensus.runtime import count_helper_threads, prefetch_map
from treecensus.typing import ByteArray

# Unlike the final mask, this layer extends beyond the tile border and into masked areas.
LAYER = "prediction"
MASK_FORMAT = RasterFormat(("tree",), "uint8", UNOBSERVED, "NEAREST")
# Mean tree probability per imagery pixel, quantised to steps of 5 % for compression.
CONFIDENCE_LAYER = "confidence"
CONFIDENCE_FORMAT = RasterFormat(("confidence_pct",), "uint8", UNOBSERVED, "NEAREST")
_STEP_PCT = 5


def predict_tile(parameters: TreeCoverInferParameters, context: StepContext) -> StepResults:
    mosaic, predictor = MosaicReader(context), infer.get_predictor(parameters, context)
    context.provenance = predictor.card.provenance
    grid, thread_count = mosaic.grid, context.compute.thread_count
    window_px = context.compute.window_px or predictor.default_window_px
    windows = plan_windows(mosaic.region, predictor.card, window_px)

    def threshold_block(block: tuple[PixelWindow, ByteArray]) -> list[ByteArray]:
        return compute_mask_and_confidence(block[1], parameters.threshold_pct, round(grid.pixel_m))

    def generate_blocks(block_windows: list[PixelWindow]) -> Iterator[list[ByteArray]]:
        stream = stream_cover(
            predictor, mosaic.read_bands, grid, mosaic.region, block_windows, thread_count
        )
        blocks = prefetch_map(threshold_block, stream, count_helper_threads(thread_count))
        return context.track_progress(blocks, len(block_windows))

    layers = {LAYER: MASK_FORMAT, CONFIDENCE_LAYER: CONFIDENCE_FORMAT}
    context.save_rasters(
        layers, grid, windows, generate_blocks, resumable=True, one_metre_layers={LAYER}
    )
    return infer.summarize_inference(predictor, windows) | context.provenance


def compute_mask_and_confidence(
    probability_pct: ByteArray, threshold_pct: int, pixel_m: int
) -> list[ByteArray]:
    """Return the single-band mask and confidence layers for `probability_pct` at 1 m."""
    mask = (probability_pct >= threshold_pct).view(np.uint8)
    counts = np.array(pixel_m**2, np.uint16)
    if probability_pct.max() == UNOBSERVED:
        is_observed = probability_pct != UNOBSERVED
        mask |= ~is_observed * np.uint8(UNOBSERVED)
        probability_pct = probability_pct * is_observed
        counts = sum_blocks(is_observed, pixel_m, np.uint16)
    divisor = np.maximum(counts, 1) * _STEP_PCT
    sums = sum_blocks(probability_pct, pixel_m, np.uint16)
    confidence = ((sums + divisor // 2) // divisor * _STEP_PCT).astype(np.uint8)
    confidence |= (counts == 0) * np.uint8(UNOBSERVED)
    return [mask[None], confidence[None]]

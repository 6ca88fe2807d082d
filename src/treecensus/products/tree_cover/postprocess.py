"""The postprocess step: clip the prediction to the tile, sum cover per cell, delineate crowns."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache

import numpy as np
from numpy.typing import NDArray

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.crowns.energy import MAX_CROWN_RADIUS_PX
from treecensus.geo.grid.mask_grid import to_fine_geometry, to_fine_grid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.zonal.cells import AFFINE_BLOCK_PX
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.crown_tables import CrownWriter, TileCrowns
from treecensus.pipeline.step import StepResults
from treecensus.pipeline.steps import infer
from treecensus.pipeline.steps.mosaic import MosaicReader
from treecensus.pipeline.steps.tile_mask import plan_padded_windows
from treecensus.products.tree_cover import inference
from treecensus.products.tree_cover.classification import compute_tree_weights
from treecensus.products.tree_cover.config import TreeCoverPostprocessParameters
from treecensus.products.tree_cover.crowns import CROWN_SCHEMA, find_crowns
from treecensus.products.tree_cover.zonal import CoverFragments, TreeCoverZonalAccumulator
from treecensus.runtime import prefetch_map
from treecensus.typing import ByteArray


def postprocess_tile(
    parameters: TreeCoverPostprocessParameters, context: StepContext
) -> StepResults:
    mosaic, one_tree_m2 = MosaicReader(context), parameters.rules.one_tree_m2
    grid, tile_mask = to_fine_grid(mosaic.grid), mosaic.tile_mask.to_one_metre()
    prediction_raster = context.get_upstream_output(infer.NAME).open_raster(
        inference.LAYER, inference.MASK_FORMAT, context.store, context.pool
    )
    # Also delineate neighbouring tiles' crowns near the border, for the summary to reconcile.
    margin_px = MAX_CROWN_RADIUS_PX // 2 if parameters.max_crown_m2 else 0
    region = to_fine_geometry(mosaic.region, mosaic.grid)
    region &= tile_mask.outline_px.buffer(margin_px, join_style="mitre")
    windows = [window.core for window in plan_padded_windows(region, AFFINE_BLOCK_PX)]
    accumulator = TreeCoverZonalAccumulator(parameters, context, tile_mask)

    def process_window(core: PixelWindow) -> tuple[ByteArray, CoverFragments, TileCrowns | None]:
        @cache
        def get_weights() -> NDArray[np.float64]:
            # A patch that extends beyond this padding has more pixels than one tree.
            weight_window = core.pad(math.ceil(one_tree_m2))
            tree_mask = prediction_raster.read(weight_window)[0] == 1
            return compute_tree_weights(tree_mask, one_tree_m2)[core.to_slices(weight_window)]

        read_window = core.pad(MAX_CROWN_RADIUS_PX + 1 if parameters.max_crown_m2 else 0)
        padded_mask, crowns = prediction_raster.read(read_window)[0], None
        if max_crown_m2 := parameters.max_crown_m2:
            crowns = find_crowns(
                padded_mask, read_window, core, max_crown_m2, one_tree_m2, tile_mask
            )
        is_masked = ~tile_mask.read_mask(core)
        mask = padded_mask[core.to_slices(read_window)] | is_masked * np.uint8(UNOBSERVED)
        return mask, accumulator.measure_window(mask, core, get_weights), crowns

    def generate_blocks(block_windows: list[PixelWindow]) -> Iterator[list[ByteArray]]:
        results = prefetch_map(process_window, block_windows, context.compute.thread_count)
        for mask, fragments, crowns in context.track_progress(results, len(block_windows)):
            accumulator.add_fragments(fragments)
            if crowns:
                writer.write(crowns)
            yield [mask[None]]

    with ExitStack() as stack:
        if parameters.max_crown_m2:
            writer = stack.enter_context(CrownWriter(context, CROWN_SCHEMA, grid.crs))
        context.save_rasters({"tree-mask": inference.MASK_FORMAT}, grid, windows, generate_blocks)
    return {"crs": grid.crs, **accumulator.save_sums(), **context.provenance}

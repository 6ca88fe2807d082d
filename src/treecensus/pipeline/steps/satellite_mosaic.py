"""A tile's satellite mosaic, streamed into an imagery COG and a per-pixel provenance COG."""

import logging
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.composite import SceneComposite
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.geo.mosaic.kernels import apply_lookup_table
from treecensus.geo.mosaic.scene_mosaic import HistogramMatch, SceneMosaic
from treecensus.geo.mosaic.seasons import EPOCH
from treecensus.io.raster.cog import MEDIA_TYPE, RasterFormat
from treecensus.io.raster.pyramid import PyramidWriter, list_aligned_windows
from treecensus.pipeline.catalog.entries import RasterPart
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.scene_entries import save_discovered_scenes
from treecensus.pipeline.step import StepResults
from treecensus.runtime import prefetch_map
from treecensus.sources.assembly import (
    TileSearchContext,
    add_scene_rounds,
    count_collar_pixels,
    read_reference,
)
from treecensus.sources.base import FetchContext, ImagerySource, TileRequest
from treecensus.sources.files.scenes import check_scenes_unchanged
from treecensus.sources.scene import Scene
from treecensus.sources.search import MARGIN_PX

log = logging.getLogger(__name__)
PROVENANCE_FORMAT = RasterFormat(("scene", "date"), "uint16", 0, "NEAREST")
_WINDOW_PX = 2048
_FLAG_MESSAGES = {
    "low-coverage": "only {clear_pct} % of its area has clear imagery",
    "budget-spent": (
        "its share of the budget is exhausted; increase `budget_km2` to cover the remaining area"
    ),
    "no-reference": (
        "some scenes have no clear reference imagery and are matched only to neighbouring scenes"
    ),
    "no-cloud-mask": "some of its scenes have no cloud mask",
}


class SatelliteMosaic(NamedTuple):
    scenes: list[Scene]
    matches: list[HistogramMatch]
    reference: list[Scene]
    # The region that may contain imagery.
    footprint_px: Geometry
    results: StepResults


def build_satellite_mosaic(
    source: ImagerySource,
    request: TileRequest,
    reference_files: list[Scene],
    land_shape: Geometry,
    raster_format: RasterFormat,
    context: StepContext,
) -> SatelliteMosaic:
    """Build and save the mosaic of `land_shape`, which is in pixel coordinates."""
    search, date_window, grid = request.search, request.date_window, request.grid
    assert search
    assert date_window
    if land_shape.area < 1:
        return SatelliteMosaic([], [], [], shapely.Polygon(), {"flags": []})
    check_scenes_unchanged([*request.scenes, *reference_files])
    coverage = CoverageGrid(grid, land_shape, MARGIN_PX)
    area = grid.to_lonlat(land_shape.convex_hull) & Tile.parse(request.tile_id).polygon
    tile_context = TileSearchContext(area, date_window, context.pool, context.compute.thread_count)
    # Read the reference first, so that nothing is purchased if it is unreachable.
    reference, reference_scenes = read_reference(search, reference_files, coverage, tile_context)
    scene_mosaic = SceneMosaic(coverage, len(search.bands), tile_context.thread_count)
    fetch_context = FetchContext(context.store, context.on_progress, coverage, tile_context)
    with closing(source.fetch(request, fetch_context)) as rounds:
        scenes = add_scene_rounds(
            scene_mosaic, rounds, context.pool, lambda: context.on_progress(0, 1)
        )
    buffered_land = land_shape.buffer(MARGIN_PX, join_style="mitre", mitre_limit=1.5)
    composite, patches, used_indices, matches = scene_mosaic.build(
        reference, match_neighbours=search.reference != "none"
    )
    scenes = [scenes[index] for index in used_indices]
    footprint_px = shapely.union_all([window.polygon for window in patches]) & buffered_land
    clear_px = _save_rasters(
        composite, scenes, land_shape, footprint_px, raster_format, grid, context
    )
    collar_px = count_collar_pixels(request.scenes, land_shape, coverage, tile_context)
    land_px = land_shape.area - collar_px
    discovered = [] if request.scenes else scenes
    save_discovered_scenes(context, source, discovered, reference_scenes if search.landsat else [])
    dates = sorted(str(scene.date) for scene in scenes)
    results: StepResults = {
        "window": str(date_window),
        "dates": f"{dates[0]}/{dates[-1]}" if dates else None,
        "clear_pct": min(round(100 * clear_px / max(land_px, 1), 2), 100),
        "matched_to": dict(Counter(match.target for match in matches)),
    }
    if fetch_context.charged_km2 is not None:
        results["bought_km2"] = round(fetch_context.charged_km2, 2)
    flag_states = {
        "low-coverage": results["clear_pct"] < search.placement.coverage_pct,
        "budget-spent": fetch_context.is_budget_exhausted,
        "no-reference": search.reference in ("landsat", "files")
        and any(match.target != "reference" for match in matches),
        "no-cloud-mask": any(scene.reflectance and not scene.reflectance.mask for scene in scenes),
    }
    results["flags"] = [flag for flag, is_raised in flag_states.items() if is_raised]
    for flag in results["flags"]:
        log.warning("%s: %s", request.tile_id, _FLAG_MESSAGES[flag].format(**results))
    return SatelliteMosaic(scenes, matches, reference_scenes, footprint_px, results)


def _save_rasters(
    composite: SceneComposite,
    scenes: list[Scene],
    land_shape: Geometry,
    footprint_px: Geometry,
    raster_format: RasterFormat,
    grid: PixelGrid,
    context: StepContext,
) -> int:
    """Write the imagery and provenance rasters, and return the number of observed land pixels."""
    if not footprint_px.area:
        return 0
    extent = PixelWindow.from_bounds(footprint_px.bounds)
    days = np.array([0, *(((scene.date or EPOCH) - EPOCH).days for scene in scenes)], np.uint16)
    layers, tags = {"imagery": raster_format, "scene": PROVENANCE_FORMAT}, {"values": "reflectance"}
    all_windows = list_aligned_windows(extent, _WINDOW_PX)
    windows = [window for window in all_windows if footprint_px.intersects(window.polygon)]
    paths = {layer: context.scratch_directory / f"{layer}-001.tif" for layer in layers}
    writers = {
        layer: PyramidWriter(paths[layer], grid, extent, layers[layer], tags, windows)
        for layer in layers
    }

    def write_window(window: PixelWindow) -> int:
        bands, scene = composite.read(window)
        writers["imagery"].write(window, bands)
        provenance = np.stack([scene, scene])
        observed_land = rasterize_mask(land_shape, window).view(np.uint8)
        apply_lookup_table(scene, days, provenance[1], observed_land)
        writers["scene"].write(window, provenance)
        return int(np.count_nonzero(observed_land))

    pixel_counts = prefetch_map(write_window, windows, context.compute.thread_count)
    clear_px = sum(context.track_progress(pixel_counts, len(windows)))
    for layer, writer in writers.items():
        part = RasterPart(layer=layer, lattice=grid, box=extent, form=layers[layer])
        context.save_asset(writer.finish(), MEDIA_TYPE, part=part)
    return clear_px

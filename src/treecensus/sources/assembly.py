"""Assembly of one tile's satellite scenes: selection, cloud masking and histogram matching."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry

from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.windows import PixelWindow, split_into_windows
from treecensus.geo.mosaic.composite import SceneComposite
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.geo.mosaic.scene_mosaic import SceneMosaic
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.sources.candidates import SceneCandidate, iter_free_rounds
from treecensus.sources.config import SceneSelectionConfig
from treecensus.sources.scene import Scene
from treecensus.sources.search import SceneSearch, StacCollection
from treecensus.typing import ByteArray

# For the reference, proximity to the scene dates matters more than full coverage.
_REFERENCE_SELECTION = SceneSelectionConfig(coverage_pct=80, widen_days=16, max_widen_days=48)
_COLLAR_BLOCK_CELLS = 64


class TileSearchContext(NamedTuple):
    """A tile's lon/lat `area` and `date_window`, and the resources to read its imagery."""

    area: Geometry
    date_window: DateWindow
    pool: RasterPool
    thread_count: int


def iter_scene_rounds(
    source: StacCollection | Sequence[Scene],
    bands: Sequence[str],
    coverage: CoverageGrid,
    options: SceneSelectionConfig,
    tile_context: TileSearchContext,
) -> Iterator[list[Scene]]:
    """Yield free scenes for the gaps in `coverage`, which the caller updates between rounds."""
    date_window = tile_context.date_window
    if not isinstance(source, StacCollection):
        candidates = [
            SceneCandidate(scene.href, scene.date, scene.footprint, assets.quality, scene)
            for scene in source
            if scene.date and (assets := scene.reflectance)
        ]

        def filter_by_date(window: DateWindow) -> Iterator[SceneCandidate]:
            return (candidate for candidate in candidates if window.contains(candidate.date))

        for selection in iter_free_rounds(filter_by_date, coverage, date_window, options):
            yield [candidate.payload for candidate in selection]
        return

    from treecensus.sources.stac import items, scenes

    def search_candidates(window: DateWindow) -> Iterator[SceneCandidate]:
        for item in scenes.search_items(source.url, source.name, tile_context.area, {}, window):
            outline = shapely.geometry.shape(item["geometry"])
            date, quality = items.get_item_date(item), items.parse_item_quality(item)
            yield SceneCandidate(item["id"], date, outline, quality, item)

    def build_scene(candidate: SceneCandidate) -> Scene:
        return items.build_reflectance_scene(
            candidate.payload, bands, source.options, source.is_signed, tile_context.pool
        )

    for selection in iter_free_rounds(search_candidates, coverage, date_window, options):
        yield list(prefetch_map(build_scene, selection, REQUEST_THREADS))


def add_scene_rounds(
    scene_mosaic: SceneMosaic,
    rounds: Iterable[list[Scene]],
    pool: RasterPool,
    on_round: Callable[[], None] = lambda: None,
) -> list[Scene]:
    """Add each of `rounds` to `scene_mosaic`, and return all their scenes."""
    all_scenes = []
    for scenes in rounds:
        on_round()
        scene_mosaic.add_scenes([scene.to_mosaic_source(pool) for scene in scenes])
        all_scenes += scenes
    return all_scenes


def count_collar_pixels(
    scenes: Sequence[Scene],
    land_shape: Geometry,
    coverage: CoverageGrid,
    tile_context: TileSearchContext,
) -> int:
    """Count the pixels of `land_shape` that lie only in the nodata collars of `scenes`.

    For delivered files the mapped area comes from their extents, and only their masks show a
    collar.
    """
    if not scenes:
        return 0
    layers = [scene.to_mosaic_source(tile_context.pool).cloud_mask for scene in scenes]
    cloud_masks = SceneComposite(layers, coverage.grid, 1, is_categorical=True)
    gaps = coverage.land_mask & ~coverage.clear_mask

    def count_in_block(block: PixelWindow) -> int:
        window = PixelWindow(*(edge * coverage.cell_px for edge in block))
        is_collar = rasterize_mask(land_shape, window) & (cloud_masks.read(window).scene == 0)
        return int(np.count_nonzero(is_collar))

    blocks = map(coverage.window.intersect, coverage.window.iter_cells(_COLLAR_BLOCK_CELLS))
    gap_blocks = [block for block in blocks if coverage.crop(gaps, block).any()]
    return sum(prefetch_map(count_in_block, gap_blocks, tile_context.thread_count))


def read_reference(
    search: SceneSearch,
    local_scenes: Sequence[Scene],
    coverage: CoverageGrid,
    tile_context: TileSearchContext,
) -> tuple[ByteArray | None, list[Scene]]:
    """Return the cloud-free reference on the cells of `coverage`, and its source scenes."""
    if not (source := search.landsat or local_scenes):
        return None, []
    cell_coverage = coverage.to_cell_resolution()
    scene_mosaic = SceneMosaic(cell_coverage, len(search.bands), tile_context.thread_count)
    rounds = iter_scene_rounds(
        source, search.bands, cell_coverage, _REFERENCE_SELECTION, tile_context
    )
    scenes = add_scene_rounds(scene_mosaic, rounds, tile_context.pool)
    composite, _, used_indices, _ = scene_mosaic.build(match_neighbours=False)
    if not used_indices:
        return None, []
    reference = np.zeros((len(search.bands), *coverage.window.shape), np.uint8)
    windows = split_into_windows(coverage.window.polygon, 1024)
    patches = prefetch_map(composite.read, windows, tile_context.thread_count)
    for window, patch in zip(windows, patches, strict=True):
        coverage.crop(reference, window)[:] = patch.bands
    return reference, [scenes[index] for index in used_indices]

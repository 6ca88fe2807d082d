"""The mosaic step: determine the region that a tile maps, and make its imagery readable."""

import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import shapely
from affine import Affine
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from rasterio.features import shapes
from shapely import Geometry

from treecensus.geo.crowns.energy import MAX_CROWN_RADIUS_PX
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow, split_into_windows
from treecensus.geo.mosaic.composite import MosaicPatch
from treecensus.geo.mosaic.scene_mosaic import HistogramMatch
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.multifile import MAX_PART_PX
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.pipeline import input_entries
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.catalog.items import JSON_TYPE
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.plan import Plan, TilePlan
from treecensus.pipeline.step import StepResources, StepResults, TileStep
from treecensus.pipeline.steps.tile_mask import LAND_MASK_FORMAT, TileMask, compute_land_cell_px
from treecensus.runtime import prefetch_map
from treecensus.sources.ancillary.landcover import LandCover
from treecensus.sources.base import FetchContext, SourceReference, TileRequest
from treecensus.sources.compositing import build_composite, compute_footprint
from treecensus.sources.files.scenes import check_scenes_unchanged
from treecensus.sources.registry import get_planned_source
from treecensus.sources.scene import Scene
from treecensus.sources.search import MARGIN_PX, SceneSearch
from treecensus.typing import ByteArray

NAME = "mosaic"
_WINDOW_PX, _STRIP_PX = 2048, 256
# Masked land is skipped in squares of this many land-mask cells per side.
_SKIP_CELLS = 32
# One context width suits most models, so that they can share cached mosaics.
_DEFAULT_CONTEXT_PX = 320
_SCENE_FORMAT = RasterFormat(("scene",), "uint16", 0, "NEAREST")


class MosaicParameters(BaseModel):
    tile: str
    lattice: PixelGrid
    area: str | None
    scenes: list[Scene]
    landcover: LandCover | None
    copy_imagery: bool
    context_px: int
    search: SceneSearch | None = None
    window: DateWindow | None = None
    reference: list[Scene] = []
    top_ups: int = 0
    source: SourceReference | None = Field(None, exclude_if=lambda source: source is None)
    # Excluded from the cache key: a new budget or run name must not redo fully funded tiles.
    request: TileRequest = Field(exclude=True)


class MosaicManifest(BaseModel):
    """The metadata that downstream steps need to read a mosaic; scene numbers start at 1."""

    tile: str
    lattice: PixelGrid
    area: str | None
    scenes: list[Scene]
    is_copied: bool
    is_masked: bool
    # Hex WKB, in pixels, of the region to predict: the tile mask plus a margin for edge crowns.
    region: str
    bands: tuple[str, ...]
    # For satellite imagery: each scene's histogram match, and the reference scenes.
    matches: list[HistogramMatch] = []
    reference: list[Scene] = []


def read_manifest(entry: CatalogEntry, store: Store) -> MosaicManifest:
    return MosaicManifest.model_validate_json(store.read_required(entry.assets["manifest"].path))


def open_tile_mask(
    entry: CatalogEntry, manifest: MosaicManifest, store: Store, pool: RasterPool
) -> TileMask:
    mask = entry.open_raster("land", LAND_MASK_FORMAT, store, pool) if manifest.is_masked else None
    return TileMask(manifest.tile, manifest.lattice, manifest.area, mask)


class MosaicReader:
    """Reads a completed mosaic for downstream steps."""

    def __init__(self, context: StepContext) -> None:
        entry, store, pool = context.get_upstream_output(NAME), context.store, context.pool
        manifest = read_manifest(entry, store)
        self.tile, self.grid, self.scenes = manifest.tile, manifest.lattice, manifest.scenes
        self.region = shapely.from_wkb(manifest.region)
        self.tile_mask = open_tile_mask(entry, manifest, store, pool)
        self.read: Callable[[PixelWindow], MosaicPatch]
        # Like `read`, without the scene number of each pixel.
        self.read_bands: Callable[[PixelWindow], ByteArray]
        if manifest.is_copied:
            image_format = _make_imagery_format(manifest.bands)
            image_raster = entry.open_raster("imagery", image_format, store, pool)
            scene_format = next((part.form for part, _ in entry.get_parts("scene")), _SCENE_FORMAT)
            scene_raster = entry.open_raster("scene", scene_format, store, pool)
            self.read = lambda window: MosaicPatch(
                image_raster.read(window), scene_raster.read(window)[0]
            )
            self.read_bands = image_raster.read
        else:
            check_scenes_unchanged(self.scenes, store)
            self.read = build_composite(self.scenes, self.grid, pool).read
            self.read_bands = lambda window: self.read(window).bands


def _make_imagery_format(bands: tuple[str, ...]) -> RasterFormat:
    return RasterFormat(bands, "uint8", 0, "AVERAGE")


def _build_mosaic(parameters: MosaicParameters, context: StepContext) -> StepResults:
    grid, scenes, search = parameters.lattice, parameters.scenes, parameters.search
    request, imagery_source = parameters.request, get_planned_source(parameters.source, search)
    imagery_source.check_budget(request.allowance_km2)
    land_px = TileMask(parameters.tile, grid, parameters.area).outline_px
    footprint_px = compute_footprint(scenes, grid) if scenes else land_px
    land_px &= footprint_px
    if parameters.landcover:
        buffered_land = _buffer_shape(land_px, MAX_CROWN_RADIUS_PX)
        land_px &= _save_land_mask(parameters.landcover, grid, buffered_land, context)
    results: StepResults = {}
    bands, satellite_fields = search.bands if search else tuple(scenes[0].bands), {}
    imagery_format = _make_imagery_format(bands)
    if search:
        from treecensus.pipeline.steps.satellite_mosaic import build_satellite_mosaic

        scenes, matches, reference, footprint_px, results = build_satellite_mosaic(
            imagery_source, request, parameters.reference, land_px, imagery_format, context
        )
        satellite_fields = {"matches": matches, "reference": reference}
    else:
        check_scenes_unchanged(scenes, context.store)
        fetch_context = FetchContext(context.store, context.on_progress)
        scenes = [*chain(*imagery_source.fetch(request, fetch_context))]
    region = _buffer_shape(land_px, MAX_CROWN_RADIUS_PX) & footprint_px
    if parameters.copy_imagery and not search:
        source = build_composite(scenes, grid, context.pool)

        def read_windows(pending_windows: list[PixelWindow]) -> Iterator[list[NDArray[Any]]]:
            patches = prefetch_map(source.read, pending_windows, context.compute.thread_count)
            for patch in context.track_progress(patches, len(pending_windows)):
                yield [patch.bands, patch.scene[None]]

        copied_region = _buffer_shape(region, parameters.context_px) & footprint_px
        windows = _plan_copy_windows(copied_region, scenes)
        layers = {"imagery": imagery_format, "scene": _SCENE_FORMAT}
        context.save_rasters(layers, grid, windows, read_windows, resumable=True)
    manifest = MosaicManifest(
        **parameters.model_dump(include={"tile", "lattice", "area"}) | satellite_fields,
        scenes=scenes,
        bands=bands,
        is_copied=parameters.copy_imagery,
        is_masked=parameters.landcover is not None,
        region=region.wkb_hex,
    )
    manifest_json = manifest.model_dump_json()
    if search:  # An API may return signed URLs, which a copied mosaic no longer needs.
        manifest_json = re.sub(r'("https?://[^"?]*)\?[^"]*', r"\1", manifest_json)
    path = context.scratch_directory / "manifest.json"
    path.write_text(manifest_json, encoding="utf-8")
    title = "The scenes of the mosaic, in priority"
    context.save_asset(path, JSON_TYPE, roles=("metadata",), title=title)
    return {"scenes": len(scenes), "pixels": round(region.area)} | results


def _plan_copy_windows(region: Geometry, scenes: list[Scene]) -> list[PixelWindow]:
    if not any(scene.is_striped for scene in scenes):
        return split_into_windows(region, _WINDOW_PX)
    return [
        window._replace(top=top, bottom=min(top + _STRIP_PX, window.bottom))
        for window in split_into_windows(region, MAX_PART_PX)
        for top in range(window.top, window.bottom, _STRIP_PX)
    ]


def _buffer_shape(shape: Geometry, margin_px: int) -> Geometry:
    return shape.buffer(margin_px, join_style="mitre", mitre_limit=1.5)


def _save_land_mask(
    landcover: LandCover, grid: PixelGrid, region: Geometry, context: StepContext
) -> Geometry:
    """Save the land mask over `region`; return a coarse outline of unmasked land, in pixels."""
    if not landcover.scenes:
        return shapely.Polygon()
    cell_px = compute_land_cell_px(grid)
    cell_grid = grid.coarsen(cell_px)
    check_scenes_unchanged(landcover.scenes, context.store)
    source = build_composite(landcover.scenes, cell_grid, context.pool)
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[0], lookup_table[list(landcover.keep)] = LAND_MASK_FORMAT.nodata, 1
    land_polygons: list[Geometry] = []

    def mask_windows(pending_windows: list[PixelWindow]) -> Iterator[list[NDArray[Any]]]:
        patches = prefetch_map(source.read, pending_windows, context.compute.thread_count)
        for window, patch in zip(pending_windows, patches, strict=True):
            land_mask = lookup_table[patch.bands]
            blocks_shape = (-1, _SKIP_CELLS, window.shape[1] // _SKIP_CELLS, _SKIP_CELLS)
            has_land = (land_mask == 1).reshape(blocks_shape).any((1, 3))
            side_px, left, top = (cell_px * n for n in (_SKIP_CELLS, window.left, window.top))
            transform = Affine(side_px, 0, left, 0, side_px, top)
            outlines = shapes(has_land.view(np.uint8), has_land, transform=transform)
            land_polygons.extend(shapely.geometry.shape(outline) for outline, _ in outlines)
            yield [land_mask]

    cell_region = shapely.transform(region, lambda xy: xy / cell_px)
    windows = split_into_windows(cell_region, 1024, _SKIP_CELLS)
    context.save_rasters({"land": LAND_MASK_FORMAT}, cell_grid, windows, mask_windows)
    return shapely.union_all(land_polygons)


def _build_parameters(plan: Plan, tile: TilePlan) -> MosaicParameters:
    card = plan.card
    min_context_px = card.margin_px + (card.lattice_px or card.architecture.stride_px)
    search = plan.search and plan.get_source().normalize_search(plan.search)
    return MosaicParameters(
        tile=tile.tile,
        lattice=tile.lattice,
        area=tile.area,
        scenes=tile.scenes,
        landcover=tile.landcover,
        copy_imagery=plan.copy_imagery,
        context_px=MARGIN_PX if search else max(min_context_px, _DEFAULT_CONTEXT_PX),
        search=search,
        window=tile.window,
        reference=tile.reference,
        top_ups=tile.top_ups,
        source=plan.source,
        request=tile.build_request(plan.name, plan.source, plan.search),
    )


def _list_inputs(_: Plan, tile: TilePlan) -> list[tuple[str, str]]:
    scenes = input_entries.list_tile_scenes(tile)
    return [(collection, input_entries.compute_scene_id(scene)) for collection, scene in scenes]


MOSAIC_STEP = TileStep(
    name=NAME,
    version=1,
    resources=StepResources(
        cores=4, memory_gib=4, scratch_gib=10, timeout_hours=4, uses_provider=True
    ),
    build_parameters=_build_parameters,
    list_inputs=_list_inputs,
    function=_build_mosaic,
)

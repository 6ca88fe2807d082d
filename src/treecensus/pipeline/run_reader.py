"""Spatial queries on a finished run: observed area, tree mask and crowns.

Only the tiles, blocks and row groups near a query are read. Queries are in lon/lat degrees.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.geo.grid.mask_grid import to_fine_geometry, to_fine_grid
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.vectorize import compute_masked_areas
from treecensus.geo.grid.windows import PixelWindow, split_into_windows
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import compute_cache_key
from treecensus.io.vector.geoparquet import decode_geometries, set_geometries
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.crown_tables import (
    BORDER_CHANGES,
    get_tile_crs,
    remove_dropped_crowns,
    select_added_crowns,
)
from treecensus.pipeline.export_rasters import RasterLayer, find_valid_pixels
from treecensus.pipeline.plan import Run
from treecensus.pipeline.results import RunResults
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.steps import infer, mosaic
from treecensus.pipeline.task import TileTasks, load_tile_tasks
from treecensus.typing import ByteArray, FloatArray, GeometryArray

_WINDOW_PX = 1024
# The farthest that a pixel extends beyond the tile that contains its centre.
_TILE_MARGIN_DEGREES = 1e-4
# The format of a layer in a tile that stores none of it.
_EMPTY_FORMAT = RasterFormat(("empty",), "uint8", UNOBSERVED, "NEAREST")
_CENTROID_COLUMNS = ("longitude", "latitude")
# Opens the run with a given store URL and name.
RunOpener = Callable[[str, str], tuple[ProductPipeline, Run]]


class TileReader:
    """Reads a tile as 1 for tree-mask pixels, 0 for other observed pixels, and 255 elsewhere.

    `region`, the predicted area, and its `extent` are in pixel coordinates of `grid`.
    """

    def __init__(
        self, product: ProductPipeline, run: Run, tile_tasks: TileTasks, pool: RasterPool
    ) -> None:
        self._run, self._pool, self._mosaic_entry = run, pool, tile_tasks.outputs[mosaic.NAME]
        store, self._infer_entry = self._run.store, tile_tasks.outputs[infer.NAME]
        manifest = mosaic.read_manifest(self._mosaic_entry, store)
        self.grid, region = manifest.lattice, shapely.from_wkb(manifest.region)
        self.name, self.image_grid = tile_tasks.name, manifest.lattice
        self.polygon = Tile.parse(tile_tasks.name).polygon
        self.years = {scene.year for scene in manifest.scenes if scene.year}
        self._tile_mask, self._prediction = None, product.prediction
        layer = product.prediction.layer
        entry = tile_tasks.outputs[product.tile_rasters.get(layer, infer.NAME)]
        if product.prediction.is_mask:
            self.grid, region = to_fine_grid(self.grid), to_fine_geometry(region, self.grid)
        else:
            self._tile_mask = mosaic.open_tile_mask(self._mosaic_entry, manifest, store, pool)
        parts = [part for part, _ in entry.get_parts(layer)]
        self.region = region
        self.extent = PixelWindow.from_bounds(region.bounds) if parts else PixelWindow(0, 0, 0, 0)
        self._format = parts[0].form if parts else _EMPTY_FORMAT
        self._raster = entry.open_raster(layer, self._format, store, pool)

    def read(self, window: PixelWindow) -> ByteArray:
        values: ByteArray = self._raster.read(window)[0]
        if self._tile_mask is None:
            return values
        is_observed = find_valid_pixels(values, self._format) & self._tile_mask.read_mask(window)
        return np.where(is_observed, np.uint8(0), np.uint8(UNOBSERVED))

    def read_confidence(self, window: PixelWindow) -> ByteArray:
        """Read the model's probability in percent; `window` is on `image_grid`."""
        if (layer := self._prediction.confidence_layer) is None:
            raise InputError(
                f"This command needs a confidence layer, which {self._run.plan.product} lacks."
            )
        raster = RasterLayer.from_entry(self._infer_entry, layer, self._run.store, self._pool)
        return raster.read(window)[-1] if raster else np.full(window.shape, UNOBSERVED, np.uint8)

    @cached_property
    def imagery(self) -> mosaic.MosaicReader:
        run, upstream = self._run, [self._mosaic_entry]
        context = StepContext(
            run.store, "", Path(), upstream, run.compute, self._pool, lambda *_: None
        )
        return mosaic.MosaicReader(context)


class RunReader:
    def __init__(self, product: ProductPipeline, run: Run, pool: RasterPool) -> None:
        self.product, self.run, self.pool = product, run, pool
        all_tiles = load_tile_tasks(product, run)
        self.results = RunResults(product, run, all_tiles)
        self._tile_tasks = [tile for tile in all_tiles if tile.is_ready(product.summary_step)]
        self.tile_names = [tile_tasks.name for tile_tasks in self._tile_tasks]
        tile_polygons = [Tile.parse(name).polygon for name in self.tile_names]
        self._spatial_index = shapely.STRtree(tile_polygons)
        self._get_tile = lru_cache(64)(
            lambda tile_index: TileReader(product, run, self._tile_tasks[tile_index], pool)
        )
        self._get_footer = cache(self._read_footer)
        self._get_row_group = lru_cache(4)(self._read_row_group)

    @cached_property
    def map_version(self) -> str:
        """A key that changes with the map, but not with zones or other analysis settings."""
        plan = self.run.plan
        infer_ids = [tile_tasks.outputs[infer.NAME].id for tile_tasks in self._tile_tasks]
        settings = [name and plan.method.get(name) for name in self.product.prediction.map_settings]
        return compute_cache_key(infer_ids, settings, plan.equal_area_crs)

    @cached_property
    def outline(self) -> Geometry:
        """The footprint of the mapped area."""
        return shapely.geometry.shape(self.results.summary.geometry)

    @cached_property
    def crown_columns(self) -> list[str]:
        """The columns of the crown table; empty if the run delineated no crowns."""
        has_crowns = "crowns" in self.results.tiles[0].assets
        return self._get_footer(0)[0].schema.names if has_crowns else []

    def find_tiles(self, area: Geometry) -> list[TileReader]:
        return [self._get_tile(tile_index) for tile_index in self._find_tile_indices(area)]

    def iter_windows(self, area: Geometry) -> Iterator[tuple[TileReader, Geometry, PixelWindow]]:
        """Yield (tile, `area` in the tile's pixels, window) for the windows that cover `area`."""
        for tile in self.find_tiles(area):
            padded_tile = tile.polygon.buffer(_TILE_MARGIN_DEGREES, join_style="mitre")
            shape = tile.grid.from_lonlat(area & padded_tile)
            if tile.extent.pixel_count:
                for window in split_into_windows(shape & tile.extent.polygon, _WINDOW_PX):
                    yield tile, shape, window

    def compute_fractions(self, shapes: GeometryArray) -> tuple[FloatArray, FloatArray]:
        """Return the observed fraction and the tree-mask fraction of each polygon."""
        fractions = np.zeros((2, len(shapes)))
        shape_indices, tile_indices = self._spatial_index.query(
            shapes, "dwithin", distance=_TILE_MARGIN_DEGREES
        )
        for tile_index in np.unique(tile_indices):
            tile, rows = self._get_tile(tile_index), shape_indices[tile_indices == tile_index]
            shapes_px = shapely.make_valid(tile.grid.to_pixels(shapes[rows], LONLAT))
            cell_members = defaultdict(list)
            for member, bounds in enumerate(shapely.bounds(shapes_px)):
                window = PixelWindow.from_bounds(bounds).pad(1).intersect(tile.extent)
                if window.pixel_count:
                    for cell in window.iter_cells(_WINDOW_PX):
                        cell_members[cell].append(member)
            for cell, members in cell_members.items():
                cell_shapes = shapes_px[members]
                extent = PixelWindow.from_bounds(shapely.total_bounds(cell_shapes))
                window = extent.pad(1).intersect(cell)
                values = tile.read(window)
                areas = [
                    compute_masked_areas(cell_shapes, mask, window)
                    for mask in (values <= 1, values == 1)
                ]
                fractions[:, rows[members]] += areas / shapely.area(cell_shapes)
        return fractions[0], fractions[1]

    def is_observed(self, longitude: FloatArray, latitude: FloatArray) -> NDArray[np.bool_]:
        """Return whether each point lies on an observed pixel."""
        point_boxes = shapely.box(
            longitude - 1e-8, latitude - 1e-8, longitude + 1e-8, latitude + 1e-8
        )
        return self.compute_fractions(point_boxes)[0] >= 0.5

    def read_crowns(self, area: Geometry, columns: Sequence[str], crs: str = LONLAT) -> pa.Table:
        """Read the crowns whose centroid is in `area`, with any `geometry` column in `crs`."""
        column_names = tuple(dict.fromkeys(["id", *_CENTROID_COLUMNS, *columns]))
        added_crowns = select_added_crowns(self._border_changes)
        # Copy `area`, because a prepared geometry is not thread-safe.
        shapely.prepare(area := shapely.transform(area, lambda xy: xy))

        def filter_to_area(table: pa.Table, source_crs: str) -> pa.Table:
            table = table.filter(shapely.intersects_xy(area, *get_centroids(table)))
            if "geometry" in column_names:
                geometries = reproject_geometry(decode_geometries(table), source_crs, crs)
                table = set_geometries(table, geometries)
            return table.select(column_names)

        tables = [filter_to_area(added_crowns.select(column_names), LONLAT)]
        for tile_index in self._find_tile_indices(area):
            source_crs = get_tile_crs(self.results.tiles[tile_index])
            _, row_group_bounds = self._get_footer(tile_index)
            for row_group in np.flatnonzero(shapely.intersects(area, row_group_bounds)):
                table = self._get_row_group(tile_index, int(row_group), column_names)
                tables.append(filter_to_area(table, source_crs))
        return pa.concat_tables(tables)

    def _find_tile_indices(self, area: Geometry) -> list[int]:
        indices = self._spatial_index.query(area, "dwithin", distance=_TILE_MARGIN_DEGREES)
        return sorted(indices.tolist())

    @cached_property
    def _border_changes(self) -> pa.Table:
        return self.results.read_table(BORDER_CHANGES)

    def _read_footer(self, tile_index: int) -> tuple[pq.FileMetaData, GeometryArray]:
        """Read the crown file's Parquet footer and the centroid bounds of each row group."""
        with self.run.store.open(self.results.tiles[tile_index].assets["crowns"].path) as file:
            footer = pq.read_metadata(file)
        column_indices, bounds = [footer.schema.names.index(name) for name in _CENTROID_COLUMNS], []
        for row_group in map(footer.row_group, range(footer.num_row_groups)):
            x, y = (row_group.column(index).statistics for index in column_indices)
            bounds.append(shapely.box(x.min, y.min, x.max + 1e-9, y.max + 1e-9))
        return footer, np.array(bounds, object)

    def _read_row_group(
        self, tile_index: int, row_group: int, columns: tuple[str, ...]
    ) -> pa.Table:
        with self.run.store.open(self.results.tiles[tile_index].assets["crowns"].path) as file:
            parquet_file = pq.ParquetFile(file, metadata=self._get_footer(tile_index)[0])
            table = parquet_file.read_row_group(row_group, columns)
        table = remove_dropped_crowns(table, self._border_changes, self.tile_names[tile_index])
        return table.replace_schema_metadata()


def get_centroids(crowns: pa.Table) -> tuple[FloatArray, FloatArray]:
    return crowns["longitude"].to_numpy(), crowns["latitude"].to_numpy()

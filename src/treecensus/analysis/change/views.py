"""A run's tiles as one seamless raster around a tile, resampled to any pixel grid."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.composite import SceneComposite, SceneLayer
from treecensus.pipeline.run_reader import RunReader, TileReader, get_centroids
from treecensus.typing import ByteArray

WindowReader = Callable[[PixelWindow], ByteArray]
# States in a prediction's first band: 0 is unobserved, 1 is background, and 2 is tree in a mask.
TREE_STATE = 2


class RunView:
    """The tiles of a run that intersect `area`; each contributes only the pixels it owns."""

    def __init__(self, reader: RunReader, area: Geometry) -> None:
        self._reader = reader
        self.tiles = [tile for tile in reader.find_tiles(area) if tile.extent.pixel_count]

    def open_prediction(self, grid: PixelGrid, *, with_confidence: bool = False) -> WindowReader:
        """Return a reader of pixel states and, if `with_confidence`, crown probability in %."""

        def build_layer(tile: TileReader) -> SceneLayer:
            confidence = upsample_reader(
                lambda window: tile.read_confidence(window)[None], tile.image_grid, tile.grid
            )

            def read_window(window: PixelWindow) -> ByteArray:
                # uint8 overflow maps unobserved (255) to 0, the composite's nodata value.
                state = tile.read(window)[None] + np.uint8(1)
                if not with_confidence:
                    return state
                return np.concatenate([state, confidence(window) * (state > 0)])

            return SceneLayer(tile.grid, tile.extent, read_window)

        composite = SceneComposite(
            list(map(build_layer, self.tiles)), grid, 1 + with_confidence, is_categorical=True
        )
        return lambda window: composite.read(window).bands

    def open_imagery(self, grid: PixelGrid) -> WindowReader:
        def build_layer(tile: TileReader) -> SceneLayer:
            read, tile_polygon = tile.imagery.read_bands, tile.imagery.tile_mask.tile_px
            return SceneLayer(
                tile.image_grid,
                PixelWindow.from_bounds(tile_polygon.bounds),
                lambda window: read(window) * rasterize_mask(tile_polygon, window),
            )

        bands = self._reader.run.plan.card.bands
        composite = SceneComposite(list(map(build_layer, self.tiles)), grid, len(bands))
        return lambda window: composite.read(window).bands

    def read_crowns(self, grid: PixelGrid, window: PixelWindow, columns: list[str]) -> pa.Table:
        """Read the crowns with a centroid in or near `window`, adding it as pixel `x`, `y`."""
        table = self._reader.read_crowns(grid.to_lonlat(window.pad(2).polygon), columns, grid.crs)
        x, y = grid.to_column_row(
            *get_transformer(LONLAT, grid.crs).transform(*get_centroids(table))
        )
        return table.append_column("x", pa.array(x)).append_column("y", pa.array(y))


def upsample_reader(
    read: WindowReader, coarse_grid: PixelGrid, fine_grid: PixelGrid
) -> WindowReader:
    """Wrap `read` to upsample from `coarse_grid` to the nested `fine_grid` by repetition."""
    factor = round(coarse_grid.pixel_m / fine_grid.pixel_m)

    def read_upsampled(window: PixelWindow) -> ByteArray:
        aligned_window = PixelWindow.from_bounds(window, factor)
        values = read(PixelWindow(*(edge // factor for edge in aligned_window)))
        return values.repeat(factor, 1).repeat(factor, 2)[:, *window.to_slices(aligned_window)]

    return read if factor == 1 else read_upsampled


def get_centres(crowns: pa.Table) -> NDArray[np.float64]:
    return np.column_stack([crowns["x"].to_numpy(), crowns["y"].to_numpy()])


def is_in_window(crowns: pa.Table, window: PixelWindow) -> NDArray[np.bool_]:
    centres = get_centres(crowns)
    return np.asarray(((centres >= window[:2]) & (centres < window[2:])).all(axis=1))

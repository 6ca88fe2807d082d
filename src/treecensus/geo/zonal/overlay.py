"""Polygon overlay that assigns one value to each point or pixel."""

from collections.abc import Iterator

import numpy as np
import shapely
from affine import Affine
from numpy.typing import ArrayLike, NDArray
from rasterio.features import rasterize
from scipy.ndimage import find_objects
from shapely import Geometry

from treecensus.geo.grid.lonlat import CHORD_DEGREES, LONLAT
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.repair import repair_polygons
from treecensus.geo.grid.windows import PixelWindow, extract_polygons
from treecensus.typing import GeometryArray

OverlayValues = NDArray[np.int32]
# Larger polygons are subdivided, so that a window does not process a whole coastline.
_MAX_VERTICES = 4096


class PolygonOverlay:
    """Shapes with positive values. The last shape wins in overlaps; the background is 0."""

    def __init__(self, shapes: GeometryArray, values: ArrayLike) -> None:
        parts, source_indices = shapely.get_parts(shapes, return_index=True)
        has_area = shapely.area(parts) > 0
        self.shapes: GeometryArray = parts[has_area]
        self.values: OverlayValues = np.asarray(values, np.int32)[source_indices[has_area]]
        self._index = shapely.STRtree(self.shapes)

    @classmethod
    def create_empty(cls) -> PolygonOverlay:
        return cls(np.empty(0, object), [])

    def sample_points(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> OverlayValues:
        """Return the value at each point. Not thread-safe, because it prepares the shapes."""
        values = np.zeros(len(x), np.int32)
        if not len(x):
            return values
        order = np.argsort(x)
        x, y = x[order], y[order]
        indices = self._query_index(shapely.box(x[0], y.min(), x[-1], y.max()))
        shapely.prepare(shapes := self.shapes[indices])
        for shape, value, (west, south, east, north) in zip(
            shapes, self.values[indices], shapely.bounds(shapes), strict=True
        ):
            start, end = x.searchsorted(west), x.searchsorted(east, "right")
            candidates = start + np.flatnonzero((y[start:end] >= south) & (y[start:end] <= north))
            is_inside = shapely.intersects_xy(shape, x[candidates], y[candidates])
            values[order[candidates[is_inside]]] = value
        return values

    def project_to_grid(self, grid: PixelGrid, area: Geometry) -> PolygonOverlay:
        """Clip to `area` and transform from longitude and latitude to the pixels of `grid`."""
        indices = self._query_index(area)
        shapes = self.shapes[indices]
        needs_clip = ~shapely.contains(area, shapely.envelope(shapes))
        shapes[needs_clip] = shapely.intersection(shapes[needs_clip], area)
        pixel_shapes = grid.to_pixels(shapely.segmentize(shapes, CHORD_DEGREES), LONLAT)
        for index in np.flatnonzero(shapely.get_num_coordinates(pixel_shapes) > _MAX_VERTICES):
            valid_shape = repair_polygons(pixel_shapes[index])
            pixel_shapes[index] = shapely.GeometryCollection(list(_subdivide_polygons(valid_shape)))
        return PolygonOverlay(pixel_shapes, self.values[indices])

    def rasterize_window(self, window: PixelWindow) -> OverlayValues:
        """Rasterize shapes in pixel coordinates by pixel centre. The result may be read-only."""
        indices = self._query_index(window.polygon)
        shapes = shapely.clip_by_rect(self.shapes[indices], *window.pad(1))
        area = shapely.area(shapes)
        shapes, values, area = shapes[area > 0], self.values[indices][area > 0], area[area > 0]
        if not len(shapes) or area[-1] > window.pad(1).pixel_count - 1e-3:
            return np.broadcast_to(np.int32(values[-1] if len(shapes) else 0), window.shape)
        # Scale by 2, because GDAL treats an identity transform as missing.
        scaled_shapes = shapely.transform(shapes, lambda points: 2 * (points - window[:2]))
        pairs = zip(scaled_shapes, values.tolist(), strict=True)
        raster: OverlayValues = rasterize(
            pairs, window.shape, transform=Affine.scale(2), dtype="int32"
        )
        return raster

    def split_window(
        self, window: PixelWindow
    ) -> Iterator[tuple[int, PixelWindow, NDArray[np.bool_] | None]]:
        """Yield each value in `window` with its bounding window and mask (None if it fills it)."""
        raster = self.rasterize_window(window)
        if not any(raster.strides):
            yield int(raster[0, 0]), window, None
            return
        for value, slices in enumerate(find_objects(raster + 1)):
            if slices:
                rows, columns = slices
                subwindow = PixelWindow(columns.start, rows.start, columns.stop, rows.stop)
                yield value, subwindow.shift(window.left, window.top), raster[slices] == value

    def _query_index(self, area: Geometry) -> NDArray[np.intp]:
        return np.unique(self._index.query(shapely.get_parts(area))[1])


def _subdivide_polygons(shape: Geometry) -> Iterator[Geometry]:
    """Split `shape` recursively along pixel edges, so that no pixel centre lies on a cut."""
    for part in extract_polygons(shape):
        window = PixelWindow.from_bounds(part.bounds).pad(1)
        if shapely.get_num_coordinates(part) <= _MAX_VERTICES or max(window.shape) < 64:
            yield part
            continue
        if window.shape[0] > window.shape[1]:
            middle = (window.top + window.bottom) // 2
            halves = window._replace(bottom=middle), window._replace(top=middle)
        else:
            middle = (window.left + window.right) // 2
            halves = window._replace(right=middle), window._replace(left=middle)
        for half in halves:
            yield from _subdivide_polygons(part & half.polygon)

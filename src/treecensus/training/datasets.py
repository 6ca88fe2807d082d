"""Plots: labelled areas, split to a maximum size, with their imagery."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow, extract_polygons, split_into_windows
from treecensus.geo.shapes import PolygonLayer
from treecensus.io.raster.reader import RasterPool
from treecensus.runtime import count_usable_cores, prefetch_map
from treecensus.sources.compositing import build_composite, choose_tile_grid, compute_footprint
from treecensus.sources.config import FileImageryConfig
from treecensus.sources.files.scenes import read_imagery_scenes
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.scene import Scene, sort_by_priority
from treecensus.typing import ByteArray, GeometryArray, IntArray

MAX_PLOT_PX = 1024


@dataclass(frozen=True)
class BasePlot(ABC):
    """A labelled area and its imagery. Shapes are in the pixels of `grid`."""

    grid: PixelGrid
    area: Geometry
    scenes: list[Scene]

    @property
    def window(self) -> PixelWindow:
        return PixelWindow.from_bounds(self.area.bounds)

    @property
    @abstractmethod
    def has_positives(self) -> bool:
        """Whether the plot contains any labelled object."""

    @property
    @abstractmethod
    def label_bytes(self) -> bytes:
        """The serialized labels, for the cache key."""

    def read(self, window: PixelWindow, pool: RasterPool) -> ByteArray:
        return build_composite(self.scenes, self.grid, pool).read(window).bands


class ShapeIndex:
    """Spatial index over the shapes of a file in any CRS."""

    def __init__(self, polygons: PolygonLayer) -> None:
        self._polygons = polygons
        self._tree = shapely.STRtree(polygons.to_crs(LONLAT))

    def query_shapes(self, pixel_shape: Geometry, grid: PixelGrid) -> GeometryArray:
        """Return the shapes that intersect the bounds of `pixel_shape`, in pixels of `grid`."""
        indices = np.sort(self._tree.query(grid.to_lonlat(pixel_shape.envelope), "intersects"))
        shapes: GeometryArray = grid.to_pixels(self._polygons.shapes[indices], self._polygons.crs)
        return shapes


def require_plots(plots: Sequence[BasePlot], labels_url: str, imagery_url: str) -> None:
    if not plots:
        raise InputError(
            f"The labelled areas of {labels_url} do not overlap the imagery in {imagery_url}. "
            "Check that both cover the same area and that each has the correct CRS."
        )


def map_plots[S: BasePlot, R](
    function: Callable[[S, RasterPool], R], plots: Sequence[S], thread_count: int
) -> list[R]:
    """Apply `function` to each plot in parallel, with one shared pool of open rasters."""
    with RasterPool() as pool:
        return list(prefetch_map(lambda plot: function(plot, pool), plots, thread_count))


def sample_label_pixels(label_mask: NDArray[Any]) -> IntArray:
    """Return the (row, column) of the non-zero pixels, subsampled if there are many."""
    indices = np.argwhere(label_mask)
    return indices[:: 37 if len(indices) > 4096 else 1].copy()


def compute_band_statistics(plots: Sequence[BasePlot]) -> dict[str, list[int]]:
    """Return the 8-bit `means` and `deviations` of observed pixels in a sample of `plots`."""

    def read_sample(plot: BasePlot, pool: RasterPool) -> ByteArray:
        image = plot.read(plot.window, pool)
        pixels: ByteArray = image[:, image[0] > 0]
        return pixels[:, :: image[0].size // 2**16 + 1].copy()

    sampled_plots = plots[:: len(plots) // 200 + 1]
    pixels = np.hstack(map_plots(read_sample, sampled_plots, count_usable_cores()))
    if not pixels.size:
        raise InputError("The imagery has no observed pixels in the labelled areas.")
    return {
        "means": [round(mean) for mean in pixels.mean(axis=1)],
        "deviations": [max(round(deviation), 1) for deviation in pixels.std(axis=1)],
    }


def load_scenes(options: FileImageryConfig, input_spec: InputSpec) -> list[Scene]:
    return sort_by_priority(
        read_imagery_scenes(options.imagery, input_spec, options.bands, options.scale)
    )


def split_areas(
    areas: list[Geometry], scenes: list[Scene], input_spec: InputSpec, size_px: int = MAX_PLOT_PX
) -> Iterator[tuple[PixelGrid, Geometry, list[Scene]]]:
    """Yield the parts of `areas` with imagery, up to `size_px`; overlaps go to the first area."""
    footprints = shapely.STRtree([scene.footprint for scene in scenes])
    area_tree = shapely.STRtree(areas)
    for area_index, area in enumerate(areas):
        if not footprints.query(area, "intersects").size:
            continue
        scene_indices = footprints.query(area, "dwithin", distance=0.002)
        nearby_scenes = [scenes[index] for index in sorted(scene_indices)]
        point = area.representative_point()
        tile = Tile.from_lonlat(point.x, point.y)
        grid = choose_tile_grid(tile, nearby_scenes, input_spec.pixel_m)
        overlap_indices = area_tree.query(area, "intersects")
        previous_areas = [areas[index] for index in overlap_indices if index < area_index]
        pixel_area = grid.from_lonlat(area - shapely.union_all(previous_areas))
        footprint = compute_footprint(nearby_scenes, grid)
        pixel_area = shapely.intersection(pixel_area, footprint, grid_size=1 / 16)
        for window in split_into_windows(pixel_area, size_px):
            part = shapely.MultiPolygon(extract_polygons(pixel_area & window.polygon))
            # Drop rounding slivers, which would weigh as much as real plots in the count errors.
            if not part.buffer(-2).is_empty:
                yield grid, part, nearby_scenes

"""Tree probability at 1 m, clipped exactly to the imagery's extent."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import shapely
from shapely import Geometry

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.mask_grid import to_fine_geometry, to_fine_window
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.windows import PixelWindow
from treecensus.runtime import count_helper_threads, prefetch_map
from treecensus.typing import BoolArray, ByteArray

if TYPE_CHECKING:
    from treecensus.models.predictor import Predictor


def stream_cover(
    predictor: Predictor,
    read: Callable[[PixelWindow], ByteArray],
    grid: PixelGrid,
    region: Geometry,
    windows: Sequence[PixelWindow],
    thread_count: int,
) -> Iterator[tuple[PixelWindow, ByteArray]]:
    """Yield each 1 m window and its percentages, with 255 if unobserved or outside `region`.

    A pixel that straddles a file's edge is unobserved if its centre is outside. Its 1 m sub-pixels
    inside the edge are still predicted, from the adjacent pixels.
    """
    # Copy `region`, because a prepared geometry is not thread-safe.
    region, fine_region = shapely.transform(region, lambda xy: xy), to_fine_geometry(region, grid)

    def select_pixels(window: PixelWindow, observed: BoolArray) -> BoolArray:
        if observed.all():
            return observed
        from scipy import ndimage

        # Erode slightly, because a pixel centre exactly on the edge may be classified either way.
        local_region = shapely.clip_by_rect(region, *window.pad(2))
        is_inside = rasterize_mask(local_region.buffer(-1 / 8, join_style="mitre"), window)
        edge_mask: BoolArray = ndimage.maximum_filter(observed, 3) & ~is_inside
        return observed | edge_mask

    def clip_to_region(prediction: tuple[PixelWindow, ByteArray]) -> tuple[PixelWindow, ByteArray]:
        fine_window, (percent,) = to_fine_window(prediction[0], grid), prediction[1]
        if not fine_region.contains(fine_window.polygon):
            percent |= ~rasterize_mask(fine_region, fine_window) * np.uint8(UNOBSERVED)
        return fine_window, percent

    predictions = predictor.stream(read, windows, thread_count, select_pixels)
    return prefetch_map(clip_to_region, predictions, count_helper_threads(thread_count))

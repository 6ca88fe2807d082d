"""Layout of inference windows."""

from shapely import Geometry

from treecensus.geo.grid.windows import PixelWindow, find_grid_cells, split_into_windows
from treecensus.models.card import ModelCard


def plan_windows(region: Geometry, card: ModelCard, window_px: int) -> list[PixelWindow]:
    """Return disjoint windows over `region`, aligned so that they do not affect predictions.

    A strided network gives identical output for any window that starts on a multiple of its stride
    and whose margin covers its receptive field. A network with a global receptive field gets fixed
    cells.
    """
    if card.lattice_px:
        return find_grid_cells(region, card.lattice_px)
    return split_into_windows(region, window_px, card.architecture.stride_px)

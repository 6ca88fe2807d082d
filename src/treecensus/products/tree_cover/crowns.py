"""Crowns of scattered trees: connected components of the mask up to a maximum area."""

import numpy as np
import pyarrow as pa
import shapely
from scipy import ndimage

from treecensus.geo.crowns.delineation import delineate_crowns
from treecensus.geo.crowns.energy import MAX_CROWN_RADIUS_PX
from treecensus.geo.grid.windows import PixelWindow
from treecensus.pipeline.crown_tables import TileCrowns, partition_crowns
from treecensus.pipeline.steps.tile_mask import TileMask
from treecensus.typing import ByteArray

CROWN_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("tile", pa.string()),
        ("area_m2", pa.float64()),
        ("trees", pa.float64()),
        ("eccentricity", pa.float64()),
        ("longitude", pa.float64()),
        ("latitude", pa.float64()),
        ("geometry", pa.binary()),
    ]
)


def find_crowns(
    mask: ByteArray,
    window: PixelWindow,
    core: PixelWindow,
    max_m2: float,
    one_tree_m2: float,
    tile_mask: TileMask,
) -> TileCrowns:
    """Return crowns with their centroid in `core`; `window` pads it by over a crown's length."""
    labels, _ = ndimage.label(is_tree := mask == 1, np.ones((3, 3)))
    is_small = np.bincount(labels[is_tree], minlength=1) <= max_m2
    is_tree[is_tree] = is_small[labels[is_tree]]
    energy = is_tree.view(np.uint8)
    crowns = delineate_crowns(
        np.broadcast_to(energy, (2, *energy.shape)), energy[None], window, core
    )
    # Drop long components, such as hedges or woodland truncated by the window.
    bounds = shapely.bounds(crowns.outline)
    crowns = crowns.select((bounds[:, 2:] - bounds[:, :2]).max(axis=1) <= MAX_CROWN_RADIUS_PX)
    columns = {"trees": np.maximum(crowns.area_px / one_tree_m2, 1).round(2)}
    return partition_crowns(crowns, columns, CROWN_SCHEMA, tile_mask, window)

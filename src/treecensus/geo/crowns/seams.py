"""Reconciliation of crowns along borders where adjacent tiles had different input pixels."""

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# Two outlines are the same tree if they overlap by this fraction of the smaller one.
_MIN_OVERLAP_FRACTION = 0.25


def reconcile_border_crowns(
    outlines: NDArray[np.object_], tiles: NDArray[np.int64], is_owned: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return the mask of crowns to keep among those detected near tile borders.

    `is_owned` marks crowns whose centroid is in the tile that detected them. When detections
    differ, a tree can be owned by two tiles or by neither. Each cluster of overlapping crowns is
    therefore taken entirely from the tile that owns most of its area. A crown detected by only one
    tile is kept if that tile owns it.
    """
    first, second = shapely.STRtree(outlines).query(outlines, "intersects")
    first, second = (side[tiles[first] < tiles[second]] for side in (first, second))
    areas = shapely.area(outlines)
    overlap_areas = shapely.area(shapely.intersection(outlines[first], outlines[second]))
    is_same_tree = overlap_areas >= _MIN_OVERLAP_FRACTION * np.minimum(areas[first], areas[second])
    adjacency = coo_array(
        (overlap_areas[is_same_tree], (first[is_same_tree], second[is_same_tree])),
        shape=(len(outlines),) * 2,
    )
    _, cluster = connected_components(adjacency, directed=False)

    keep_mask = is_owned.copy()
    order = np.argsort(cluster, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(cluster[order])) + 1):
        if len(members) > 1:
            tile_ids, tile_indices = np.unique(tiles[members], return_inverse=True)
            owned_areas = np.bincount(tile_indices, areas[members] * is_owned[members])
            keep_mask[members] = tiles[members] == tile_ids[owned_areas.argmax()]
    return keep_mask

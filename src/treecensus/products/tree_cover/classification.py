"""Cover classes of 30 m cells and tree counts, after Reiner et al. 2023."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.metrics import M2_PER_HA
from treecensus.typing import ByteArray

CLASS_CELL_M, HECTARE_M, _ = CELL_SIZES_M = 30, 100, 1000
# Forest of known height is coded as FOREST plus its 1-based height class.
SPARSE, OPEN, FOREST = 1, 2, 3
FAO_OTHER, FAO_WOODED, FAO_FOREST = 0, 1, 2
Grid = NDArray[Any]


def compute_cover_pct(tree_m2: Grid, observed_m2: Grid) -> Grid:
    """Return tree cover in percent of `observed_m2`, or NaN where that is 0."""
    percent: Grid = 100 * tree_m2 / np.where(observed_m2 > 0, observed_m2, np.nan)
    return percent


def classify_cover(
    pct: Grid, sparse_pct: float, forest_pct: float, height_class: Any = 0
) -> ByteArray:
    """Classify cells as sparse below `sparse_pct`, forest above `forest_pct`, else open."""
    pct = _round_pct(pct)
    conditions = [np.isnan(pct), pct < sparse_pct, pct <= forest_pct]
    return np.select(conditions, [UNOBSERVED, SPARSE, OPEN], FOREST + height_class).astype(np.uint8)


class FaoClassifier(NamedTuple):
    """FAO land classes. Patches are 4-connected, since a corner lacks FAO's 20 m minimum width."""

    forest_pct: float
    wooded_pct: float
    min_patch_ha: float

    @property
    def min_cells(self) -> int:
        return int(round(self.min_patch_ha * M2_PER_HA, 6) // CLASS_CELL_M**2) + 1

    @property
    def halo_cells(self) -> int:
        """Maximum distance at which another cell can affect a cell's class."""
        return 2 * (self.min_cells - 1)

    def has_wooded_cover(self, pct: Grid) -> NDArray[np.bool_]:
        return _round_pct(pct) >= self.wooded_pct

    def classify_cells(self, pct: Grid) -> ByteArray:
        """Return FAO classes; patches too small for forest may count as other wooded land."""
        forest = self._remove_small_patches(_round_pct(pct) > self.forest_pct)
        wooded = self._remove_small_patches(self.has_wooded_cover(pct) & ~forest)
        classes = forest * np.uint8(FAO_FOREST) + wooded * np.uint8(FAO_WOODED)
        return np.where(np.isnan(pct), np.uint8(UNOBSERVED), classes)

    def _remove_small_patches(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        labels, _ = ndimage.label(mask)
        is_large: NDArray[np.bool_] = (np.bincount(labels.ravel()) >= self.min_cells)[labels]
        return is_large & mask


def compute_tree_weights(tree_mask: NDArray[np.bool_], one_tree_px: float) -> NDArray[np.float64]:
    """Return each pixel's fraction of a tree; a patch counts as max(1, size / `one_tree_px`)."""
    labels, _ = ndimage.label(tree_mask, np.ones((3, 3)))
    patch_weights = 1 / np.bincount(labels[tree_mask], minlength=1).clip(1, one_tree_px)
    patch_weights[0] = 0
    weights: NDArray[np.float64] = patch_weights[labels]
    return weights


def _round_pct(pct: Grid) -> Grid:
    """Round to 0.01 so that floating-point error cannot move a cell across a threshold."""
    return np.rint(pct * np.float64(100)) / 100

"""Selection of whole and clipped scenes to cover an area (Reiner et al. 2023, Methods).

Greedy weighted set cover: repeatedly select the scene with the highest score times newly covered
area per unit of charge. The new area is estimated for all scenes at once on a sample of gap cells.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.mosaic.clips import iter_clip_candidates
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.typing import BoolArray

_MAX_POINTS, _MIN_POINTS, _MAX_PAIRS = 12_000, 256, 2_000_000
# Each scene adds seams, at a cost equal to this fraction of the median footprint area.
_SEAM_COST_FRACTION = 0.1
# A scene's valid pixels can end slightly inside its published footprint.
_EDGE_CELLS = 2


class SelectedScene(NamedTuple):
    """A candidate's index, its clip geometry, and the quota charged for it."""

    candidate_index: int
    clip: Geometry
    charge_km2: float


class SceneSelector:
    """Selects scenes to cover `gap_mask`, which it updates in place.

    With `min_clip_km2`, scenes are purchased: they are clipped, and only land counts as gain.
    """

    def __init__(
        self, coverage: CoverageGrid, gap_mask: BoolArray, min_clip_km2: float | None = None
    ) -> None:
        self._coverage, self.gap_mask = coverage, gap_mask
        self._is_purchased = min_clip_km2 is not None
        self._min_cells = (min_clip_km2 or 0) / coverage.cell_km2

    @property
    def missing_pct(self) -> float:
        return self._coverage.compute_missing_pct(self.gap_mask)

    def select(
        self, footprints: Sequence[Geometry], scores: Sequence[float], max_missing_pct: float = 0
    ) -> list[SelectedScene]:
        """Select scenes, best first, until `max_missing_pct` is met or none adds coverage."""
        shapes, remaining_scores = np.array(footprints, object), np.array(scores, float)
        selection: list[SelectedScene] = []
        max_missing = max_missing_pct * self._coverage.land_cell_count / 100
        while unused_count := np.count_nonzero(remaining_scores):
            selection += self._select_on_sample(shapes, remaining_scores, max_missing)
            if np.count_nonzero(remaining_scores) == unused_count:
                break
        return selection

    def _select_on_sample(
        self, footprints: NDArray[Any], scores: NDArray[Any], max_missing: float
    ) -> Iterator[SelectedScene]:
        """Yield scenes while one sample still represents the gaps, zeroing their `scores`."""
        coverage = self._coverage
        cells = np.flatnonzero(
            self.gap_mask & coverage.land_mask if self._is_purchased else self.gap_mask
        )
        if (missing_count := cells.size) <= max_missing:
            return
        candidates = footprints.copy()
        candidates[scores == 0] = None
        pair_count = self._build_incidence_matrix(candidates, _sample_cells(cells, _MIN_POINTS)).nnz
        sample = _sample_cells(
            cells, max(_MAX_PAIRS * _MIN_POINTS // max(pair_count, 1), _MIN_POINTS)
        )
        incidence = self._build_incidence_matrix(candidates, sample)
        median_area = float(np.median(shapely.area(footprints)))
        seam_cost = _SEAM_COST_FRACTION * min(median_area, cells.size)
        while (
            missing_count > max_missing and (is_gap := self.gap_mask.ravel()[sample]).mean() > 0.2
        ):
            gains = incidence @ is_gap.astype(np.float32) * (cells.size / sample.size)
            # Skip slivers, which do not justify a minimum charge while much more is missing.
            gains[gains < min(self._min_cells / 10, (missing_count - max_missing) / 20)] = 0
            utilities = scores * gains / (np.maximum(gains, self._min_cells) + seam_cost)
            if not utilities[best_index := int(utilities.argmax())]:
                return
            scores[best_index] = 0
            clip, gain = self._fill_gaps(footprints[best_index], seam_cost)
            if gain:
                missing_count -= gain
                charge_km2 = max(clip.area, self._min_cells) * coverage.cell_km2
                yield SelectedScene(best_index, clip, charge_km2 if self._is_purchased else 0)

    def _build_incidence_matrix(self, footprints: NDArray[Any], cells: NDArray[Any]) -> Any:
        """Return a sparse matrix of which of `footprints` contain which of `cells`."""
        from scipy.sparse import csr_array

        window = self._coverage.window
        rows, columns = np.divmod(cells, window.shape[1])
        points = shapely.points(columns + window.left + 0.5, rows + window.top + 0.5)
        pairs = shapely.STRtree(points).query(footprints, "intersects")
        ones = np.ones(pairs.shape[1], np.float32)
        return csr_array((ones, tuple(pairs)), shape=(len(footprints), cells.size))

    def _fill_gaps(self, footprint: Geometry, seam_cost: float) -> tuple[Geometry, int]:
        """Fill the gaps under the best clip of `footprint`; return it and the cells gained."""
        coverage = self._coverage
        window, footprint_mask = coverage.rasterize_cells(footprint)
        gap_mask = coverage.crop(self.gap_mask, window)
        required_mask = gap_mask & footprint_mask
        if not self._is_purchased:
            gap_mask &= ~footprint_mask
            return footprint, int(np.count_nonzero(required_mask))
        if not required_mask.any():
            return footprint, 0
        land_mask = coverage.crop(coverage.land_mask, window)
        best = (0.0, footprint, 0, required_mask)
        interior = footprint.buffer(-_EDGE_CELLS, join_style="mitre")
        for clip in iter_clip_candidates(required_mask, window, footprint):
            filled_mask = required_mask & rasterize_mask(clip & interior, window)
            gain = int(np.count_nonzero(filled_mask & land_mask))
            if (utility := gain / (max(clip.area, self._min_cells) + seam_cost)) > best[0]:
                best = utility, clip, gain, filled_mask
        _, clip, gain, filled_mask = best
        if gain:
            gap_mask &= ~filled_mask
        return clip, gain


def _sample_cells(cells: NDArray[Any], count: int) -> NDArray[Any]:
    """Sample up to `count` of `cells` evenly, with jitter to avoid aliasing into columns."""
    count = min(count, _MAX_POINTS)
    if cells.size <= count:
        return cells
    positions = np.arange(count) + np.random.default_rng(0).random(count)
    return np.asarray(cells[(positions * cells.size / count).astype(int)])

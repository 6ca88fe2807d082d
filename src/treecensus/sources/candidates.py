"""Candidate scenes for a tile, and iterative selection of those that are free of charge."""

import datetime as dt
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely import Geometry

from treecensus.geo.grid.lonlat import LONLAT
from treecensus.geo.grid.repair import repair_polygons
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.geo.mosaic.scene_selection import SceneSelector, SelectedScene
from treecensus.geo.mosaic.scoring import SceneQuality, score_date
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.sources.config import SceneSelectionConfig

_FREE_MAX_CLOUD_PCT = 95
# Once the coverage target is met, two rounds that each add less than this end the search.
_MIN_GAIN_PCT, _MAX_IDLE_ROUNDS = 0.01, 2


class SceneCandidate(NamedTuple):
    name: str
    date: dt.date
    # In lon/lat from a search, and in coverage cells once in a `SceneSearchCache`.
    footprint: Geometry
    quality: SceneQuality
    # Source-specific data needed to fetch the scene.
    payload: Any = None


class SceneSearchCache:
    """Cache of the candidates for `coverage`; each date is searched once, on first use."""

    def __init__(
        self,
        search: Callable[[DateWindow], Iterable[SceneCandidate]],
        coverage: CoverageGrid,
        max_cloud_pct: float,
    ) -> None:
        self._search, self._coverage, self._max_cloud_pct = search, coverage, max_cloud_pct
        self._searched_window: DateWindow | None = None
        self._candidates: dict[str, SceneCandidate] = {}

    def __getitem__(self, name: str) -> SceneCandidate:
        return self._candidates[name]

    def get_candidates(self, window: DateWindow) -> list[SceneCandidate]:
        """Return the candidates in `window`; the windows of successive calls must be nested."""
        cached, day = self._searched_window, dt.timedelta(1)
        new_ranges = cached and (
            (window.first, cached.first - day),
            (cached.last + day, window.last),
        )
        for first, last in new_ranges or (window,):
            if first <= last:
                self._add_candidates(self._search(DateWindow(first, last)))
                self._searched_window = window
        return [
            candidate
            for _, candidate in sorted(self._candidates.items())
            if window.contains(candidate.date)
        ]

    def _add_candidates(self, search_results: Iterable[SceneCandidate]) -> None:
        candidates = [
            candidate
            for candidate in search_results
            if 100 * candidate.quality.obscured_fraction <= self._max_cloud_pct
        ]
        shapes = project_to_cells([candidate.footprint for candidate in candidates], self._coverage)
        for candidate, shape in zip(candidates, shapes, strict=True):
            if shape.area:
                self._candidates[candidate.name] = candidate._replace(footprint=shape)


def project_to_cells(footprints: Sequence[Geometry], coverage: CoverageGrid) -> list[Geometry]:
    """Project `footprints` to the cells of `coverage`, clipped to where its CRS is valid."""
    clip_area = coverage.cell_grid.to_lonlat(coverage.window.pad(2000).polygon).simplify(0.01)
    shapes = repair_polygons(np.array(footprints, object))
    needs_clip = ~shapely.contains(clip_area, shapes)
    shapes[needs_clip] = shapely.intersection(shapes[needs_clip], clip_area)
    cell_shapes = coverage.cell_grid.to_pixels(shapely.segmentize(shapes, 0.1), LONLAT)
    return list(repair_polygons(cell_shapes))


def select_candidates(
    selector: SceneSelector,
    candidates: Sequence[SceneCandidate],
    window: DateWindow,
    max_gap_pct: float = 0,
) -> list[tuple[SceneCandidate, SelectedScene]]:
    """Select `candidates` to cover the gaps, scored by quality and by date within `window`."""
    scores = [
        candidate.quality.score * score_date(candidate.date, window) for candidate in candidates
    ]
    footprints = [candidate.footprint for candidate in candidates]
    selections = selector.select(footprints, scores, max_gap_pct)
    return [(candidates[selection.candidate_index], selection) for selection in selections]


def iter_free_rounds(
    search: Callable[[DateWindow], Iterable[SceneCandidate]],
    coverage: CoverageGrid,
    window: DateWindow,
    options: SceneSelectionConfig,
) -> Iterator[list[SceneCandidate]]:
    """Yield candidates for the gaps in `coverage`, which the caller updates between rounds.

    `window` is widened only while the coverage target is unmet. Within `window`, cloud edges also
    count as gaps.
    """
    max_cloud_pct = _FREE_MAX_CLOUD_PCT if options.max_cloud_pct is None else options.max_cloud_pct
    search_cache = SceneSearchCache(search, coverage, max_cloud_pct)
    max_gap_pct = 100 - options.coverage_pct
    used_names: set[str] = set()
    for search_window in window.iter_widened(options.widen_days, options.max_widen_days):
        idle_rounds = 0
        while idle_rounds < _MAX_IDLE_ROUNDS:
            selector = SceneSelector(coverage, coverage.target_mask & ~coverage.fringe_free_mask)
            previous_gap_pct = selector.missing_pct
            candidates = [
                candidate
                for candidate in search_cache.get_candidates(search_window)
                if candidate.name not in used_names
            ]
            selections = select_candidates(selector, candidates, window)
            if not (selection := [candidate for candidate, _ in selections]):
                break
            used_names.update(candidate.name for candidate in selection)
            yield selection
            if coverage.compute_missing_pct(coverage.gap_mask) <= max_gap_pct:
                if search_window != window:
                    return
                gap_pct = coverage.compute_missing_pct(~coverage.fringe_free_mask)
                idle_rounds += previous_gap_pct - gap_pct < _MIN_GAIN_PCT
        if coverage.compute_missing_pct(coverage.gap_mask) <= max_gap_pct:
            return

"""Crown tracks within one window, and their status in each interval."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from treecensus.analysis.change.alignment import Coregistration
from treecensus.analysis.change.config import ChangeConfig
from treecensus.analysis.change.tracks import (
    NO_CROWN,
    UNCHANGED_CORRELATION,
    CrownFootprints,
    TrackEvidence,
    TrackStatus,
    classify_tracks,
    link_crowns,
)
from treecensus.analysis.change.views import WindowReader, get_centres
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.vector.geoparquet import decode_geometries
from treecensus.typing import ByteArray, FloatArray

# The buffer around a crown within which two years' imagery is compared.
_CROWN_BUFFER_M = 3


class WindowTracks:
    """The tracks whose latest crown belongs to the window.

    `crowns` holds each year's crowns in and around the window. A track's outline is that of its
    latest crown, co-registered and in pixels. `search_window` covers all offsets of the outlines.
    """

    def __init__(
        self,
        crowns: Sequence[pa.Table],
        owned_masks: Sequence[NDArray[np.bool_]],
        alignment: Coregistration,
        options: ChangeConfig,
        grid: PixelGrid,
    ) -> None:
        pixel_m = grid.pixel_m
        self._options, self._tolerance_px = options, options.tolerance_m / pixel_m
        self._alignment, self._buffer_px = alignment, _CROWN_BUFFER_M / pixel_m
        raw_centres = [get_centres(table) for table in crowns]
        shifts = [alignment.get_shifts(year, xy) for year, xy in enumerate(raw_centres)]
        centres = [xy + shift for xy, shift in zip(raw_centres, shifts, strict=True)]
        radii = [np.sqrt(table["area_m2"].to_numpy() / math.pi) / pixel_m for table in crowns]
        crown_indices = link_crowns(centres, radii, self._tolerance_px)
        # Crowns are indexed consecutively across years, so the latest has the highest index.
        starts = np.cumsum([0, *map(len, crowns)])[:-1]
        crown_indices = np.where(crown_indices == NO_CROWN, NO_CROWN, crown_indices + starts)
        is_owned = np.concatenate(owned_masks)[crown_indices.max(axis=1)]
        self._crown_indices = crown_indices = crown_indices[is_owned]
        latest_indices, self._crowns = crown_indices.max(axis=1), pa.concat_tables(crowns)
        crown_years = np.where(crown_indices == NO_CROWN, NO_CROWN, np.arange(len(crowns)))
        latest_year = crown_years.max(axis=1)
        self.latest_crowns = self._crowns.take(latest_indices)
        self.centres = np.concatenate(centres)[latest_indices]
        outlines = grid.to_pixels(decode_geometries(self.latest_crowns), grid.crs)
        self.outlines = _translate_outlines(outlines, np.concatenate(shifts)[latest_indices])
        self._residual_px = np.zeros(crown_indices.shape)
        for track_year in np.unique(latest_year):
            mask = latest_year == track_year
            for year in range(len(crowns)):
                self._residual_px[mask, year] = alignment.estimate_residual_px(
                    track_year, year, self.centres[mask]
                )

    def __len__(self) -> int:
        return len(self._crown_indices)

    @property
    def search_window(self) -> PixelWindow:
        margin_px = math.ceil(self._tolerance_px + self._residual_px.max()) + 1
        return PixelWindow.from_bounds(shapely.total_bounds(self.outlines)).pad(margin_px)

    def compute_evidence(
        self, predictions: Sequence[ByteArray], window: PixelWindow
    ) -> TrackEvidence:
        """Sample each year's state and confidence; `window` must contain `search_window`."""
        is_detected, footprints = self._crown_indices != NO_CROWN, CrownFootprints(self.outlines)
        columns = []
        for year, (state, percent) in enumerate(predictions):
            near_px = np.full(len(self), self._tolerance_px)
            far_px = np.where(is_detected[:, year], 0, near_px + self._residual_px[:, year])
            unobserved_fraction = footprints.compute_max_mean(
                (state == 0).view(np.uint8), window, 0 * near_px
            )
            near_confidence, far_confidence = (
                footprints.compute_max_mean(percent, window, px) / 100 for px in (near_px, far_px)
            )
            columns.append((unobserved_fraction == 0, near_confidence, far_confidence))
        is_observed, confidence, nearby_confidence = (
            np.column_stack(c) for c in zip(*columns, strict=True)
        )
        return TrackEvidence(is_detected, is_observed, confidence, nearby_confidence)

    def classify_interval(
        self, evidence: TrackEvidence, earlier: int, later: int, imagery: Sequence[WindowReader]
    ) -> dict[str, Any]:
        """Return columns with one row per track; `fate` is `NO_CROWN` if neither year has it."""
        status = classify_tracks(evidence, self._options.thresholds, earlier, later)
        changed_tracks = np.flatnonzero((status == TrackStatus.NEW) | (status == TrackStatus.GONE))
        if len(changed_tracks):
            hulls = shapely.convex_hull(self.outlines[changed_tracks])
            buffers = shapely.buffer(hulls, self._buffer_px, quad_segs=2)
            window = PixelWindow.from_bounds(shapely.total_bounds(buffers)).pad(1)
            image_before, image_after = (
                self._alignment.read_aligned(y, imagery[y], window) for y in (earlier, later)
            )
            similarity = CrownFootprints(buffers).correlate_images(
                image_before, image_after, window
            )
            status[changed_tracks[similarity >= UNCHANGED_CORRELATION]] = TrackStatus.UNCERTAIN
        columns = {"fate": status}
        for side, year in (("before", earlier), ("after", later)):
            crown_indices, is_detected = self._crown_indices[:, year], evidence.is_detected[:, year]
            columns[f"id_{side}"] = self._crowns["id"].take(
                pa.array(crown_indices, mask=~is_detected)
            )
            columns[f"confidence_{side}"] = pa.array(
                evidence.confidence[:, year].round(2),
                mask=~(is_detected | evidence.is_observed[:, year]),
            )
        return columns


def _translate_outlines(outlines: NDArray[np.object_], shifts: FloatArray) -> NDArray[np.object_]:
    offsets = np.repeat(shifts, shapely.get_num_coordinates(outlines), axis=0)
    result: NDArray[np.object_] = shapely.transform(outlines, lambda points: points + offsets)
    return result

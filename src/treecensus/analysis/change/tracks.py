"""Tracking of crowns across years, so that a missed detection is not classified as change."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from treecensus.geo.grid.windows import PixelWindow
from treecensus.typing import BoolArray, FloatArray, IntArray

NO_CROWN = -1
# Each round extends the dependency by one crown, which the window padding must cover.
_LINKING_ROUNDS = 2
# A crown and its surroundings count as unchanged at this image correlation or above.
UNCHANGED_CORRELATION = 0.8


class TrackStatus(IntEnum):
    NEW = 0
    STANDING = 1
    GONE = 2
    UNCERTAIN = 3
    NOT_OBSERVED = 4


class TrackThresholds(NamedTuple):
    """Thresholds on the mean probability within an outline."""

    # Below this, the crown is absent.
    absent: float
    # At or above this, the crown is present even if too small or too merged to be detected.
    present: float
    # Minimum for a crown to be classified as new or gone.
    confident: float


class TrackEvidence(NamedTuple):
    """Detection evidence, with one row per track and one column per year."""

    is_detected: BoolArray
    is_observed: BoolArray
    # Maximum mean probability over shifts within the tolerance.
    confidence: FloatArray
    # The same, with shifts extended by the local co-registration error.
    confidence_nearby: FloatArray


def link_crowns(
    centres: Sequence[FloatArray], radii: Sequence[FloatArray], tolerance: float
) -> IntArray:
    """Return one row per track with its crown index in each year, or `NO_CROWN`.

    Working back from the last year, a crown joins a track if they are mutual nearest neighbours and
    their centre distance is at most `tolerance` plus their mean radius.
    """
    tracks = np.empty((0, len(centres)), np.int64)
    track_centres = np.empty((0, 2))
    track_radii = np.empty(0)
    for year in reversed(range(len(centres))):
        year_centres, year_radii = centres[year], radii[year]
        unlinked = np.arange(len(year_centres))
        for _ in range(_LINKING_ROUNDS):
            open_tracks = np.flatnonzero(tracks[:, year] == NO_CROWN)
            if len(open_tracks) and len(unlinked):
                distance, nearest = KDTree(track_centres[open_tracks]).query(year_centres[unlinked])
                _, nearest_crown = KDTree(year_centres[unlinked]).query(track_centres[open_tracks])
                is_mutual = nearest_crown[nearest] == np.arange(len(unlinked))
                mean_radius = (track_radii[open_tracks[nearest]] + year_radii[unlinked]) / 2
                is_linked = is_mutual & (distance <= tolerance + mean_radius)
                track, crown = open_tracks[nearest[is_linked]], unlinked[is_linked]
                tracks[track, year], track_centres[track] = crown, year_centres[crown]
                track_radii[track], unlinked = year_radii[crown], unlinked[~is_linked]
        new_tracks = np.full((len(unlinked), len(centres)), NO_CROWN)
        new_tracks[:, year] = unlinked
        tracks = np.concatenate([tracks, new_tracks])
        track_centres = np.concatenate([track_centres, year_centres[unlinked]])
        track_radii = np.concatenate([track_radii, year_radii[unlinked]])
    return tracks


class CrownFootprints:
    """The pixels inside each of `outlines`, which are in (column, row) coordinates."""

    def __init__(self, outlines: NDArray[np.object_]) -> None:
        bounds = np.round(shapely.bounds(outlines)).astype(int).reshape(-1, 4)
        widths, heights = (bounds[:, 2:] - bounds[:, :2]).clip(min=1).T
        sizes = widths * heights
        crown_index = np.repeat(np.arange(len(outlines)), sizes)
        offsets = np.arange(len(crown_index)) - (sizes.cumsum() - sizes)[crown_index]
        rows, columns = np.divmod(offsets, widths[crown_index])
        columns, rows = columns + bounds[crown_index, 0], rows + bounds[crown_index, 1]
        shapely.prepare(outlines)
        is_inside = shapely.intersects_xy(outlines[crown_index], columns + 0.5, rows + 0.5)
        self._crown_index = crown_index[is_inside]
        self._columns = columns[is_inside]
        self._rows = rows[is_inside]
        self._sizes = np.bincount(self._crown_index, minlength=len(outlines)).clip(min=1)

    def compute_max_mean(
        self, values: NDArray[np.uint8], window: PixelWindow, max_shift_px: FloatArray
    ) -> FloatArray:
        """Return each outline's maximum mean of `values` over shifts up to `max_shift_px`.

        `values` covers `window`, which must contain every shifted outline.
        """
        max_sums, flat_values = np.zeros(len(self._sizes)), values.ravel()
        crown_index = self._crown_index
        pixels = self._to_flat_index(window)
        max_radius = int(max_shift_px.max(initial=0))
        shifts = np.arange(-max_radius, max_radius + 1)
        dx, dy = (grid.ravel() for grid in np.meshgrid(shifts, shifts))
        distance = np.hypot(dx, dy)
        for radius in range(max_radius + 1):
            in_range = max_shift_px[crown_index] >= radius
            pixels, crown_index = pixels[in_range], crown_index[in_range]
            # Probability is smooth, so testing every second offset suffices.
            at_radius = (np.ceil(distance) == radius) & ((dx + dy) % 2 == 0)
            for offset in (dy * window.shape[1] + dx)[at_radius]:
                sums = np.bincount(crown_index, flat_values[pixels + offset], len(max_sums))
                np.maximum(max_sums, sums, out=max_sums)
        means: FloatArray = max_sums / self._sizes
        return means

    def correlate_images(
        self, first_image: NDArray[np.uint8], second_image: NDArray[np.uint8], window: PixelWindow
    ) -> FloatArray:
        """Return the lower of the brightness and colour correlations within each outline."""
        pixels, features = self._to_flat_index(window), []
        for image in (first_image, second_image):
            first_band, last_band = (image[band].ravel()[pixels].astype(float) for band in (0, -1))
            brightness = last_band + first_band
            features.append((brightness, (last_band - first_band) / np.maximum(brightness, 1)))

        def compute_means(values: FloatArray) -> FloatArray:
            means: FloatArray = (
                np.bincount(self._crown_index, values, len(self._sizes)) / self._sizes
            )
            return means

        def compute_correlation(*pair: FloatArray) -> FloatArray:
            x, y = (values - compute_means(values)[self._crown_index] for values in pair)
            std_product: FloatArray = np.sqrt(compute_means(x**2) * compute_means(y**2) + 1e-18)
            return compute_means(x * y) / std_product

        min_correlation: FloatArray = np.minimum(*map(compute_correlation, *features, strict=True))
        return min_correlation

    def _to_flat_index(self, window: PixelWindow) -> IntArray:
        pixels: IntArray = (self._rows - window.top) * window.shape[1] + self._columns - window.left
        return pixels


def classify_tracks(
    evidence: TrackEvidence, thresholds: TrackThresholds, start_index: int, end_index: int
) -> IntArray:
    """Return each track's `TrackStatus` between two years; `NO_CROWN` if present in neither."""
    has_evidence = evidence.is_detected | (evidence.confidence >= thresholds.present)
    detected_before = np.logical_or.accumulate(evidence.is_detected, axis=1)
    detected_after = np.logical_or.accumulate(evidence.is_detected[:, ::-1], axis=1)[:, ::-1]
    # A crown counts as present in every observed year between two detections.
    is_present = has_evidence | (detected_before & detected_after & evidence.is_observed)
    is_unobserved = ~is_present & ~evidence.is_observed
    is_absent = ~is_present & (evidence.confidence_nearby < thresholds.absent)
    is_confident = evidence.is_detected & (evidence.confidence >= thresholds.confident)
    conditions = {
        NO_CROWN: ~(is_present[:, start_index] | is_present[:, end_index]),
        TrackStatus.NOT_OBSERVED: is_unobserved[:, start_index] | is_unobserved[:, end_index],
        TrackStatus.STANDING: is_present[:, start_index] & is_present[:, end_index],
        TrackStatus.NEW: is_absent[:, start_index] & is_confident[:, end_index],
        TrackStatus.GONE: is_confident[:, start_index] & is_absent[:, end_index],
    }
    return np.select(list(conditions.values()), list(conditions), TrackStatus.UNCERTAIN)

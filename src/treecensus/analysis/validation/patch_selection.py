"""Active learning: selection of the most informative patches to label."""

from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from treecensus.typing import FloatArray, GeometryArray


class PatchCandidates(NamedTuple):
    """Candidate patches: `shapes` in metres, `features` in training standard deviations."""

    shapes: GeometryArray
    uncertainty: FloatArray
    features: FloatArray


class PatchSelection(NamedTuple):
    candidate_index: int
    reason: str
    novelty: float


def compute_uncertainty(probability_pct: NDArray[np.uint8], threshold_pct: int) -> float:
    """Return the mean pixel uncertainty: 1 at `threshold_pct`, falling to 0 at 0 and 100 %."""
    return float(np.interp(probability_pct, (0, threshold_pct, 100), (0, 1, 0)).mean())


def select_patches(
    candidates: PatchCandidates,
    training_features: FloatArray,
    labelled_areas: GeometryArray,
    spacing_m: float,
) -> Iterator[PatchSelection]:
    """Yield the most uncertain and the most novel patch in turn, until no disjoint one is left.

    Selected and labelled patches lower the novelty of similar ones, which avoids duplicates. Within
    `spacing_m` of them, a patch's priority is proportional to its distance.
    """
    shapes, uncertainty, features = candidates

    def compute_distances(reference: FloatArray) -> FloatArray:
        distances: FloatArray = np.sqrt(((features - reference) ** 2).mean(axis=1))
        return distances

    novelty, gaps_m = compute_distances(training_features), np.full(len(shapes), np.inf)
    if len(labelled_areas):
        (indices, _), distances = shapely.STRtree(labelled_areas).query_nearest(
            shapes, return_distance=True
        )
        gaps_m[indices] = distances
    for reference in features[gaps_m == 0]:
        novelty = np.minimum(novelty, compute_distances(reference))
    for reason in cycle(("doubtful", "unfamiliar")):
        if not (gaps_m > 0).any():
            return
        use_uncertainty = reason == "doubtful" and uncertainty[gaps_m > 0].any()
        priorities = (uncertainty if use_uncertainty else novelty) * np.minimum(
            gaps_m / spacing_m, 1
        )
        best_index = int(np.where(gaps_m > 0, priorities, -1).argmax())
        yield PatchSelection(
            best_index, "doubtful" if use_uncertainty else "unfamiliar", float(novelty[best_index])
        )
        gaps_m = np.minimum(gaps_m, shapely.distance(shapes, shapes[best_index]))
        novelty = np.minimum(novelty, compute_distances(features[best_index]))

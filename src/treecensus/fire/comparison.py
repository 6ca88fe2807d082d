"""Comparison of expected deaths with dead crowns detected in imagery (Cheng et al. 2024)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from treecensus.errors import InputError
from treecensus.fire.config import CompareConfig
from treecensus.fire.quadrats import QUADRAT_SIDES_M, generate_quadrats
from treecensus.fire.stemmap import M2_PER_HA, PlotWindow, StemMap, compute_axis_rotation
from treecensus.typing import FloatArray, GeometryArray

_COUNT_COLUMNS = ["expected_deaths", "observed_deaths", "crowns", "crowns_buffered"]
# At this cell size most cells contain a tree, even in a stand of only large trees.
_OCCUPANCY_CELL_M = 50


@dataclass(frozen=True)
class CrownComparison:
    """Counts per plot, quadrat and quadrat size.

    The column `crowns` counts the centroids inside an outline, and `crowns_buffered` also those
    within the buffer.
    """

    plots: pd.DataFrame
    quadrats: pd.DataFrame
    scales: pd.DataFrame
    # Per stem: whether a crown outline lies within the buffer.
    near_crown: NDArray[np.bool_]


def compute_plot_outlines(stems: pd.DataFrame) -> dict[str, shapely.Geometry]:
    """Return the convex hull of the stems of each `plot`."""
    outlines = {}
    for plot_name, plot_stems in stems.groupby("plot", sort=False):
        coordinates = plot_stems[["x", "y"]].to_numpy()
        outlines[plot_name] = hull = shapely.linestrings([*coordinates, coordinates[0]]).convex_hull
        occupied_cells = np.unique(np.floor(coordinates / _OCCUPANCY_CELL_M) @ [1, 1j])
        if len(occupied_cells) * _OCCUPANCY_CELL_M**2 < hull.area / 2:
            raise InputError(
                f"The trees of the plot {plot_name} are scattered over "
                f"{hull.area / M2_PER_HA:,.0f} ha, where unsurveyed crowns would be counted. "
                "Check for a mistyped coordinate, identify the plots in a column `plot`, or pass "
                "their polygons with --plots."
            )
    return outlines


def compare_crowns(
    stems: pd.DataFrame,
    plots: dict[str, shapely.Geometry],
    crowns: GeometryArray,
    options: CompareConfig,
) -> CrownComparison:
    """Compare expected deaths with `crowns`; all inputs share one projected CRS in metres.

    `stems` has the columns `plot`, `x`, `y`, `dbh_cm`, `p_mortality`, `dead` (NaN if unknown) and
    `seen` (whether the imagery covers the stem). Unobserved trees are excluded.
    """
    coordinates, centroids = stems[["x", "y"]].to_numpy(), shapely.STRtree(shapely.centroid(crowns))
    pairs = shapely.STRtree(crowns).query(shapely.points(coordinates), "dwithin", options.buffer_m)
    is_near_crown = np.isin(np.arange(len(stems)), pairs[0])
    is_large = (stems["dbh_cm"] >= options.min_dbh_cm).to_numpy()
    is_observed = stems["seen"].to_numpy()
    p, dead = stems["p_mortality"].to_numpy(), stems["dead"].to_numpy(float)

    def compute_counts(outline: shapely.Geometry, rows: NDArray[np.int64]) -> dict[str, float]:
        counted_rows = rows[is_large[rows] & is_observed[rows]]
        observed_factor = 1 if is_observed[rows].any() else np.nan
        status_factor = observed_factor if not np.isnan(dead[rows]).any() else np.nan
        return {
            "trees": len(counted_rows),
            "trees_unseen": int(is_large[rows].sum()) - len(counted_rows),
            "expected_deaths": observed_factor * p[counted_rows].sum(),
            "expected_sd": observed_factor * np.sqrt(p[counted_rows] @ (1 - p[counted_rows])),
            "observed_deaths": status_factor * dead[counted_rows].sum(),
            "observed_near_crown": status_factor * dead[counted_rows] @ is_near_crown[counted_rows],
            "crowns": observed_factor * len(centroids.query(outline, "intersects")),
            "crowns_buffered": observed_factor
            * len(centroids.query(outline, "dwithin", options.buffer_m)),
        }

    plot_rows, plot_records, quadrat_records = stems.groupby("plot").indices, [], []
    for plot_name, outline in plots.items():
        rows = plot_rows.get(plot_name, np.empty(0, int))
        plot_records.append(
            {"plot": plot_name, "area_ha": outline.area / M2_PER_HA} | compute_counts(outline, rows)
        )
        for square, quadrat_rows in _find_plot_quadrats(outline, coordinates[rows], options.seed):
            if is_observed[rows[quadrat_rows]].all():
                quadrat_key = {"plot": plot_name, "area_ha": round(square.area / M2_PER_HA, 4)}
                quadrat_records.append(quadrat_key | compute_counts(square, rows[quadrat_rows]))
    quadrats = pd.DataFrame(quadrat_records, columns=list(plot_records[0]))
    return CrownComparison(
        pd.DataFrame(plot_records), quadrats, _summarize_by_scale(quadrats), is_near_crown
    )


def _find_plot_quadrats(
    outline: shapely.Geometry, coordinates: FloatArray, seed: int
) -> list[tuple[shapely.Geometry, NDArray[np.int64]]]:
    """Return the quadrats of each size that contain trees and lie at least 90 % in `outline`."""
    if outline.area < 0.9 * QUADRAT_SIDES_M[0] ** 2:
        return []
    rotation = compute_axis_rotation(shapely.oriented_envelope(outline))
    rotated_outline = shapely.transform(outline, lambda xy: xy @ rotation)
    x, y = (coordinates @ rotation).T
    stem_map = StemMap(np.arange(len(coordinates)), x, y, PlotWindow(*rotated_outline.bounds))
    quadrats = []
    for side_m in QUADRAT_SIDES_M:
        rng = np.random.default_rng([seed, side_m])
        for window, rows in generate_quadrats(stem_map, side_m, rng):
            if ((square := shapely.box(*window)) & rotated_outline).area >= 0.9 * square.area:
                quadrats.append((shapely.transform(square, lambda xy: xy @ rotation.T), rows))
    return quadrats


def _summarize_by_scale(quadrats: pd.DataFrame) -> pd.DataFrame:
    """Compute means per quadrat size, including crowns minus expected deaths per hectare."""
    table = quadrats[["area_ha", *_COUNT_COLUMNS]].astype(float)
    for name in ("crowns", "crowns_buffered"):
        excess = (table[name] - table["expected_deaths"]) / table["area_ha"]
        table[f"{name}_excess_per_ha"], table[f"{name}_mae_per_ha"] = excess, excess.abs()
    groups = table.groupby("area_ha")
    return groups.size().rename("quadrats").to_frame().join(groups.mean()).reset_index()

"""The gridded maps of Cheng et al. 2024, computed from crowns and the observed area."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.cells import BASE_M, CELL_FIELDS, Records, sum_by_cell, to_flat_index

GROUP_CELL_M, HECTARE_M, MORTALITY_CELL_M, ECCENTRICITY_CELL_M = CELL_SIZES_M = 30, 100, 240, 500
# Smaller crowns, of 50 NAIP pixels or fewer, have no meaningful shape.
MIN_SHAPE_AREA_M2 = 18
# Row and column are in cells of BASE_M. `area_m2` is UTM area, `geodesic_m2` ellipsoidal area.
CROWN_DTYPE = np.dtype(
    [
        *CELL_FIELDS,
        *((name, "f4") for name in ("area_m2", "geodesic_m2", "eccentricity")),
        *((name, "?") for name in ("brown", "missed")),
    ]
)
# The red, green and blue channels of Fig. 3.
HOTSPOT_LAYERS = ("count", "brown-pct", "median-crown-area")
Grid = NDArray[Any]


def compute_mortality_maps(
    crowns: Records,
    window: PixelWindow,
    cell_m: int,
    sums: Mapping[str, Grid],
    error_per_ha: float | None,
) -> dict[str, Grid]:
    """Compute the maps for cell size `cell_m`, with NaN where undefined.

    A crown is assigned to the cell of its centroid. `error_per_ha` is the ME of Eq. 3. `sums` has
    `observed_m2` per cell and, given a live-tree map, `live_trees` and its coverage `live_m2`.
    """
    cell_index, observed_m2 = to_flat_index(crowns, window, cell_m // BASE_M), sums["observed_m2"]
    count = sum_by_cell(cell_index, window).astype(np.float32)
    maps = {"observed-area": observed_m2}
    if cell_m != ECCENTRICITY_CELL_M:
        maps["count"] = count
        if error_per_ha is not None:
            maps["count-corrected"] = count + error_per_ha * observed_m2 / M2_PER_HA
    if cell_m == HECTARE_M:
        dead_m2, brown_count = (
            sum_by_cell(cell_index, window, crowns[name]) for name in ("geodesic_m2", "brown")
        )
        maps["dead-canopy-area"] = dead_m2
        maps["dead-canopy-pct"] = _compute_percent(dead_m2, np.maximum(observed_m2, dead_m2))
        maps["median-crown-area"] = _compute_cell_medians(cell_index, crowns["area_m2"], window)
        # As in the paper, drop cells with exactly one brown tree, which is often noise.
        maps["brown-pct"] = np.where(brown_count != 1, _compute_percent(brown_count, count), np.nan)
    if "live_trees" in sums:
        # Extrapolate the live-tree density of a partly covered cell to the whole cell.
        density_pct = _compute_percent(sums["live_trees"], sums["live_m2"])
        maps["mortality-pct"] = _compute_percent(count, density_pct / 100 * observed_m2)
    if cell_m == ECCENTRICITY_CELL_M:
        has_shape = crowns["area_m2"] > MIN_SHAPE_AREA_M2 + 1e-3
        maps["median-eccentricity"] = _compute_cell_medians(
            cell_index[has_shape], crowns["eccentricity"][has_shape], window
        )
    is_known = (observed_m2 > 0) | (count > 0)
    return {name: np.where(is_known, values, np.nan) for name, values in maps.items()}


def aggregate_group_sizes(crowns: Records, window: PixelWindow, observed_m2: Grid) -> pd.DataFrame:
    """Aggregate by the number of dead trees per 30 m cell (Fig. 2d and e)."""
    cell_index = to_flat_index(crowns, window, GROUP_CELL_M // BASE_M)
    count = sum_by_cell(cell_index, window).ravel()
    group_size, bin_count = count[cell_index], int(count.max()) + 1
    sums = {
        "cells": np.bincount(count, (observed_m2.ravel() > 0) | (count > 0)),
        "observed_m2": np.bincount(count, observed_m2.ravel()),
        "dead_m2": np.bincount(group_size, crowns["geodesic_m2"], bin_count),
        "missed_trees": np.bincount(group_size, crowns["missed"], bin_count),
        "missed_m2": np.bincount(group_size, crowns["missed"] * crowns["geodesic_m2"], bin_count),
    }
    rows = pd.DataFrame(sums, dtype=float).rename_axis("trees_per_cell").reset_index()
    return rows[rows["cells"] > 0]


def render_hotspots(maps: Sequence[Grid], limits: Sequence[Sequence[float]]) -> NDArray[np.uint8]:
    """Stretch each map between its `limits` to 1..255, with 0 for unobserved cells (Fig. 3)."""
    rgb = np.ones((len(maps), *maps[0].shape), np.uint8)
    for band, values, (low, high) in zip(rgb, maps, limits, strict=True):
        fraction = (values - low) / (high - low) if high > low else values > low
        band += np.rint(254 * np.nan_to_num(fraction).clip(0, 1)).astype(np.uint8)
    rgb[:, np.isnan(maps[0])] = 0
    return rgb


def _compute_percent(numerator: Grid, denominator: Grid) -> Grid:
    percent: Grid = 100 * numerator / np.where(denominator > 0, denominator, np.nan)
    return percent


def _compute_cell_medians(
    cell_index: NDArray[np.intp], values: NDArray[np.float32], window: PixelWindow
) -> Grid:
    # Non-negative floats sort like their bit patterns, so one sort orders by cell and value.
    sort_keys = np.sort(cell_index.astype(np.uint64) << np.uint64(32) | values.view(np.uint32))
    sorted_values = sort_keys.astype(np.uint32).view(np.float32)
    counts = sum_by_cell(cell_index, window).ravel()
    starts, has_values = counts.cumsum() - counts, counts > 0
    medians = np.full(window.pixel_count, np.nan, np.float32)
    medians[has_values] = (
        sorted_values[(starts + (counts - 1) // 2)[has_values]]
        + sorted_values[(starts + counts // 2)[has_values]]
    ) / 2
    return medians.reshape(window.shape)

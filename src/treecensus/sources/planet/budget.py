"""Expected Planet cost per tile, and allocation of a run's budget among tiles."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry

from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.sources.base import OrderCost, TileRequest
from treecensus.sources.config import PlanetConfig, SceneSelectionConfig
from treecensus.sources.search import MARGIN_PX

NO_BUDGET_MESSAGE = (
    "Planet orders consume paid quota, so nothing is ordered without a budget: set `budget_km2` "
    "or --budget-km2. `treecensus plan` estimates the required quota without spending any."
)
_KM_PER_DEGREE = 111.2
# The typical side length of the area that one clip adds.
_CLIP_SIDE_KM = 14
# Accounts for overlap between clips, and for repurchasing cloudy areas from other scenes.
_OVERHEAD_FACTOR = 1.15


class PurchaseTerms(NamedTuple):
    """The run, tile, dates and budget allowance under which scenes are purchased."""

    run: str
    season: str
    tile: str
    date_window: DateWindow
    allowance_km2: float
    planet: PlanetConfig
    selection: SceneSelectionConfig


def build_terms(request: TileRequest, allowance_km2: float) -> PurchaseTerms:
    search, date_window = request.search, request.date_window
    assert search
    assert search.planet
    assert date_window
    run_name, tile_id, season = request.run_name, request.tile_id, search.season
    return PurchaseTerms(
        run_name, season, tile_id, date_window, allowance_km2, search.planet, search.placement
    )


def estimate_tile_cost(request: TileRequest) -> OrderCost:
    margin_km = MARGIN_PX * request.grid.pixel_m / 1000
    min_clip_km2 = build_terms(request, 0).planet.min_clip_km2
    return estimate_area_cost(shapely.geometry.shape(request.footprint), margin_km, min_clip_km2)


def estimate_area_cost(tile_area: Geometry, margin_km: float, min_clip_km2: float) -> OrderCost:
    """Estimate the cost of `tile_area`, modelling clips as the squares of a grid."""
    west, south, _, north = tile_area.bounds
    scale = _KM_PER_DEGREE * np.array([math.cos(math.radians((south + north) / 2)), 1])
    land_km = shapely.transform(tile_area, lambda points: (points - (west, south)) * scale)
    land_km = land_km.buffer(margin_km, join_style="mitre", mitre_limit=1.5)
    left, bottom, right, top = land_km.bounds
    x, y = (
        np.linspace(low, high, math.ceil((high - low) / _CLIP_SIDE_KM) + 1)
        for low, high in ((left, right), (bottom, top))
    )
    squares = shapely.box(x[:-1], y[:-1, None], x[1:], y[1:, None]).ravel()
    shapely.prepare(land_km)
    is_partial = ~shapely.covers(land_km, squares)
    if land_km.area < 0.999 * (right - left) * (top - bottom):
        squares[is_partial] = shapely.intersection(squares[is_partial], land_km)
    areas = shapely.area(squares)
    charges = np.maximum(areas[areas > 0], min_clip_km2)
    scene_count = math.ceil(charges.size * _OVERHEAD_FACTOR)
    return OrderCost(scene_count, float(charges.sum()) * _OVERHEAD_FACTOR)


def allocate_budget(
    budget_km2: float, expected_km2: Mapping[str, float], charged_km2: Mapping[str, float]
) -> dict[str, float]:
    """Allocate `budget_km2` in proportion to `expected_km2`, counting past charges.

    A tile already charged more than its share keeps that amount, which reduces the other shares.
    """
    if sum(charged_km2.values()) > budget_km2:
        return dict.fromkeys(expected_km2, 0)
    remaining_km2 = budget_km2 - sum(
        km2 for tile, km2 in charged_km2.items() if tile not in expected_km2
    )
    weight, allowances_km2 = sum(expected_km2.values()), {}
    for tile in sorted(
        expected_km2, key=lambda tile: -charged_km2.get(tile, 0) / expected_km2[tile]
    ):
        # Rounded down, so that the same budget always gives the same shares.
        proportional_km2 = remaining_km2 * expected_km2[tile] / weight
        spent_km2 = charged_km2.get(tile, 0)
        allowances_km2[tile] = max(math.floor(proportional_km2 * 100 + 1e-6) / 100, spent_km2)
        remaining_km2 -= max(proportional_km2, spent_km2)
        weight -= expected_km2[tile]
    return allowances_km2

"""Estimation of a plan's Planet orders from scene searches of a sample of its tiles.

Searches use no quota. Scenes are selected as in the run, but no reservation is written.
"""

import logging
import tempfile
from collections.abc import Callable

import numpy as np
from shapely import Geometry

from treecensus.errors import TreecensusError
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.io.store import Store
from treecensus.sources.base import OrderCost, TileRequest
from treecensus.sources.planet.budget import build_terms, estimate_tile_cost
from treecensus.sources.planet.client import PlanetClient
from treecensus.sources.planet.purchase import TilePurchaser
from treecensus.sources.search import MARGIN_PX

log = logging.getLogger(__name__)
# A full tile takes dozens of result pages, and several seconds of scene selection.
_SAMPLE_TILE_COUNT = 5
# Few retries, since planning is interactive and the search is optional.
_SEARCH_ATTEMPTS = 4


def estimate_order(
    planned_cost: OrderCost,
    budget_km2: float | None,
    tile_pixels: dict[str, int],
    load_tile: Callable[[str], tuple[TileRequest, Geometry]],
) -> OrderCost:
    """Scale `planned_cost` by the searches of sample tiles, or return it unchanged if one fails."""
    try:
        tiles = [load_tile(tile_id) for tile_id in _sample_tiles(tile_pixels)]
        cost = _estimate_from_searches(tiles, planned_cost)
    except TreecensusError as error:
        log.warning(
            "Planet km² is estimated from the area alone, because the scene search failed. %s",
            error,
        )
        return planned_cost
    log.info(
        "Planet km² is estimated from searches of %d of %d tiles", len(tiles), len(tile_pixels)
    )
    if budget_km2 and budget_km2 < cost.area_km2:
        log.warning(
            "`budget_km2` is below the %.1f km² estimated from scene searches", cost.area_km2
        )
    return cost


def _estimate_from_searches(
    tiles: list[tuple[TileRequest, Geometry]], planned_cost: OrderCost
) -> OrderCost:
    options, search_costs, area_costs = build_terms(tiles[0][0], 0).planet, [], []
    # Use an empty order log, since the budget also counts scenes that were already purchased.
    with (
        PlanetClient(options, _SEARCH_ATTEMPTS) as client,
        tempfile.TemporaryDirectory() as empty_directory,
    ):
        for request, land_px in tiles:
            coverage = CoverageGrid(request.grid, land_px, MARGIN_PX)
            purchaser = TilePurchaser(
                client, Store(empty_directory), coverage, build_terms(request, 0)
            )
            search_costs.append(purchaser.estimate_cost())
            area_costs.append(estimate_tile_cost(request))
    ratios = np.sum(search_costs, axis=0) / np.sum(area_costs, axis=0)
    scene_count, area_km2 = np.multiply(planned_cost, ratios)
    return OrderCost(round(scene_count), round(float(area_km2), 1))


def _sample_tiles(tile_pixels: dict[str, int]) -> list[str]:
    """Return tile IDs at even intervals of cumulative pixel count, or all if there are few."""
    tile_ids, cumulative_px = list(tile_pixels), np.cumsum(list(tile_pixels.values()))
    if len(tile_ids) <= _SAMPLE_TILE_COUNT:
        return tile_ids
    targets_px = (np.arange(_SAMPLE_TILE_COUNT) + 0.5) * cumulative_px[-1] / _SAMPLE_TILE_COUNT
    return [tile_ids[index] for index in np.unique(cumulative_px.searchsorted(targets_px))]

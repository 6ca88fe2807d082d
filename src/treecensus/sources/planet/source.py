"""PlanetScope as an imagery source. Planet's SDK is imported only to search or order."""

import logging
from collections.abc import Callable, Generator, Mapping, Sequence

from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.store import Store
from treecensus.sources.base import FetchContext, ImagerySource, OrderCost, TileRequest
from treecensus.sources.config import ImageryConfig, PlanetConfig, SatelliteImageryConfig
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.planet.budget import (
    NO_BUDGET_MESSAGE,
    allocate_budget,
    build_terms,
    estimate_tile_cost,
)
from treecensus.sources.planet.order_log import read_outcome, read_tile_accounts
from treecensus.sources.scene import Scene
from treecensus.sources.search import SceneSearch, build_search
from treecensus.typing import Json

log = logging.getLogger(__name__)
PLANET_PIXEL_M = 3.0


class PlanetSource(ImagerySource):
    # Four 16-bit bands at 3 m.
    delivered_bytes_per_km2 = 8e6 / 9

    def search(self, options: ImageryConfig, area: Geometry | None, spec: InputSpec) -> SceneSearch:
        assert isinstance(options, SatelliteImageryConfig)
        return build_search(options, spec.bands, "landsat", planet=options.planet)

    def fetch(self, request: TileRequest, context: FetchContext) -> Generator[list[Scene]]:
        from treecensus.sources.planet.client import PlanetClient
        from treecensus.sources.planet.purchase import TilePurchaser

        if request.allowance_km2 is None:
            raise InputError(NO_BUDGET_MESSAGE)
        assert request.search
        assert context.coverage
        terms = build_terms(request, request.allowance_km2)
        with PlanetClient(terms.planet) as client:
            purchaser = TilePurchaser(
                client, context.store, context.coverage, terms, context.report_progress
            )
            yield from purchaser.iter_rounds(InputSpec(request.search.bands, request.grid.pixel_m))
        context.charged_km2 = sum(clip.charge_km2 for clip in purchaser.used_reservations)
        context.is_budget_exhausted = purchaser.is_budget_exhausted

    def estimate_cost(self, request: TileRequest) -> OrderCost:
        return estimate_tile_cost(request)

    def refine_cost(
        self,
        planned: OrderCost,
        budget_km2: float | None,
        tile_pixels: dict[str, int],
        load_tile: Callable[[str], tuple[TileRequest, Geometry]],
    ) -> OrderCost:
        from treecensus.sources.planet.quote import estimate_order

        return estimate_order(planned, budget_km2, tile_pixels, load_tile)

    def choose_pixel_size(
        self,
        search: SceneSearch,
        scenes: Sequence[Scene],
        area: Geometry,
        dates: DateWindow,
        spec: InputSpec,
    ) -> float:
        if missing := set(spec.bands) - {"blue", "green", "red", "nir"}:
            raise InputError(
                "PlanetScope orders have four bands (blue, green, red, nir); missing: "
                f"{', '.join(missing)}."
            )
        if spec.accepts_any_resolution:
            return PLANET_PIXEL_M
        spec.check_resolution((PLANET_PIXEL_M, PLANET_PIXEL_M), "PlanetScope")
        return spec.pixel_m

    def check_budget(self, budget_km2: float | None) -> None:
        if budget_km2 is None:
            raise InputError(NO_BUDGET_MESSAGE)

    def allocate_budget(
        self,
        budget_km2: float,
        costs: Mapping[str, OrderCost],
        search: SceneSearch | None,
        store: Store,
        run_name: str,
    ) -> dict[str, tuple[float, int]]:
        assert search
        assert search.planet
        accounts = read_tile_accounts(store, run_name)
        expected_km2 = sum(cost.area_km2 for cost in costs.values())
        if budget_km2 < expected_km2 and not accounts:
            log.warning(
                "The budget of %.0f km² is below the %.0f km² that the run is expected to need",
                budget_km2,
                expected_km2,
            )
        shares = allocate_budget(
            budget_km2,
            # Allow two extra clips: a narrow coastal tile estimated at one may need three.
            {tile: cost.area_km2 + 2 * search.planet.min_clip_km2 for tile, cost in costs.items()},
            {tile: charged_km2 for tile, (charged_km2, _) in accounts.items()},
        )
        allocations = {}
        for tile, allowance_km2 in shares.items():
            shortfalls = accounts[tile][1] if tile in accounts else ()
            top_up_count = sum(short_km2 + 0.02 < allowance_km2 for short_km2 in shortfalls)
            allocations[tile] = allowance_km2, top_up_count
        return allocations

    def normalize_search(self, search: SceneSearch) -> SceneSearch:
        assert search.planet
        # Planet's polling and rate settings do not affect the result, so they are reset.
        contract = search.planet.model_dump(include={"min_clip_km2", "harmonize", "url"})
        return search.model_copy(update={"planet": PlanetConfig(**contract)})

    def read_file_record(self, store: Store, path: str) -> Json:
        directory, _, name = path.rpartition("/")
        outcome = read_outcome(store, directory)
        return {"checksum": outcome.checksums[name], "size": outcome.files[name]} if outcome else {}

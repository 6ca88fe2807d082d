"""The interface between the pipeline and an imagery provider."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from pydantic import BaseModel
from shapely import Geometry

from treecensus.config import BaseConfig
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.store import Store
from treecensus.sources.config import ImageryConfig
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.scene import Scene
from treecensus.sources.search import SceneSearch, resolve_pixel_size
from treecensus.typing import Json

if TYPE_CHECKING:
    from treecensus.geo.mosaic.coverage import CoverageGrid
    from treecensus.sources.assembly import TileSearchContext


class OrderCost(NamedTuple):
    scene_count: int
    area_km2: float


class SourceReference(BaseModel):
    """A registered source and its validated `source_options`, as a plan stores them."""

    name: str
    options: Json


class TileRequest(NamedTuple):
    """The planned imagery of one tile."""

    run_name: str
    tile_id: str
    grid: PixelGrid
    # GeoJSON, in longitude and latitude.
    footprint: Json
    scenes: list[Scene]
    source: SourceReference | None
    search: SceneSearch | None
    date_window: DateWindow | None
    allowance_km2: float | None


@dataclass
class FetchContext:
    """The resources of one `fetch`, and the charges that it reports."""

    store: Store
    report_progress: Callable[[int, int], None]
    # Both are set if the request has a `search`. The caller updates `coverage` between rounds.
    coverage: CoverageGrid | None = None
    search_context: TileSearchContext | None = None
    charged_km2: float | None = None
    is_budget_exhausted: bool = False


class ImagerySource(ABC):
    """A stateless imagery provider. The defaults suit free scenes that are read in place."""

    # Validates the `source_options` setting. Plans store it, so it must hold no credential.
    options_type: ClassVar[type[BaseConfig]] = BaseConfig
    # The uncompressed bytes that each charged km² adds to the store.
    delivered_bytes_per_km2: ClassVar[float] = 0

    @abstractmethod
    def search(
        self, options: ImageryConfig, area: Geometry | None, spec: InputSpec
    ) -> list[Scene] | SceneSearch:
        """List the scenes in priority order, or return a `SceneSearch` for `fetch` to run.

        This runs during planning, and must not spend quota.
        """

    def fetch(self, request: TileRequest, context: FetchContext) -> Generator[list[Scene]]:
        """Yield rounds of readable scenes, ordering or downloading them if necessary.

        Without `request.search`, yield all of `request.scenes` in order, with `href` replaced for
        any that was downloaded. With it, yield scenes for the gaps in `context.coverage`.
        """
        if (search := request.search) is None:
            yield request.scenes
            return
        from treecensus.sources.assembly import iter_scene_rounds

        assert context.coverage
        assert context.search_context
        source = search.collection or request.scenes
        yield from iter_scene_rounds(
            source, search.bands, context.coverage, search.placement, context.search_context
        )

    def estimate_cost(self, request: TileRequest) -> OrderCost:
        """Estimate one tile's scene count and charged area, without network access."""
        return OrderCost(len(request.scenes), 0)

    def refine_cost(
        self,
        planned: OrderCost,
        budget_km2: float | None,
        tile_pixels: dict[str, int],
        load_tile: Callable[[str], tuple[TileRequest, Geometry]],
    ) -> OrderCost:
        """Improve on `planned` with free requests. `load_tile` also returns the land, in pixels."""
        return planned

    def choose_pixel_size(
        self,
        search: SceneSearch,
        scenes: Sequence[Scene],
        area: Geometry,
        dates: DateWindow,
        spec: InputSpec,
    ) -> float:
        """Return the mosaic's pixel size in metres; raise if `search` cannot satisfy `spec`."""
        return resolve_pixel_size(scenes, spec)

    def check_budget(self, budget_km2: float | None) -> None:
        """Raise InputError if nothing may be fetched with this run budget or tile allowance."""
        return

    def allocate_budget(
        self,
        budget_km2: float,
        costs: Mapping[str, OrderCost],
        search: SceneSearch | None,
        store: Store,
        run_name: str,
    ) -> dict[str, tuple[float, int]]:
        """Return `allowance_km2` and `top_ups` by tile ID. Raising `top_ups` redoes the tile."""
        return {}

    def normalize_search(self, search: SceneSearch) -> SceneSearch:
        """Reset the settings that change no result, and so must not change a cache key."""
        return search

    def read_file_record(self, store: Store, path: str) -> Json:
        """Return the `checksum` and `size` of a file that `fetch` stored, if they were recorded."""
        return {}

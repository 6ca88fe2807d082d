"""Imagery from the URL of a STAC API: a collection of surface reflectance, or aerial imagery."""

from collections.abc import Sequence

from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.sources.base import ImagerySource, OrderCost, TileRequest
from treecensus.sources.config import ImageryConfig, SatelliteImageryConfig
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.naip import NaipSource
from treecensus.sources.scene import Scene
from treecensus.sources.search import SceneSearch, StacCollection, build_search, resolve_pixel_size
from treecensus.sources.stac import scenes
from treecensus.sources.stac.items import build_reflectance_scene

# A 1° tile intersects about this many Sentinel-2 granules, with a second date for clouds.
_FREE_SCENES_PER_TILE = 8


class StacSource(ImagerySource):
    def search(
        self, options: ImageryConfig, area: Geometry | None, spec: InputSpec
    ) -> list[Scene] | SceneSearch:
        if isinstance(options, SatelliteImageryConfig) and (
            collection := _resolve_collection(options)
        ):
            return build_search(options, spec.bands, "scenes", collection=collection)
        return NaipSource().search(options, area, spec)

    def estimate_cost(self, request: TileRequest) -> OrderCost:
        return OrderCost(len(request.scenes) or _FREE_SCENES_PER_TILE, 0)

    def choose_pixel_size(
        self,
        search: SceneSearch,
        scenes: Sequence[Scene],
        area: Geometry,
        dates: DateWindow,
        spec: InputSpec,
    ) -> float:
        return resolve_pixel_size([fetch_sample_scene(search, area, dates)], spec)


def _resolve_collection(options: SatelliteImageryConfig) -> StacCollection | None:
    """Resolve the API URL `options.imagery` to a collection; return None for NAIP."""
    url, name = scenes.split_api_url(options.imagery)
    name = options.stac.collection or name
    if not name and not options.naip.model_fields_set:
        names = scenes.list_collections(url)
        if len(names) > 1:
            raise InputError(
                f"{url} has {len(names)} collections, such as {', '.join(names[:8])}. Select one: "
                f"--imagery {url}/collections/NAME."
            )
        name = names[0] if names else None
    if name in (None, "naip"):
        return None
    return StacCollection(
        url=url, name=name, is_signed=scenes.PLANETARY_COMPUTER in url, options=options.stac
    )


def fetch_sample_scene(search: SceneSearch, area: Geometry, window: DateWindow) -> Scene:
    """Fetch one scene of the collection, so that an unreadable source fails during planning."""
    collection = search.collection
    assert collection
    item = scenes.find_first_item(collection.url, collection.name, area, window)
    if item is None:
        raise InputError(
            f"The collection {collection.name} at {collection.url} has no imagery of the area "
            f"from {window.first} to {window.last}."
        )
    with RasterPool() as pool:
        return build_reflectance_scene(
            item, search.bands, collection.options, collection.is_signed, pool
        )

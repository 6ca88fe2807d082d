"""Scenes from a STAC API, described from their metadata without opening them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import urljoin

import pystac
import shapely
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.tiles import split_into_tiles
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import compute_cache_key, strip_secrets
from treecensus.runtime import prefetch_map
from treecensus.sources.headers import read_georeference
from treecensus.sources.scene import AccessMode, Scene
from treecensus.sources.stac.client import StacItemDict, connect_client, paginate_items

PLANETARY_COMPUTER = "https://planetarycomputer.microsoft.com/api/stac/v1"
PROVIDERS = {
    "planetary-computer": PLANETARY_COMPUTER,
    "earth-search": "https://earth-search.aws.element84.com/v1",
}
# For a search that needs only a few items of a large area.
WIDE_BBOX_DEGREES = 15
_MAX_COLLECTIONS = 1000
# Public catalogs limit each client's rate.
_SEARCH_THREADS = 4
# Scenes just outside an area still give context to the trees on its edge.
_CONTEXT_DEGREES = 0.005


def list_collections(url: str) -> list[str]:
    """Return the API's collection IDs, or [] if it does not support listing them."""
    with connect_client(url) as client:
        if not client.conforms_to("COLLECTIONS"):
            return []
        results = client.collection_search(max_collections=_MAX_COLLECTIONS)
        return [collection["id"] for collection in results.collections_as_dicts()]


def find_first_item(
    url: str, collection: str, area: Geometry, window: DateWindow
) -> StacItemDict | None:
    with connect_client(url) as client:
        for bbox in _split_into_bboxes(area, WIDE_BBOX_DEGREES):
            parameters = {"collections": [collection], "bbox": bbox, "datetime": str(window)}
            if item := next(paginate_items(client, **parameters, limit=1, max_items=1), None):
                return item
    return None


def search_items(
    url: str,
    collection: str,
    area: Geometry,
    filters: dict[str, str],
    window: DateWindow | None = None,
    bbox_degrees: int = 1,
) -> Iterator[StacItemDict]:
    """Yield each item near `area` whose properties equal `filters`, without duplicates."""
    date_range, seen_ids = str(window) if window else None, set[str]()
    with connect_client(url) as client:
        can_query = filters and client.conforms_to("QUERY")
        query = {name: {"eq": value} for name, value in filters.items()} if can_query else None

        def search_bbox(bbox: tuple[float, ...]) -> list[StacItemDict]:
            parameters = {"collections": [collection], "bbox": bbox, "datetime": date_range}
            return list(paginate_items(client, **parameters, query=query))

        bboxes = _split_into_bboxes(area, bbox_degrees)
        for items in prefetch_map(search_bbox, bboxes, _SEARCH_THREADS):
            for item in items:
                properties = item["properties"]
                if item["id"] not in seen_ids and all(
                    str(properties.get(name, value)) == value for name, value in filters.items()
                ):
                    seen_ids.add(item["id"])
                    yield item


def _split_into_bboxes(area: Geometry, degrees: int) -> Iterator[tuple[float, ...]]:
    """Yield one bbox per block of `degrees` x `degrees` tiles, to keep each request small."""
    squares = defaultdict(list)
    for tile, tile_area in split_into_tiles(area).items():
        squares[tile.south // degrees, tile.west // degrees].append(tile_area)
    for tile_areas in squares.values():
        west, south, east, north = shapely.total_bounds(tile_areas).tolist()
        yield (
            max(west - _CONTEXT_DEGREES, -180),
            max(south - _CONTEXT_DEGREES, -90),
            min(east + _CONTEXT_DEGREES, 180),
            min(north + _CONTEXT_DEGREES, 90),
        )


def get_asset(item: StacItemDict, key: str) -> StacItemDict:
    if key not in item["assets"]:
        raise InputError(
            f"The item {item['id']} has no asset `{key}`, only {', '.join(item['assets'])}."
        )
    asset: StacItemDict = item["assets"][key]
    return asset


def get_timestamp(properties: StacItemDict) -> str:
    return str(properties.get("datetime") or properties["start_datetime"])


def compute_item_identity(item: StacItemDict, properties: StacItemDict) -> str:
    """Hash the ID of `item`, and the checksum and size of an asset in `properties`."""
    checksum, size_bytes = properties.get("file:checksum"), properties.get("file:size")
    return compute_cache_key(item["id"], checksum, size_bytes)


def get_self_href(item: StacItemDict) -> str | None:
    links = {link["rel"]: link["href"] for link in item.get("links", [])}
    return strip_secrets(links["self"]) if "self" in links else None


def resolve_asset_href(asset: StacItemDict, item: StacItemDict, access: AccessMode) -> str:
    """Return the absolute, unsigned URL of `asset`; signatures are added again on each open."""
    href: str = asset["href"]
    if "://" not in href and not href.startswith("/") and (origin := get_self_href(item)):
        href = urljoin(origin, href)
    return href.partition("?")[0] if access == "signed" else strip_secrets(href)


def build_asset_scene(item: StacItemDict, key: str, access: AccessMode, **fields: Any) -> Scene:
    """Build the scene of the asset `key`, using v1 or v2 projection fields of asset or item."""
    properties = item["properties"] | get_asset(item, key)
    href = resolve_asset_href(properties, item, access)
    timestamp = pystac.utils.str_to_datetime(get_timestamp(properties))
    scene = Scene(
        name=item["id"],
        href=href,
        identity=compute_item_identity(item, properties),
        access=access,
        lattice=PixelGrid.from_origin("EPSG:4326", 1),
        extent=PixelWindow(0, 0, 0, 0),
        date=timestamp.date() if properties.get("datetime") else None,
        year=timestamp.year,
        origin=get_self_href(item),
        **fields,
    )
    epsg_code = properties.get("proj:epsg")
    crs = properties.get("proj:code") or (epsg_code and f"EPSG:{epsg_code}")
    if crs and "proj:transform" in properties and "proj:shape" in properties:
        grid = PixelGrid(crs, tuple(map(float, properties["proj:transform"][:6])))  # type: ignore[arg-type]
        extent = PixelWindow(0, 0, *properties["proj:shape"][::-1])
    else:
        address = scene.address._replace(georeferenced=True)
        with RasterPool() as pool:
            grid, extent = pool.apply(address, lambda dataset: read_georeference(dataset, href))
    return scene.model_copy(update={"lattice": grid, "extent": extent})


def split_api_url(source: str) -> tuple[str, str | None]:
    """Split `source` into the API URL, without credentials, and the collection name or None."""
    match = re.fullmatch(r"([^?]+?)(?:/collections/([^/?]+)(?:/items)?)?/?(\?.*)?", source, re.S)
    assert match
    return strip_secrets(match[1] + (match[3] or "")), match[2]

"""NAIP from Planetary Computer, Earth Search, or a STAC API with the same layout."""

from functools import partial
from typing import Any

import shapely
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.io.store import is_http
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.sources.base import ImagerySource
from treecensus.sources.config import ImageryConfig, NaipConfig
from treecensus.sources.input_spec import (
    NAIP_BANDS,
    InputSpec,
    check_pixel_size,
    normalize_band_name,
    select_bands,
)
from treecensus.sources.scene import AccessMode, Scene, sort_by_priority
from treecensus.sources.stac import scenes

# About enough items to find all campaigns of one tile.
_CAMPAIGN_SCAN_ITEMS = 5000


class NaipSource(ImagerySource):
    def search(self, options: ImageryConfig, area: Geometry | None, spec: InputSpec) -> list[Scene]:
        source = options.imagery
        if area is None:
            raise InputError(f"The source {source} requires an area of interest: set --aoi.")
        url, name = scenes.split_api_url(source) if is_http(source) else (None, None)
        naip = options.naip.model_copy(update={"collection": name}) if name else options.naip
        return sort_by_priority(search_naip_scenes(naip, url, area, options.year, spec))


def search_naip_scenes(
    options: NaipConfig, url: str | None, area: Geometry, year: int | None, input_spec: InputSpec
) -> list[Scene]:
    """Search for the scenes of one campaign; `url` overrides the provider's API."""
    is_signed = (
        scenes.PLANETARY_COMPUTER in url if url else options.provider == "planetary-computer"
    )
    url = url or options.url or scenes.PROVIDERS[options.provider]
    # A campaign can extend into the next calendar year, so do not filter by date.
    filters = {"naip:year": str(year)} if year else {}
    search_results = scenes.search_items(url, options.collection, area, filters)
    items, years = [], set()
    shapely.prepare(area)
    for item in (item for item in search_results if year in (None, _get_campaign_year(item))):
        items.append(item)
        if area.intersects(shapely.geometry.shape(item["geometry"])):
            years.add(_get_campaign_year(item))
        if len(years) > 1 and len(items) > _CAMPAIGN_SCAN_ITEMS:
            break
    if not years:
        raise InputError(
            f"There is no imagery of the area{f' from {year}' if year else ''} at {url}."
        )
    if len(years) > 1:
        year_list = ", ".join(map(str, sorted(years)))
        raise InputError(
            f"The area has imagery from several years: {year_list}. Select one with --year."
        )
    campaign_items = (item for item in items if _get_campaign_year(item) in years)
    # Use threads, since an item without projection metadata requires opening its file.
    build_scene = partial(_build_scene, options=options, is_signed=is_signed, input_spec=input_spec)
    return list(prefetch_map(build_scene, campaign_items, REQUEST_THREADS))


def _get_campaign_year(item: dict[str, Any]) -> int:
    properties = item["properties"]
    return int(properties.get("naip:year") or scenes.get_timestamp(properties)[:4])


def _build_scene(
    item: dict[str, Any], options: NaipConfig, is_signed: bool, input_spec: InputSpec
) -> Scene:
    asset = scenes.get_asset(item, options.asset)
    access: AccessMode = "signed" if is_signed else "open"
    if (href := asset["href"]).startswith("s3://"):
        is_flagged = (item["properties"] | asset).get("storage:requester_pays")
        if (is_flagged or href.startswith("s3://naip-")) and not options.requester_pays:
            raise InputError(
                f"{href} is in a requester-pays bucket, so reading it is billed to your "
                "AWS account. Pass --requester-pays to accept the charges, or use the free "
                "Planetary Computer."
            )
        access = "requester-pays" if options.requester_pays else "open"
    band_metadata = asset.get("eo:bands") or asset.get("bands") or []
    names = [
        normalize_band_name(
            band.get("common_name") or band.get("eo:common_name") or band.get("name")
        )
        for band in band_metadata
    ]
    bands = select_bands(names if any(names) else NAIP_BANDS, input_spec, item["id"])
    scene = scenes.build_asset_scene(item, options.asset, access, bands=bands)
    check_pixel_size(scene.lattice, scene.extent, input_spec, scene.name)
    return scene

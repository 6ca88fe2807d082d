"""Conversion of stored items and collections to STAC API responses, for both backends."""

import re
from datetime import datetime
from urllib.parse import urljoin

from treecensus.pipeline.catalog.items import STAC_VERSION, format_timestamp
from treecensus.pipeline.plan import Plan
from treecensus.server.dashboard.layers import IMAGERY_LAYER, get_asset_path
from treecensus.sources.registry import list_delivery_prefixes
from treecensus.typing import Json

RUN_FIELD = "treecensus:run"
QUERYABLES = {
    RUN_FIELD: {"title": "Run", "type": "string"},
    "treecensus:product": {"title": "Product", "type": "string"},
    "treecensus:step": {"title": "Step", "type": "string"},
    "treecensus:tile": {"title": "Tile", "type": "string"},
    "treecensus:year": {"title": "Year of the imagery", "type": "integer"},
    "treecensus:model": {"title": "Model", "type": "string"},
}
_ASSET_PREFIX = "./assets/"


def to_api_item(item: Json) -> Json:
    """Return `item` with its store paths rewritten relative to the API root."""
    run, _, part = item["collection"].partition(":")
    links = [link for link in item["links"] if link["rel"] == "via"]
    for link in item["links"]:
        if link["rel"] == "derived_from":
            source_part, source_id = link["href"].removesuffix(".json").split("/")[-2:]
            links.append(link | {"href": f"./collections/{run}:{source_part}/items/{source_id}"})
    assets, prefix = dict(item["assets"]), f"{_ASSET_PREFIX}{run}/{part}/{item['id']}"
    for name, asset in item["assets"].items():
        if path := get_asset_path(asset):
            assets[name] = asset | {"href": f"{prefix}/{path.rpartition('/')[2]}"}
    # Clients sort and stack by `datetime`, so set it to the start of the item's interval.
    properties = item["properties"] | {"datetime": item["properties"]["start_datetime"]}
    return item | {"properties": properties, "links": links, "assets": assets}


def is_imagery(name: str, asset: Json) -> bool:
    """Return whether an asset is imagery, all of which is treated as licensed.

    A directory of input files carries no licence information.
    """
    href = asset.get("href", "")
    return (
        bool(re.fullmatch(rf"image|manifest|found|{IMAGERY_LAYER}-\d+", name))
        or asset.get("treecensus:layer") == IMAGERY_LAYER
        or any(f"/{prefix}" in href for prefix in list_delivery_prefixes())
        or bool(re.match(r"\./assets/[^/]+/scenes/", href))
    )


def resolve_assets(item: Json, base_url: str, *, public: bool) -> None:
    for name, asset in list(item.get("assets", {}).items()):
        if public and is_imagery(name, asset):
            del item["assets"][name]
        elif asset.get("href", "").startswith(_ASSET_PREFIX):
            asset["href"] = urljoin(base_url, asset["href"])


def build_api_collection(
    plan: Plan, part: str, bbox: list[float], start: datetime, end: datetime
) -> Json:
    return {
        "type": "Collection",
        "stac_version": STAC_VERSION,
        "id": f"{plan.name}:{part}",
        "title": f"{plan.name}: {part}",
        "description": f"The current {part} items of the {plan.product} run {plan.name}.",
        "license": "other",
        "extent": {
            "spatial": {"bbox": [bbox]},
            "temporal": {"interval": [[format_timestamp(start), format_timestamp(end)]]},
        },
        "links": [],
        RUN_FIELD: plan.name,
        "treecensus:product": plan.product,
    }

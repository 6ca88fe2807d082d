"""Catalog entries for the scenes that a tile discovered or purchased after planning."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from treecensus.io.store import Store
from treecensus.pipeline import input_entries
from treecensus.pipeline.catalog.entries import Asset, CatalogEntry
from treecensus.pipeline.catalog.items import JSON_TYPE
from treecensus.pipeline.context import StepContext
from treecensus.sources.base import ImagerySource
from treecensus.sources.scene import Scene


def save_discovered_scenes(
    context: StepContext, source: ImagerySource, scenes: Sequence[Scene], reference: Sequence[Scene]
) -> None:
    """Save the scenes' entries as the asset `found`, to be published with the step's item."""
    groups = {input_entries.SCENES: scenes, input_entries.ANCILLARY: reference}
    entries = [
        _build_entry(scene, collection, context.store, source)
        for collection in groups
        for scene in groups[collection]
    ]
    if entries:
        path = context.scratch_directory / "found.json"
        path.write_bytes(TypeAdapter(list[CatalogEntry]).dump_json(entries))
        title = "The scenes that were searched for"
        context.save_asset(path, JSON_TYPE, roles=("metadata",), title=title)


def _build_entry(
    scene: Scene, collection: str, store: Store, source: ImagerySource
) -> CatalogEntry:
    """Build a scene's entry, with an asset for each distinct band file and for the cloud mask."""
    entry, reflectance = input_entries.build_scene_entry(scene, collection), scene.reflectance
    assert reflectance
    image = entry.assets["image"]
    hrefs = {name: band.href for name, band in reflectance.bands.items() if band.href != image.path}
    hrefs |= {"mask": reflectance.mask.href} if reflectance.mask else {}
    extra_assets = {
        name: Asset(path=href, media_type=image.media_type) for name, href in hrefs.items()
    }
    assets = {
        name: _relativize_asset(asset, store, source)
        for name, asset in (entry.assets | extra_assets).items()
    }
    return entry.model_copy(update={"assets": assets})


def _relativize_asset(asset: Asset, store: Store, source: ImagerySource) -> Asset:
    """Give a purchased file a store-relative path, so that the store can move, and a checksum."""
    if (path := asset.path.removeprefix(store.get_href(""))) == asset.path:
        return asset
    record = source.read_file_record(store, path)
    return asset.model_copy(update={"path": path, **record}) if record else asset

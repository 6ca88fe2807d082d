"""Verification of a store's catalog, its asset files and the completeness of its runs."""

import posixpath
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import rasterio
from pydantic import BaseModel
from rasterio.errors import RasterioError
from rio_cogeo.cogeo import cog_validate

from treecensus.io.raster.bigtiff import BLOCK_PX
from treecensus.io.raster.cog import MEDIA_TYPE
from treecensus.io.store import Store, compute_cache_key, compute_multihash, resolve_filesystem
from treecensus.pipeline.catalog.layout import ROOT_CATALOG
from treecensus.pipeline.completeness import format_tile_list
from treecensus.pipeline.maintenance.inventory import (
    AssetRecord,
    ProductResolver,
    RunInventory,
    StacDocument,
    read_document,
    read_inventory,
)
from treecensus.pipeline.maintenance.schemas import validate_stac_document
from treecensus.pipeline.scratch import create_scratch_directory
from treecensus.runtime import REQUEST_THREADS, count_usable_cores, prefetch_map

_MAX_LISTED_TILES = 10
# Each concurrent download keeps one file on the scratch disk.
_DOWNLOAD_WORKERS = 4


class StoreProblem(BaseModel):
    kind: Literal["missing", "size", "checksum", "cog", "stac", "catalog", "plan", "incomplete"]
    path: str
    message: str


class VerifyResult(BaseModel):
    """Result of verifying a store; after a repair, `problems` lists only those that remain."""

    store: str
    runs: list[str]
    documents: int
    files: int
    size_bytes: int
    problems: list[StoreProblem]
    removed: list[str] = []


def verify_store(
    store: Store,
    names: list[str],
    resolve_product: ProductResolver,
    on_progress: Callable[[int, int], None],
    *,
    quick: bool,
) -> VerifyResult:
    root = read_document(store, ROOT_CATALOG, validate_stac_document)
    inventories = [
        read_inventory(store, name, resolve_product, validate_stac_document) for name in names
    ]
    problems = list(_check_root_catalog(store, root, inventories))
    for inventory in inventories:
        problems += [*_check_documents(store, inventory), *_check_run(inventory)]
    documents = [document for inventory in inventories for document in inventory.documents.values()]
    # Deduplicate, since runs share files.
    all_assets = (asset for document in documents for asset in document.assets)
    assets = list(dict.fromkeys(asset for asset in all_assets if asset.checksum))
    problems += _check_files(store, assets, on_progress, quick)
    return VerifyResult(
        store=store.url,
        runs=names,
        documents=len(documents) + 1,
        files=len(assets),
        size_bytes=sum(asset.size or 0 for asset in assets),
        problems=problems,
    )


def _check_root_catalog(
    store: Store, root: StacDocument, inventories: list[RunInventory]
) -> Iterator[StoreProblem]:
    if root.error:
        yield StoreProblem(kind="stac", path=ROOT_CATALOG, message=root.error)
        return
    yield from _check_links(store, ROOT_CATALOG, root.children, {})
    for inventory in inventories:
        path = inventory.paths.get_collection_path()
        if path in inventory.files and path not in root.children:
            message = f"does not list {inventory.paths.name}"
            yield StoreProblem(kind="catalog", path=ROOT_CATALOG, message=message)


def _check_documents(store: Store, inventory: RunInventory) -> Iterator[StoreProblem]:
    for path, document in inventory.documents.items():
        if document.error:
            yield StoreProblem(kind="stac", path=path, message=document.error)
        if path in inventory.linked_paths or path in inventory.current_paths:
            links = [*document.children, *document.sources]
            yield from _check_links(store, path, links, inventory.files)


def _check_links(
    store: Store, path: str, links: Iterable[str], known_paths: Container[str]
) -> Iterator[StoreProblem]:
    for target in links:
        # The target may belong to another run, or be newer than the listing.
        if target not in known_paths and not store.exists(target):
            message = f"links {target}, which is missing"
            yield StoreProblem(kind="catalog", path=path, message=message)


def _check_run(inventory: RunInventory) -> Iterator[StoreProblem]:
    paths = inventory.paths
    if inventory.error:
        yield StoreProblem(kind="plan", path=paths.directory, message=inventory.error)
    if not inventory.run:
        return
    if (status := inventory.status).exit_status:
        tiles = status.unfinished_tiles
        tile_list = format_tile_list(tiles, _MAX_LISTED_TILES)
        remaining = f"{len(tiles)} of {len(status.tiles)} tiles: {tile_list}"
        message = f"has not finished {remaining if tiles else 'its summary'}"
        yield StoreProblem(kind="incomplete", path=paths.directory, message=message)
    elif inventory.current_paths != {
        path for path in inventory.linked_paths if StacDocument(path).is_item
    }:
        message = "does not list exactly the run's current items"
        yield StoreProblem(kind="catalog", path=paths.get_collection_path(), message=message)


def _check_files(
    store: Store, assets: list[AssetRecord], on_progress: Callable[[int, int], None], quick: bool
) -> Iterator[StoreProblem]:
    directories = sorted({posixpath.dirname(asset.path) for asset in assets})
    sizes = prefetch_map(store.list_sizes, directories, REQUEST_THREADS)
    listings = dict(zip(directories, sizes, strict=True))
    size_matches = []
    for asset in assets:
        directory, name = posixpath.split(asset.path)
        if (size := listings[directory].get(name)) is None:
            yield StoreProblem(kind="missing", path=asset.path, message="is missing")
        elif asset.size not in (size, None):
            message = f"has {size:,} bytes, expected {asset.size:,}"
            yield StoreProblem(kind="size", path=asset.path, message=message)
        else:
            size_matches.append(asset)
    if quick:
        return
    with create_scratch_directory() as scratch:

        def check_asset(asset: AssetRecord) -> StoreProblem | None:
            if store.is_local:
                _, full_path = resolve_filesystem(store.get_href(asset.path))
                return _check_content(asset, Path(full_path))
            store.download(asset.path, local_path := scratch / compute_cache_key(asset))
            try:
                return _check_content(asset, local_path)
            finally:
                local_path.unlink()

        thread_count = count_usable_cores() if store.is_local else _DOWNLOAD_WORKERS
        results = prefetch_map(check_asset, size_matches, thread_count)
        for done, problem in enumerate(results, start=1):
            on_progress(done, len(size_matches))
            if problem:
                yield problem


def _check_content(asset: AssetRecord, path: Path) -> StoreProblem | None:
    if compute_multihash(path) != asset.checksum:
        return StoreProblem(kind="checksum", path=asset.path, message="does not match its checksum")
    if asset.media_type == MEDIA_TYPE and (error := _find_raster_error(asset, path)):
        return StoreProblem(kind="cog", path=asset.path, message=error)
    return None


def _find_raster_error(asset: AssetRecord, path: Path) -> str | None:
    try:
        # Ignore sidecar files that a GIS may have written.
        gdal_options = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
        _, errors, _ = cog_validate(path, config=gdal_options, quiet=True)
        with rasterio.Env(**gdal_options), rasterio.open(path) as raster:
            shape, transform = raster.shape, raster.transform[:6]
            is_tiled = raster.block_shapes[0] == (BLOCK_PX, BLOCK_PX)
    except RasterioError as error:
        return f"is not a raster: {error}"
    # rio-cogeo misreports a level that is exactly one block wide as striped.
    if errors := [error for error in errors if not (is_tiled and "is not tiled" in error)]:
        return f"is not a Cloud-Optimized GeoTIFF: {errors[0]}"
    if asset.grid and not (shape == asset.grid[0] and np.allclose(transform, asset.grid[1], 1e-12)):
        return "does not match the shape or transform in its STAC item"
    return None

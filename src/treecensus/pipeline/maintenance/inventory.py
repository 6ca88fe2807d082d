"""Inventory of a store: its runs, their STAC documents, and the files that these reference."""

import json
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from treecensus.errors import InputError
from treecensus.io.store import FileInfo, Store, compute_cache_key, compute_multihash
from treecensus.pipeline.catalog.layout import (
    ROOT_CATALOG,
    RUNS_DIRECTORY,
    RunPaths,
    check_store_format,
    read_json,
)
from treecensus.pipeline.plan import Plan, Run, check_run_name
from treecensus.pipeline.status import RunStatus, read_status
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.task import TileTasks, load_tile_tasks
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.typing import Json

# Every item ID that treecensus writes ends in a hexadecimal key.
_DOCUMENT_PATTERN = re.compile(
    r"collection\.json|(?!plans/)[^/]+/(collection|\w[^/]*-[0-9a-f]{8,})\.json"
)
# Returns an error message for an invalid document, or None.
DocumentValidator = Callable[[Json], str | None]
# Returns a run's product, truncated to the steps that were planned.
ProductResolver = Callable[[Run], ProductPipeline]


class AssetRecord(NamedTuple):
    """Metadata that a STAC asset declares for a file in the store."""

    path: str
    size: int | None
    checksum: str | None
    media_type: str | None
    # For a raster: ((height, width), transform).
    grid: tuple[tuple[int, ...], tuple[float, ...]] | None


class StacDocument(NamedTuple):
    """A STAC catalog, collection or item, with its links resolved to store paths."""

    path: str
    children: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    assets: tuple[AssetRecord, ...] = ()
    error: str | None = None

    @property
    def is_item(self) -> bool:
        return self.path != ROOT_CATALOG and not self.path.endswith("/collection.json")


@dataclass
class RunInventory:
    """Contents of one directory under runs/; a fire comparison has a catalog but no plan."""

    paths: RunPaths
    files: dict[str, FileInfo]
    resolve_product: ProductResolver
    documents: dict[str, StacDocument] = field(default_factory=dict)
    run: Run | None = None
    # Why the current plan is unreadable, if it is.
    error: str | None = None

    @cached_property
    def product(self) -> ProductPipeline:
        assert self.run
        return self.resolve_product(self.run)

    @cached_property
    def tiles(self) -> list[TileTasks]:
        assert self.run
        return load_tile_tasks(self.product, self.run)

    @cached_property
    def status(self) -> RunStatus:
        assert self.run
        return read_status(self.product, self.run, self.tiles)

    @cached_property
    def current_paths(self) -> set[str]:
        """Paths of the current plan's items."""
        return self.paths.get_item_paths(self.status.items) if self.run else set()

    @cached_property
    def linked_paths(self) -> set[str]:
        """Paths of the documents reachable from the run's collection."""
        collection = self.documents.get(self.paths.get_collection_path())
        parts = collection.children if collection else ()
        items = (self.documents[part].children for part in parts if part in self.documents)
        return {self.paths.get_collection_path(), *parts}.union(*items)

    def is_regenerated(self, path: str) -> bool:
        """Return whether a rerun writes `path`; later commands write others, such as surveys."""
        return bool(self.run) and path.split("/")[2] in self._planned_parts

    @cached_property
    def _planned_parts(self) -> set[str]:
        assert self.run
        return {"collection.json", *self.run.plan.inputs, *self.run.plan.step_versions}


def open_existing_store(url: str) -> Store:
    check_store_format(store := Store(url))
    if not (store.exists(ROOT_CATALOG) or any(map(store.exists, _list_pointer_paths(store)))):
        raise InputError(
            f"{store.url} is not a treecensus store: it has no {ROOT_CATALOG} and no runs."
        )
    return store


def list_run_names(store: Store, run_name: str | None = None) -> list[str]:
    names = store.list_directories(RUNS_DIRECTORY)
    if run_name is not None and check_run_name(run_name) not in names:
        available = ", ".join(names) or "none"
        raise InputError(f"{store.url} has no run named {run_name}. Available runs: {available}.")
    return names if run_name is None else [run_name]


def read_plan_pointers(store: Store) -> dict[str, bytes | None]:
    """Read every run's plan pointer; the result changes whenever a run is replanned."""
    pointers = _list_pointer_paths(store)
    return dict(zip(pointers, prefetch_map(store.read, pointers, REQUEST_THREADS), strict=True))


def _list_pointer_paths(store: Store) -> list[str]:
    return [RunPaths(name).pointer_path for name in list_run_names(store)]


def read_inventory(
    store: Store,
    name: str,
    resolve_product: ProductResolver,
    validator: DocumentValidator | None = None,
) -> RunInventory:
    inventory = RunInventory(paths := RunPaths(name), store.walk(paths.directory), resolve_product)
    prefix = f"{paths.directory}/"
    document_paths = [
        path for path in inventory.files if _DOCUMENT_PATTERN.fullmatch(path.removeprefix(prefix))
    ]
    documents = prefetch_map(
        lambda path: read_document(store, path, validator), document_paths, REQUEST_THREADS
    )
    inventory.documents = dict(zip(document_paths, documents, strict=True))
    if paths.pointer_path in inventory.files:
        key = str(read_json(store, paths.pointer_path).get("plan"))
        if read_plan(store, paths, key):
            inventory.run = Run.open(store.url, name, key)
        else:
            inventory.error = "its current plan is missing or corrupt"
    return inventory


def read_plan(store: Store, paths: RunPaths, key: str) -> Plan | None:
    """Return the plan `key`, or None if plan.json or tiles.jsonl is missing or corrupt."""
    content = store.read(f"{paths.get_plan_directory(key)}/plan.json") if key.isalnum() else None
    if content is None or compute_cache_key(content.decode(errors="replace")) != key:
        return None
    plan = Plan.model_validate_json(content)
    tiles = store.read(f"{paths.get_plan_directory(key)}/tiles.jsonl") or b""
    return plan if compute_multihash(tiles) == plan.tiles_key else None


def read_document(
    store: Store, path: str, validator: DocumentValidator | None = None
) -> StacDocument:
    if (content := store.read(path)) is None:
        return StacDocument(path, error="is missing")
    try:
        document = json.loads(content)

        def resolve_links(*relations: str) -> tuple[str, ...]:
            hrefs = (link["href"] for link in document["links"] if link["rel"] in relations)
            return tuple(filter(None, (_resolve_href(store, path, href) for href in hrefs)))

        assets = tuple(
            _parse_asset(target, asset)
            for asset in document.get("assets", {}).values()
            if (target := _resolve_href(store, path, asset["href"]))
        )
        children, sources = resolve_links("child", "item"), resolve_links("derived_from")
    except ValueError, KeyError, TypeError, AttributeError:
        return StacDocument(path, error="is not a STAC document")
    return StacDocument(path, children, sources, assets, validator(document) if validator else None)


def _resolve_href(store: Store, source: str, href: str) -> str | None:
    """Return the store path of `href`, or None if it points outside the store.

    Absolute URLs are resolved too, since a run's imagery may be another run's output.
    """
    if href.startswith("."):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(source), href))
        return None if path.startswith("..") else path
    return href.removeprefix(store.get_href("")) if href.startswith(store.get_href("")) else None


def _parse_asset(path: str, asset: Json) -> AssetRecord:
    grid = None
    if "proj:shape" in asset and "proj:transform" in asset:
        grid = tuple(asset["proj:shape"]), tuple(asset["proj:transform"])
    return AssetRecord(
        path, asset.get("file:size"), asset.get("file:checksum"), asset.get("type"), grid
    )

"""Publishing of a run's STAC collections and index, and of the root catalog."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress

import shapely

from treecensus.geo.grid.lonlat import compute_bbox
from treecensus.io.store import Store, compute_cache_key
from treecensus.pipeline.catalog.entries import CatalogEntry, Overrides
from treecensus.pipeline.catalog.items import (
    ITEM_TYPE,
    STAC_VERSION,
    apply_overrides,
    build_link,
    encode_json,
    list_extensions,
    to_stac_asset,
    update_item,
)
from treecensus.pipeline.catalog.layout import (
    FORMAT_VERSION,
    RECORD_FILENAME,
    ROOT_CATALOG,
    RUNS_DIRECTORY,
    SUMMARY,
    VERSION_FIELD,
    RunPaths,
    get_data_directory,
    read_json,
)
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.typing import Json

log = logging.getLogger(__name__)
KEY_FIELD, PLAN_FIELD = "treecensus:key", "treecensus:plan"


def publish_run(
    store: Store, run: RunPaths, members: Mapping[str, Sequence[str]], extra_fields: Json
) -> None:
    """Link the current items in `members` (IDs by collection), and unlink superseded ones."""
    summary = _read_summary(store, members)
    overrides, assets = (summary.overrides, summary.list_override_assets()) if summary else ({}, [])
    apply_overrides(store, run, overrides)
    key = compute_cache_key(members, extra_fields, *(asset.checksum for asset in assets))
    parts = [part for part, ids in members.items() if ids]
    paths = [run.get_collection_path(part) for part in (None, *parts)]
    # Check the key of every collection: a killed publisher may have written only some of them.
    run_collection, *part_collections = prefetch_map(
        lambda path: read_json(store, path), paths, REQUEST_THREADS
    )
    if any(document.get(KEY_FIELD) != key for document in (run_collection, *part_collections)):
        items = {part: _read_items(store, run, part, members[part], overrides) for part in parts}
        is_other_plan = run_collection.get(PLAN_FIELD) != extra_fields.get(PLAN_FIELD)
        if run_collection.get("links") and is_other_plan:
            _unlink_children(store, run, run_collection)
        _write_collections(store, run, items, extra_fields, key)
    publish_root(store)


def _read_summary(store: Store, members: Mapping[str, Sequence[str]]) -> CatalogEntry | None:
    if not (ids := members.get(SUMMARY)):
        return None
    directory = get_data_directory(SUMMARY, ids[0].rpartition("-")[2])
    return CatalogEntry.model_validate_json(store.read_required(f"{directory}/{RECORD_FILENAME}"))


def list_published_ids(store: Store, run: RunPaths, part: str) -> list[str]:
    """Return the IDs of the items linked from the collection `part`."""
    links = read_json(store, run.get_collection_path(part)).get("links", [])
    hrefs = (link["href"] for link in links if link["rel"] == "item")
    return [href.rpartition("/")[2].removesuffix(".json") for href in hrefs]


def _unlink_children(store: Store, run: RunPaths, run_collection: Json) -> None:
    """Unlink the run's child collections while they are replaced, so that plans never mix."""
    if run_collection.get("treecensus:state") == "complete":
        log.info("The earlier results of %s are kept: see `treecensus history`.", run.name)
    fields = {
        name: value for name, value in run_collection.items() if name not in (KEY_FIELD, "assets")
    }
    links = [link for link in run_collection["links"] if link["rel"] != "child"]
    fields |= {"links": links, "treecensus:state": "partial"}
    store.overwrite(run.get_collection_path(), encode_json(fields))


def _write_collections(
    store: Store, run: RunPaths, items: Mapping[str, list[Json]], extra_fields: Json, key: str
) -> None:
    from treecensus.pipeline.catalog.index import write_index

    all_items = [item for part_items in items.values() for item in part_items]
    index = to_stac_asset(write_index(store, run, all_items), run.get_collection_path())
    for part, part_items in items.items():
        path = run.get_collection_path(part)
        links = [build_link("parent", run.get_collection_path(), path)]
        links += [
            build_link("item", run.get_item_path(part, item["id"]), path, ITEM_TYPE)
            for item in part_items
        ]
        description = f"The {part} items of the run {run.name}."
        collection = _build_collection(
            run.get_collection_id(part), description, part_items, links, path
        )
        store.overwrite(path, encode_json(collection | {KEY_FIELD: key}))
    path = run.get_collection_path()
    links = [
        build_link("parent", ROOT_CATALOG, path),
        *(build_link("child", run.get_collection_path(p), path) for p in items),
    ]
    run_collection = _build_collection(run.name, f"The run {run.name}.", all_items, links, path)
    extras = {"stac_extensions": list_extensions(index), "assets": {"index": index}, KEY_FIELD: key}
    store.overwrite(path, encode_json(run_collection | extras | extra_fields))


def publish_root(store: Store) -> None:
    """Rewrite the root catalog until the listing is stable, so that concurrent runs all appear."""
    previous_paths = None
    while (paths := _list_run_collections(store)) != previous_paths:
        previous_paths = paths
        catalog = {
            "type": "Catalog",
            "stac_version": STAC_VERSION,
            "id": "treecensus",
            "description": "The inputs and outputs of treecensus runs.",
            VERSION_FIELD: FORMAT_VERSION,
            "links": [
                build_link("root", ROOT_CATALOG, ROOT_CATALOG),
                *(build_link("child", path, ROOT_CATALOG) for path in paths),
            ],
        }
        store.write(ROOT_CATALOG, encode_json(catalog))


def _list_run_collections(store: Store) -> list[str]:
    run_names = store.list_directories(RUNS_DIRECTORY)
    paths = [RunPaths(name).get_collection_path() for name in run_names]
    return list(compress(paths, prefetch_map(store.exists, paths, REQUEST_THREADS)))


def _read_items(
    store: Store, run: RunPaths, part: str, ids: Sequence[str], overrides: Overrides
) -> list[Json]:
    """Read the items `ids`, replacing the overrides of an earlier summary with `overrides`."""
    read = partial(update_item, store, run, part, overrides=overrides)
    return list(prefetch_map(read, ids, REQUEST_THREADS))


def _build_collection(
    name: str, description: str, items: list[Json], links: list[Json], path: str
) -> Json:
    polygons = shapely.get_parts([shapely.geometry.shape(item["geometry"]) for item in items])
    start = min(item["properties"]["start_datetime"] for item in items)
    end = max(item["properties"]["end_datetime"] for item in items)
    return {
        "type": "Collection",
        "stac_version": STAC_VERSION,
        "id": name,
        "description": description,
        "license": "other",
        "extent": {
            "spatial": {"bbox": [compute_bbox(shapely.multipolygons(polygons))]},
            "temporal": {"interval": [[start, end]]},
        },
        "links": [build_link("root", ROOT_CATALOG, path), *links],
    }

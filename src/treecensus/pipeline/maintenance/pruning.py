"""Deletion of files that no run uses, restricted to treecensus's own naming patterns."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from graphlib import TopologicalSorter
from itertools import batched, chain

from pydantic import BaseModel

from treecensus.errors import TreecensusError
from treecensus.io.store import FileInfo, Store
from treecensus.pipeline.catalog.layout import RECORD_FILENAME, get_data_directory
from treecensus.pipeline.maintenance.inventory import (
    ProductResolver,
    RunInventory,
    StacDocument,
    list_run_names,
    read_inventory,
    read_plan_pointers,
)
from treecensus.pipeline.maintenance.usage import (
    StoreUsage,
    find_attempt_directories,
    find_usage,
    group_plan_files,
)
from treecensus.runtime import REQUEST_THREADS, prefetch_map

_KEY_PATTERN, _PARTIAL_PATTERN = "[0-9a-f]{16}", r"\.[0-9a-f]{32}\.partial"
_PLAN_FILE_PATTERN = re.compile(
    rf".+/plans/{_KEY_PATTERN}/"
    r"((plan|inputs)\.json|tiles\.jsonl|(attempts|failures|workflows/[^/]+)/[^/]+\.json)"
)
_INDEX_PATTERN = re.compile(r"runs/[^/]+/items-[0-9a-f]{12}\.parquet")
# Number of files to delete between checks of the plan pointers.
_DELETE_BATCH_SIZE = 500


class PruneResult(BaseModel):
    """Result of pruning a store.

    `files` maps each path to its size in bytes, in deletion order. `kept` maps each skipped run to
    the reason.
    """

    store: str
    is_deleted: bool
    files: dict[str, int]
    kept: dict[str, str]

    @property
    def size_bytes(self) -> int:
        return sum(self.files.values())


def prune_store(
    store: Store,
    run_name: str | None,
    resolve_product: ProductResolver,
    step_names: Iterable[str],
    grace: timedelta,
    on_progress: Callable[[int, int], None],
    *,
    delete: bool,
) -> PruneResult:
    list_run_names(store, run_name)
    pointers, pattern = read_plan_pointers(store), _compile_data_pattern(step_names)
    # List data files before reading the runs, so that concurrent writes are never candidates.
    all_files = store.walk(get_data_directory())
    data_files = {path: file for path, file in all_files.items() if pattern.fullmatch(path)}
    inventories = [read_inventory(store, name, resolve_product) for name in list_run_names(store)]
    usage = find_usage(store, inventories, run_name, grace)
    unused_documents = {
        path: document
        for inventory in inventories
        for path, document in inventory.documents.items()
        if path not in usage.paths
    }
    superseded_directories = {
        posixpath.dirname(asset.path)
        for document in unused_documents.values()
        for asset in document.assets
    }
    superseded_directories.update(*map(find_attempt_directories, inventories))
    cutoff = datetime.now(UTC) - grace
    outputs = list(
        _find_unused_data(
            data_files, usage, superseded_directories, cutoff, include_orphans=run_name is None
        )
    )
    records = [path for path in outputs if path.endswith(f"/{RECORD_FILENAME}")]
    phases = [
        *_sort_for_deletion(unused_documents),
        [
            path
            for inventory in inventories
            for path in _find_unused_metadata(inventory, usage, cutoff)
        ],
        # Delete the output records first, so that no run treats a partial output as done.
        records,
        [path for path in outputs if not path.endswith(f"/{RECORD_FILENAME}")],
    ]
    files = data_files | {
        path: file for inventory in inventories for path, file in inventory.files.items()
    }
    sizes = {path: files[path].size for paths in phases for path in paths}
    if delete:
        _delete_files(store, phases, pointers, on_progress)
    return PruneResult(store=store.url, is_deleted=delete, files=sizes, kept=usage.keep_reasons)


def _compile_data_pattern(step_names: Iterable[str]) -> re.Pattern[str]:
    return re.compile(
        rf"data/({'|'.join(map(re.escape, step_names))})/([NS]\d\d[EW]\d\d\d/)?{_KEY_PATTERN}/"
        rf"(output\.json|checkpoint\.json|[\w.-]+\.[0-9a-f]{{8}}\.\w+|{_PARTIAL_PATTERN})"
        rf"|data/(model|labels|ancillary)/{_KEY_PATTERN}/([\w-]+\.(safetensors|parquet|json)|{_PARTIAL_PATTERN})"
    )


def _sort_for_deletion(documents: dict[str, StacDocument]) -> Iterator[list[str]]:
    """Yield batches of paths, each document before its link targets, so that no link dangles."""
    sorter = TopologicalSorter[str](dict.fromkeys(documents, ()))
    for path, document in documents.items():
        for target in documents.keys() & {*document.children, *document.sources}:
            sorter.add(target, path)
    sorter.prepare()
    while batch := sorter.get_ready():
        yield sorted(batch)
        sorter.done(*batch)


def _find_unused_metadata(
    inventory: RunInventory, usage: StoreUsage, cutoff: datetime
) -> Iterator[str]:
    """Yield superseded indexes and plans, and partial files last modified before `cutoff`."""
    if not inventory.run or inventory.paths.pointer_path in usage.paths:
        return
    for path, file in inventory.files.items():
        is_stale_partial = (
            re.fullmatch(_PARTIAL_PATTERN, posixpath.basename(path)) and file.modified <= cutoff
        )
        if is_stale_partial or (_INDEX_PATTERN.fullmatch(path) and path not in usage.paths):
            yield path
    for key, paths in group_plan_files(inventory).items():
        yield from filter(_PLAN_FILE_PATTERN.fullmatch, paths if key != inventory.run.key else ())


def _find_unused_data(
    data_files: dict[str, FileInfo],
    usage: StoreUsage,
    superseded_directories: set[str],
    cutoff: datetime,
    *,
    include_orphans: bool,
) -> Iterator[str]:
    """Yield unused data files; orphans must predate `cutoff`, since a writer may be active."""
    directories = defaultdict(list)
    for path in data_files:
        directories[posixpath.dirname(path)].append(path)
    for directory, paths in sorted(directories.items()):
        is_stale = include_orphans and all(data_files[path].modified <= cutoff for path in paths)
        if directory in usage.directories:
            continue
        if not usage.paths.isdisjoint(paths):
            orphans = (
                p for p in paths if p not in usage.paths and p != f"{directory}/{RECORD_FILENAME}"
            )
            yield from orphans if is_stale else ()
        elif directory in superseded_directories or is_stale:
            yield from paths


def _delete_files(
    store: Store,
    phases: list[list[str]],
    pointers: dict[str, bytes | None],
    on_progress: Callable[[int, int], None],
) -> None:
    """Delete `phases` in order; abort if a run is replanned, since it may reuse those files."""
    done, total = 0, sum(map(len, phases))
    for batch in chain(*(batched(phase, _DELETE_BATCH_SIZE, strict=False) for phase in phases)):
        if read_plan_pointers(store) != pointers:
            raise TreecensusError(
                f"A run was planned concurrently, so pruning stopped after {done:,} of {total:,} "
                "files. Prune again."
            )
        list(prefetch_map(store.remove, batch, REQUEST_THREADS))
        on_progress(done := done + len(batch), total)

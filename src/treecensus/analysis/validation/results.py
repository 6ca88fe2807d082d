"""Storage of validations, samples and estimates with a run, as STAC items of two tables."""

import json
import posixpath
import tempfile
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from treecensus.errors import InputError
from treecensus.io.store import compute_cache_key, compute_multihash
from treecensus.io.vector.geoparquet import read_table
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.catalog.items import format_timestamp, publish_item
from treecensus.pipeline.catalog.layout import SURVEY_COLLECTION, list_item_ids
from treecensus.pipeline.completeness import Completeness
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.plan import Run
from treecensus.pipeline.run_reader import RunReader
from treecensus.pipeline.status import publish_status
from treecensus.pipeline.steps.summary import save_table
from treecensus.runtime import REQUEST_THREADS, prefetch_map

FORMAT_VERSION = 1
_ASSET_TITLES = {"table": "The figures", "details": "A row for each plot, tree or unit behind them"}


class ResultTables(NamedTuple):
    table: pd.DataFrame
    details: pd.DataFrame


@dataclass(frozen=True)
class ValidationResult:
    """A stored result: metrics in `table`, and one row per plot, tree or unit in `details`."""

    id: str
    kind: str
    title: str
    created: str
    map_version: str
    settings: dict[str, Any]
    table: pd.DataFrame
    details: pd.DataFrame
    # Set if the run was partial.
    partial_run: Completeness | None = None


def compute_result_key(map_version: str, settings: dict[str, Any], tables: ResultTables) -> str:
    """Hash the result, so that a repeat writes nothing and no result is overwritten."""
    hashes = (pd.util.hash_pandas_object(frame).to_numpy().tobytes() for frame in tables)
    return compute_cache_key(map_version, settings, list(map(compute_multihash, hashes)))[:8]


def save_result(
    reader: RunReader,
    kind: str,
    title: str,
    settings: dict[str, Any],
    tables: ResultTables,
    sample: ValidationResult | None = None,
) -> ValidationResult:
    """Store a result under its map version, and list it in the catalog.

    For an estimate that is the map of its `sample`, which may be an earlier and partial one.
    """
    run, summary = reader.run, reader.results.summary
    map_version = sample.map_version if sample else reader.map_version
    completeness = (sample and sample.partial_run) or reader.results.completeness
    item_id = f"{kind}-{compute_result_key(map_version, settings, tables)}"
    if not run.store.exists(run.paths.get_item_path(SURVEY_COLLECTION, item_id)):
        with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
            prefix = f"{run.paths.get_part_directory(SURVEY_COLLECTION)}/{item_id}"
            directory = Path(scratch_directory)
            context = StepContext(
                run.store, prefix, directory, [], run.compute, reader.pool, lambda *_: None
            )
            context.provenance |= completeness.tags
            for (asset_name, description), frame in zip(_ASSET_TITLES.items(), tables, strict=True):
                table = pa.Table.from_pandas(frame, preserve_index=False)
                save_table(context, asset_name, table.replace_schema_metadata(), None, description)
        entry = CatalogEntry(
            id=item_id,
            collection=SURVEY_COLLECTION,
            **summary.model_dump(include={"geometry", "start", "end"}),
            assets=context.assets,
            properties={
                "title": title,
                "processing:software": {"treecensus": version("treecensus")},
                "processing:datetime": format_timestamp(datetime.now(UTC)),
                "treecensus:format_version": FORMAT_VERSION,
                "treecensus:map": map_version,
                "treecensus:parameters": settings,
                **completeness.properties,
            },
        )
        publish_item(run.store, run.paths, run.plan.product, entry)
    publish_status(reader.product, run)
    # An item with the same ID written by 0.1.0 does not record whether the run was partial.
    partial_run = completeness if completeness.is_partial else None
    return replace(read_result(run, item_id), partial_run=partial_run)


def read_result(run: Run, item_id: str) -> ValidationResult:
    return _load_result(run, _read_item(run, item_id))


def read_results(run: Run, map_version: str | None) -> list[ValidationResult]:
    """Read the results for `map_version` (all versions if None), oldest first."""
    ids = list_item_ids(run.store, run.paths, SURVEY_COLLECTION)
    items = prefetch_map(lambda item_id: _read_item(run, item_id), ids, REQUEST_THREADS)
    matching_items = (
        item for item in items if map_version in (None, item["properties"]["treecensus:map"])
    )
    return sorted(
        (_load_result(run, item) for item in matching_items), key=lambda result: result.created
    )


def _read_item(run: Run, item_id: str) -> dict[str, Any]:
    item: dict[str, Any] = json.loads(
        run.store.read_required(run.paths.get_item_path(SURVEY_COLLECTION, item_id))
    )
    if item["properties"]["treecensus:format_version"] > FORMAT_VERSION:
        raise InputError(f"{item_id} was written by a newer treecensus. Upgrade treecensus.")
    return item


def _load_result(run: Run, item: dict[str, Any]) -> ValidationResult:
    def read_asset(asset_name: str) -> pd.DataFrame:
        path = posixpath.normpath(
            f"{run.paths.get_part_directory(SURVEY_COLLECTION)}/{item['assets'][asset_name]['href']}"
        )
        return read_table(run.store.read_required(path)).to_pandas()

    properties = item["properties"]
    return ValidationResult(
        item["id"],
        item["id"].partition("-")[0],
        properties["title"],
        properties["processing:datetime"],
        properties["treecensus:map"],
        properties["treecensus:parameters"],
        read_asset("table"),
        read_asset("details"),
        Completeness.parse_properties(run.plan.name, properties),
    )

"""Synchronization of pgSTAC with the store; workers never depend on the database."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NoReturn

import orjson
import psycopg
from pypgstac.db import PgstacDB
from pypgstac.load import Loader, Methods
from pypgstac.migrate import Migrate

from treecensus.errors import InputError, StorageError, TreecensusError, format_error
from treecensus.io.store import Store
from treecensus.pipeline.catalog.layout import ROOT_CATALOG
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.server.dashboard.monitor import RunSnapshot, StoreMonitor
from treecensus.server.serializers import QUERYABLES, RUN_FIELD, build_api_collection, to_api_item
from treecensus.typing import Json

log = logging.getLogger(__name__)
_EXTENT_QUERY = """
    SELECT ST_XMin(box), ST_YMin(box), ST_XMax(box), ST_YMax(box), first, last FROM (
        SELECT ST_Extent(geometry) box, min(datetime) first, max(end_datetime) last
        FROM items WHERE collection = %s) extent"""
# Advisory lock ID: arbitrary, but the same for every indexer.
_LOCK_ID = 7_333_236_787


@contextmanager
def open_database() -> Iterator[PgstacDB]:
    """Connect to the database that the PG* variables name, and install or migrate pgSTAC."""
    try:
        options = "-c search_path=pgstac,public"
        with psycopg.connect(autocommit=True, connect_timeout=10, options=options) as connection:
            database = PgstacDB(connection=connection)
            try:
                with _hold_advisory_lock(connection):
                    _migrate_database(database)
                    _add_queryables(connection)
                yield database
            finally:
                database.close()
    except psycopg.Error as error:
        raise StorageError(f"Database error: {error}") from None


def _migrate_database(database: PgstacDB) -> None:
    try:
        Migrate(database).run_migration()
    except psycopg.Error:
        raise
    except Exception as error:  # pypgstac raises plain Exception
        raise InputError(
            f"Cannot migrate the database's pgSTAC schema to version {version('pypgstac')}. "
            f"Upgrade treecensus, or use an empty database. {format_error(error)}"
        ) from None


@contextmanager
def _hold_advisory_lock(connection: psycopg.Connection) -> Iterator[None]:
    """Serialize a rebuild and a continuously running indexer with a PostgreSQL advisory lock."""
    connection.execute("SELECT pg_advisory_lock(%s)", [_LOCK_ID])
    yield
    connection.execute("SELECT pg_advisory_unlock(%s)", [_LOCK_ID])


def _add_queryables(connection: psycopg.Connection) -> None:
    existing_names = {name for (name,) in connection.execute("SELECT name FROM queryables")}
    for name in QUERYABLES.keys() - existing_names:
        wrapper = "to_int" if QUERYABLES[name]["type"] == "integer" else "to_text"
        connection.execute(
            "SELECT upsert_queryable(%s, %s::jsonb, %s, 'BTREE')",
            [name, orjson.dumps(QUERYABLES[name]).decode(), wrapper],
        )


class PgstacIndexer:
    def __init__(self, monitor: StoreMonitor, database: PgstacDB) -> None:
        self._monitor, self._database, self._connection = monitor, database, database.connect()
        # Version of the file that each row was loaded from, by collection and item ID.
        self._indexed_versions: dict[str, dict[str, str]] = {}

    def update_index(self, *, rebuild: bool = False) -> tuple[int, dict[str, str]]:
        """Index changed items; return their count and the errors of unreadable runs.

        The existing rows of an unreadable run are kept.
        """
        if not self._monitor.store.exists(ROOT_CATALOG):
            raise InputError(f"{self._monitor.store.url} has no runs yet.")
        with _hold_advisory_lock(self._connection):
            return self._update_runs(rebuild)

    def _update_runs(self, rebuild: bool) -> tuple[int, dict[str, str]]:
        snapshots, errors = self._monitor.get_snapshots()
        item_count, current_ids = 0, set()
        for name, snapshot in snapshots.items():
            for part in snapshot.item_ids:
                current_ids.add(f"{name}:{part}")
                try:
                    item_count += self._update_part(snapshot, part, rebuild)
                except (TreecensusError, ValueError) as error:
                    errors[name] = format_error(error)
        query = "SELECT id, content->>%s::text FROM collections WHERE content ? %s::text"
        for collection, run in self._connection.execute(query, [RUN_FIELD] * 2).fetchall():
            if collection not in current_ids and run not in errors:
                self._connection.execute("SELECT delete_collection(%s)", [collection])
                self._indexed_versions.pop(collection, None)
        return item_count, errors

    def _update_part(self, snapshot: RunSnapshot, part: str, rebuild: bool) -> int:
        run, execute = snapshot.index.run, self._connection.execute
        collection = run.paths.get_collection_id(part)
        versions = snapshot.index.items[part].versions
        expected = {item_id: versions.get(item_id, "") for item_id in snapshot.item_ids[part]}
        if self._indexed_versions.get(collection) == expected and not rebuild:
            return 0
        query = "SELECT id, private->>'stamp' FROM items WHERE collection = %s"
        indexed: dict[str, str] = dict(execute(query, [collection]).fetchall())
        pending = [key for key in expected if rebuild or indexed.get(key) != expected[key]]
        if not indexed:
            now = datetime.now(UTC)
            self._upsert_collection(
                build_api_collection(run.plan, part, [-180, -90, 180, 90], now, now)
            )

        def read_item(item_id: str) -> Json:
            content = run.store.read_required(run.paths.get_item_path(part, item_id))
            return to_api_item(orjson.loads(content)) | {"private": {"stamp": expected[item_id]}}

        if stale_ids := list(indexed.keys() - expected.keys()):
            execute(
                "DELETE FROM items WHERE collection = %s AND id = ANY(%s)", [collection, stale_ids]
            )
        if pending:
            # Create a new Loader each time, since it caches the partitions of deleted collections.
            Loader(self._database).load_items(
                prefetch_map(read_item, pending, REQUEST_THREADS), Methods.delsert, chunksize=2000
            )
        *bbox, start, end = execute(_EXTENT_QUERY, [collection]).fetchall()[0]
        self._upsert_collection(build_api_collection(run.plan, part, bbox, start, end))
        self._indexed_versions[collection] = expected
        return len(pending)

    def _upsert_collection(self, collection: Json) -> None:
        Loader(self._database).load_collections(iter([collection]), Methods.upsert)


def _format_run_errors(errors: dict[str, str]) -> list[str]:
    return [f"{run} was not indexed: {message}" for run, message in errors.items()]


def rebuild_index(store: Store) -> int:
    """Reload every current item without blocking searches, and return the item count."""
    monitor = StoreMonitor(store)
    with open_database() as database:
        item_count, errors = PgstacIndexer(monitor, database).update_index(rebuild=True)
        database.connect().execute("ANALYZE items")
    if errors:
        raise StorageError(" ".join(_format_run_errors(errors)))
    return item_count


def follow_store(store: Store, interval_s: float) -> NoReturn:
    """Index changes every `interval_s` forever, retrying through database and store outages."""
    monitor, logged_messages = None, set[str]()

    def log_new_warnings(*messages: str) -> None:
        nonlocal logged_messages
        for message in set(messages) - logged_messages:
            log.warning("%s", message)
        logged_messages = set(messages)

    while True:
        try:
            with open_database() as database:
                monitor = monitor or StoreMonitor(store)
                indexer = PgstacIndexer(monitor, database)
                while True:
                    item_count, errors = (
                        indexer.update_index() if store.exists(ROOT_CATALOG) else (0, {})
                    )
                    log_new_warnings(*_format_run_errors(errors))
                    if item_count:
                        log.info("Indexed %d items", item_count)
                    time.sleep(interval_s)
        except StorageError as error:
            log_new_warnings(format_error(error))
            time.sleep(interval_s)

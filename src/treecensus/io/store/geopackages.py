"""Reading and replacing single layers of a GeoPackage under SQLite's own locks."""

import hashlib
import marshal
import sqlite3
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from treecensus.errors import InputError, StorageError

_SYSTEM_PREFIXES = ("gpkg_", "gpkgext_", "rtree_", "sqlite_")
_LOCK_TIMEOUT_S = 1
_BATCH_ROWS = 10_000
# Later versions encode object identity, so equal rows could give different bytes.
_MARSHAL_VERSION = 2


@contextmanager
def lock_geopackage(path: Path, url: str) -> Iterator[sqlite3.Connection | None]:
    """Yield a connection that holds the exclusive lock, or None if `path` is not a GeoPackage.

    The lock is unavailable while any other connection has the file open in WAL mode.
    """
    with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, autocommit=True)) as database:
        try:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
            is_geopackage = "gpkg_contents" in _list_tables(database)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
                raise InputError(
                    f"{url} is open in another program. Close it there, or choose another path."
                ) from None
            if error.sqlite_errorname not in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
                raise StorageError(f"Could not open {url}: {error}") from None
            is_geopackage = False
        if is_geopackage:
            try:
                yield database
            except sqlite3.Error as error:
                raise StorageError(f"Could not update {url}: {error}") from None
            return
    yield None


def list_layers(database: sqlite3.Connection) -> set[str]:
    """Return the names of the user's tables and views, in lower case since SQLite ignores case."""
    return {name for name in _list_tables(database) if not name.startswith(_SYSTEM_PREFIXES)}


def hash_layer(database: sqlite3.Connection, layer: str) -> str:
    """Hash the columns and rows, which opening the file in a GIS does not change."""
    cursor = database.execute(f"SELECT * FROM {_quote(layer)}")
    digest = hashlib.sha256(repr([column[0] for column in cursor.description]).encode())
    while rows := cursor.fetchmany(_BATCH_ROWS):
        digest.update(marshal.dumps(rows, _MARSHAL_VERSION))
    return digest.hexdigest()


def hash_layers(path: Path, layers: Collection[str]) -> dict[str, str]:
    """Return the checksum of each of `layers` that the GeoPackage at `path` has."""
    with closing(sqlite3.connect(path)) as database:
        return {
            name: hash_layer(database, name) for name in list_layers(database) if name in layers
        }


@contextmanager
def merge_layers(
    database: sqlite3.Connection, layers: Collection[str], source: Path | None
) -> Iterator[Path]:
    """Yield a GeoPackage with the layers of `source` and those of `database` not in `layers`."""
    other_layers = list_layers(database).difference(layers)
    if source and not other_layers:
        with closing(sqlite3.connect(source)) as source_db:
            page_sizes = {db.execute("PRAGMA page_size").fetchone() for db in (source_db, database)}
        # A database in WAL mode cannot be restored from one with another page size.
        if len(page_sizes) == 1:
            yield source
            return
    with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
        merged_path = Path(scratch_directory, "merged.gpkg")
        with closing(sqlite3.connect(merged_path, autocommit=True)) as merged_db:
            database.backup(merged_db)
            for layer in layers:
                _drop_layer(merged_db, layer)
        if source:
            _copy_layers(source, merged_path)
        with closing(sqlite3.connect(merged_path)) as merged_db:
            # pyogrio recreates a file that GDAL cannot open for update.
            if lost_layers := other_layers - list_layers(merged_db):
                raise InputError(
                    "GDAL cannot update the GeoPackage without losing "
                    f"{', '.join(sorted(lost_layers))}. Choose another path."
                )
        yield merged_path


def restore_database(database: sqlite3.Connection, source: Path) -> None:
    """Replace the whole content of `database` with that of `source`, in one transaction."""
    with closing(sqlite3.connect(source)) as source_db:
        source_db.backup(database)


def _list_tables(database: sqlite3.Connection) -> dict[str, str]:
    """Return the type of each table and view, by its name in lower case."""
    query = "SELECT lower(name), type FROM sqlite_master WHERE type IN ('table', 'view')"
    return dict(database.execute(query))


def _drop_layer(database: sqlite3.Connection, layer: str) -> None:
    """Drop `layer` with its spatial index and system table rows; pyogrio has no such function."""
    if layer not in (tables := _list_tables(database)):
        return
    for (column,) in database.execute("SELECT name FROM pragma_table_info(?)", [layer]).fetchall():
        database.execute(f"DROP TABLE IF EXISTS {_quote(f'rtree_{layer}_{column}')}")
    database.execute(f"DROP {tables[layer]} {_quote(layer)}")
    query = "SELECT 1 FROM pragma_table_info(?) WHERE name = 'table_name'"
    for table in tables:
        if table.startswith("gpkg_") and database.execute(query, [table]).fetchall():
            database.execute(f"DELETE FROM {_quote(table)} WHERE lower(table_name) = ?", [layer])


def _copy_layers(source: Path, destination: Path) -> None:
    import pyogrio

    for layer, geometry_type in pyogrio.list_layers(source):
        metadata = pyogrio.read_info(source, layer=layer)["layer_metadata"] or {}
        with pyogrio.open_arrow(source, layer=layer) as (info, batches):
            pyogrio.write_arrow(
                batches,
                destination,
                layer=layer,
                driver="GPKG",
                geometry_name=info["geometry_name"],
                geometry_type=geometry_type,
                crs=info["crs"],
                layer_options={"DESCRIPTION": metadata.get("DESCRIPTION", "")},
            )


def _quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'

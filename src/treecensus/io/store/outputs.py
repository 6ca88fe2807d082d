"""Writing to a user-supplied path, without destroying data.

A command may replace its own unmodified output. Any other file needs `overwrite`. An input, a file
of the store and a read-only file are never replaced. To recognize its outputs, a command records
their checksums in `RECORD_DIRECTORY` beside them; for a GeoPackage, one for each layer.
"""

import logging
import os
import posixpath
import re
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

from pydantic import TypeAdapter, ValidationError

from treecensus.errors import InputError, StorageError
from treecensus.io.store import geopackages
from treecensus.io.store.checksums import compute_cache_key, compute_multihash
from treecensus.io.store.lookup import find_file_info
from treecensus.io.store.retries import retry_storage_call
from treecensus.io.store.store import Store, atomic_write
from treecensus.io.store.urls import is_local, to_absolute_url
from treecensus.runtime import REQUEST_THREADS, prefetch_map

log = logging.getLogger(__name__)
RECORD_DIRECTORY = ".treecensus"
# The (command, checksum) pairs of a file's latest writes, by layer name or `_WHOLE_FILE`.
_RECORD = TypeAdapter(dict[str, list[tuple[str, str]]])
_WHOLE_FILE = ""
# The record is written before the file, so it must still list the content that a crash leaves.
_RECORD_LENGTH = 8
_RASTER_SIDECARS = (".aux.xml", ".ovr", ".ovr.aux.xml", ".msk", ".msk.ovr")
_SIDECARS = {
    ".tif": _RASTER_SIDECARS,
    ".tiff": _RASTER_SIDECARS,
    ".png": _RASTER_SIDECARS,
    ".gpkg": ("-wal", "-shm", "-journal"),
}
# The prefixes under which fsspec, GDAL and AWS's HTTP endpoints name a bucket's objects.
_S3_PREFIX = re.compile(
    r"s3a?://|/vsis3(_streaming)?/|https?://((?P<bucket>[^/]+)\.)?s3[\w.-]*\.amazonaws\.com/"
)


class OutputWriter:
    """Writes the outputs of one `command`. Call `check` with all of them before processing starts.

    `list_inputs` gives the URLs of the input files and directories, and is called only if an output
    exists. Nothing is written at or below the URLs in `reserved`. `layers` are those that the
    command writes to a GeoPackage. Other layers are always kept, but unless `append` is set, a file
    that has any needs `overwrite`.
    """

    def __init__(
        self,
        command: str,
        *,
        overwrite: bool = False,
        list_inputs: Callable[[], Iterable[str]] = tuple,
        reserved: Sequence[str] = (),
        layers: Collection[str] = (),
        append: bool = False,
    ) -> None:
        self._command, self._overwrite, self._list_inputs = command, overwrite, list_inputs
        self._reserved = [_canonicalize_url(url) for url in reserved]
        self._layers, self._append = layers, append
        # The canonical URLs that `check` has found not to be inputs.
        self._checked: set[str] = set()

    def check(self, urls: Iterable[str]) -> None:
        """Raise InputError unless every one of `urls` may be written or removed."""
        targets = list(prefetch_map(_Target, list(urls), REQUEST_THREADS))
        targets_by_url: dict[str, _Target] = {}
        for target in targets:
            if (first := targets_by_url.setdefault(target.canonical_url, target)) is not target:
                raise InputError(f"The outputs {first.url} and {target.url} are the same file.")
        self._check_protected(targets)
        for target in targets:
            with target.open_geopackage() as database:
                self._check_ownership(target, database)

    def write_bytes(self, url: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
            (source := Path(scratch_directory, "content")).write_bytes(content)
            self.write_file(url, source)

    def write_file(self, url: str, source: Path) -> None:
        """Copy `source` to `url` atomically. A file with identical content is left untouched."""
        self._check_protected([target := _Target(url)])
        if target.is_geopackage:
            self._write_geopackage(target, source)
            return
        checksum = compute_multihash(source)
        if target.size == source.stat().st_size and target.compute_checksum() == checksum:
            target.update_record(self._command, {_WHOLE_FILE: checksum})
            return
        self._check_ownership(target, None)
        target.update_record(self._command, {_WHOLE_FILE: checksum})
        target.replace(source)

    def remove(self, url: str) -> None:
        """Delete an obsolete output; of a GeoPackage that has other layers, only `layers`."""
        self._check_protected([target := _Target(url)])
        with target.open_geopackage() as database:
            self._check_ownership(target, database)
            if database and geopackages.list_layers(database).difference(self._layers):
                with geopackages.merge_layers(database, self._layers, None) as merged_path:
                    target.replace(merged_path, database)
                return
        target.remove()

    def _write_geopackage(self, target: _Target, source: Path) -> None:
        with target.open_geopackage() as database:
            self._check_ownership(target, database)
            if database is None:
                self._commit_layers(target, source, None)
                return
            with geopackages.merge_layers(database, self._layers, source) as merged_path:
                self._commit_layers(target, merged_path, database)

    def _commit_layers(
        self, target: _Target, source: Path, database: sqlite3.Connection | None
    ) -> None:
        target.update_record(self._command, geopackages.hash_layers(source, self._layers))
        target.replace(source, database)

    def _check_protected(self, targets: Sequence[_Target]) -> None:
        """Raise for a store file, an unwritable path or an input, regardless of `overwrite`."""
        unchecked = [target for target in targets if target.canonical_url not in self._checked]
        for target in unchecked:
            if any(map(target.is_within, self._reserved)):
                raise InputError(f"{target.url} belongs to the run's store. Choose another path.")
        for target in targets:
            target.check_writable()
        if existing := {_identify_file(t.canonical_url): t for t in unchecked if t.exists}:
            for url in self._list_inputs():
                if input_target := self._match_input(_canonicalize_url(url), existing):
                    raise InputError(
                        f"{input_target.url} is an input ({url}), and is never replaced, even with "
                        "--overwrite. Choose another path."
                    )
        self._checked.update(target.canonical_url for target in unchecked)

    def _match_input(self, root: str, targets: Mapping[object, _Target]) -> _Target | None:
        """Return the target that is, or is part of, the input with the canonical URL `root`."""
        if target := targets.get(_identify_file(root)):
            return target
        if is_local(root) and not Path(root).is_dir():
            return None
        for target in targets.values():
            # An earlier output in an input directory must not prevent a repeat of the command.
            if target.is_within(root):
                with target.open_geopackage() as database:
                    if self._find_foreign_content(target, database):
                        return target
        return None

    def _check_ownership(self, target: _Target, database: sqlite3.Connection | None) -> None:
        if not self._overwrite and (content := self._find_foreign_content(target, database)):
            raise InputError(
                f"{content} exists, and is not an unmodified output of this command. Choose "
                "another path, or pass --overwrite to replace it."
            )

    def _find_foreign_content(
        self, target: _Target, database: sqlite3.Connection | None
    ) -> str | None:
        """Describe the first file or layer that this command did not write, if any."""
        if not target.exists:
            return None
        record = target.read_record()

        def is_recorded(key: str, compute_checksum: Callable[[], str]) -> bool:
            checksums = {c for command, c in record.get(key, ()) if command == self._command}
            return bool(checksums) and compute_checksum() in checksums

        if database is None:
            return None if is_recorded(_WHOLE_FILE, target.compute_checksum) else target.url
        for layer in sorted(geopackages.list_layers(database)):
            if layer in self._layers:
                if not is_recorded(layer, partial(geopackages.hash_layer, database, layer)):
                    return f"The layer `{layer}` of {target.url}"
            elif not self._append:
                return target.url
        return None


class _Target:
    """An output's location, after symbolic links, and its state when this object was created."""

    def __init__(self, url: str) -> None:
        self._absolute_url = to_absolute_url(url)
        self.url = url if is_local(url) else self._absolute_url
        self.canonical_url = _canonicalize_url(self._absolute_url)
        self._path = Path(self.canonical_url) if is_local(url) else None
        self._directory, self._name = Store.split_url(str(self._path or self._absolute_url))
        self._record_path = f"{RECORD_DIRECTORY}/{compute_cache_key(self._name)}.record"
        self._info = find_file_info(self._directory.get_href(self._name))
        self.exists = self._info is not None
        self.size = self._info["size"] if self._info else None
        self.is_geopackage = self._absolute_url.lower().endswith(".gpkg")
        self._link_count = self._info.get("nlink", 1) if self._info else 0
        self._checksum: str | None = None

    def is_within(self, root: str) -> bool:
        """Return whether this file or a hard link to it is within the canonical URL `root`."""
        if f"{self.canonical_url}/".startswith(f"{root.rstrip('/')}/"):
            return True
        if self._link_count < 2 or not is_local(root):
            return False
        paths = chain([Path(root)], Path(root).rglob("*"))
        return _identify_file(self.canonical_url) in (_identify_file(str(path)) for path in paths)

    def check_writable(self) -> None:
        if self._info and self._info["type"] != "file":
            raise InputError(f"{self.url} is not a regular file. Choose another path.")
        if (path := self._path) is None:
            return
        # `os.access` alone would let root replace a file that has no write permission.
        if self.exists and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
            raise InputError(f"{self.url} is read-only. Make it writable, or choose another path.")
        parent = next(filter(os.path.lexists, path.parents))
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"Cannot write {self.url}: {parent} is not a writable directory.")

    def compute_checksum(self) -> str:
        """Return the multihash of the file's content, reading it at most once."""
        if self._checksum is None:
            with self._directory.open(self._name) as file:
                self._checksum = compute_multihash(file)
        return self._checksum

    def read_record(self) -> dict[str, list[tuple[str, str]]]:
        try:
            return _RECORD.validate_json(self._directory.read(self._record_path) or "{}")
        except ValidationError:
            return {}

    def update_record(self, command: str, checksums: Mapping[str, str]) -> None:
        try:
            record = self.read_record()
            for key, checksum in checksums.items():
                earlier = [entry for entry in record.get(key, ()) if entry != (command, checksum)]
                record[key] = [*earlier, (command, checksum)][-_RECORD_LENGTH:]
            self._directory.write(self._record_path, _RECORD.dump_json(record))
        except StorageError as error:
            log.warning("Replacing %s later will need --overwrite. %s", self.url, error)

    @contextmanager
    def open_geopackage(self) -> Iterator[sqlite3.Connection | None]:
        """Yield the locked database (a local copy if remote), or None if there is no GeoPackage."""
        if not (self.exists and self.is_geopackage):
            yield None
            return
        with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
            # A write-ahead log that was uploaded with the file holds committed edits.
            for name in () if self._path else (self._name, f"{self._name}-wal"):
                if self._directory.exists(name):
                    self._directory.download(name, Path(scratch_directory, name))
            path = self._path or Path(scratch_directory, self._name)
            with geopackages.lock_geopackage(path, self.url) as database:
                yield database

    def replace(self, source: Path, database: sqlite3.Connection | None = None) -> None:
        """Replace the file with `source`, through `database` if `open_geopackage` yielded one."""
        if self._path and database:
            geopackages.restore_database(database, source)
            return
        self._remove_sidecars()
        if self._path:
            copy_file = partial(_copy_with_permissions, source, self._path)
            retry_storage_call(copy_file, f"write {self.url}")
        else:
            self._directory.upload(source, self._name)

    def remove(self) -> None:
        """Delete the file with its sidecars and record; for a symbolic link, only the link."""
        if self._path and (link := Path(self._absolute_url)).is_symlink():
            link.unlink()
        elif self.exists:
            self._remove_sidecars()
            self._directory.remove(self._name)
            self._directory.remove(self._record_path)

    def _remove_sidecars(self) -> None:
        """Delete the sidecars of both a link and its target: GDAL uses the name that it opens."""
        for url in {self._absolute_url, self._directory.get_href(self._name)}:
            directory, name = Store.split_url(url)
            for suffix in _SIDECARS.get(Path(name).suffix.lower(), ()):
                if directory.exists(name + suffix):
                    directory.remove(name + suffix)


def _canonicalize_url(url: str) -> str:
    """Return the resolved path or normalized URL, which is equal for all aliases of `url`."""
    url = url.removeprefix("/vsicurl/")
    endpoint = os.environ.get("AWS_ENDPOINT_URL", "").rstrip("/")
    if endpoint and url.startswith(f"{endpoint}/"):
        url = f"s3://{unquote(url.removeprefix(f'{endpoint}/').partition('?')[0])}"
    if prefix := _S3_PREFIX.match(url):
        key = url[prefix.end() :]
        key = unquote(key.partition("?")[0]) if url.startswith("http") else key
        return f"s3://{posixpath.normpath(f'{prefix["bucket"] or ""}/{key}').lstrip('/')}"
    return Path(to_absolute_url(url)).resolve().as_posix() if is_local(url) else url


def _identify_file(canonical_url: str) -> object:
    """Return a key that is equal for all names of one file, including hard links."""
    if is_local(canonical_url):
        with suppress(OSError):
            status = Path(canonical_url).stat()
            return status.st_dev, status.st_ino
    return canonical_url


def _copy_with_permissions(source: Path, destination: Path) -> None:
    with atomic_write(destination) as temporary:
        if destination.exists():
            status = destination.stat()
            temporary.touch(0o600)
            # Only root may change the owner, and some file systems have neither owners nor modes.
            for user_id in (-1, status.st_uid) if hasattr(os, "chown") else ():
                with suppress(OSError):
                    os.chown(temporary, user_id, status.st_gid)
            with suppress(OSError):
                temporary.chmod(stat.S_IMODE(status.st_mode))
        shutil.copyfile(source, temporary)

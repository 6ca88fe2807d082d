"""Listing of the files under a user-supplied path, local or in object storage."""

import datetime as dt
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from treecensus.errors import InputError, StorageError, TreecensusError
from treecensus.io.store import (
    compute_cache_key,
    is_local,
    resolve_filesystem,
    retry_storage_call,
    to_absolute_url,
)
from treecensus.io.store.lookup import find_file_info, parse_modified_time
from treecensus.runtime import REQUEST_THREADS, prefetch_map

FileDetails = dict[str, Any]
RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".vrt", ".img")
# A Planet delivery of all of Africa has about a million files.
MAX_FILES = 3_000_000
# Other formats in which NAIP and Landsat are distributed, each with its remedy.
_UNSUPPORTED_FORMATS = {".zip": "Unzip", ".tar": "Unpack", ".sid": "Convert", ".ecw": "Convert"}
_SYSTEM_DIRECTORIES = {
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
}


class SourceFile(NamedTuple):
    href: str
    info: FileDetails
    may_have_sidecars: bool = True

    @property
    def name(self) -> str:
        return self.href.rpartition("/")[2]

    @property
    def directory(self) -> str:
        return self.href.rpartition("/")[0]

    @property
    def modified(self) -> dt.datetime | None:
        return parse_modified_time(self.info)

    def compute_identity(self, members: Iterable[str] = ()) -> str:
        if not is_local(self.href):
            return compute_cache_key(self.info["size"], str(self.info.get("ETag") or self.modified))
        # fsspec may list a symlink's own metadata, which does not change with its target.
        stats = [path.stat() for path in map(Path, (self.href, *members)) if path.exists()]
        return compute_cache_key([(stat.st_size, stat.st_mtime_ns) for stat in stats])


def make_read_error(href: str, reason: object) -> TreecensusError:
    """Return InputError for a local `href`, or a retryable StorageError for a remote one."""
    return (InputError if is_local(href) else StorageError)(str(reason))


def list_files(
    source: str,
    description: str,
    suffixes: tuple[str, ...] | None = None,
    *,
    recursive: bool = True,
) -> list[SourceFile]:
    """List the file `source`, or the files under it, at least one of which has `suffixes`."""
    url = to_absolute_url(source)
    if (info := find_file_info(url)) is None:
        raise InputError(f"The {description} {source} does not exist.")
    if info["type"] == "file":
        _check_supported_formats([url], description, source)
        return [SourceFile(url, info)]
    entries = dict(_walk_directory(url, source, recursive))
    group_sizes = Counter(map(_get_sidecar_key, entries))
    files = [
        SourceFile(href, info, group_sizes[_get_sidecar_key(href)] > 1)
        for href, info in sorted(entries.items())
        if suffixes is None or href.lower().endswith(suffixes)
    ]
    expected_suffixes = suffixes or RASTER_SUFFIXES
    if not any(file.name.lower().endswith(expected_suffixes) for file in files):
        _check_supported_formats(entries, description, source)
        raise InputError(
            f"No {description} in {source}: it has no {', '.join(expected_suffixes)} files."
        )
    return files


def _check_supported_formats(hrefs: Iterable[str], description: str, source: str) -> None:
    for href in hrefs:
        if remedy := _UNSUPPORTED_FORMATS.get(PurePosixPath(href).suffix.lower()):
            raise InputError(
                f"No {description} in {source}: {href} has an unsupported format. {remedy} it "
                "first."
            )


def _walk_directory(root: str, source: str, recursive: bool) -> Iterator[tuple[str, FileDetails]]:
    """Walk breadth-first, skipping hidden directories and raising as soon as past `MAX_FILES`."""
    directories, visited, file_count = [root], {root}, 0
    while directories:
        level, directories = directories, []
        thread_count = 1 if is_local(root) else REQUEST_THREADS
        listings = prefetch_map(_list_directory, level, thread_count)
        for directory, entries in zip(level, listings, strict=True):
            if (file_count := file_count + len(entries)) > MAX_FILES:
                raise InputError(
                    f"{source} exceeds the limit of {MAX_FILES:,} files. Specify a subdirectory."
                )
            # Skip the outputs of a store inside the directory, since they are not input imagery.
            is_store = {"catalog.json", "runs"} <= entries.keys()
            store_directories = ("data", "runs") if is_store else ()
            for name, info in sorted(entries.items()):
                href = f"{directory.rstrip('/')}/{name}"
                if info["type"] != "directory":
                    yield href, info
                # Compare resolved paths, because a symlink may point to an ancestor.
                elif (
                    recursive
                    and name not in store_directories
                    and (real_path := to_absolute_url(href)) not in visited
                ):
                    visited.add(real_path)
                    directories.append(href)


def _list_directory(directory: str) -> dict[str, FileDetails]:
    """Return the non-hidden entries of `directory` by name; a local scan stops past the limit."""
    if is_local(directory):  # fsspec's listing is slower, cannot stop, and does not follow links.
        try:
            with os.scandir(directory) as scan:
                entries = (entry for entry in scan if not _is_hidden(entry.name))
                return {entry.name: _stat_entry(entry) for entry in islice(entries, MAX_FILES + 1)}
        except OSError as error:
            raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from None
    fs, path = resolve_filesystem(directory)
    listing = retry_storage_call(lambda: fs.ls(path, detail=True), f"list {directory}")
    infos_by_name = {info["name"].removeprefix(path).strip("/"): info for info in listing}
    return {name: info for name, info in infos_by_name.items() if name and not _is_hidden(name)}


def _stat_entry(entry: os.DirEntry[str]) -> FileDetails:
    """Return fsspec-style details; a broken symlink is listed as a file and fails when read."""
    stat = entry.stat(follow_symlinks=entry.is_file())
    kind = "directory" if entry.is_dir() else "file"
    return {"type": kind, "size": stat.st_size, "mtime": stat.st_mtime}


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def _get_sidecar_key(path: str) -> tuple[str, str]:
    """Return a key that is equal for a raster and its sidecars."""
    directory, _, name = path.rpartition("/")
    return directory, name.partition(".")[0].lower()

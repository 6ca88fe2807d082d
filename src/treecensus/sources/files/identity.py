"""The files that a raster is read from, and an identity that changes whenever its pixels may."""

import datetime as dt
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from treecensus.errors import InputError, StorageError
from treecensus.io.store import (
    compute_cache_key,
    is_http,
    is_local,
    resolve_filesystem,
    retry_storage_call,
    to_absolute_url,
)
from treecensus.io.store.lookup import find_file_info
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.sources.files.listing import MAX_FILES, FileDetails, SourceFile
from treecensus.sources.files.metadata import hash_pam, hash_vrt
from treecensus.sources.files.vrt import list_references, read_vrt
from treecensus.sources.scene import LegacyIdentity

# The suffix that a sidecar adds to a raster's name or stem. `.\w\w\w?w` is a world file.
_SIDECAR_SUFFIX = re.compile(
    r"\.(aux\.xml|(msk\.)?ovr|msk|aux|rrd|ige|hdr|prj|tab|wld|\w\w\w?w)", re.IGNORECASE
)
_PAM_SUFFIX = re.compile(r"(?<!\.ovr)(?<!\.msk)\.aux(\.xml)?$", re.IGNORECASE)
_OVERVIEW_SUFFIXES = (".ovr", ".rrd", ".aux")
# The sidecars that the pixels of a VRT's source depend on. The VRT has its own georeference.
_PIXEL_SUFFIXES = (".msk", ".ige", ".hdr")
# The sidecars that are requested by name where a directory cannot be listed.
_PROBED_SUFFIXES = ("", ".aux.xml", ".msk", ".ovr")
# For more rasters than this in one remote directory, listing all of it takes fewer requests.
_MAX_PREFIX_LISTINGS = 64


class _RasterFiles(NamedTuple):
    """A raster in a VRT tree. `files` has the raster's file, if it exists, and its sidecars."""

    files: dict[str, FileDetails]
    vrt: Element | None
    uses_overviews: bool


class SourceIdentity(NamedTuple):
    """The `Scene` fields of the same names; `legacy` is set even if it omits some members."""

    identity: str
    members: tuple[str, ...]
    modified: dt.datetime | None
    legacy: LegacyIdentity
    fault: str | None = None

    def get_scene_fields(self, href: str) -> dict[str, Any]:
        legacy = self.legacy
        is_different = (legacy.identity, legacy.members) != (self.identity, self.members)
        is_usable = is_different and self._is_covered_by_legacy(href)
        return self._asdict() | {"legacy": legacy if is_usable else None}

    def _is_covered_by_legacy(self, href: str) -> bool:
        """Return whether `legacy` covers `members`; 0.1.0 covered only GDAL's local file list."""
        covered = set(map(os.path.realpath, self.legacy.members)) if is_local(href) else set()
        return all(is_local(url) and os.path.realpath(url) in covered for url in self.members)


def identify_raster(
    file: SourceFile, driver: str, gdal_files: Sequence[str], directories: DirectoryIndex
) -> SourceIdentity:
    """Identify `file`, given the `driver` and `gdal_files` that GDAL reports with sidecars."""
    href = file.href
    names = tuple(url if is_local(href) else posixpath.basename(url) for url in gdal_files[1:])
    legacy = LegacyIdentity(
        identity=file.compute_identity(names), members=names, modified=file.modified
    )
    if driver == "VRT":
        return _identify_vrt(file, directories, legacy)
    sidecars = [name if is_local(href) else f"{file.directory}/{name}" for name in names]
    data_files = [
        url for url in sidecars if not url.lower().endswith((".aux.xml", *_OVERVIEW_SUFFIXES))
    ]
    pam_hashes = _hash_pam_files(href, sidecars)
    identity = identify_files(file, map(find_member, data_files))
    if pam_hashes:
        identity = compute_cache_key(identity, list(pam_hashes.values()))
    return SourceIdentity(identity, (*data_files, *pam_hashes), file.modified, legacy)


def identify_files(file: SourceFile, members: Iterable[SourceFile]) -> str:
    """Hash the size and the ETag or modification time of `file` and of each of `members`."""
    if is_local(file.href):
        return file.compute_identity(member.href for member in members)
    identities = [member.compute_identity() for member in members if member.info]
    identity = file.compute_identity()
    return compute_cache_key(identity, identities) if identities else identity


def find_member(href: str) -> SourceFile:
    """Return the file at `href`, with an empty `info` if it does not exist."""
    return SourceFile(href, find_file_info(href) or {})


def _identify_vrt(
    file: SourceFile, directories: DirectoryIndex, legacy: LegacyIdentity
) -> SourceIdentity:
    rasters = _find_rasters(file.href, directories)
    hashes: dict[str, str] = {}
    data_files = []
    for href, raster in rasters.items():
        suffixes = _PIXEL_SUFFIXES + (_OVERVIEW_SUFFIXES if raster.uses_overviews else ())
        data_files += [
            SourceFile(url, info)
            for url, info in raster.files.items()
            if (raster.vrt is None if url == href else url.lower().endswith(suffixes))
        ]

    def hash_metadata(href: str) -> dict[str, str]:
        files, vrt, uses_overviews = rasters[href]
        if vrt is not None:
            return {href: hash_vrt(href, vrt, uses_overviews=uses_overviews)}
        return _hash_pam_files(href, files) if href in files else {}

    for metadata_hashes in _map_urls(hash_metadata, list(rasters)):
        hashes |= metadata_hashes
    hashes |= {data_file.href: data_file.compute_identity() for data_file in data_files}
    # The VRT's modification time changes when statistics are written into it.
    times = filter(None, (data_file.modified for data_file in data_files))
    members = tuple(sorted(hashes.keys() - {file.href}))
    # GDAL reports a missing source once. While any VRT stays open, it then reads zeros for it.
    missing_href = next((url for url, raster in rasters.items() if url not in raster.files), None)
    error = missing_href and f"The source {missing_href} of {file.href} does not exist."
    modified = max(times, default=file.modified)
    return SourceIdentity(compute_cache_key(hashes), members, modified, legacy, error)


def _hash_pam_files(href: str, sidecars: Iterable[str]) -> dict[str, str]:
    """Return the hash, by URL, of each PAM file in `sidecars` that changes the raster `href`."""
    hashes = {url: hash_pam(href, url) for url in sidecars if _PAM_SUFFIX.search(url)}
    return {url: digest for url, digest in hashes.items() if digest}


def list_source_files(href: str) -> list[str]:
    """Return the path or URL of every existing file that `href` is read from, `href` first."""
    rasters = _find_rasters(to_absolute_url(href), DirectoryIndex()).values()
    return list(dict.fromkeys(url for raster in rasters for url in raster.files))


def _find_rasters(href: str, directories: DirectoryIndex) -> dict[str, _RasterFiles]:
    """Return `href` and its VRT sources, breadth first. A cycle of VRTs is followed once."""
    rasters: dict[str, _RasterFiles] = {}
    level = {href: False}
    while level:
        if len(rasters) + len(level) > MAX_FILES:
            raise InputError(f"{href} exceeds the limit of {MAX_FILES:,} source files.")
        files = directories.find_files(level)
        existing = [url for url in level if url in files[url]]
        documents = dict(zip(existing, _map_urls(read_vrt, existing), strict=True))
        rasters |= {url: _RasterFiles(files[url], documents.get(url), level[url]) for url in level}
        sources: dict[str, bool] = defaultdict(bool)
        for url, vrt in documents.items():
            for source, uses_overviews in list_references(vrt, url, level[url]):
                sources[source] |= uses_overviews
        level = {
            url: uses_overviews
            for url, uses_overviews in sources.items()
            if url not in rasters or uses_overviews > rasters[url].uses_overviews
        }
    return rasters


def _map_urls[T](function: Callable[[str], T], urls: list[str]) -> Iterator[T]:
    """Map `function` over `urls`, in threads if any of `urls` is remote."""
    is_serial = all(map(is_local, urls))
    return map(function, urls) if is_serial else prefetch_map(function, urls, REQUEST_THREADS)


class DirectoryIndex:
    """Finds rasters and their sidecars, and lists each directory at most once."""

    def __init__(self) -> None:
        # By directory and lowercase stem, the file names. A local file's details are read lazily.
        self._listings: dict[str, dict[str, dict[str, FileDetails]]] = {}

    def find_files(self, hrefs: Iterable[str]) -> dict[str, dict[str, FileDetails]]:
        """Return, for each of `hrefs`, the details of that file and then of its sidecars."""
        by_directory = defaultdict(list)
        for href in hrefs:
            by_directory[posixpath.dirname(href)].append(href)
        unlisted = [
            directory
            for directory, group in by_directory.items()
            if directory not in self._listings
            and (is_local(directory) or len(group) > _MAX_PREFIX_LISTINGS)
        ]
        for directory, listing in zip(unlisted, _map_urls(_list_directory, unlisted), strict=True):
            if listing is not None:
                self._listings[directory] = listing
        urls = [href for group in by_directory.values() for href in group]
        return dict(zip(urls, _map_urls(self._find_with_sidecars, urls), strict=True))

    def _find_with_sidecars(self, href: str) -> dict[str, FileDetails]:
        directory, name = posixpath.split(href)
        stem = posixpath.splitext(name)[0]
        listing = self._listings.get(directory) or _list_directory(directory, stem)
        if listing is None:
            probed = ((href + suffix, find_file_info(href + suffix)) for suffix in _PROBED_SUFFIXES)
            return {url: info for url, info in probed if info}
        siblings = listing.get(stem.lower(), {}) | listing.get(name.lower(), {})
        names = [name, *sorted(siblings.keys() - {name})]
        urls = {posixpath.join(directory, sibling): siblings.get(sibling) for sibling in names}
        infos = {url: _stat_file(url) if is_local(url) else info for url, info in urls.items()}
        return {url: info for url, info in infos.items() if info}


def _list_directory(directory: str, prefix: str = "") -> dict[str, dict[str, FileDetails]] | None:
    """Group files by the lowercase name of their possible raster; None if listing fails."""
    entries: dict[str, FileDetails] | None = None
    if is_local(directory):
        with suppress(OSError):
            entries = {name: {} for name in os.listdir(directory)}  # noqa: PTH208
    elif not is_http(directory):
        fs, path = resolve_filesystem(directory)
        request = partial(fs.find, prefix=prefix) if prefix else fs.ls
        with suppress(FileNotFoundError, InputError, StorageError):
            response = retry_storage_call(lambda: request(path, detail=True), f"list {directory}")
            infos = response.values() if isinstance(response, dict) else response
            entries = {info["name"].removeprefix(path).lstrip("/"): info for info in infos}
    if entries is None:
        return None
    listing: dict[str, dict[str, FileDetails]] = defaultdict(dict)
    for name, info in entries.items():
        listing[name.lower()][name] = info
        for dot in re.finditer(r"\.", name):
            if _SIDECAR_SUFFIX.fullmatch(name, dot.start()):
                listing[name[: dot.start()].lower()][name] = info
    return listing


def _stat_file(path: str) -> FileDetails | None:
    with suppress(OSError):
        stat = os.stat(path)  # noqa: PTH116
        return {"size": stat.st_size, "mtime": stat.st_mtime}
    return None

"""Resolution of a vector file, directory or archive to local paths that GDAL can open."""

import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

from treecensus.errors import InputError
from treecensus.io.store import is_local, resolve_filesystem, retry_storage_call, to_absolute_url
from treecensus.io.store.lookup import find_file_info

VECTOR_SUFFIXES = (".shp", ".gpkg", ".geojson", ".json", ".kml", ".gml", ".fgb", ".gdb", ".parquet")
ARCHIVE_SUFFIXES = (".zip", ".kmz")
MAX_ARCHIVE_FILES = 10_000
_SHAPEFILE_SIDECARS = (".shx", ".dbf", ".prj", ".cpg")


@contextmanager
def open_local_datasets(url: str, description: str, max_bytes: int) -> Iterator[list[Path]]:
    """Yield the local path of `url`, or of all vector files in that directory or archive."""
    with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
        path = _fetch_local_copy(url, description, max_bytes, Path(scratch_directory))
        label = f"{description} {url}"
        if path.suffix.lower() in ARCHIVE_SUFFIXES and path.is_file():
            path = _extract_archive(path, label, max_bytes, Path(scratch_directory, "unpacked"))
        is_single_dataset = path.is_file() or path.suffix.lower() == ".gdb"
        if not (paths := [path] if is_single_dataset else _find_datasets(path)):
            raise InputError(f"The {label} contains no {', '.join(VECTOR_SUFFIXES)} file.")
        _check_size(sum(path.stat().st_size for path in paths), label, max_bytes)
        yield paths


def _fetch_local_copy(url: str, description: str, max_bytes: int, scratch_directory: Path) -> Path:
    if (info := find_file_info(url)) is None:
        raise InputError(f"The {description} {url:.200} does not exist.")
    if is_local(url):
        return Path(to_absolute_url(url))
    fs, path = resolve_filesystem(url)
    local_path = scratch_directory / PurePosixPath(path.partition("?")[0]).name
    if info["type"] == "file":
        downloads = {path: (local_path, info)}
        for sidecar in _SHAPEFILE_SIDECARS if local_path.suffix.lower() == ".shp" else ():
            suffix = sidecar.upper() if local_path.suffix.isupper() else sidecar
            if file_info := find_file_info(url.removesuffix(local_path.suffix) + suffix):
                sidecar_path = path.removesuffix(local_path.suffix) + suffix
                downloads[sidecar_path] = local_path.with_suffix(suffix), file_info
    else:
        listing = retry_storage_call(lambda: fs.find(path, detail=True), f"list {url}")
        downloads = {
            name: (local_path / name.removeprefix(path).lstrip("/"), file_info)
            for name, file_info in listing.items()
            if _is_dataset_key(name)
        }
    size_bytes = sum(file_info["size"] or 0 for _, file_info in downloads.values())
    _check_size(size_bytes, f"{description} {url}", max_bytes)
    for source, (target, _) in downloads.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        retry_storage_call(partial(fs.get_file, source, str(target)), f"read {url}")
    return local_path


def _is_dataset_key(key: str) -> bool:
    """Return whether `key` belongs to a vector dataset, rejecting `..` path traversal."""
    name = key.lower()
    is_dataset_file = name.endswith(VECTOR_SUFFIXES + _SHAPEFILE_SIDECARS) or ".gdb/" in name
    return is_dataset_file and not key.endswith("/") and ".." not in key.split("/")


def _extract_archive(path: Path, description: str, max_bytes: int, directory: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if len(members) > MAX_ARCHIVE_FILES:
                raise InputError(
                    f"The {description} contains {len(members):,} files; the limit is "
                    f"{MAX_ARCHIVE_FILES:,}."
                )
            # zipfile never writes more than a member's declared size, or outside `directory`.
            size_bytes = sum(member.file_size for member in members)
            _check_size(size_bytes, f"unzipped {description}", max_bytes)
            archive.extractall(directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"Cannot unzip the {description}: {error}") from None
    return directory


def _find_datasets(directory: Path) -> list[Path]:
    paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.suffix.lower() in VECTOR_SUFFIXES
        and not any(
            part.startswith((".", "__MACOSX")) for part in path.relative_to(directory).parts
        )
    ]
    # Alongside other formats, a .json file is download metadata.
    return [path for path in paths if path.suffix.lower() != ".json"] or paths


def _check_size(size_bytes: int, description: str, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise InputError(
            f"The {description} is {size_bytes / 2**20:,.0f} MiB; the limit is "
            f"{max_bytes / 2**20:,.0f} MiB. Save only the features that you need."
        )

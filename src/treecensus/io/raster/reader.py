"""Thread-safe raster reads from any storage, which raise on failure instead of returning zeros."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.abc import FileContainer
from rasterio.enums import Compression
from rasterio.io import DatasetReader
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.store import (
    is_http,
    is_local,
    resolve_filesystem,
    restore_secrets,
    retry_storage_call,
)
from treecensus.io.store.chunks import ChunkCache
from treecensus.runtime import create_credentials_context

# GDAL's default is 5 % of physical memory. This value is in bytes.
CACHE_BYTES = 256 * 2**20
MAX_IDLE_FILES = 64
_HTTP_OPTIONS = {
    "GDAL_HTTP_MAX_RETRY": 2,
    "GDAL_HTTP_RETRY_DELAY": 1,
    # Abort on a stall. A total timeout would fail large reads on a slow connection.
    "GDAL_HTTP_CONNECTTIMEOUT": 15,
    "GDAL_HTTP_LOW_SPEED_TIME": 30,
    "GDAL_HTTP_LOW_SPEED_LIMIT": 100,
    # GDAL would cache a failed open and keep failing after the server has recovered.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/",
}


class RasterAddress(NamedTuple):
    """A raster's location and open options. `sign(href, renew)` returns a signed URL."""

    href: str
    sign: Callable[[str, bool], str] | None = None
    requester_pays: bool = False
    # Probing for sidecar files, such as a world file or mask, costs about a dozen requests.
    sidecars: bool = False
    # Parsing the CRS dominates the time to open a GeoTIFF.
    georeferenced: bool = False
    # Whether `sidecars` include GDAL's own metadata, NAME.aux.xml.
    reads_pam: bool = True


def make_gdal_env(address: RasterAddress | None = None) -> rasterio.Env:
    options: dict[str, Any] = dict(_HTTP_OPTIONS) if address and is_http(address.href) else {}
    if address and not (address.sidecars and is_local(address.href)):
        # Listing a remote directory on every open would be quadratic in its file count.
        options["GDAL_DISABLE_READDIR_ON_OPEN"] = "TRUE" if address.sidecars else "EMPTY_DIR"
    if address and not (address.georeferenced or address.sidecars):
        options["GDAL_GEOREF_SOURCES"] = "NONE"
    if address and not address.reads_pam:
        options["GDAL_PAM_ENABLED"] = False
    # Without GDAL_ERROR_ON_LIBJPEG_WARNING, GDAL pads a truncated JPEG and only warns.
    return rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_ERROR_ON_LIBJPEG_WARNING=True, **options)


def to_rasterio_window(window: PixelWindow) -> Window:
    return Window(window.left, window.top, window.shape[1], window.shape[0])


def read_warped(
    dataset: DatasetReader, grid: PixelGrid, window: PixelWindow
) -> NDArray[np.float32]:
    """Warp band 1 to `window` of `grid` by nearest neighbour, with NaN for nodata."""
    height, width = window.shape
    georeference = {"crs": grid.crs, "transform": grid.get_transform(window)}
    with WarpedVRT(
        dataset, height=height, width=width, dtype="float32", nodata=np.nan, **georeference
    ) as vrt:
        values: NDArray[np.float32] = vrt.read(1)
    return values


class _IdleFileCache(list[tuple[RasterAddress, "_OpenFile"]]):
    """Open files that no thread is using. Above `limit`, the oldest is closed."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()

    def take(self, key: RasterAddress) -> _OpenFile | None:
        with self._lock:
            indices = (index for index in reversed(range(len(self))) if self[index][0] == key)
            return next((self.pop(index)[1] for index in indices), None)

    def put(self, key: RasterAddress, file: _OpenFile) -> None:
        with self._lock:
            self.append((key, file))
            if len(self) > self._limit:
                self.pop(0)[1].close()

    def close(self) -> None:
        with self._lock:
            while self:
                self.pop()[1].close()


_shared_files: ContextVar[_IdleFileCache] = ContextVar("shared_files")
# GDAL caches a failure to open a VRT's source under the address of the VRT's dataset. A dataset
# that is later allocated at that address reads zeros without an error, so failed ones stay open.
# GDAL's cache is process-wide, and holds 100 entries.
_failed_vrts = _IdleFileCache(128)


@contextmanager
def share_open_files() -> Iterator[None]:
    """Keep local JPEG-compressed TIFFs open across all the pools created within this block.

    Opening one can take longer than mapping it, because GDAL finds its quality by trial.
    """
    with closing(_IdleFileCache(2 * MAX_IDLE_FILES)) as cache:
        token = _shared_files.set(cache)
        try:
            yield
        finally:
            _shared_files.reset(token)


class RasterPool:
    """Pool of open files, each used by one thread at a time and reopened after a failed read."""

    def __init__(self) -> None:
        self._idle_files, self._chunk_cache = _IdleFileCache(MAX_IDLE_FILES), ChunkCache()
        self._jpeg_files = _shared_files.get(self._idle_files)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._idle_files.close()
        self._chunk_cache.clear()

    def apply[T](self, address: RasterAddress, action: Callable[[DatasetReader], T]) -> T:
        """Return the result of `action` on the dataset at `address`, retrying with backoff."""
        has_failed = False

        def attempt_read() -> T:
            nonlocal has_failed
            renew, has_failed = has_failed, True
            with make_gdal_env(address):
                idle_file = None if renew else self._acquire(address)
                file = idle_file or _OpenFile(address, renew, self._chunk_cache)
                try:
                    result = file.run(action)
                except BaseException:
                    if file.is_vrt:
                        _failed_vrts.put(address, file)
                    else:
                        file.close()
                    raise
            self._release(address, file)
            return result

        return retry_storage_call(attempt_read, f"read {address.href}")

    def _acquire(self, address: RasterAddress) -> _OpenFile | None:
        file = self._jpeg_files.take(address) or self._idle_files.take(address)
        is_stale = file and file.identity and file.identity != _get_file_identity(address.href)
        return None if is_stale else file

    def _release(self, address: RasterAddress, file: _OpenFile) -> None:
        if file.identity:
            self._jpeg_files.put(RasterAddress(address.href), file)
        else:
            self._idle_files.put(address, file)


def _get_file_identity(path: str) -> tuple[int, ...]:
    stat = Path(path).stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class _OpenFile:
    def __init__(self, address: RasterAddress, renew: bool, chunk_cache: ChunkCache) -> None:
        href = address.sign(address.href, renew) if address.sign else restore_secrets(address.href)
        # rasterio keeps openers in a context variable, which must follow the file across threads.
        self._context = create_credentials_context()
        self._errors: list[Exception] = []
        opener = None
        if not is_local(href) and not is_http(href):
            options = {"requester_pays": True} if address.requester_pays else {}
            fs, href = resolve_filesystem(href, **options)
            opener = _FsspecOpener(fs, href, chunk_cache, self._errors)
        try:
            self._dataset = self._context.run(rasterio.open, href, opener=opener)
        except Exception:
            self._raise_recorded_error()
            raise
        # Closing the dataset outside its context crashes GDAL. A thread that outlives a failed step
        # may leave closing to the garbage collector.
        self.close = weakref.finalize(self, self._context.run, self._dataset.close)
        self.close.atexit = False
        self.is_vrt = self._dataset.driver == "VRT"
        is_persistent = (
            "://" not in address.href
            and self._dataset.compression is Compression.jpeg
            and len(self._dataset.files) == 1
        )
        self.identity = _get_file_identity(href) if is_persistent else None

    def run[T](self, action: Callable[[DatasetReader], T]) -> T:
        """Call `action` on the dataset; raise any I/O error recorded since it was opened."""
        try:
            self._raise_recorded_error()
            return self._context.run(action, self._dataset)
        finally:
            self._raise_recorded_error()

    def _raise_recorded_error(self) -> None:
        if self._errors:
            raise self._errors[0]


class _FsspecOpener(FileContainer):  # type: ignore[misc]
    """Lets GDAL read through fsspec, so that all I/O uses one set of credentials.

    GDAL treats a failed call as a missing or truncated file, so exceptions are recorded in
    `errors`.
    """

    def __init__(
        self, fs: Any, path: str, chunk_cache: ChunkCache, errors: list[Exception]
    ) -> None:
        self._bucket = path.partition("/")[0]
        self._filesystem, self._chunk_cache, self._errors = fs, chunk_cache, errors

    def _call_recording_errors[T](self, action: Callable[[], T], fallback: T) -> T:
        try:
            with suppress(FileNotFoundError):
                return action()
        except Exception as error:
            self._errors.append(error)
        return fallback

    def open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        file = self._call_recording_errors(
            lambda: self._chunk_cache.open(self._filesystem, path), None
        )
        if file is None:
            raise FileNotFoundError(path)
        return _ErrorRecordingFile(file, self._errors)

    def isfile(self, path: str) -> bool:
        return self._call_recording_errors(
            lambda: bool(self._filesystem.info(path)["type"] == "file"), False
        )

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        return []

    def mtime(self, path: str) -> int:
        return 0

    def size(self, path: str) -> int:
        # rasterio probes each opener with a dummy path, which on S3 is in a third party's bucket.
        if path.partition("/")[0] != self._bucket:
            return 0
        return self._call_recording_errors(lambda: int(self._filesystem.size(path)), 0)

    def rm(self, path: str) -> None:
        raise PermissionError("rasters are opened read-only")


class _ErrorRecordingFile:
    def __init__(self, file: Any, errors: list[Exception]) -> None:
        self._file, self._errors = file, errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, size: int = -1) -> bytes:
        try:
            return bytes(self._file.read(size))
        except Exception as error:
            self._errors.append(error)
            return b""

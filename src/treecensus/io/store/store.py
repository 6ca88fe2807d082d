"""Atomic file operations under one root on any fsspec file system."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

from treecensus.errors import (
    ExclusiveCreateUnsupportedError,
    InputError,
    StorageError,
    format_error,
)
from treecensus.io.store.credentials import restore_secrets
from treecensus.io.store.lookup import find_file_info, parse_modified_time
from treecensus.io.store.retries import add_read_retries, open_reader, retry_storage_call
from treecensus.io.store.urls import is_http, resolve_filesystem, to_absolute_url

# s3fs reads 50 MiB ahead by default, far more than a table's first column.
_READ_BLOCK_BYTES = 8 * 2**20
# From a disk without hard links, such as exFAT, or a server without conditional writes (HTTP 501).
_UNSUPPORTED_ERRNOS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


class FileInfo(NamedTuple):
    size: int
    modified: datetime


def read_input(url: str, description: str) -> bytes:
    """Return the content of a user-supplied file; `description` names it in errors."""
    if (find_file_info(url) or {}).get("type") != "file":
        raise InputError(f"The {description} {url} does not exist, or is not a file.")
    fs, path = resolve_filesystem(url)
    return retry_storage_call(lambda: bytes(fs.cat_file(path)), f"read {url}")


@contextmanager
def atomic_write(target: Path, *, keep_existing: bool = False) -> Iterator[Path]:
    """Yield a temporary path that atomically becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        (os.link if keep_existing else os.replace)(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


class Store:
    """Files under one root on any fsspec file system, addressed by relative path."""

    def __init__(self, url: str) -> None:
        self.url = to_absolute_url(url)
        self._filesystem, self._root = resolve_filesystem(self.url)
        self.is_local = isinstance(self._filesystem, LocalFileSystem)

    @classmethod
    def split_url(cls, url: str) -> tuple[Store, str]:
        """Split `url` into a store for its directory and the file name."""
        directory, _, filename = to_absolute_url(url).rpartition("/")
        return cls(directory or "/"), filename

    def get_href(self, path: str) -> str:
        return f"{self.url}/{path}"

    def read(self, path: str, byte_range: tuple[int, int] | None = None) -> bytes | None:
        """Return the content of `path`, or its `byte_range`, or None if it does not exist."""
        start, end = byte_range or (None, None)
        # Otherwise s3fs first requests the size, to decide whether to read concurrently.
        options = {"max_concurrency": 1} if self.url.startswith("s3://") else {}
        read_file = partial(self._filesystem.cat_file, start=start, end=end, **options)
        try:
            return bytes(self._call_with_retries("read", path, read_file))
        except FileNotFoundError:
            return None

    def read_required(self, path: str, byte_range: tuple[int, int] | None = None) -> bytes:
        if (content := self.read(path, byte_range)) is None:
            raise StorageError(
                f"{self.get_href(path)} is missing. Start the run again to restore it."
            )
        return content

    def open(self, path: str) -> IO[bytes]:
        open_file = partial(open_reader, self._filesystem, block_size=_READ_BLOCK_BYTES)
        file = self._call_with_retries("open", path, open_file)
        return add_read_retries(file, f"read {self.get_href(path)}")

    def exists(self, path: str) -> bool:
        try:
            self._call_with_retries("find", path, self._filesystem.info)
        except FileNotFoundError:
            return False
        return True

    def list_sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of each entry in `directory`, by name."""
        return {name: entry["size"] for name, entry in self.list_entries(directory).items()}

    def list_directories(self, directory: str) -> list[str]:
        """Return the sorted names of the non-hidden subdirectories of `directory`."""
        entries = self.list_entries(directory).items()
        return sorted(name for name, entry in entries if entry["type"] != "file" and name[0] != ".")

    def list_entries(self, directory: str) -> dict[str, dict[str, Any]]:
        """Return fsspec's info for each entry in `directory`, by name."""
        try:
            entries = self._call_with_retries(
                "list", directory, partial(self._filesystem.ls, detail=True)
            )
        except FileNotFoundError:
            return {}
        # Some clients mark a directory in a bucket with an empty object of the same name.
        return {e["name"].rpartition("/")[2]: e for e in entries if not e["name"].endswith("/")}

    def walk(self, directory: str) -> dict[str, FileInfo]:
        """Return every file under `directory`, keyed by its path in the store."""
        # On a local disk, fsspec would silently skip an unreadable directory.
        options = {"on_error": _raise_unless_missing} if self.is_local else {}
        find_files = partial(self._filesystem.find, detail=True, **options)
        entries = self._call_with_retries("list", directory, find_files)
        return {
            name.removeprefix(self._root).lstrip("/"): _to_file_info(info)
            for name, info in entries.items()
            if info and not name.endswith("/")
        }

    def write(self, path: str, content: bytes) -> None:
        """Write `content` to `path`, unless the file already has that content."""
        if self.read(path) != content:
            self.overwrite(path, content)

    def overwrite(self, path: str, content: bytes) -> None:
        self._call_write("write", path, lambda full_path: self._write(full_path, content))

    def create(self, path: str, content: bytes) -> bool:
        """Create `path` atomically.

        Return False if another writer created it with different content. Of concurrent writers with
        different content, exactly one gets True. Raise ExclusiveCreateUnsupportedError if the file
        system cannot guarantee that.
        """
        return self._call_write("create", path, partial(self._create, path, content))

    def upload(self, source: Path, path: str) -> None:
        self._call_write("write", path, lambda full_path: self._upload(source, full_path))

    def download(self, path: str, target: Path) -> None:
        with self.open(path) as file, target.open("wb") as target_file:
            shutil.copyfileobj(file, target_file, _READ_BLOCK_BYTES)

    def remove(self, path: str) -> None:
        """Delete `path` if it exists and, on a local disk, any parent directories left empty."""
        # Avoid `rm`, which expands globs and ignores permission errors on S3.
        with suppress(FileNotFoundError):
            self._call_with_retries("delete", path, self._filesystem.rm_file)
        with suppress(OSError):
            for directory in Path(path).parents[:-1] if self.is_local else ():
                Path(self._root, directory).rmdir()

    def _write(self, full_path: str, content: bytes) -> None:
        if self.is_local:
            with atomic_write(Path(full_path)) as temporary:
                temporary.write_bytes(content)
        else:
            self._filesystem.pipe_file(full_path, content)

    def _create(self, path: str, content: bytes, full_path: str) -> bool:
        try:
            if self.is_local:
                with atomic_write(Path(full_path), keep_existing=True) as temporary:
                    temporary.write_bytes(content)
            else:
                self._filesystem.pipe_file(full_path, content, mode="create")
        except OSError as error:
            # Servers report a conflict in different ways, and a retry may find its own first write.
            if self._filesystem.exists(full_path):
                return bool(self._filesystem.cat_file(full_path) == content)
            if error.errno in _UNSUPPORTED_ERRNOS:
                message = f"Could not create {self.get_href(path)}: {format_error(error)}"
                raise ExclusiveCreateUnsupportedError(message) from None
            raise
        return True

    def _upload(self, source: Path, full_path: str) -> None:
        if self.is_local:
            with atomic_write(Path(full_path)) as temporary:
                shutil.copyfile(source, temporary)
        else:
            self._filesystem.put_file(str(source), full_path)

    def _call_write[T](self, operation: str, path: str, action: Callable[[str], T]) -> T:
        try:
            return self._call_with_retries(operation, path, action)
        except FileNotFoundError as error:
            # On a remote file system, this error means that the bucket is missing.
            error_class = StorageError if self.is_local else InputError
            raise error_class(f"Could not {operation} {self.get_href(path)}: {error}") from None

    def _call_with_retries[T](self, operation: str, path: str, action: Callable[[str], T]) -> T:
        if ".." in path.replace("\\", "/").split("/"):
            raise InputError(f"{path!r} is not a path within {self.url}.")
        href = self.get_href(path)
        full_path = restore_secrets(href) if is_http(self.url) else f"{self._root}/{path}"
        return retry_storage_call(lambda: action(full_path), f"{operation} {href}")


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _to_file_info(info: dict[str, Any]) -> FileInfo:
    """Convert fsspec's `info`, with the current time if it has no modification time."""
    return FileInfo(info["size"], (parse_modified_time(info) or datetime.now(UTC)).astimezone(UTC))

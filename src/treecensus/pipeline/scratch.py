"""Per-task scratch directories; each task also removes those left by killed tasks."""

import errno
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from treecensus.errors import StorageError, TreecensusError, format_error

_PREFIX = "treecensus-task-"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MIN_FREE_BYTES = 2**20


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    for stale_directory in parent.glob(_PREFIX + "[0-9a-f]" * 32):
        # OSError means that its task is still running or belongs to another user.
        with suppress(OSError), _lock_directory(stale_directory):
            pass
    directory = parent / f"{_PREFIX}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        try:
            stack.enter_context(_lock_directory(directory))
            directory.mkdir(0o700)
            yield directory
        except Exception as error:
            # Checked before the directory is removed, which frees its space.
            if isinstance(error, TreecensusError) or not _is_disk_full(parent, error):
                raise
            raise StorageError(
                f"Could not write to the scratch directory {parent}. Free space there, or set "
                f"TMPDIR to another directory, and run again. {format_error(error)}"
            ) from None


def _is_disk_full(directory: Path, error: Exception) -> bool:
    """Check the errno, and also the free space, because errors from GDAL carry no errno."""
    is_out_of_space = isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS
    return is_out_of_space or shutil.disk_usage(directory).free < _MIN_FREE_BYTES


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` and delete it on exit; the OS releases the lock if the process dies."""
    lock_path = directory.with_suffix(".lock")
    with FileLock(lock_path, blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            with suppress(PermissionError):  # on Windows, releasing the lock deletes it
                lock_path.unlink(missing_ok=True)

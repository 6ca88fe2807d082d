"""A full scratch disk is detected from the errno or the free space, never from message text."""

import errno
import shutil
import tempfile
from types import SimpleNamespace

import pytest

from treecensus.errors import StorageError
from treecensus.pipeline.scratch import create_scratch_directory


@pytest.fixture(autouse=True)
def _temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
def test_errno_identifies_full_disk(tmp_path, code):
    with pytest.raises(StorageError, match=r"TMPDIR.*Datenträger voll"), create_scratch_directory():
        raise OSError(code, "Datenträger voll")
    assert list(tmp_path.iterdir()) == []


def test_free_space_is_measured_before_cleanup(tmp_path, monkeypatch):
    def get_disk_usage(_):
        return SimpleNamespace(free=0 if any(tmp_path.iterdir()) else 2**30)

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    with pytest.raises(StorageError, match="TMPDIR"), create_scratch_directory():
        raise RuntimeError("sqlite3_exec() failed")


def test_message_text_does_not_identify_full_disk():
    with pytest.raises(RuntimeError, match="write failed"), create_scratch_directory():
        raise RuntimeError("socket write failed")

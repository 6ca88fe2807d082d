import uuid

import pytest
import s3fs

from testkit.programs import start_seaweedfs
from testkit.services import store  # noqa: F401


@pytest.fixture(scope="session")
def _seaweedfs(tmp_path_factory):
    with start_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as variables:
        yield variables


@pytest.fixture
def bucket(_seaweedfs, monkeypatch):
    """Return the URL of an empty bucket on SeaweedFS."""
    for name, value in _seaweedfs.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    s3fs.S3FileSystem().mkdir(name := f"b{uuid.uuid4().hex}")
    return f"s3://{name}"

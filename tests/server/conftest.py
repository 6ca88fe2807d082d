import pytest

from testkit.services import serve_in_subprocess, store  # noqa: F401


@pytest.fixture(scope="session")
def server(store):  # noqa: F811
    with serve_in_subprocess(store) as client:
        yield client

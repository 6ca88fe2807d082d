"""Tests of Argo client configuration and errors; tests/cluster uses a real server."""

import pytest

from testkit.programs import find_free_port
from treecensus.errors import InputError, StorageError
from treecensus.runners.argo.client import ArgoClient, ArgoNotFoundError


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in ("SERVER", "SECURE", "BASE_HREF", "NAMESPACE", "TOKEN"):
        monkeypatch.delenv(f"ARGO_{name}", raising=False)


def test_argo_client_reads_argo_environment_variables(monkeypatch):
    with pytest.raises(InputError, match="ARGO_SERVER"):
        ArgoClient(None, None)
    monkeypatch.setenv("ARGO_SERVER", "localhost:2746")
    assert ArgoClient(None, None).url == "https://localhost:2746"
    for name, value in {"SECURE": "false", "BASE_HREF": "/argo/", "NAMESPACE": "trees"}.items():
        monkeypatch.setenv(f"ARGO_{name}", value)
    client = ArgoClient(None, None)
    assert (client.url, client.namespace) == ("http://localhost:2746/argo", "trees")
    assert ArgoClient("https://localhost:1/", "mine").url == "https://localhost:1"


def test_argo_connection_error_includes_url_but_not_token(monkeypatch):
    monkeypatch.setenv("ARGO_TOKEN", "planted")
    url = f"http://127.0.0.1:{find_free_port()}"
    with pytest.raises(StorageError, match=url) as exc_info:
        ArgoClient(url, None).check_template("treecensus-dead-trees")
    assert "planted" not in str(exc_info.value)


def test_argo_client_distinguishes_tls_error_from_proxy_404(provider):
    with pytest.raises(StorageError, match="ARGO_SECURE=false"):
        ArgoClient(provider.url.replace("http", "https"), None).get_workflow_status("a")
    with pytest.raises(StorageError):
        ArgoClient(provider.url, None).get_workflow_status("a")

    class ArgoNotFoundHandler(provider.RequestHandlerClass):
        def do_GET(self):  # noqa: N802
            self.send_json({"code": 5, "message": 'workflows.argoproj.io "a" not found'}, 404)

    provider.RequestHandlerClass = ArgoNotFoundHandler
    with pytest.raises(ArgoNotFoundError):
        ArgoClient(provider.url, None).get_workflow_status("a")

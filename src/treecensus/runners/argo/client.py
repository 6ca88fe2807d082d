"""Client of the Argo Server REST API, configured by the `argo` CLI's environment variables."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import urllib3
from argo_workflows import ApiClient, Configuration
from argo_workflows.api.workflow_service_api import WorkflowServiceApi
from argo_workflows.api.workflow_template_service_api import WorkflowTemplateServiceApi
from argo_workflows.exceptions import ApiException

from treecensus.errors import InputError, StorageError, format_error

_TIMEOUT_S = 30


class WorkflowStatus(NamedTuple):
    phase: str
    message: str

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed", "Error")


class ArgoNotFoundError(InputError):
    """The requested template or workflow does not exist on the Argo Server."""


class ArgoClient:
    def __init__(self, url: str | None, namespace: str | None) -> None:
        self.url = _resolve_url(url)
        self.namespace = namespace or os.environ.get("ARGO_NAMESPACE") or "treecensus"
        settings = Configuration(host=self.url)
        # Disable retries: a submission that timed out may still have created the workflow.
        settings.retries = False
        if os.environ.get("ARGO_INSECURE_SKIP_VERIFY") == "true":
            settings.verify_ssl = False
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        if token := os.environ.get("ARGO_TOKEN", "").strip():
            settings.api_key["BearerToken"] = token if " " in token else f"Bearer {token}"
        client = ApiClient(settings)
        self._workflows = WorkflowServiceApi(client)
        self._templates = WorkflowTemplateServiceApi(client)

    def check_template(self, name: str) -> None:
        try:
            self._call_api(self._templates.get_workflow_template, name)
        except ArgoNotFoundError:
            raise InputError(
                f"{self.url} has no WorkflowTemplate {name} in the namespace {self.namespace}. "
                "Install the chart there, or specify its namespace with --namespace."
            ) from None

    def find_active_workflow(self, labels: Mapping[str, str]) -> str | None:
        """Return the name of a pending or running workflow with `labels`, or None."""
        response = self._call_api(
            self._workflows.list_workflows,
            list_options_label_selector=_format_label_selector(labels),
            fields="items.metadata.name,items.status.phase,items.spec.shutdown",
        )
        for item in response.get("items") or []:
            if not (_parse_status(item).has_ended or item.get("spec", {}).get("shutdown")):
                return str(item["metadata"]["name"])
        return None

    def submit_workflow(
        self, template: str, parameters: Mapping[str, str], labels: Mapping[str, str]
    ) -> str:
        """Submit a workflow from `template` and return its name."""
        options = {
            "parameters": [f"{name}={value}" for name, value in parameters.items()],
            "labels": _format_label_selector(labels),
        }
        body = {"resourceKind": "WorkflowTemplate", "resourceName": template}
        response = self._call_api(
            self._workflows.submit_workflow, body | {"submitOptions": options}
        )
        return str(response["metadata"]["name"])

    def get_workflow_status(self, workflow: str) -> WorkflowStatus:
        fields = "status.phase,status.message"
        return _parse_status(self._call_api(self._workflows.get_workflow, workflow, fields=fields))

    def _call_api(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call `method` and return raw JSON, since the SDK's models match only Argo 3.7."""
        try:
            response = method(
                self.namespace,
                *arguments,
                _preload_content=False,
                _spec_property_naming=True,
                _request_timeout=_TIMEOUT_S,
                **options,
            )
            return json.loads(response.data)
        except ApiException as error:
            detail = error.body or error.reason
            # An ingress may also return 404 while the server behind it restarts.
            if error.status == 404 and '"code":5' in detail.replace(" ", ""):
                raise ArgoNotFoundError(f"{self.url} returned HTTP 404: {detail:.300}") from None
            if error.status in (401, 403):
                raise InputError(
                    f"{self.url} denied access (HTTP {error.status}). Check ARGO_TOKEN. "
                    f"{detail:.300}"
                ) from None
            raise StorageError(f"Request to {self.url} failed: {detail:.300}") from None
        except AttributeError as error:
            # The SDK raises AttributeError while handling a TLS error, which has no response body.
            if not isinstance(cause := error.__context__, ApiException):
                raise
            raise StorageError(
                f"TLS connection to {self.url} failed. For a server without TLS, set "
                "ARGO_SECURE=false; for a self-signed certificate, set "
                f"ARGO_INSECURE_SKIP_VERIFY=true. {' '.join(cause.reason.split()):.300}"
            ) from None
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise StorageError(
                f"Request to {self.url} failed: {format_error(error):.300}"
            ) from None


def _resolve_url(url: str | None) -> str:
    if not (address := url or os.environ.get("ARGO_SERVER")):
        raise InputError("Missing Argo Server URL: set --cluster or ARGO_SERVER.")
    if "://" not in address:
        scheme = "http" if os.environ.get("ARGO_SECURE") == "false" else "https"
        address = f"{scheme}://{address}/{os.environ.get('ARGO_BASE_HREF', '').strip('/')}"
    return address.rstrip("/")


def _format_label_selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in labels.items())


def _parse_status(workflow: dict[str, Any]) -> WorkflowStatus:
    status = workflow.get("status", {})
    return WorkflowStatus(status.get("phase", ""), status.get("message", ""))

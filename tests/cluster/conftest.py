"""Installs the chart's dev profile in a temporary namespace of the KUBECONFIG cluster."""

import base64
import json
import os
import uuid
from contextlib import contextmanager

import pytest
import s3fs

from testkit.programs import (
    CHART,
    check_output,
    find_free_port,
    is_listening,
    run_program,
    start_program,
    wait_until,
)


class ClusterClient:
    """Test namespace: `run_kubectl` acts as the installer, and `env` as the chart's user."""

    def __init__(self):
        self.namespace = f"treecensus-test-{uuid.uuid4().hex[:6]}"
        self.env = None

    def run_kubectl(self, *arguments, **options):
        return check_output("kubectl", "--namespace", self.namespace, *arguments, **options)

    def get_resource(self, *arguments):
        return json.loads(self.run_kubectl("get", *arguments, "--output=json"))

    def run_argo(self, *arguments):
        return check_output("argo", "--namespace", self.namespace, *arguments, env=self.env).strip()

    def submit_workflow(self, template="dead-trees", **parameters):
        flags = [f"--parameter={name}={value}" for name, value in parameters.items()]
        source = f"--from=workflowtemplate/treecensus-{template}"
        return self.run_argo("submit", source, *flags, "--output=name")

    def wait_for_workflow(self, workflow):
        """Wait until `workflow` finishes, and return its status."""
        wait_until(
            lambda: self.get_resource("workflow", workflow).get("status", {}).get("finishedAt"),
            1200,
        )
        return self.get_resource("workflow", workflow)["status"]

    def list_children(self, workflow):
        selector = f"--selector=treecensus/parent={workflow}"
        workflows = self.get_resource("workflows", selector)["items"]
        return [item for item in workflows if not item["metadata"]["name"].endswith("-cleanup")]

    def list_pod_nodes(self, workflow, step):
        """List the pod nodes of `step` in `workflow` and its children, oldest first."""
        nodes = [
            node
            for item in (self.get_resource("workflow", workflow), *self.list_children(workflow))
            for node in item["status"]["nodes"].values()
            if node["type"] == "Pod" and node["templateName"] == step
        ]
        return sorted(nodes, key=lambda node: node["startedAt"])

    def wait_for_running_pod(self, workflow, step, exclude=()):
        def find_pod():
            selector = f"--selector=treecensus/parent={workflow},treecensus/step={step}"
            for pod in self.get_resource("pods", selector)["items"]:
                states = {c["name"]: c["state"] for c in pod["status"].get("containerStatuses", [])}
                if "running" in states.get("main", {}) and pod["metadata"]["name"] not in exclude:
                    return pod
            return None

        return wait_until(find_pod)

    @contextmanager
    def forward_port(self, service, port, namespace=None):
        local_port, namespace = find_free_port(), namespace or self.namespace
        with start_program(
            "kubectl", "-n", namespace, "port-forward", service, f"{local_port}:{port}"
        ):
            wait_until(lambda: is_listening(local_port), 60)
            yield f"127.0.0.1:{local_port}"


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    cluster, directory = ClusterClient(), tmp_path_factory.mktemp("cluster")
    check_output("kubectl", "get", "crd", "workflows.argoproj.io")
    check_output("kubectl", "create", "namespace", cluster.namespace)
    try:
        _install_chart(cluster)
        with (
            cluster.forward_port("service/treecensus-s3", 8333) as s3,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setenv("AWS_ENDPOINT_URL", f"http://{s3}")
            for name, value in cluster.get_resource("secret", "treecensus-s3")["data"].items():
                patch.setenv(name, base64.b64decode(value).decode())
            s3fs.S3FileSystem.clear_instance_cache()
            cluster.env = os.environ | _write_user_kubeconfig(cluster, directory / "kubeconfig")
            yield cluster
    finally:
        if "TREECENSUS_KEEP_NAMESPACE" not in os.environ:
            run_program("kubectl", "delete", "namespace", cluster.namespace, "--wait=false")


def _install_chart(cluster):
    security_label = "pod-security.kubernetes.io/enforce=restricted"
    check_output("kubectl", "label", "namespace", cluster.namespace, security_label)
    files = filter(None, (CHART / "profiles/dev.yaml", os.environ.get("TREECENSUS_CHART_VALUES")))
    settings = "backoff=1s,dask.enabled=true,dev.s3.storage=,dev.database.storage="
    release = ("treecensus", "--namespace", cluster.namespace)
    values = [f"--values={file}" for file in files]
    check_output("helm", "install", *release, CHART, *values, "--set", settings, "--wait")
    check_output("helm", "test", *release)


def _write_user_kubeconfig(cluster, path):
    token = cluster.run_kubectl("create", "token", "treecensus-user", "--duration=3h").strip()
    config = json.loads(
        check_output("kubectl", "config", "view", "--flatten", "--minify", "-o", "json")
    )
    config["users"][0]["user"] = {"token": token}
    path.write_text(json.dumps(config))
    return {"KUBECONFIG": str(path)}


@pytest.fixture(scope="session")
def argo_server_env(cluster):
    """Environment variables with which the chart's user connects to the Argo Server."""
    services = json.loads(check_output("kubectl", "get", "services", "-A", "-o", "json"))["items"]
    service = next(s for s in services if 2746 in [p["port"] for p in s["spec"].get("ports", [])])
    name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
    with cluster.forward_port(f"service/{name}", 2746, namespace) as address:
        # Argo's manifests enable TLS with a self-signed certificate; its Helm chart disables TLS.
        is_plaintext = "helm.sh/chart" in service["metadata"].get("labels", {})
        yield {
            "ARGO_SERVER": address,
            "ARGO_SECURE": str(not is_plaintext).lower(),
            "ARGO_INSECURE_SKIP_VERIFY": "true",
            "ARGO_TOKEN": cluster.run_argo("auth", "token"),
        }


@pytest.fixture
def run_parameters(cluster, four_tile_imagery):
    """Parameters of a run with its own imagery and store in the cluster's bucket."""
    prefix = f"s3://treecensus/{uuid.uuid4().hex[:8]}"
    s3fs.S3FileSystem().put(f"{four_tile_imagery}/", f"{prefix}/imagery/", recursive=True)
    return {"imagery": f"{prefix}/imagery", "store": f"{prefix}/store", "name": "Run_1.a"}

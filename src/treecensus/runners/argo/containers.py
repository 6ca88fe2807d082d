"""Builders of single-pod templates: treecensus containers and child-workflow launchers."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from hera.workflows import models as m

from treecensus.pipeline.step import StepResources
from treecensus.runners.argo import names

# The Helm chart replaces this placeholder with the published images.
_IMAGE = "localhost/treecensus-{pool}:latest"
_USER_ID = 10001
_RETRY_LIMIT = "10"
# Exit code 2 (invalid input) is not retried. Exit code 1 has already exhausted its storage retries,
# so it gets fewer. Other codes mean pre-emption, node loss, a deadline or an OOM kill.
_RETRY_CONDITION = "lastRetry.exitCode != '2' && (lastRetry.exitCode != '1' || asInt(retries) < 4)"
_MEMORY_FACTOR = "(asInt(lastRetry.exitCode) == 137 ? min(2 * asInt(retries), 4) : 1)"
_MEMORY_EXPRESSION = "{{=asInt(inputs.parameters.memory_gib) * " + _MEMORY_FACTOR + "}}Gi"
_CONTAINER_SECURITY = m.SecurityContext(
    allow_privilege_escalation=False,
    capabilities=m.Capabilities(drop=["ALL"]),
    read_only_root_filesystem=True,
)
POD_SECURITY = m.PodSecurityContext(
    run_as_non_root=True,
    run_as_user=_USER_ID,
    run_as_group=_USER_ID,
    fs_group=_USER_ID,
    seccomp_profile=m.SeccompProfile(type="RuntimeDefault"),
)
OUTPUT_DIRECTORY = "/tmp"


def to_yaml(document: Any) -> str:
    """Serialize `document` in insertion order, with multi-line strings as literal blocks."""

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    def represent_string(dumper: yaml.SafeDumper, value: str) -> yaml.ScalarNode:
        style = "|" if "\n" in value else None
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style)

    Dumper.add_representer(str, represent_string)
    return yaml.dump(document, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=200)


def build_semaphore(key: str) -> m.Synchronization:
    limit = m.ConfigMapKeySelector(name=names.SEMAPHORE_CONFIG_MAP, key=key)
    return m.Synchronization(semaphores=[m.SemaphoreRef(config_map_key_ref=limit)])


def build_retry_strategy(expression: str | None, policy: str = "Always") -> m.RetryStrategy:
    return m.RetryStrategy(
        limit=m.IntOrString(_RETRY_LIMIT),
        retry_policy=policy,
        expression=expression,
        backoff=m.Backoff(duration="10s", factor=m.IntOrString("2"), cap="2m"),
    )


def build_pod(
    name: str,
    arguments: Sequence[str],
    resources: StepResources,
    inputs: Sequence[str] = (),
    outputs: Sequence[m.Parameter] = (),
) -> m.Template:
    """Build a template that runs `treecensus pod` with `arguments`, without a shell."""
    pool = "gpu" if resources.uses_gpu else "cpu"
    scratch_size = m.Quantity(f"{resources.scratch_gib}Gi")
    memory = {"memory": _MEMORY_EXPRESSION}
    patch = {
        "initContainers": [{"name": "init", "securityContext": _get_executor_security()}],
        "containers": [
            {"name": "wait", "securityContext": _get_executor_security()},
            {"name": "main", "resources": {"requests": memory, "limits": memory}},
        ],
    }
    cores = m.ResourceFieldSelector(resource="requests.cpu")
    container = m.Container(
        image=_IMAGE.format(pool=pool),
        command=["treecensus", "pod"],
        args=list(arguments),
        env=[
            m.EnvVar(name="TREECENSUS_DEVICE", value="cuda" if resources.uses_gpu else "cpu"),
            m.EnvVar(
                name="TREECENSUS_THREADS", value_from=m.EnvVarSource(resource_field_ref=cores)
            ),
            m.EnvVar(name="TREECENSUS_TERMINATION_LOG", value="/dev/termination-log"),
        ],
        resources=m.ResourceRequirements(
            requests={"cpu": m.Quantity(str(resources.cores)), "ephemeral-storage": scratch_size},
            limits={"nvidia.com/gpu": m.Quantity("1")} if resources.uses_gpu else None,
        ),
        security_context=_CONTAINER_SECURITY,
        volume_mounts=[m.VolumeMount(name="scratch", mount_path="/tmp")],
    )
    return m.Template(
        name=name,
        metadata=m.Metadata(labels={names.STEP_LABEL: name, names.POOL_LABEL: pool}),
        inputs=m.Inputs(
            parameters=[
                *(m.Parameter(name=name) for name in inputs),
                m.Parameter(name="memory_gib", default=str(resources.memory_gib)),
            ]
        ),
        outputs=m.Outputs(parameters=list(outputs)) if outputs else None,
        container=container,
        volumes=[
            m.Volume(name="scratch", empty_dir=m.EmptyDirVolumeSource(size_limit=scratch_size))
        ],
        pod_spec_patch=to_yaml(patch),
        active_deadline_seconds=m.IntOrString(resources.timeout_hours * 3600),
        retry_strategy=build_retry_strategy(_RETRY_CONDITION),
    )


def _get_executor_security() -> dict[str, Any]:
    """Return the security context that a `restricted` namespace requires of Argo's sidecars."""
    return _CONTAINER_SECURITY.model_dump(
        by_alias=True, exclude_none=True, exclude={"read_only_root_filesystem"}
    )


def build_output(name: str) -> m.Parameter:
    return m.Parameter(
        name=name, value_from=m.ValueFrom(path=f"{OUTPUT_DIRECTORY}/{name}", default="")
    )


def build_launcher(
    name: str, resource: m.ResourceTemplate, inputs: Sequence[str] = ()
) -> m.Template:
    """Build a resource template under the only account that may create or delete workflows."""
    return m.Template(
        name=name,
        metadata=m.Metadata(labels={names.STEP_LABEL: name}),
        inputs=m.Inputs(parameters=[m.Parameter(name=n) for n in inputs]) if inputs else None,
        service_account_name=names.LAUNCHER_ACCOUNT,
        resource=resource,
        # A failed child workflow has already exhausted its own retries.
        retry_strategy=build_retry_strategy("not (lastRetry.message contains 'failure condition')"),
    )


def build_child_workflow(
    suffix: str, template: str, parameters: Mapping[str, str]
) -> m.ResourceTemplate:
    """Build a child workflow with a deterministic name, so that launcher retries reuse it."""
    values = {"name": "{{workflow.parameters.name}}", "parent": "{{workflow.name}}", **parameters}
    manifest = {
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Workflow",
        "metadata": {"name": "{{workflow.name}}-" + suffix},
        "spec": {
            "workflowTemplateRef": {"name": template},
            "arguments": {"parameters": [{"name": k, "value": v} for k, v in values.items()]},
        },
    }
    return m.ResourceTemplate(action="apply", set_owner_reference=True, manifest=to_yaml(manifest))

"""WorkflowTemplates, generated from the step definitions that all runners share."""

from collections.abc import Mapping, Sequence
from typing import Any

from hera.workflows import WorkflowTemplate
from hera.workflows import models as m

from treecensus.config import BaseConfig
from treecensus.fire.command_config import ReportJobConfig
from treecensus.pipeline.step import ProductPipeline, StepResources, TileStep
from treecensus.products.registry import PRODUCTS
from treecensus.runners.argo import names
from treecensus.runners.argo.containers import (
    OUTPUT_DIRECTORY,
    POD_SECURITY,
    build_child_workflow,
    build_launcher,
    build_output,
    build_pod,
    build_retry_strategy,
    build_semaphore,
)
from treecensus.runners.argo.parameters import SchedulingConfig

_PLAN_RESOURCES = StepResources(cores=2, memory_gib=4, scratch_gib=1, timeout_hours=2)
_LIST_RESOURCES = StepResources(cores=1, memory_gib=1, scratch_gib=1, timeout_hours=1)
_TRAIN_RESOURCES = StepResources(
    cores=8, memory_gib=12, scratch_gib=2, timeout_hours=24, uses_gpu=True
)
_FIRE_RESOURCES = StepResources(cores=2, memory_gib=4, scratch_gib=1, timeout_hours=2)
_DAY_S = 86_400
_CLEANUP_TEMPLATE = names.format_name("cleanup")
# Pass all parameters, so that a misspelt one is rejected. `$` is escaped because Kubernetes would
# expand `$(NAME)`.
_PARAMETERS_ARG = "--parameters={{=replace(workflow.parameters.json, '$', '$$')}}"
# The number of completed steps, the number of the last step to run, and the tile names.
_GROUP_INPUTS = ("done", "last", "tiles")
_CONFIG_HELP = "A YAML file of additional settings, in a bucket. Parameters override it"


def build_product_template(product: ProductPipeline) -> WorkflowTemplate:
    """Build the template that plans a run, submits one child workflow per batch and summarizes."""
    plan_url = "{{tasks.plan.outputs.parameters.plan}}"
    workflow_arg = "--workflow={{workflow.name}}"
    summary, plan_arg = product.summary_step, "--plan={{inputs.parameters.plan}}"
    batch_count = "{{tasks.plan.outputs.parameters.batches}}"
    tasks = [
        _build_task("guard"),
        _build_task("plan"),
        # A separate DAG: Argo 4.0 crashes if a workflow with a mutex skips a task with a semaphore.
        _build_task(
            "batches",
            {"plan": plan_url, "count": batch_count},
            depends="plan && guard",
            when=f"{batch_count} > 0",
        ),
        _build_task(
            summary.name, {"plan": plan_url}, depends=_format_any_result_condition("batches")
        ),
    ]
    batch_task = _build_task(
        "batch",
        {"plan": "{{inputs.parameters.plan}}", "batch": "{{item}}"},
        with_sequence=m.Sequence(count=m.IntOrString("{{inputs.parameters.count}}")),
    )
    plan_pod = build_pod(
        "plan",
        ["plan", product.name, _PARAMETERS_ARG, workflow_arg, f"--outputs={OUTPUT_DIRECTORY}"],
        _PLAN_RESOURCES,
        outputs=[
            build_output("plan").model_copy(update={"global_name": "plan"}),
            build_output("batches"),
        ],
    )
    child_workflow = build_child_workflow(
        "{{inputs.parameters.batch}}",
        names.format_name(product.name, "tiles"),
        {"plan": "{{inputs.parameters.plan}}", "batch": "{{inputs.parameters.batch}}"},
    )
    child_workflow.success_condition = "status.phase == Succeeded"
    child_workflow.failure_condition = "status.phase in (Failed, Error)"
    batch_launcher = build_launcher("batch", child_workflow, ["plan", "batch"])
    batch_launcher.synchronization = build_semaphore("batches")
    global_plan_arg = "--plan={{=workflow.outputs?.parameters?.plan ?? ''}}"
    exit_handler = build_pod(
        "conclude", ["conclude", global_plan_arg, workflow_arg], _PLAN_RESOURCES
    )
    # Only the OnError policy propagates the pod's message (the tile list) to the workflow.
    exit_handler.retry_strategy = build_retry_strategy(None, "OnError")
    default_notes = {
        "imagery": f"Default: {product.default_imagery}",
        "store": "Default: the store configured in the chart",
    }
    group_gpx = SchedulingConfig.model_fields["group_gpx"]
    return _build_template(
        names.format_name(product.name),
        product.description,
        [
            m.Parameter(name="name", description="The run's name within the store"),
            *_build_parameters(product.config_class, default_notes, skip="name"),
            m.Parameter(name="config", value="", description=_CONFIG_HELP),
            m.Parameter(
                name="group_gpx", value=str(group_gpx.default), description=group_gpx.description
            ),
            *_build_parameters(SchedulingConfig, skip="group_gpx"),
        ],
        [
            _build_dag("run", tasks),
            _build_dag("batches", [batch_task], ["plan", "count"]),
            build_launcher("guard", build_child_workflow("cleanup", _CLEANUP_TEMPLATE, {})),
            plan_pod,
            batch_launcher,
            build_pod(summary.name, ["summarize", plan_arg], summary.resources, ["plan"]),
            exit_handler,
        ],
        on_exit="conclude",
        # The run mutex serializes submissions of one run, so that no tile is computed twice.
        synchronization=_build_mutexes("run-{{workflow.parameters.name}}", "of-{{workflow.name}}"),
    )


def build_tiles_template(product: ProductPipeline) -> WorkflowTemplate:
    """Build the template of one batch, whose tile groups run the steps in parallel."""
    plan_arg, tiles = "--plan={{workflow.parameters.plan}}", "{{inputs.parameters.tiles}}"
    batch_tasks = [
        _build_task("list"),
        _build_task(
            "group",
            {key: f"{{{{item.{key}}}}}" for key in _GROUP_INPUTS},
            depends="list",
            with_param="{{tasks.list.outputs.parameters.groups}}",
        ),
    ]
    list_args = [
        "--workflow={{workflow.parameters.parent}}",
        "--batch={{workflow.parameters.batch}}",
    ]
    steps = {step.name: step for step in product.tile_steps}
    done_count, last_step = "{{inputs.parameters.done}}", "{{inputs.parameters.last}}"
    group_tasks, pods = [], []
    for number, step in enumerate(product.tile_steps, start=1):
        resources = step.resources
        conditions = [f"({_format_any_success_condition(steps[name])})" for name in step.upstream]
        task = _build_task(
            step.name,
            {"tiles": tiles if resources.uses_gpu else "{{item}}"},
            depends=" && ".join(conditions) or None,
            when=f"{done_count} < {number} && {number} <= {last_step}",
            with_param=None if resources.uses_gpu else tiles,
        )
        group_tasks.append(task)
        arguments = ["step", step.name, plan_arg, f"--tiles={tiles}", "--attempt={{retries}}"]
        pods.append(build_pod(step.name, arguments, resources, ["tiles"]))
        semaphore_key = (
            "gpus" if resources.uses_gpu else "provider" if resources.uses_provider else "pods"
        )
        pods[-1].synchronization = build_semaphore(semaphore_key)
    return _build_template(
        names.format_name(product.name, "tiles"),
        f"A batch of tiles of a {product.name} run. Submitted by the parent workflow.",
        [
            *_build_child_parameters(),
            m.Parameter(name="plan", description="The URL of the plan"),
            m.Parameter(name="batch", description="The index of the batch"),
        ],
        [
            _build_dag("batch", batch_tasks),
            _build_dag("group", group_tasks, _GROUP_INPUTS),
            build_pod(
                "list",
                ["groups", plan_arg, *list_args, f"--outputs={OUTPUT_DIRECTORY}"],
                _LIST_RESOURCES,
                outputs=[build_output("groups")],
            ),
            *pods,
        ],
        labels_from={names.PARENT_LABEL: "parent"},
        ttl_strategy=m.TTLStrategy(seconds_after_success=_DAY_S, seconds_after_failure=7 * _DAY_S),
    )


def build_cleanup_template() -> WorkflowTemplate:
    """Build the template that deletes a run's unfinished child workflows.

    It waits on the parent's mutex, which `argo terminate` releases without running exit handlers.
    """
    selector = (
        f"{names.PARENT_LABEL}={{{{workflow.parameters.parent}}}},"
        "workflows.argoproj.io/completed!=true"
    )
    deletion = m.ResourceTemplate(action="delete", flags=["workflows", "--selector", selector])
    return _build_template(
        _CLEANUP_TEMPLATE,
        "Waits, without a pod, until a run's workflow has terminated, and then deletes its "
        "unfinished child workflows. Submitted by the run's workflow.",
        _build_child_parameters(),
        [build_launcher("cleanup", deletion)],
        synchronization=_build_mutexes("of-{{workflow.parameters.parent}}"),
        active_deadline_seconds=None,
        ttl_strategy=m.TTLStrategy(seconds_after_success=0),
    )


def build_training_template() -> WorkflowTemplate:
    products = [name for name, product in PRODUCTS.items() if product.load_training_task]
    settings = {
        p.name: p for name in products for p in _build_parameters(PRODUCTS[name].train_config_class)
    }
    return _build_template(
        names.format_name("train"),
        "Train a model on one GPU. A retry or a second submission resumes it.",
        [
            m.Parameter(
                name="product", value=products[0], enum=products, description="The product"
            ),
            *settings.values(),
            m.Parameter(name="config", value="", description=_CONFIG_HELP),
        ],
        [
            build_pod("train", ["train", _PARAMETERS_ARG], _TRAIN_RESOURCES).model_copy(
                update={"synchronization": build_semaphore("gpus")}
            )
        ],
    )


def build_fire_template() -> WorkflowTemplate:
    return _build_template(
        names.format_name("fire"),
        "Fit and validate post-fire mortality models on a table of trees, and write the report.",
        [
            *_build_parameters(ReportJobConfig),
            m.Parameter(name="config", value="", description=_CONFIG_HELP),
        ],
        [build_pod("fire", ["fire", _PARAMETERS_ARG], _FIRE_RESOURCES)],
    )


def _build_template(
    name: str,
    description: str,
    parameters: list[m.Parameter],
    templates: list[m.Template],
    labels_from: Mapping[str, str] | None = None,
    **spec: Any,
) -> WorkflowTemplate:
    has_run_name = parameters[0].name == "name"
    labels = {**({names.RUN_LABEL: "name"} if has_run_name else {}), **(labels_from or {})}
    defaults: dict[str, Any] = {
        "active_deadline_seconds": 14 * _DAY_S,
        "ttl_strategy": m.TTLStrategy(seconds_after_completion=30 * _DAY_S),
    }
    if labels:
        expressions = {label: f"workflow.parameters.{key}" for label, key in labels.items()}
        sources = {label: m.LabelValueFrom(expression=text) for label, text in expressions.items()}
        pod_labels = {label: "{{" + text + "}}" for label, text in expressions.items()}
        defaults["workflow_metadata"] = m.WorkflowMetadata(labels_from=sources)
        defaults["pod_metadata"] = m.Metadata(labels=pod_labels)
    return WorkflowTemplate(
        name=name,
        annotations={"workflows.argoproj.io/description": description},
        entrypoint=templates[0].name,
        arguments=m.Arguments(parameters=parameters),
        templates=[*templates],
        service_account_name=names.WORKER_ACCOUNT,
        security_context=POD_SECURITY,
        pod_gc=m.PodGC(strategy="OnPodCompletion", delete_delay_duration="60s"),
        **defaults | spec,
    )


def _build_parameters(
    config_class: type[BaseConfig], notes: Mapping[str, str] | None = None, skip: str = ""
) -> list[m.Parameter]:
    """Build parameters, required ones first, with empty values that a config file can set."""
    fields = sorted(config_class.model_fields.items(), key=lambda pair: not pair[1].is_required())
    return [
        m.Parameter(
            name=name,
            value="",
            description=". ".join(filter(None, (field.description, (notes or {}).get(name)))),
        )
        for name, field in fields
        if field.description and name != skip
    ]


def _build_child_parameters() -> list[m.Parameter]:
    return [
        m.Parameter(name="name", description="The run's name"),
        m.Parameter(name="parent", description="The name of the run's workflow"),
    ]


def _build_mutexes(*suffixes: str) -> m.Synchronization:
    return m.Synchronization(mutexes=[m.Mutex(name=names.format_name(s)) for s in suffixes])


def _build_task(name: str, arguments: Mapping[str, str] | None = None, **options: Any) -> m.DAGTask:
    parameters = [m.Parameter(name=key, value=value) for key, value in (arguments or {}).items()]
    return m.DAGTask(
        name=name,
        template=name,
        arguments=m.Arguments(parameters=parameters) if parameters else None,
        **options,
    )


def _build_dag(name: str, tasks: list[m.DAGTask], inputs: Sequence[str] = ()) -> m.Template:
    return m.Template(
        name=name,
        inputs=m.Inputs(parameters=[m.Parameter(name=key) for key in inputs]) if inputs else None,
        dag=m.DAGTemplate(tasks=tasks, fail_fast=False),
    )


def _format_any_result_condition(task: str) -> str:
    return f"{task}.Succeeded || {task}.Failed || {task}.Errored || {task}.Skipped"


def _format_any_success_condition(step: TileStep[Any]) -> str:
    """Return a `depends` expression that holds if any tile may have completed `step`."""
    if step.resources.uses_gpu:
        return _format_any_result_condition(step.name)
    return f"{step.name}.Succeeded || {step.name}.AnySucceeded || {step.name}.Skipped"

import pytest
import yaml

from testkit.programs import CHART, ROOT, check_output, run_program
from treecensus.products.registry import PRODUCTS

PROFILES = {
    "defaults": (),
    "dev": ("--values", CHART / "profiles/dev.yaml", "--set=dask.enabled=true"),
    "production": (
        *("--values", CHART / "profiles/production.yaml", "--set=dask.enabled=true"),
        "--set=store.url=s3://results,image.repository=registry.example/treecensus",
    ),
}


def render_chart(*values):
    return list(filter(None, yaml.safe_load_all(check_output("helm", "template", CHART, *values))))


def filter_by_kind(kind, documents):
    return [document for document in documents if document["kind"] == kind]


def list_pod_templates(documents):
    specs = (document["spec"] for document in filter_by_kind("WorkflowTemplate", documents))
    return [template for spec in specs for template in spec["templates"] if "container" in template]


def test_workflows_and_example_pass_argo_lint():
    files = [*ROOT.glob("workflows/*.yaml"), ROOT / "examples/weekly-dead-trees.yaml"]
    assert "no linting errors" in check_output("argo", "lint", "--offline", *files)


@pytest.mark.parametrize("profile", PROFILES)
def test_profile_passes_helm_and_argo_lint(profile, tmp_path):
    check_output("helm", "lint", "--strict", CHART, *PROFILES[profile])
    templates = filter_by_kind("WorkflowTemplate", render_chart(*PROFILES[profile]))
    assert len(templates) == len(list(ROOT.glob("workflows/*.yaml")))
    # Offline lint resolves only the first template of each file.
    for template in templates:
        (tmp_path / f"{template['metadata']['name']}.yaml").write_text(yaml.safe_dump(template))
    assert "no linting errors" in check_output("argo", "lint", "--offline", tmp_path)


@pytest.mark.parametrize(
    ("profile", "expected"), [("dev", set()), ("production", {"infer", "train"})]
)
def test_only_inference_and_training_request_gpu(profile, expected):
    steps = list_pod_templates(render_chart(*PROFILES[profile]))
    for has_gpu in (
        lambda step: "nvidia.com/gpu" in step["container"]["resources"]["limits"],
        lambda step: "-gpu:" in step["container"]["image"],
        lambda step: {"name": "TREECENSUS_DEVICE", "value": "cuda"} in step["container"]["env"],
        lambda step: step["tolerations"],
    ):
        assert {step["name"] for step in steps if has_gpu(step)} == expected


def test_step_resources_override_global_resources():
    sizes = "--set=steps.all.cores=3,steps.all.memoryGiB=5,steps.infer.memoryGiB=7"
    steps = {step["name"]: step for step in list_pod_templates(render_chart(sizes))}
    for name, memory in (("mosaic", "5"), ("infer", "7")):
        assert steps[name]["container"]["resources"]["requests"]["cpu"] == "3"
        assert {"name": "memory_gib", "default": memory} in steps[name]["inputs"]["parameters"]


def test_dask_worker_resources_cover_every_step():
    documents = render_chart("--set=dask.enabled=true")
    (config_map,) = (d for d in filter_by_kind("ConfigMap", documents) if "cluster" in d["data"])
    (worker,) = yaml.safe_load(config_map["data"]["cluster"])["worker"]["spec"]["containers"]
    requests = {
        name: int(size.removesuffix("Gi")) for name, size in worker["resources"]["requests"].items()
    }
    for product in PRODUCTS.values():
        for step in (*product.tile_steps, product.summary_step):
            # A GPU step's memory applies to the GPU worker. On a CPU worker it needs under 4 GiB.
            assert step.resources.uses_gpu or step.resources.memory_gib <= requests["memory"]
            assert step.resources.scratch_gib <= requests["ephemeral-storage"]


def test_chart_exposes_no_service_and_generates_random_secrets():
    first_render, second_render = render_chart(*PROFILES["dev"]), render_chart(*PROFILES["dev"])
    assert not filter_by_kind("Ingress", first_render) + filter_by_kind("ClusterRole", first_render)
    assert {service["spec"]["type"] for service in filter_by_kind("Service", first_render)} == {
        "ClusterIP"
    }
    secrets = [
        {
            name: value
            for s in filter_by_kind("Secret", documents)
            for name, value in s["stringData"].items()
        }
        for documents in (first_render, second_render)
    ]
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD"):
        assert secrets[0][name] != secrets[1][name]
    assert not filter_by_kind("Secret", render_chart(*PROFILES["production"]))


@pytest.mark.parametrize(
    ("profile", "setting", "expected_message"),
    [
        ("defaults", "limits.gpu=2", "gpu"),
        ("defaults", "limits.gpus=0", "gpus"),
        ("defaults", "store.url=/data", "url"),
        ("defaults", "steps.inference.cores=2", "names no step"),
        ("defaults", "workers.env.PL_API_KEY=abc", "Put PL_API_KEY in a Secret"),
        ("dev", "store.secret=mine", "brings its own"),
        ("production", "dev.s3.enabled=true", "without backups"),
        ("production", "store.url=", "needs store.url"),
    ],
)
def test_chart_rejects_invalid_values(profile, setting, expected_message):
    exit_code, cli_output = run_program(
        "helm", "template", CHART, *PROFILES[profile], "--set", setting
    )
    assert exit_code == 1
    assert expected_message in cli_output


INGRESS_VALUES = "ingress.enabled=true,ingress.host=trees.example"


def get_dashboard_container(documents):
    specs = {d["metadata"]["name"]: d["spec"] for d in filter_by_kind("Deployment", documents)}
    return specs["treecensus-dashboard"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("profile", "expected"),
    [("defaults", set()), ("production", {"dashboard"}), ("dev", {"dashboard", "indexer"})],
)
def test_store_deploys_dashboard_and_database_deploys_indexer(profile, expected):
    documents = render_chart(*PROFILES[profile], "--set=workers.secrets={planet}")
    specs = [
        deployment["spec"]["template"]["spec"]
        for deployment in filter_by_kind("Deployment", documents)
    ]
    assert {spec["containers"][0]["name"] for spec in specs} == expected
    assert "planet" not in str(specs)
    if expected:
        assert ("--database" in get_dashboard_container(documents)["args"]) == (
            "indexer" in expected
        )
        assert all(
            "from" in p["spec"]["ingress"][0] for p in filter_by_kind("NetworkPolicy", documents)
        )


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [("limits.gpus=1", "may be licensed"), ("services.loginSecret=login", "unencrypted")],
)
def test_chart_rejects_ingress_without_login_or_tls(setting, expected_message):
    settings = (*PROFILES["production"], "--set", f"{INGRESS_VALUES},{setting}")
    exit_code, cli_output = run_program("helm", "template", CHART, *settings)
    assert (exit_code, expected_message in cli_output) == (1, True)


def test_ingress_enables_public_mode_or_login():
    public_container, login_container = (
        get_dashboard_container(
            render_chart(*PROFILES["production"], f"--set={INGRESS_VALUES},{setting}")
        )
        for setting in ("services.public=true", "services.loginSecret=login,ingress.tlsSecret=tls")
    )
    assert "--public" in public_container["args"]
    assert login_container["env"][-1]["name"] == "TREECENSUS_LOGIN"
    assert "--private-network" not in public_container["args"] + login_container["args"]


def test_monitoring_installs_alerts_dashboard_and_service_monitor():
    documents = render_chart(*PROFILES["dev"], "--set=monitoring.enabled=true")
    (rules,) = filter_by_kind("PrometheusRule", documents)
    (monitor,) = filter_by_kind("ServiceMonitor", documents)
    assert rules["spec"] == yaml.safe_load((ROOT / "services/alerts.yaml").read_text())
    dashboards = [c["data"].get("treecensus.json") for c in filter_by_kind("ConfigMap", documents)]
    assert (ROOT / "services/grafana.json").read_text() in dashboards
    selector_labels = monitor["spec"]["selector"]["matchLabels"].items()
    services = filter_by_kind("Service", documents)
    assert (
        sum(selector_labels <= service["metadata"]["labels"].items() for service in services) == 1
    )

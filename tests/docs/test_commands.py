"""Runs the shell and Python blocks of each documentation page, in order.

NAIP and S3 are mocked, `argo submit` runs the pod code in-process, and training is shortened.
"""

import re
import shutil
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import pytest
import s3fs
import typer
import yaml

import treecensus
from testkit.programs import ROOT
from testkit.services import serve_in_thread
from tests.docs.files import label_patches, label_sample, write_docs_inputs
from tests.docs.pages import PAGES, list_documented_commands, parse_commands, read_code_blocks
from treecensus.api import runs
from treecensus.cli.main import app
from treecensus.config import load_config
from treecensus.products.registry import get_product
from treecensus.runners.argo import entrypoints
from treecensus.server import app as server_app
from treecensus.sources.stac import scenes

# These commands need Planet, Sentinel-2, a cluster or a database, which are tested separately. Only
# their flags and settings are validated here.
EXTERNAL_SERVICE_PATTERN = re.compile(
    r"africa|planet|sentinel-2|--name plots|--runner|--store STORE"
)
LABELLERS = {"sample": label_sample, "suggest": label_patches}
RUNS = {"sierra": "dead-trees", "yosemite": "dead-trees", "farm": "tree-cover"}


@pytest.fixture(scope="module")
def docs_inputs(landscape, tmp_path_factory):
    write_docs_inputs(directory := tmp_path_factory.mktemp("manual"), landscape)
    for name, product in RUNS.items():
        treecensus.run(product, imagery=directory / "naip", store=directory / "out", name=name)
    return directory


@pytest.fixture
def working_directory(docs_inputs, demo, provider, bucket, tmp_path, monkeypatch):
    """The user's working directory, with mock imagery provider and S3 buckets."""
    for source in [*docs_inputs.iterdir(), demo.directory]:
        if source.name == "out":
            shutil.copytree(source, tmp_path / "out")
        else:
            (tmp_path / source.name).symlink_to(source)
    monkeypatch.chdir(tmp_path)
    provider.add_raster(next((docs_inputs / "naip").iterdir()), **{"naip:year": "2020"})
    version = {"esa_worldcover:product_version": "1.0.0"}
    provider.add_raster(docs_inputs / "cover.tif", "esa-worldcover", "map", **version)
    monkeypatch.setitem(scenes.PROVIDERS, "planetary-computer", provider.url)
    monkeypatch.setattr(scenes, "PLANETARY_COMPUTER", provider.url)
    monkeypatch.setenv("TREECENSUS_STORE", "s3://treecensus")
    storage = s3fs.S3FileSystem()
    for name in ("my-bucket", "treecensus"):
        storage.makedirs(name, exist_ok=True)
    storage.put(f"{docs_inputs}/my-bucket/", "my-bucket/", recursive=True)


def is_runnable(language, text):
    return language == "python" or (not language and re.search("^(treecensus|argo) ", text, re.M))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(is_runnable(*block) for block in read_code_blocks(page))],
    ids=lambda page: page.stem,
)
@pytest.mark.usefixtures("working_directory")
def test_page_code_blocks_run(page, cli, monkeypatch):
    urls = []
    with ExitStack() as servers:

        def start_server(store):
            server = servers.enter_context(serve_in_thread(store))
            assert server.get("/api/runs").json()["runs"]
            urls.append(str(server.base_url))

        monkeypatch.setattr(server_app, "run_server", lambda *_: None)
        for language, text in read_code_blocks(page):
            if language == "python":
                exec(text.replace("http://127.0.0.1:8000", "".join(urls[-1:])), {})
            elif not language:
                for arguments in parse_commands(text, "argo"):
                    simulate_argo_submit(arguments)
                for arguments in parse_commands(text, "treecensus"):
                    run_command(arguments, cli, start_server)


def run_command(arguments, cli, start_server):
    command = arguments[0]
    if EXTERNAL_SERVICE_PATTERN.search(" ".join(arguments)):
        return check_arguments(arguments, cli)
    if arguments == ["demo"]:  # Already run by the `demo` fixture.
        return None
    exit_code, cli_output = cli(*arguments, *(["--steps", 2] if command == "train" else []))
    assert exit_code == 0, f"treecensus {' '.join(arguments)}\n{cli_output}"
    if command == "serve":
        start_server(arguments[arguments.index("--store") + 1])
    return LABELLERS[command](Path(arguments[1])) if command in LABELLERS else None


def check_arguments(arguments, cli):
    def exit_early(*_):
        raise SystemExit(99)

    command = typer.main.get_command(app).commands[arguments[0]]
    command.make_context(arguments[0], arguments[1:])
    if arguments[0] in ("plan", "run"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runs, "make_plan", exit_early)
            patch.setattr(runs, "create_runner", exit_early)
            exit_code, cli_output = cli(*arguments)
        assert exit_code == 99, cli_output


def parse_submit_arguments(arguments):
    (template,) = (
        argument.partition("/")[2] for argument in arguments if "workflowtemplate/" in argument
    )
    assignments = (
        next_argument for argument, next_argument in pairwise(arguments) if argument == "-p"
    )
    return template, dict(pair.split("=", 1) for pair in assignments)


def simulate_argo_submit(arguments):
    template, parameters = parse_submit_arguments(arguments)
    if not EXTERNAL_SERVICE_PATTERN.search(" ".join(arguments)):
        product = get_product(template.removeprefix("treecensus-"))
        url, _ = entrypoints.plan_run(product.name, parameters, "workflow")
        for step in product.step_versions:
            status = treecensus.step(step, url.partition("/runs/")[0], parameters["name"])
        assert status.totals["dead_trees"] > 0


def test_documented_workflow_parameters_exist():
    templates = {
        document["metadata"]["name"]: document["spec"].get("arguments", {}).get("parameters", [])
        for file in (ROOT / "workflows").glob("*.yaml")
        for document in yaml.safe_load_all(file.read_text())
    }
    assert len(list_documented_commands("argo")) >= 3
    for page, arguments in list_documented_commands("argo"):
        template, parameters = parse_submit_arguments(arguments)
        assert parameters.keys() <= {parameter["name"] for parameter in templates[template]}, page


def test_documented_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    documented_targets = {
        target
        for page in PAGES
        for target in re.findall(r"(?m)(?:^|`)make ([\w-]+)", page.read_text())
    }
    assert {"demo", "test"} <= documented_targets <= set(targets)


@pytest.mark.parametrize(
    ("name", "product", "config_attribute"),
    [
        ("california", "dead-trees", "config_class"),
        ("africa", "tree-cover", "config_class"),
        ("train-bundled-model", "dead-trees", "train_config_class"),
        ("train-bundled-cover-model", "tree-cover", "train_config_class"),
    ],
)
def test_example_config_is_valid(name, product, config_attribute):
    overrides = {} if config_attribute == "config_class" else {"out": "model.safetensors"}
    settings = load_config(
        getattr(get_product(product), config_attribute), ROOT / f"examples/{name}.yaml", overrides
    )
    assert settings.imagery

"""Internal commands run by WorkflowTemplate pods; they are versioned with the templates."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer

import treecensus
from treecensus.cli import display
from treecensus.errors import format_error

app = Typer()
TextOption = Annotated[str, Option()]
IndexOption = Annotated[int, Option(min=0)]
OutputDirectory = Annotated[
    Path, Option(help="The directory from which Argo reads output parameters.")
]


@contextmanager
def _write_termination_log(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        path.write_text(f"{format_error(error):.3500}", encoding="utf-8")
        raise


@app.callback()
def _handle_global_options(
    context: Context,
    termination_log: Annotated[
        Path | None,
        Option(
            envvar="TREECENSUS_TERMINATION_LOG",
            help="The file to write errors to, for Argo to display.",
        ),
    ] = None,
) -> None:
    if termination_log:
        context.with_resource(_write_termination_log(termination_log))


@app.command()
def plan(
    product: str, parameters: TextOption, workflow: TextOption, outputs: OutputDirectory
) -> None:
    from treecensus.runners.argo import entrypoints
    from treecensus.runners.argo.parameters import parse_parameters

    url, batch_count = entrypoints.plan_run(product, parse_parameters(parameters), workflow)
    (outputs / "plan").write_text(url, encoding="utf-8")
    (outputs / "batches").write_text(str(batch_count), encoding="utf-8")


@app.command()
def groups(
    plan: TextOption, workflow: TextOption, batch: IndexOption, outputs: OutputDirectory
) -> None:
    from treecensus.runners.argo import entrypoints

    (outputs / "groups").write_text(
        entrypoints.list_groups(plan, workflow, batch), encoding="utf-8"
    )


@app.command()
def step(name: str, plan: TextOption, tiles: TextOption, attempt: IndexOption = 0) -> None:
    """Run a step for --tiles, which is one tile name or a JSON list of names."""
    from treecensus.runners.argo import entrypoints

    entrypoints.run_step(plan, name, re.findall(r"\w+", tiles), attempt)


@app.command()
def summarize(plan: TextOption) -> None:
    from treecensus.runners.argo import entrypoints

    entrypoints.summarize_run(plan)


@app.command()
def conclude(plan: TextOption, workflow: TextOption) -> None:
    from treecensus.runners.argo import entrypoints

    if plan:
        entrypoints.record_outcome(plan, workflow)
    else:
        display.stderr.print("Nothing was planned, so there is nothing to record.")


@app.command()
def train(parameters: TextOption) -> None:
    from treecensus.runners.argo import entrypoints
    from treecensus.runners.argo.parameters import parse_parameters

    display.print_scores(
        treecensus.train(**entrypoints.build_training_kwargs(parse_parameters(parameters)))
    )


@app.command()
def fire(parameters: TextOption) -> None:
    from treecensus.runners.argo import entrypoints
    from treecensus.runners.argo.parameters import parse_parameters

    entrypoints.write_fire_report(parse_parameters(parameters))

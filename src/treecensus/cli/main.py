"""Entry point of the `treecensus` command."""

import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from treecensus import runtime
from treecensus.cli import (
    argo,
    change,
    display,
    maintenance,
    options,
    report,
    runs,
    server,
    training,
    validation,
)
from treecensus.errors import (
    TreecensusError,
    collect_partial_run_warnings,
    format_error,
    redact_secrets,
)

_PIXEL_COMMANDS = ("change", "demo", "plan", "pod", "run", "step", "train")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(runs.demo)
app.command("run", help="Plan a run, and execute its pending tasks.")(runs.plan_or_run_pipeline)
app.command("plan", help="Validate the input and list the tiles, without running.")(
    runs.plan_or_run_pipeline
)
_COMMANDS: list[Callable[..., None]] = [
    *(runs.step, runs.status, runs.export, training.train, training.evaluate, training.card),
    *(report.report, change.change),
    *(validation.validate, validation.sample, validation.estimate, validation.suggest),
    *(maintenance.verify, maintenance.prune, maintenance.history, server.serve, server.index),
]
_COMMAND_CLASSES = {
    "train": options.defer_help("network", training.describe_networks),
    "validate": options.defer_help("kind", validation.describe_kinds),
}
for command in _COMMANDS:
    app.command(cls=_COMMAND_CLASSES.get(command.__name__))(command)


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def fire(context: typer.Context) -> None:
    """Predict, fit and validate post-fire tree mortality."""
    # Imported lazily: its options are generated from its config models, which would slow the
    # startup of every other command.
    from treecensus.cli.fire import app as fire_app

    fire_app(context.args, prog_name="treecensus fire")


app.add_typer(argo.app, name="pod", hidden=True)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        display.stdout.print(version("treecensus"))
        raise typer.Exit


@app.callback()
def _handle_global_options(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Map every tree, living or dead, across a state or a continent."""
    if context.invoked_subcommand in _PIXEL_COMMANDS:
        runtime.configure_allocator()


def _run_command(arguments: list[str] | None) -> None:
    """Run a command; for a partial run, exit with 1 after it has written its results."""
    with collect_partial_run_warnings() as messages:
        try:
            app(arguments, prog_name="treecensus")
        except SystemExit as exit_error:
            for message in messages:
                display.stderr.print(f"Warning: {message}", style="yellow")
            sys.exit(exit_error.code or int(bool(messages)))


@runtime.isolate_call
def main(arguments: list[str] | None = None) -> None:
    """Run the CLI; exit with 0 on success, 2 on invalid input or config, and 1 otherwise."""
    display.configure_logging()
    as_json = runtime.configure_json_logging()
    try:
        _run_command(arguments)
    except (TreecensusError, OSError, ModuleNotFoundError) as error:
        if as_json:
            logging.getLogger(__name__).error("%s", format_error(error))
        else:
            display.stderr.print(f"Error: {format_error(error)}", style="red")
        sys.exit(getattr(error, "exit_status", 1))
    except Exception:  # The default traceback could contain a signed URL.
        display.stderr.print(redact_secrets(traceback.format_exc()))
        sys.exit(1)


def run_and_exit() -> None:
    """Run `main`, then exit without interpreter cleanup, which takes about 1 s with torch."""
    # torch and numba allocate a million long-lived objects, so frequent GC passes are wasted.
    gc.set_threshold(200_000)
    try:
        main()
    except SystemExit as exit_error:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(int(exit_error.code or 0))

"""The `treecensus fire` commands, whose options are generated from the config models."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Annotated, Any

from pydantic.fields import FieldInfo
from typer import Argument, Option, Typer

from treecensus.cli import display, options
from treecensus.config import BaseConfig
from treecensus.fire.command_config import (
    CompareJobConfig,
    FitJobConfig,
    PredictJobConfig,
    ReportJobConfig,
    ValidateJobConfig,
)
from treecensus.fire.config import StemTableConfig

if TYPE_CHECKING:
    from pandas import DataFrame

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    help="Predict, fit and validate post-fire tree mortality.",
)
_REPEATABLE_OPTIONS = ("columns", "species_as", "status_as")
_DIRECTORY_HELP = "The output directory, local or s3://"


def _build_annotation(name: str, field: FieldInfo, description: str | None) -> Any:
    default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    hide_default = field.is_required() or default is None or field.annotation is bool
    help_text = f"{description or field.description}." + (
        "" if hide_default else f" Default: {default}."
    )
    if name == "trees":
        return Annotated[str | None, Argument(help=help_text, show_default=False)]
    panel = "Input table" if name in StemTableConfig.model_fields or name == "sheet" else None
    option = Option(help=help_text, rich_help_panel=panel, show_default=False)
    if field.annotation is bool:
        return Annotated[bool | None, option]
    return Annotated[list[str] | None if name in _REPEATABLE_OPTIONS else str | None, option]


def _register_command(
    config_class: type[BaseConfig], out_help: str
) -> Callable[[Callable[..., None]], None]:
    def register_function(function: Callable[..., None]) -> None:
        def run_command(**values: Any) -> None:
            joined = {name: ",".join(values[name] or ()) or None for name in _REPEATABLE_OPTIONS}
            function(**values | joined)

        annotations = {"config": options.Config} | {
            name: _build_annotation(name, field, out_help if name == "out" else None)
            for name, field in config_class.model_fields.items()
        }
        run_command.__signature__ = Signature(  # type: ignore[attr-defined]
            [
                Parameter(n, Parameter.KEYWORD_ONLY, default=None, annotation=a)
                for n, a in annotations.items()
            ]
        )
        app.command(function.__name__, help=function.__doc__)(run_command)

    return register_function


def _print_table(table: DataFrame) -> None:
    display.stdout.print(table.to_string(index=False, na_rep="", float_format="{:z,.3f}".format))


def _print_overall_scores(scores: DataFrame) -> None:
    overall = scores[scores["species"] == "all"]
    if len(overall):
        _print_table(overall[["model", "trees", "accuracy_pct", "auc", "log_loss", "delta_aic"]])


@_register_command(PredictJobConfig, "The CSV file to write, local or s3://")
def predict(**settings: Any) -> None:
    """Add each tree's probability of mortality to a table."""
    from treecensus.fire import commands

    probabilities = commands.predict(**settings)["p_mortality"]
    display.stdout.print(
        f"{probabilities.sum():,.1f} deaths are expected among {probabilities.count():,} trees."
    )


@_register_command(FitJobConfig, "The JSON file to write, local or s3://")
def fit(**settings: Any) -> None:
    """Fit local models to each species."""
    from treecensus.fire import commands

    _print_table(commands.fit(**settings).summary())


@_register_command(ValidateJobConfig, _DIRECTORY_HELP)
def validate(**settings: Any) -> None:
    """Cross-validate FOFEM and local models, for trees, diameter classes and quadrats."""
    from treecensus.fire import commands

    _print_overall_scores(commands.validate(**settings).scores)


@_register_command(ReportJobConfig, _DIRECTORY_HELP)
def pattern(**settings: Any) -> None:
    """Measure clumps, K and g(r) before and after the fire, with simulation envelopes."""
    from treecensus.fire import commands

    _print_table(commands.pattern(**settings).summary)


@_register_command(ReportJobConfig, _DIRECTORY_HELP)
def report(**settings: Any) -> None:
    """Run the full analysis, and write its tables and figures as report.html."""
    from treecensus.fire import commands

    _print_overall_scores(commands.report(**settings).validation.scores)


@_register_command(CompareJobConfig, _DIRECTORY_HELP)
def compare(**settings: Any) -> None:
    """Compare a stem map's expected deaths with the crowns of a dead-trees run."""
    from treecensus.fire import commands

    result = commands.compare(**settings)
    plots = result.comparison.plots
    expected, detected = plots["expected_deaths"].sum(), plots["crowns_buffered"].sum()
    display.stdout.print(
        f"Of {plots['trees'].sum():,} trees above the minimum DBH, {expected:,.1f} are expected "
        f"to die. The run has {detected:,.0f} dead crowns in and around their plots: "
        f"{abs(detected - expected):,.1f} {'more' if detected > expected else 'fewer'}.\nExpected "
        f"mortality: {result.item}"
    )


@app.command()
def example(
    out: Annotated[str, Argument(help="The CSV file to write.", show_default=False)],
    stems: Annotated[
        int, Option(help="The number of stems. The plot area scales with it.")
    ] = 34_174,
    seed: int = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a synthetic burned stand as sample input for the other commands."""
    from treecensus.fire import commands

    commands.example(out, stems, seed, overwrite=overwrite)

"""The `treecensus fire` commands as functions. Keyword settings override the config file's."""

from collections.abc import Iterable, Mapping
from os import fspath
from typing import TYPE_CHECKING, Any

import pandas as pd

from treecensus.config import list_input_urls, load_config
from treecensus.errors import InputError
from treecensus.fire.command_config import (
    CompareJobConfig,
    FitJobConfig,
    JobFilesConfig,
    PredictJobConfig,
    ReportJobConfig,
    ValidateJobConfig,
)
from treecensus.fire.config import FOFEM_VARIANTS
from treecensus.fire.models import Models
from treecensus.fire.readers import read_sheet
from treecensus.io.store import Store, read_input
from treecensus.io.store.outputs import OutputWriter
from treecensus.io.tables.writer import serialize_csv
from treecensus.runtime import isolate_call
from treecensus.typing import PathOrUrl

if TYPE_CHECKING:
    from treecensus.fire.patterns import PatternResult
    from treecensus.fire.reporting import FireReport
    from treecensus.fire.run_comparison import RunComparison
    from treecensus.fire.validation import CrossValidationResult

_VALIDATION_TABLES = ("table_1", "table_2", "scores", "errors", "calibration", "kinds", "scales")
_PATTERN_TABLES = ("summary", "curves", "clumps")
_COMPARISON_TABLES = ("plots", "quadrats", "scales", "trees")
_VALIDATION_FILES = (
    *(f"{name}.csv" for name in (*_VALIDATION_TABLES, "predictions", "coefficients")),
    "validated_models.json",
    "notes.txt",
)
_PATTERN_FILES = tuple(f"pattern_{name}.csv" for name in _PATTERN_TABLES)


@isolate_call
def predict(config: PathOrUrl | None = None, **settings: Any) -> pd.DataFrame:
    """Write the table, with each tree's probability of mortality, to the CSV file `out`."""
    from treecensus.fire.prediction import predict_table

    job = load_config(PredictJobConfig, config, settings)
    writer = _check_output_file("fire predict", job, config, ".csv")
    predictions = predict_table(_read_trees(job), _load_model(job.model), job)
    writer.write_bytes(job.out, serialize_csv(predictions))
    return predictions


@isolate_call
def fit(config: PathOrUrl | None = None, **settings: Any) -> Models:
    """Write local models to the JSON file `out`."""
    from treecensus.fire.dataset import fit_table

    job = load_config(FitJobConfig, config, settings)
    writer = _check_output_file("fire fit", job, config, ".json")
    models = fit_table(_read_trees(job), job)
    writer.write_bytes(job.out, models.to_json().encode())
    return models


@isolate_call
def validate(config: PathOrUrl | None = None, **settings: Any) -> CrossValidationResult:
    """Write the cross-validation tables to the directory `out`."""
    from treecensus.fire.validation import validate_table

    job = load_config(ValidateJobConfig, config, settings)
    writer = _check_output_directory(job, config, _VALIDATION_FILES)
    validation = validate_table(_read_trees(job), _load_saved_models(job.model), job)
    _write_directory(job, writer, _serialize_validation(validation))
    return validation


@isolate_call
def pattern(config: PathOrUrl | None = None, **settings: Any) -> PatternResult:
    """Write clumps, K and g(r) with their envelopes to the directory `out`."""
    from treecensus.fire.simulation import analyse_table_patterns

    job = load_config(ReportJobConfig, config, settings)
    writer = _check_output_directory(job, config, [*_PATTERN_FILES, "pattern_notes.txt"])
    patterns = analyse_table_patterns(_read_trees(job), _load_saved_models(job.model), job)
    files = _serialize_patterns(patterns) | {"pattern_notes.txt": _encode_lines(patterns.notes)}
    _write_directory(job, writer, files)
    return patterns


@isolate_call
def report(config: PathOrUrl | None = None, **settings: Any) -> FireReport:
    """Write report.html and the files of `validate` and `pattern` to the directory `out`."""
    from treecensus.fire.reporting import build_fire_report

    job = load_config(ReportJobConfig, config, settings)
    writer = _check_output_directory(
        job, config, [*_VALIDATION_FILES, *_PATTERN_FILES, "report.html"]
    )
    title = Store.split_url(job.trees)[1]
    result = build_fire_report(_read_trees(job), _load_saved_models(job.model), title, job)
    files = _serialize_validation(result.validation) | _serialize_patterns(result.patterns)
    _write_directory(job, writer, files | {"report.html": result.html.encode()})
    return result


@isolate_call
def compare(config: PathOrUrl | None = None, **settings: Any) -> RunComparison:
    """Compare expected deaths with a run's crowns; write tables to `out` and publish a COG."""
    from treecensus.fire.run_comparison import compare_with_run
    from treecensus.pipeline.output_protection import create_output_writer
    from treecensus.pipeline.plan import Run

    job = load_config(CompareJobConfig, config, settings)
    run, inputs = Run.open(job.store, job.name), list_input_urls(job, config)
    writer = create_output_writer("fire compare", [run], inputs, overwrite=job.overwrite)
    urls = {name: Store(job.out).get_href(f"crowns_{name}.csv") for name in _COMPARISON_TABLES}
    writer.check(urls.values())
    result = compare_with_run(_read_trees(job), _load_model(job.model), job)
    for name, url in urls.items():
        table = result.trees if name == "trees" else getattr(result.comparison, name)
        writer.write_bytes(url, result.completeness.encode_csv(table))
    result.completeness.warn_if_partial()
    return result


@isolate_call
def example(out: PathOrUrl, stems: int, seed: int, *, overwrite: bool = False) -> None:
    """Write a synthetic burned stand."""
    from treecensus.fire.synthetic import generate_burned_stand

    _check_suffix(url := fspath(out), ".csv")
    writer = OutputWriter("fire example", overwrite=overwrite)
    writer.write_bytes(url, serialize_csv(generate_burned_stand(stems, seed)))


def _read_trees(
    job: PredictJobConfig | FitJobConfig | ValidateJobConfig | ReportJobConfig | CompareJobConfig,
) -> pd.DataFrame:
    return read_sheet(job.trees, job.sheet, (job.columns or {}).values())


def _load_model(name: str) -> str | Models:
    if name.lower() in FOFEM_VARIANTS:
        return name.lower()
    content = read_input(
        name, f"model (which may be {' or '.join(FOFEM_VARIANTS)}) or file of models"
    )
    return Models.from_json(content, name)


def _load_saved_models(name: str | None) -> Models | None:
    if isinstance(model := _load_model(name) if name else None, str):
        raise InputError(
            f"For this command, --model expects a file of fitted models, got {model}. Use "
            f"--models {model}."
        )
    return model


def _serialize_validation(validation: CrossValidationResult) -> dict[str, bytes]:
    tables = {name: getattr(validation, name) for name in (*_VALIDATION_TABLES, "predictions")}
    tables["coefficients"] = validation.models.coefficients()
    files = {f"{name}.csv": serialize_csv(table) for name, table in tables.items()}
    files["validated_models.json"] = validation.models.to_json().encode()
    return files | {"notes.txt": _encode_lines(validation.notes)}


def _encode_lines(notes: list[str]) -> bytes:
    return "".join(f"{note}\n" for note in notes).encode()


def _serialize_patterns(patterns: PatternResult | None) -> dict[str, bytes]:
    """Serialize the tables; if `patterns` is None, return empty ones to replace stale files."""
    return {
        f"pattern_{name}.csv": serialize_csv(getattr(patterns, name)) if patterns else b"pattern\n"
        for name in _PATTERN_TABLES
    }


def _check_suffix(url: str, suffix: str) -> None:
    if not url.lower().endswith(suffix):
        raise InputError(f"The output {url} must be a {suffix} file.")


def _check_output_file(
    command: str, job: JobFilesConfig, config: PathOrUrl | None, suffix: str
) -> OutputWriter:
    _check_suffix(job.out, suffix)
    return _check_outputs(command, job, config, [job.out])


def _check_output_directory(
    job: JobFilesConfig, config: PathOrUrl | None, names: Iterable[str]
) -> OutputWriter:
    """Check as `fire report`, because `validate` and `pattern` write subsets of its files."""
    return _check_outputs("fire report", job, config, map(Store(job.out).get_href, names))


def _check_outputs(
    command: str, job: JobFilesConfig, config: PathOrUrl | None, urls: Iterable[str]
) -> OutputWriter:
    writer = OutputWriter(
        command, overwrite=job.overwrite, list_inputs=lambda: list_input_urls(job, config)
    )
    writer.check(urls)
    return writer


def _write_directory(job: JobFilesConfig, writer: OutputWriter, files: Mapping[str, bytes]) -> None:
    directory = Store(job.out)
    for filename, content in files.items():
        writer.write_bytes(directory.get_href(filename), content)

"""Public API for validating a run against reference data. Keywords are named after the flags.

Each function issues a PartialRunWarning for a partial run, after it has written its files.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from typing import Any

import pandas as pd

from treecensus.analysis.validation.config import EstimateConfig, SampleConfig, SuggestConfig
from treecensus.analysis.validation.estimates import SAMPLE_KIND, estimate_zones, find_samples
from treecensus.analysis.validation.export import check_output_url, save_dataframe
from treecensus.analysis.validation.geopackage import (
    CROWNS_LAYER,
    check_geopackage_suffix,
    write_geopackage,
)
from treecensus.analysis.validation.patches import list_image_urls, suggest_patches
from treecensus.analysis.validation.references import get_filename
from treecensus.analysis.validation.results import ValidationResult, read_results, save_result
from treecensus.analysis.validation.sample_labels import read_sample_labels
from treecensus.analysis.validation.sampling import (
    build_sample_layers,
    compute_zones_key,
    draw_sample,
)
from treecensus.analysis.validation.strata import PLOTS, POINTS
from treecensus.config import BaseConfig, list_input_urls, load_config
from treecensus.errors import InputError
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store.outputs import OutputWriter
from treecensus.io.vector.labels import AREAS_LAYER
from treecensus.pipeline.output_protection import create_output_writer
from treecensus.pipeline.plan import Run
from treecensus.pipeline.run_reader import RunReader
from treecensus.products.base import Product
from treecensus.products.registry import open_run
from treecensus.runtime import isolate_call
from treecensus.sources.ancillary.zones import read_zones
from treecensus.typing import PathOrUrl

SAMPLE_LAYERS = (POINTS.units, PLOTS.units, CROWNS_LAYER)


@isolate_call
def validate(
    kind: str,
    reference: PathOrUrl | Sequence[PathOrUrl],
    store: PathOrUrl,
    name: str,
    *,
    out: PathOrUrl | None = None,
    details: PathOrUrl | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> ValidationResult:
    """Compare a run with reference data, and store the result with the run.

    `kind` names one of the validators of the run's product. The result's `table` is also saved to
    `out`, and its `details` to `details`.
    """
    with _open_reader(store, name) as (product, reader):
        validators = product.load_required(product.load_validators, "validate")
        if (validator := validators.get(kind)) is None:
            raise InputError(
                f"Unknown validation {kind} for the {product.name} run {name}. "
                f"Its validations are {', '.join(validators)}."
            )
        config, urls = load_config(validator.config_class, None, settings), _to_urls(reference)
        if len(urls) > 1 and not validator.accepts_multiple:
            raise InputError(f"`validate {kind}` expects one file or directory, got {len(urls)}.")
        inputs = list_input_urls(config, *urls)
        writer = create_output_writer("validate", [reader.run], inputs, overwrite=overwrite)
        table_urls = _check_table_urls(writer, table=out, details=details)
        tables = validator.function(reader, urls if validator.accepts_multiple else urls[0], config)
        filenames = ", ".join(map(get_filename, urls))
        parameters = _serialize_settings(config, validator.file_settings, reference=filenames)
        result = save_result(reader, kind, f"{validator.title} {filenames}", parameters, tables)
    return _export_tables(result, reader, writer, table_urls)


@isolate_call
def sample(
    out: PathOrUrl, store: PathOrUrl, name: str, *, overwrite: bool = False, **settings: Any
) -> ValidationResult:
    """Draw a stratified random sample as a GeoPackage to label; its `table` lists the strata."""
    config = load_config(SampleConfig, None, settings)
    check_geopackage_suffix(out := fspath(out))
    zones = read_zones(config.zones, config.zone_field) if config.zones else None
    with _open_reader(store, name) as (product, reader):
        spec = product.load_required(product.load_sampling_spec, "sample")
        inputs = list_input_urls(config)
        writer = create_output_writer(
            "sample", [reader.run], inputs, overwrite=overwrite, layers=SAMPLE_LAYERS
        )
        writer.check([out])
        tables = draw_sample(reader, spec, zones, config)
        parameters = _serialize_settings(config, ["zones"], zones_key=compute_zones_key(zones))
        result = save_result(reader, SAMPLE_KIND, "A stratified random sample", parameters, tables)
        layers = build_sample_layers(spec, result.id.partition("-")[2], result.details)
        write_geopackage(out, reader, layers, writer)
    reader.results.completeness.warn_if_partial()
    return result


@isolate_call
def estimate(
    labelled: PathOrUrl | Sequence[PathOrUrl],
    store: PathOrUrl,
    name: str,
    *,
    out: PathOrUrl | None = None,
    details: PathOrUrl | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> ValidationResult:
    """Estimate areas, counts and accuracies with 95 % intervals from labelled samples.

    The result's `table` is also saved to `out`, and its `details` to `details`.
    """
    config, urls = load_config(EstimateConfig, None, settings), _to_urls(labelled)
    with _open_reader(store, name) as (product, reader):
        spec = product.load_required(product.load_sampling_spec, "estimate")
        inputs = list_input_urls(config, *urls)
        writer = create_output_writer("estimate", [reader.run], inputs, overwrite=overwrite)
        table_urls = _check_table_urls(writer, table=out, details=details)
        labels = read_sample_labels(urls, spec)
        samples = find_samples(reader, labels, config)
        tables = estimate_zones(reader, spec, samples, labels, config)
        title = f"Estimates with 95 % intervals, from {', '.join(map(get_filename, urls))}"
        parameters = _serialize_settings(
            config, ["zones"], samples=[result.id for result in samples]
        )
        result = save_result(reader, "estimate", title, parameters, tables, samples[0])
    return _export_tables(result, reader, writer, table_urls)


@isolate_call
def suggest(
    out: PathOrUrl, store: PathOrUrl, name: str, *, overwrite: bool = False, **settings: Any
) -> pd.DataFrame:
    """Write the patches to label next to a GeoPackage for `train`, and return their table."""
    settings["labels"] = _to_urls(settings["labels"]) if settings.get("labels") else None
    config = load_config(SuggestConfig, None, settings)
    check_geopackage_suffix(out := fspath(out))
    with _open_reader(store, name) as (product, reader):
        spec = product.load_required(product.load_sampling_spec, "suggest")
        inputs, layers = list_input_urls(config), (AREAS_LAYER, CROWNS_LAYER)
        writer = create_output_writer(
            "suggest", [reader.run], inputs, overwrite=overwrite, layers=layers
        )
        writer.check([out, *list_image_urls(out, config)])
        table = suggest_patches(reader, spec, out, config, writer)
    reader.results.completeness.warn_if_partial()
    return table


@isolate_call
def findings(store: PathOrUrl, name: str, *, earlier: bool = False) -> list[ValidationResult]:
    """List the validations, samples and estimates of a run's map (`earlier`: of all maps)."""
    if earlier:
        return read_results(Run.open(fspath(store), name), None)
    with _open_reader(store, name) as (_, reader):
        reader.results.completeness.warn_if_partial()
        return read_results(reader.run, reader.map_version)


@contextmanager
def _open_reader(store: PathOrUrl, name: str) -> Iterator[tuple[Product, RunReader]]:
    product, run = open_run(store, name)
    with RasterPool() as pool:
        yield product, RunReader(product, run, pool)


def _check_table_urls(writer: OutputWriter, **locations: PathOrUrl | None) -> dict[str, str]:
    """Check and return the specified output URLs, keyed by ValidationResult attribute."""
    urls = {attribute: fspath(location) for attribute, location in locations.items() if location}
    for url in urls.values():
        check_output_url(url)
    writer.check(urls.values())
    return urls


def _export_tables(
    result: ValidationResult, reader: RunReader, writer: OutputWriter, urls: dict[str, str]
) -> ValidationResult:
    completeness = result.partial_run or reader.results.completeness
    for attribute, url in urls.items():
        save_dataframe(getattr(result, attribute), url, writer, completeness)
    completeness.warn_if_partial()
    return result


def _to_urls(locations: PathOrUrl | Sequence[PathOrUrl]) -> list[str]:
    urls = [locations] if isinstance(locations, str | PathLike) else locations
    if not urls:
        raise InputError("No input file was specified.")
    return list(dict.fromkeys(fspath(url) for url in urls))


def _serialize_settings(
    config: BaseConfig, file_settings: Sequence[str], **extra_fields: Any
) -> dict[str, Any]:
    """Serialize `config` for the catalog, reducing file paths to names for privacy."""
    parameters = config.model_dump(mode="json")
    filenames = {key: get_filename(parameters[key]) for key in file_settings if parameters[key]}
    return parameters | filenames | extra_fields

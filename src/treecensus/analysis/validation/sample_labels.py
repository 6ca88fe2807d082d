"""Reading of a labelled sample from a vector file or a spreadsheet."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyogrio
from pyogrio.errors import DataLayerError, DataSourceError

from treecensus.analysis.validation.geopackage import CROWNS_LAYER
from treecensus.analysis.validation.references import is_spreadsheet
from treecensus.analysis.validation.spec import SamplingSpec
from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT
from treecensus.io.tables.columns import read_columns
from treecensus.io.tables.names import normalize_name
from treecensus.io.vector.datasets import open_local_datasets
from treecensus.io.vector.labels import read_crowns
from treecensus.io.vector.polygons import DEFAULT_LIMITS
from treecensus.sources.ancillary.fields import find_field, to_strings
from treecensus.typing import GeometryArray

_FILE_DESCRIPTION = "labelled sample"
_COLUMN_ALIASES = {
    "id": "sample_id",
    "label": "labels answer reference class",
    "count": "counts trees",
}
_UNIT_ID_PATTERN = re.compile(r"'?([0-9a-f]{8})-((point|plot)\d+)")
_YES_WORDS = ("yes", "y", "true", "t")
_NO_WORDS = ("no", "n", "false", "f", "none", "other", "background")
_UNSURE_WORDS = ("", "unsure", "unknown", "unclear", "cloud", "skip", "na", "nan", "null")


class SampleLabels(NamedTuple):
    """A labelled sample; `labels` has `sample`, `unit` and `answer` (NaN if unlabelled)."""

    labels: pd.DataFrame
    outlines: GeometryArray


def read_sample_labels(urls: Sequence[str], spec: SamplingSpec) -> SampleLabels:
    word_values = dict.fromkeys((*_YES_WORDS, *spec.positive_labels), 1.0)
    word_values |= dict.fromkeys((*_NO_WORDS, *spec.negative_labels), 0.0)
    rows, outlines = [], [np.empty(0, object)]
    for url in urls:
        tables = (
            {"": read_columns(url, _FILE_DESCRIPTION, _COLUMN_ALIASES, ("label", "count")).texts}
            if is_spreadsheet(url)
            else _read_label_layers(url)
        )
        file_rows = [
            row for table in tables.values() for row in _parse_label_rows(url, table, word_values)
        ]
        if not file_rows:
            raise InputError(f"{url} has no column `id` with the ids that `sample` wrote.")
        rows += file_rows
        if CROWNS_LAYER in tables:
            outlines.append(read_crowns(f"{url}#{CROWNS_LAYER}").to_crs(LONLAT))
    labels = pd.DataFrame(rows, columns=["sample", "unit", "answer"])
    ranges = labels.groupby(["sample", "unit"])["answer"].agg(["min", "max"]).reset_index()
    for conflict in ranges[ranges["min"] < ranges["max"]].itertuples():
        raise InputError(
            f"{conflict.sample}-{conflict.unit} has conflicting labels: {conflict.min:g} and "
            f"{conflict.max:g}."
        )
    return SampleLabels(
        ranges.rename(columns={"min": "answer"}).drop(columns="max"), np.concatenate(outlines)
    )


def _read_label_layers(url: str) -> dict[str, pd.DataFrame]:
    """Read the label columns of each non-empty layer as text, ignoring the geometries."""
    tables = {}
    with (
        open_local_datasets(url, _FILE_DESCRIPTION, DEFAULT_LIMITS.bytes) as paths,
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            for path in paths:
                for layer, _ in pyogrio.list_layers(path):
                    rows = pyogrio.read_dataframe(path, layer=layer, read_geometry=False)
                    fields = {
                        n: find_field(rows, n, *aliases.split())
                        for n, aliases in _COLUMN_ALIASES.items()
                    }
                    if pyogrio.read_info(path, layer=layer)["features"]:
                        texts = {
                            n: to_strings(rows[fields[n]].to_numpy()) for n in fields if fields[n]
                        }
                        tables[layer.lower()] = pd.DataFrame(texts)
        except (DataSourceError, DataLayerError) as error:
            raise InputError(f"Cannot read the {_FILE_DESCRIPTION} {url}: {error}") from None
    return tables


def _parse_label_rows(
    url: str, table: pd.DataFrame, word_values: dict[str, float]
) -> Iterator[tuple[str, str, float]]:
    if "id" not in table or not table["id"].str.lower().str.fullmatch(_UNIT_ID_PATTERN).any():
        return
    if len(table.columns) == 1:
        raise InputError(f"{url} has no column `label` or `count`.")
    for row in table.to_dict("records"):
        if id_match := _UNIT_ID_PATTERN.fullmatch(row["id"].lower()):
            is_point = id_match[3] == "point"
            column, fallback_column = ("label", "count") if is_point else ("count", "label")
            text = row.get(column) or row.get(fallback_column, "")
            value = _parse_label(text, word_values if is_point else {"none": 0.0})
            if value is None or value < 0 or value % 1 > 0 or (is_point and value > 1):
                expected = "yes or no" if is_point else "a whole number"
                raise InputError(
                    f"{url}, {row['id']}: expected {expected} (or `unsure`), got {text!r}."
                )
            yield id_match[1], id_match[2], value
        elif row["id"] and (row.get("label") or row.get("count")):
            raise InputError(
                f"{url} has a label for {row['id']!r}, which is not a valid sample unit id."
            )


def _parse_label(text: str, word_values: dict[str, float]) -> float | None:
    # Exactly three decimals are ambiguous with a thousands separator.
    if re.fullmatch(r"[+-]?\d{1,6}([.,]\d{1,2}|[.,]\d{4,})?([eE]\+?0?\d)?|0[.,]000", text):
        return float(text.replace(",", "."))
    word = normalize_name(text)
    return np.nan if word in _UNSURE_WORDS else word_values.get(word)

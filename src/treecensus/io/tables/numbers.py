"""Parsing of numbers with decimal commas, thousands separators or unit suffixes."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treecensus.typing import FloatArray

MISSING_VALUES = {"", "na", "n/a", "nan", "null", "none", "-", "."}
_PLAIN_NUMBER_PATTERN = r"-?[0-9]+(?:\.[0-9]+)?"
_NUMBER_PATTERN = re.compile(r"([+-]?[\d.,' ]*\d[.]?(?:e[+-]?\d+)?) *([a-z%]*)\.?")
_GROUPED_PATTERNS = {
    point: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+(?:[{point}]\d+)?")
    for point, marks in ((".", ",' "), (",", ".' "))
}


class ParsedNumbers(NamedTuple):
    """The numeric values of a column, with NaN for blank or invalid cells."""

    values: FloatArray
    is_invalid: NDArray[np.bool_]
    # The unit suffix of each cell, or "".
    units: NDArray[np.object_]
    # The alternative value of an ambiguous cell such as 1,234, otherwise NaN.
    alternatives: FloatArray


def factorize_texts(column: pd.Series) -> tuple[NDArray[np.int64], pd.Series]:
    """Return each row's code and the unique values of `column` as stripped strings."""
    codes, unique_values = pd.factorize(column, use_na_sentinel=False)
    texts = pd.Series(np.asarray(unique_values, object), dtype=object)
    return codes, texts.where(texts.notna(), "").astype(str).str.strip()


def parse_numbers(column: pd.Series, resolve_unit: Callable[[str], str | None]) -> ParsedNumbers:
    """Parse `column`. `resolve_unit` maps a suffix to its unit, or to None if not allowed."""
    if pd.api.types.is_float_dtype(column) or pd.api.types.is_integer_dtype(column):
        values = column.to_numpy(float, na_value=np.nan, copy=True)
        nans = np.full(len(values), np.nan)
        return ParsedNumbers(values, np.isinf(values), np.full(len(values), "", object), nans)
    codes, texts = factorize_texts(column)
    # Parse each cell twice: with a decimal point and with a decimal comma.
    candidates = np.full((len(texts), 2), np.nan)
    units, is_blank = np.full(len(texts), "", object), np.zeros(len(texts), bool)
    is_plain = texts.str.fullmatch(_PLAIN_NUMBER_PATTERN).to_numpy(bool)
    if is_plain.all():
        candidates[:] = texts.to_numpy(object).astype(float)[:, None]
    else:
        for index, cell in enumerate(texts.tolist()):
            text = unicodedata.normalize("NFKC", cell).lower().replace("\N{MINUS SIGN}", "-")
            is_blank[index] = text in MISSING_VALUES
            match = _NUMBER_PATTERN.fullmatch(text)
            if match and (not match[2] or resolve_unit(match[2])):
                candidates[index] = _parse_number(match[1], "."), _parse_number(match[1], ",")
                units[index] = resolve_unit(match[2]) or ""
    valid_with_point, valid_with_comma = np.isfinite(candidates).T
    # If both parses are valid, the one with decimals is the smaller.
    is_ambiguous = valid_with_point & valid_with_comma & (candidates[:, 0] != candidates[:, 1])
    values = np.where(valid_with_point, candidates[:, 0], candidates[:, 1])
    alternatives = np.full(len(texts), np.nan)
    has_points = (valid_with_point & ~valid_with_comma).any()
    has_commas = (valid_with_comma & ~valid_with_point).any()
    if has_commas and not has_points:
        values[is_ambiguous] = candidates[is_ambiguous, 1]
    elif has_commas or not has_points:
        pairs = candidates[is_ambiguous]
        sorted_pairs = np.take_along_axis(pairs, np.argsort(np.abs(pairs), axis=1), 1)
        values[is_ambiguous], alternatives[is_ambiguous] = sorted_pairs.T
        if not texts.str.contains(",", regex=False).any():
            alternatives[:] = np.nan
    is_invalid = ~np.isfinite(values) & ~is_blank
    return ParsedNumbers(values[codes], is_invalid[codes], units[codes], alternatives[codes])


def _parse_number(text: str, decimal_mark: str) -> float:
    if _GROUPED_PATTERNS[decimal_mark].fullmatch(text):
        text = re.sub(rf"[^\d{decimal_mark}+-]", "", text)
    elif ("," if decimal_mark == "." else ".") in text:
        return np.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.nan

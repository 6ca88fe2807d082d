"""CSV writing with commas, decimal points, UTF-8 and minimal quoting."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_PATTERN = r"^[=+\-@\t\r]"
_NUMBER_PATTERN = r"^[+-]?[0-9.]*([eE][+-]?[0-9]+)?$"


def escape_csv_formulas(texts: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    has_prefix = pc.match_substring_regex(texts, _FORMULA_PATTERN)
    is_formula = pc.and_not(has_prefix, pc.match_substring_regex(texts, _NUMBER_PATTERN))
    if not pc.any(is_formula).as_py():
        return texts
    return pc.if_else(is_formula, pc.replace_substring_regex(texts, "^(.)", r"'\1"), texts)


def serialize_csv(table: pd.DataFrame) -> bytes:
    header = ",".join(_format_cells(pd.Series(table.columns, dtype=object)).to_pylist())
    columns = (_format_cells(column) for _, column in table.items())
    lines = pc.binary_join_element_wise(*columns, pa.scalar(",", pa.large_string()))
    return "\n".join([header, *lines.to_pylist(), ""]).encode()


def _format_cells(column: pd.Series) -> pa.Array:
    if pd.api.types.is_numeric_dtype(column):
        return pa.array(column).cast(pa.large_string()).fill_null("")
    texts = escape_csv_formulas(pa.array(column.astype("string"), pa.large_string()).fill_null(""))
    escaped_texts = pc.replace_substring(texts, '"', '""')
    return pc.replace_substring_regex(escaped_texts, r'(?s)^(.*[,"\r\n].*)$', r'"\1"')

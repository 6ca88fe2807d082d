"""Reading of CSV and xlsx field sheets as text."""

from collections.abc import Iterable
from itertools import starmap, zip_longest

import numpy as np
import pandas as pd

from treecensus.fire.headers import QUANTITY_SPECS, parse_header, parse_unit
from treecensus.io.tables.names import normalize_name
from treecensus.io.tables.numbers import parse_numbers
from treecensus.io.tables.reader import TableSpec, read_text_table

_DECIMAL_COMMA_PATTERN = r"[+-]?[0-9]+(?:,[0-9]+)?|"


def read_sheet(url: str, sheet: str | None = None, headers: Iterable[str] = ()) -> pd.DataFrame:
    """Read the table in a CSV or xlsx file, indexed by spreadsheet row number.

    `headers` are additional column names used to find the header row, which may not be the first
    row.
    """
    extra_headers = set(map(normalize_name, headers))

    def score_header_row(texts: list[str]) -> tuple[bool, int]:
        quantities = {header.quantity for header in map(parse_header, texts) if header}
        count = len(quantities) + len(extra_headers.intersection(map(normalize_name, texts)))
        # A plot metadata row may mention fire, latitude and so on, but rarely a diameter.
        return "dbh_cm" in quantities and count > 1, count

    spec = TableSpec(
        description="table of trees",
        row_description="trees",
        score_header=score_header_row,
        expected_columns="names such as species, dbh_cm and cvs_pct. If its columns have "
        "other names, map them, as in --columns species=Art,dbh_cm=BHD",
        worksheet_hint="with --sheet",
        merge_units_row=_merge_unit_row,
    )
    frame, separator = read_text_table(url, spec, sheet)
    return _convert_decimal_commas(frame, separator == ";")


def _merge_unit_row(header: list[str], next_row: list[str]) -> list[str] | None:
    has_only_units = all(parse_unit(cell) or not normalize_name(cell) for cell in next_row)
    if not (any(next_row) and has_only_units):
        return None
    return list(starmap(_append_unit, zip_longest(header, next_row, fillvalue="")))


def _append_unit(name: str, unit: str) -> str:
    header, key = parse_header(name), parse_unit(unit)
    return f"{name} ({unit.strip('()[]')})" if key and not (header and header.unit == key) else name


def _convert_decimal_commas(frame: pd.DataFrame, commas_are_decimal: bool) -> pd.DataFrame:
    """Replace decimal commas if `commas_are_decimal`, or where a column is unambiguous."""
    for index, name in enumerate(frame.columns):
        cells, header = frame.iloc[:, index].str.strip(), parse_header(name)
        has_comma = cells.str.contains(",", regex=False).any()
        if not (has_comma and cells.str.fullmatch(_DECIMAL_COMMA_PATTERN).all()):
            continue
        is_numeric = header and header.quantity in QUANTITY_SPECS
        if commas_are_decimal or (
            is_numeric and np.isnan(parse_numbers(cells, parse_unit).alternatives).all()
        ):
            frame.isetitem(index, cells.str.replace(",", "."))
    return frame

"""Reading of a CSV or xlsx table as text, with detection of its header row."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time
from itertools import islice, pairwise, zip_longest
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from treecensus.errors import InputError
from treecensus.io.store import read_input
from treecensus.io.store.lookup import find_file_info

MAX_ROWS = 5_000_000
# Size limit of a file, and of a workbook when uncompressed.
MAX_BYTES = 2**30
_HEADER_SEARCH_ROWS = 60
TextRows = list[list[str]]


class TableSpec(NamedTuple):
    """Header detection and error message terms for one kind of table."""

    description: str
    row_description: str
    # Returns whether a row has the required column names, and how many known names it has.
    score_header: Callable[[list[str]], tuple[bool, int]]
    expected_columns: str
    worksheet_hint: str = "and save it as a separate file"
    # Returns the header merged with the next row if that row has units, otherwise None.
    merge_units_row: Callable[[list[str], list[str]], list[str] | None] = lambda *_: None


def read_text_table(
    url: str, spec: TableSpec, sheet: str | None = None
) -> tuple[pd.DataFrame, str]:
    """Return the cells, indexed by spreadsheet row number, and the CSV separator."""
    _check_size(url, (find_file_info(url) or {}).get("size") or 0)
    content = read_input(url, spec.description)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{url} is a legacy (.xls) or password-protected Excel file. Save it as xlsx or CSV."
        )
    separator = ""
    if content.startswith(b"PK\x03\x04"):
        rows = _read_workbook(content, url, sheet, spec)
    else:
        rows, separator = _read_csv(content, url, spec)
    match_count, header_index = _find_header(rows, spec)
    if not match_count:
        raise InputError(f"{url} has no header row with {spec.expected_columns}.")
    return _build_frame(rows, header_index, url, separator, spec), separator


def _check_size(url: str, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise InputError(f"{url} exceeds the limit of {MAX_BYTES / 2**30:g} GiB. Split it.")


def _check_row_count(url: str, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{url} has more than {MAX_ROWS:,} rows. Split it.")


def _find_header(rows: Iterable[list[str]], spec: TableSpec) -> tuple[int, int]:
    """Return the count of known names in the most likely header row, and its index."""
    scores = [
        spec.score_header([cell for cell in row if 0 < len(cell) < 100])
        for row in islice(rows, _HEADER_SEARCH_ROWS)
    ] or [(False, 0)]
    return max(scores)[1], scores.index(max(scores))


def _read_csv(content: bytes, url: str, spec: TableSpec) -> tuple[TextRows, str]:
    _check_row_count(url, max(map(content.count, (b"\n", b"\r"))) - 1)
    # Only the encodings that Excel saves are considered, whatever characters the text has.
    # Sampling one byte selects the first encoding that is valid. A longer sample is scored for
    # plausibility, and garbled cp1252 can then outrank valid UTF-8.
    best_match = from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=100,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if best_match is None:
        raise InputError(f"{url} is neither xlsx nor text. Save it as CSV in UTF-8.")
    text = str(best_match).removeprefix("\ufeff")

    def parse_rows(source: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
        lines = io.StringIO(source, newline="")
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    sample = text[: csv.field_size_limit()]
    separator = max(
        ",;\t|",
        key=lambda delimiter: _find_header(parse_rows(sample, delimiter, strict=False), spec)[0],
    )
    rows: TextRows = []
    try:
        # Parse strictly, because an unclosed quote would consume all following rows.
        rows.extend(parse_rows(text, separator, strict=True))
    except csv.Error as error:
        raise InputError(f"{url}, row {len(rows) + 1}: invalid CSV quoting ({error}).") from None
    return rows, separator


def _read_workbook(content: bytes, url: str, sheet: str | None, spec: TableSpec) -> TextRows:
    import openpyxl

    def iter_rows(worksheet: Any) -> Iterator[list[str]]:
        worksheet.reset_dimensions()  # Incorrect stored dimensions would truncate the rows.
        return ([_format_cell(cell) for cell in row] for row in worksheet.iter_rows())

    try:
        with ZipFile(io.BytesIO(content)) as archive:
            _check_size(url, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and data validation
            workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            worksheets = {worksheet.title: worksheet for worksheet in workbook.worksheets}
            if sheet:
                titles = [title for title in worksheets if title.casefold() == sheet.casefold()]
            else:
                scores = {
                    name: _find_header(iter_rows(worksheet), spec)[0]
                    for name, worksheet in worksheets.items()
                }
                min_score = min(max(scores.values(), default=0), 3)
                titles = [title for title in worksheets if scores[title] >= min_score]
            if len(titles) == 1:
                rows = iter_rows(worksheets[titles[0]])
                return list(islice(rows, MAX_ROWS + _HEADER_SEARCH_ROWS + 1))
    except InputError:
        raise
    except Exception as error:  # A corrupt workbook can raise any zip or XML error.
        raise InputError(f"{url} cannot be read as xlsx: {error}") from None
    raise InputError(
        f"Choose a worksheet of {url} {spec.worksheet_hint}: {', '.join(titles or worksheets)}."
    )


def _format_cell(cell: Any) -> str:
    """Return the displayed value of `cell`, at full precision."""
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, int | float) and not isinstance(value, bool):
        # A quoted or escaped percent sign is a literal, not a percentage format.
        number_format = re.sub(r'"[^"]*"|\\.', "", cell.number_format or "")
        return f"{100 * value:.13g}%" if "%" in number_format else f"{value:.15g}"
    return "" if value is None else str(value)


def _build_frame(
    rows: TextRows, header_index: int, url: str, separator: str, spec: TableSpec
) -> pd.DataFrame:
    _check_row_count(url, len(rows) - header_index - 1)
    header, start = [cell.strip() for cell in rows[header_index]], header_index + 1
    next_row = [cell.strip() for cell in rows[start]] if start < len(rows) else []
    if merged_header := spec.merge_units_row(header, next_row):
        header, start = merged_header, start + 1
    # Skip empty rows and repeated page headers.
    row_indices = [
        index
        for index in range(start, len(rows))
        if "".join(rows[index]).strip() and rows[index] != rows[header_index]
    ]
    if not row_indices:
        raise InputError(f"{url} has no {spec.row_description} below its header.")
    for index in (index for index in row_indices if len(rows[index]) > len(header)):
        row = rows[index]
        # An empty last column would hide that a decimal comma has shifted the cells.
        has_split_number = separator == "," and any(
            (a + b).isdigit() for a, b in pairwise(row) if a and b
        )
        if has_split_number or (separator and "".join(row[len(header) :]).strip()):
            raise InputError(
                f"{url}, row {index + 1}: expected {len(header)} cells, got {len(row)}. Check for "
                f"a decimal comma, or text with an unquoted {separator!r}."
            )
    table = [header, *(rows[index] for index in row_indices)]
    for row in table:
        while not row[-1]:
            row.pop()
    cells = list(zip_longest(*table, fillvalue=""))
    columns = [column for column in cells if any(column)]
    frame = pd.DataFrame(
        {index: column[1:] for index, column in enumerate(columns)}, np.array(row_indices) + 1
    )
    return frame.set_axis([column[0] for column in columns], axis="columns")

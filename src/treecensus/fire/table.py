"""Access to a user's tree table by quantity, with per-row validation errors."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treecensus.errors import InputError
from treecensus.fire.config import StemTableConfig
from treecensus.fire.headers import (
    FRACTION_UNITS,
    QUANTITY_SPECS,
    ColumnHeader,
    QuantitySpec,
    parse_header,
    parse_unit,
)
from treecensus.io.tables.names import normalize_name
from treecensus.io.tables.numbers import MISSING_VALUES, factorize_texts, parse_numbers
from treecensus.typing import BoolArray, FloatArray

log = logging.getLogger(__name__)
TextArray = NDArray[np.object_]
_MAX_REPORTED_ERRORS = 12


class AnalysisNotes(list[str]):
    """Messages for the user about an analysis; `add_warning` also logs the message."""

    def add_warning(self, text: str) -> None:
        log.warning("%s", text)
        self.append(text)


class StemColumn(NamedTuple):
    name: str
    header: ColumnHeader
    cells: pd.Series


class _RowError(NamedTuple):
    rows: BoolArray
    column: StemColumn | None
    reason: str


class StemTable:
    """A tree table with columns looked up by quantity; messages cite rows by index label."""

    def __init__(self, frame: pd.DataFrame, options: StemTableConfig) -> None:
        if not len(frame):
            raise InputError("The table has no trees.")
        self.frame, self.options = frame, options
        self._errors: list[_RowError] = []
        self._value_cache: dict[str, FloatArray] = {}
        self.columns: dict[str, list[StemColumn]] = defaultdict(list)
        overrides = self._parse_column_overrides()
        overridden_quantities = {header.quantity for header in overrides.values()}
        for index, name in enumerate(map(str, frame.columns)):
            override = overrides.get(normalize_name(name))
            header = override or parse_header(name)
            if header and (override or header.quantity not in overridden_quantities):
                self.columns[header.quantity].append(StemColumn(name, header, frame.iloc[:, index]))

    def __len__(self) -> int:
        return len(self.frame)

    def has_columns(self, *quantities: str) -> bool:
        return all(self.columns[quantity] for quantity in quantities)

    def require_column(self, is_present: bool, description: str, example: str) -> None:
        if not is_present:
            raise InputError(
                f"The table has no column for {description}. Its columns: "
                f"{', '.join(map(str, self.frame.columns[:40]))}. Rename one, or map it with "
                f"--columns {example}=NAME."
            )

    def get_column(self, quantity: str) -> StemColumn | None:
        columns = sorted(self.columns[quantity], key=lambda column: column.header.rank)
        return columns[0] if columns else None

    def read_labels(self, quantity: str, convert: Callable[[str], object] = str) -> TextArray:
        """Read a text column, calling `convert` once per distinct value and "" for blanks."""
        if (column := self.get_column(quantity)) is None:
            return np.full(len(self), convert(""), object)
        for other_column in self.columns[quantity]:
            if other_column is not column and other_column.header == column.header:
                raise InputError(f"The table has two columns named {column.name}. Remove one.")
        return convert_cells(column, convert)

    def read_names(self, quantity: str) -> TextArray:
        """Read labels, mapping case and whitespace variants to their first spelling."""
        spellings: dict[str, str] = {}
        return self.read_labels(
            quantity, lambda t: spellings.setdefault("".join(t.casefold().split()), t)
        )

    def read_values(self, quantity: str, required_rows: BoolArray | None = None) -> FloatArray:
        """Return one value per tree in the standard unit, or NaN, merging all its columns.

        Errors outside `required_rows` are only logged. The result is cached, so only the first
        call's `required_rows` applies.
        """
        if quantity not in self._value_cache:
            required_rows = np.ones(len(self), bool) if required_rows is None else required_rows
            columns, values = self.columns[quantity], np.full(len(self), np.nan)
            for column in columns:
                column_values, errors = self._parse_numbers(
                    column, QUANTITY_SPECS[quantity], required_rows
                )
                conflicts = np.abs(column_values - values) > 0.15 + 0.02 * np.abs(values)
                errors[f"disagrees with the column {columns[0].name}"] = conflicts
                for reason, rows in errors.items():
                    self.reject_rows(rows & required_rows, column, reason)
                    if (unused_rows := rows & ~required_rows).any():
                        log.warning(
                            "Ignoring an invalid value that is not needed: %s",
                            self.describe_rows(unused_rows, column, reason),
                        )
                values = np.where(np.isnan(values), column_values, values)
            self._value_cache[quantity] = values
        return self._value_cache[quantity]

    def reject_rows(self, rows: BoolArray, column: StemColumn | str | None, reason: str) -> None:
        """Record an error in `column` (or a quantity) for those `rows` that are still valid."""
        if (rows := rows & self.valid_mask).any():
            source_column = self.get_column(column) if isinstance(column, str) else column
            self._errors.append(_RowError(rows, source_column, reason))

    @property
    def valid_mask(self) -> BoolArray:
        is_valid = np.ones(len(self), bool)
        for error in self._errors:
            is_valid &= ~error.rows
        return is_valid

    def check_rows(self) -> BoolArray:
        """Return the mask of valid rows; raise for invalid rows unless `skip_invalid` is set."""
        is_valid = self.valid_mask
        if is_valid.all():
            return is_valid
        errors = sorted(self._errors, key=lambda error: int(error.rows.argmax()))
        lines = [self.describe_rows(*error) for error in errors[:_MAX_REPORTED_ERRORS]]
        lines += ["and more"] * (len(errors) > _MAX_REPORTED_ERRORS)
        heading = f"{(~is_valid).sum():,} of {len(self):,} trees cannot be used:"
        message = "\n  ".join([heading, *lines])
        if not is_valid.any():
            raise InputError(message)
        if not self.options.skip_invalid:
            raise InputError(f"{message}\nCorrect them, or skip them with --skip-invalid.")
        log.warning("%s", message)
        return is_valid

    def format_row_errors(self) -> TextArray:
        """Return each row's error message, or ""."""
        messages = np.full(len(self), "", object)
        for rows, column, reason in self._errors:
            messages[rows] = f"column {column.name}: the cell {reason}" if column else reason
        return messages

    def describe_rows(self, rows: BoolArray, column: StemColumn | None, reason: str) -> str:
        """Format `reason` with the label and value of the first of `rows`, then list the rest."""
        positions = np.flatnonzero(rows)
        text = f"row {self.frame.index[positions[0]]}"
        if column:
            cell = column.cells.iloc[positions[0]]
            cell_text = "the cell" if pd.isna(cell) or cell == "" else repr(str(cell)[:40])
            text += f", column {column.name}: {cell_text} {reason}"
        else:
            text += f": {reason}"
        other_rows = ", ".join(map(str, self.frame.index[positions[1:6]]))
        suffix = f" and {len(positions) - 6:,} more" if len(positions) > 6 else ""
        noun = "rows" if len(positions) > 2 else "row"
        return f"{text} (also {noun} {other_rows}{suffix})" if other_rows else text

    def _parse_column_overrides(self) -> dict[str, ColumnHeader]:
        overrides = {}
        column_names = {normalize_name(str(name)) for name in self.frame.columns}
        for standard_name, name in (self.options.columns or {}).items():
            if (header := parse_header(standard_name)) is None:
                raise InputError(
                    f"Unknown quantity {standard_name} in --columns. Expected QUANTITY=COLUMN, as "
                    "in dbh_in=Diam."
                )
            if normalize_name(name) not in column_names:
                raise InputError(f"--columns refers to {name}, which is not a column of the table.")
            overrides[normalize_name(name)] = header
        return overrides

    def _parse_numbers(
        self, column: StemColumn, spec: QuantitySpec, required_rows: BoolArray
    ) -> tuple[FloatArray, dict[str, BoolArray]]:
        """Return a column's valid values, and a row mask for each error message."""
        values, is_invalid, units, alternatives = parse_numbers(column.cells, parse_unit)
        values[is_invalid] = np.nan
        lacks_unit = (units == "") & ~np.isnan(values)
        if not (column.header.unit or spec.has_default_unit):
            values[lacks_unit & ~required_rows], lacks_unit = np.nan, lacks_unit & required_rows
        column_unit = self._resolve_unit(column, spec, values, lacks_unit)
        factors = np.full(len(values), spec.units[column_unit])
        for unit in set(units[units != ""]):
            factors[units == unit] = spec.units.get(unit, np.nan)
        factors /= spec.units[spec.unit]
        # Rounded, so that 1 inch and 2.54 cm fall on the same side of a rule.
        values = np.where(factors == 1, values, np.round(values.clip(-1e20, 1e20) * factors, 10))
        is_ambiguous = (spec.low <= alternatives * factors) & (alternatives * factors <= spec.high)
        out_of_range = (values < spec.low) | (values > spec.high)
        suffixes = {"pct": " %", "frac": " (or name the column crown_ratio_pct)"}
        limits = f"{spec.low:g} to {spec.high:g}{suffixes.get(spec.unit, f' {spec.unit}')}"
        return np.where(out_of_range | is_ambiguous, np.nan, values), {
            "is not a number": is_invalid,
            "has an incompatible unit": np.isnan(factors),
            "has an ambiguous decimal or thousands separator; write it without one": is_ambiguous,
            f"is out of range: it must be from {limits}": out_of_range,
        }

    def _resolve_unit(
        self, column: StemColumn, spec: QuantitySpec, values: FloatArray, lacks_unit: BoolArray
    ) -> str:
        """Return the unit of the values in `lacks_unit`, whose cells state none."""
        unit = column.header.unit
        if spec.unit == "pct":
            return self._resolve_scorch_unit(column, values, lacks_unit)
        if unit is None and not spec.has_default_unit and lacks_unit.any():
            name = spec.aliases.split()[0]
            imperial_unit = "in" if spec.unit == "cm" else "ft"
            first_row = np.arange(len(lacks_unit)) == lacks_unit.argmax()
            raise InputError(
                f"{self.describe_rows(first_row, column, 'has no unit')}. Name the column "
                f"{name}_{spec.unit} or {name}_{imperial_unit}, or pass --columns "
                f"'{name}_{spec.unit}={column.name}'."
            )
        return unit or spec.unit

    def _resolve_scorch_unit(
        self, column: StemColumn, values: FloatArray, lacks_unit: BoolArray
    ) -> str:
        unit = column.header.unit
        if unit and FRACTION_UNITS[unit] == 1:
            return unit
        if self.options.scorch_unit:
            return self.options.scorch_unit
        # Scorch is not estimated to below 1 %, so values between 0 and 1 are probably fractions.
        below_one, above_one = lacks_unit & (values > 0) & (values < 1), lacks_unit & (values > 1)
        is_ambiguous = (
            below_one if below_one.any() or above_one.any() else lacks_unit & (values == 1)
        )
        if not is_ambiguous.any():
            return "pct"
        message = self.describe_rows(is_ambiguous, column, "may be a fraction or a percentage")
        if unit and is_ambiguous.sum() < above_one.sum():
            log.warning("%s. It is read as a percentage, as the header specifies.", message)
            return unit
        raise InputError(
            f"{message}. Specify --scorch-unit fraction or --scorch-unit percent; if the column "
            "mixes both, correct it."
        )


def convert_cells(column: StemColumn, convert: Callable[[str], object]) -> TextArray:
    text_index, texts = factorize_texts(column.cells)
    results = np.empty(len(texts), object)
    for index, text in enumerate(texts.tolist()):
        results[index] = convert("" if text.lower() in MISSING_VALUES else text)
    return results[text_index]

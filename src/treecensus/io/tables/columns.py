"""Tables whose columns are matched by name or alias."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from treecensus.errors import InputError
from treecensus.io.tables.names import normalize_name
from treecensus.io.tables.numbers import parse_numbers
from treecensus.io.tables.reader import TableSpec, read_text_table
from treecensus.typing import FloatArray


class TextColumns(NamedTuple):
    """Stripped strings under canonical column names, indexed by spreadsheet row number."""

    url: str
    texts: pd.DataFrame
    # True for semicolon-separated files, which use decimal commas.
    has_decimal_commas: bool = False

    def parse_numbers(self, name: str, units: Collection[str] = ()) -> FloatArray:
        """Parse column `name`, with NaN for blanks. `units` are the allowed lowercase suffixes."""
        cells = self.texts[name]
        values, is_invalid, _, alternatives = parse_numbers(
            cells, lambda unit: unit if unit in units else None
        )
        is_ambiguous = np.isfinite(alternatives)
        if self.has_decimal_commas and not cells[is_ambiguous].str.contains(".", regex=False).any():
            is_ambiguous[:] = False
        ambiguity = (
            "is ambiguous: its separator could mark decimals or thousands. Save it without a "
            "thousands separator"
        )
        for mask, problem in ((is_invalid, "is not a number"), (is_ambiguous, ambiguity)):
            if mask.any():
                row, cell = next(cells[mask].items())
                raise InputError(f"{self.url}, row {row}: the {name} {cell!r} {problem}.")
        return values


def read_columns(
    url: str, description: str, names: Mapping[str, str], optional: Collection[str] = ()
) -> TextColumns:
    """Read the columns in `names`, which maps canonical names to space-separated aliases."""
    canonical_names = {
        normalize_name(alias): name
        for name, aliases in names.items()
        for alias in [name, *aliases.split()]
    }
    required_names = [name for name in names if name not in optional]

    def score_header(texts: list[str]) -> tuple[bool, int]:
        matched_names = set(filter(None, map(canonical_names.get, map(normalize_name, texts))))
        return matched_names.issuperset(required_names), len(matched_names)

    spec = TableSpec(
        description, "rows", score_header, f"the names {', '.join(required_names or names)}"
    )
    frame, separator = read_text_table(url, spec)
    texts = pd.DataFrame(index=frame.index)
    headers = [normalize_name(header) for header in frame.columns]
    for name in names:
        indices = [index for index, key in enumerate(headers) if canonical_names.get(key) == name]
        exact_indices = [index for index in indices if headers[index] == normalize_name(name)]
        if len(indices := exact_indices or indices) > 1:
            duplicates = " and ".join(frame.columns[indices])
            raise InputError(
                f"The {description} {url} has ambiguous columns: {duplicates} each match `{name}`."
            )
        if indices:
            texts[name] = frame.iloc[:, indices[0]].str.strip()
        elif name in required_names:
            available_names = ", ".join(frame.columns[:40])
            raise InputError(
                f"The {description} {url} has no column {name}. Available columns: "
                f"{available_names}."
            )
    return TextColumns(url, texts, separator == ";")

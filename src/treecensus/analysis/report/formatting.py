"""Formatting of numbers and names for display."""

import math
import re
from collections.abc import Sequence
from numbers import Real

import pandas as pd

_MAX_LABEL_LENGTH = 36
_UNITS = {"ha": "ha", "pct": "%", "m2": "m²", "m": "m", "mm": "mm", "points": "points"}
_TERMS = {
    "users": "user's",
    "producers": "producer's",
    "r2": "R²",
    "rmse": "RMSE",
    "iou": "IoU",
    "mae": "MAE",
    "rms": "RMS",
    "fao": "FAO",
}
UNDEFINED = "\N{EN DASH}"


def format_number(value: float | None, *, signed: bool = False) -> str:
    """Format `value` as an integer from 100 up, and with three significant digits below."""
    if value is None or pd.isna(value):
        return UNDEFINED
    if not math.isfinite(value):
        return str(value)
    # Round first, so that 99.99 is formatted like 100.
    magnitude = abs(float(f"{value:.3g}"))
    decimals = 0 if value == round(value) else min(2 - math.floor(math.log10(magnitude)), 4)
    text = f"{value:{'+' if signed and value else ''},.{max(decimals, 0)}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def format_percent(value: float | None) -> str:
    return f"{format_number(value)}\N{NO-BREAK SPACE}%"


def format_cell(column: str, value: object) -> str:
    if value is None or pd.isna(value):
        return UNDEFINED
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if not isinstance(value, Real):
        return str(value)
    if column.endswith("year"):
        return f"{value:.0f}"
    return format_number(float(value), signed=column.endswith("change"))


def format_heading(column: str) -> str:
    """Format a column name: `dead_canopy_ha_before` becomes "Dead canopy before (ha)"."""
    words = column.replace("per_ha", "per ha").split("_")
    units = [_UNITS[word] for word in words[1:] if word in _UNITS]
    text = " ".join(
        _TERMS.get(term, term)
        for index, term in enumerate(words)
        if not index or term not in _UNITS
    )
    return text[:1].upper() + text[1:] + "".join(f" ({unit})" for unit in units)


def format_label(name: object) -> str:
    """Truncate `name` for a chart, replace unprintable characters and escape a leading `_`."""
    text = "".join(char if char.isprintable() else " " for char in str(name))
    short_text = text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"
    return re.sub("^_", "\N{ZERO WIDTH SPACE}_", short_text)


def format_list(names: Sequence[str], max_count: int = 12) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix

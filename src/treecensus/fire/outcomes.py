"""Parsing of tree status: stem death, its timing, and resprouting."""

import numpy as np
import pandas as pd

from treecensus.errors import InputError
from treecensus.fire.headers import parse_unit
from treecensus.fire.table import StemColumn, StemTable, convert_cells
from treecensus.io.tables.names import normalize_name
from treecensus.io.tables.numbers import parse_numbers
from treecensus.typing import BoolArray, FloatArray

_BLANK, _UNKNOWN, _ALIVE, _DEAD, _IMMEDIATE, _DELAYED, _TOP_KILLED = range(7)
_STATUS_WORDS = {
    "": _BLANK,
    **dict.fromkeys(("live", "alive", "living", "l", "a", "survived", "surviving"), _ALIVE),
    **dict.fromkeys(("dead", "d", "died", "killed"), _DEAD),
    "immediate": _IMMEDIATE,
    "delayed": _DELAYED,
    **dict.fromkeys(("topkill", "topkilled", "resprout", "resprouted", "resprouting"), _TOP_KILLED),
}
_BOOLEAN_WORDS = dict.fromkeys(("yes", "y", "true", "t"), True) | dict.fromkeys(
    ("no", "n", "false", "f"), False
)
_ALIVE_HEADERS = ("alive", "live", "survived")
_AMBIGUOUS_HEADERS = ("status", "fate", "livedead", "deadalive")
_MAX_YEARS_SINCE_FIRE = 50


def read_outcomes(table: StemTable) -> pd.DataFrame:
    """Return the column `dead`, plus `immediate`, `delayed` and `top_kill` if available."""
    table.require_column(table.has_columns("status"), "the status (live or dead)", "status")
    last_census, first_census = _find_census_columns(table)
    status_codes = _parse_status_codes(table, last_census)
    dead = status_codes >= _DEAD
    outcomes = pd.DataFrame({"dead": dead})
    if first_census:
        is_immediate = _parse_status_codes(table, first_census) >= _DEAD
        reason = f"is dead, but the tree is alive in {last_census.name}"
        table.reject_rows(is_immediate & ~dead, first_census, reason)
        outcomes["immediate"], outcomes["delayed"] = is_immediate, dead & ~is_immediate
    elif np.isin(status_codes, (_IMMEDIATE, _DELAYED)).any():
        outcomes["immediate"] = status_codes == _IMMEDIATE
        outcomes["delayed"] = status_codes == _DELAYED
    if resprout_column := table.get_column("resprout"):
        resprout_codes = _parse_booleans(resprout_column)
        table.reject_rows(
            dead & (resprout_codes == -1), resprout_column, "must be yes or no, or 1 or 0"
        )
        outcomes["top_kill"] = (dead & (resprout_codes == 1)) | (status_codes == _TOP_KILLED)
    elif (status_codes == _TOP_KILLED).any():
        outcomes["top_kill"] = status_codes == _TOP_KILLED
    return outcomes


def select_outcome(
    table: StemTable, outcomes: pd.DataFrame, outcome: str
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the trees that count as dead for `outcome` and of those at risk."""
    dead, all_trees = outcomes["dead"].to_numpy(), np.ones(len(outcomes), bool)
    if outcome == "stem":
        return dead, all_trees
    if outcome == "tree":
        table.require_column("top_kill" in outcomes, "resprouting", "resprout")
        return dead & ~outcomes["top_kill"].to_numpy(), all_trees
    table.require_column(
        "immediate" in outcomes, "the immediate post-fire status", "dead_immediate"
    )
    immediate, delayed = outcomes["immediate"].to_numpy(), outcomes["delayed"].to_numpy()
    table.reject_rows(dead & ~immediate & ~delayed, "status", "is neither immediate nor delayed")
    return (immediate, all_trees) if outcome == "immediate" else (delayed, ~immediate)


def check_status_polarity(table: StemTable, dead: BoolArray, cvs_pct: FloatArray) -> None:
    """Raise InputError if the status looks inverted; many inventories code alive as 1."""
    dead_low_scorch, dead_high_scorch = dead[cvs_pct <= 10], dead[cvs_pct >= 90]
    has_enough_trees = min(len(dead_low_scorch), len(dead_high_scorch)) >= 10
    if has_enough_trees and dead_low_scorch.mean() > dead_high_scorch.mean() + 0.3:
        column_name = _find_census_columns(table)[0].name
        raise InputError(
            f"According to the column {column_name}, {dead_low_scorch.mean():.0%} of trees with "
            f"at most 10% scorch died, but {dead_high_scorch.mean():.0%} of those with at least "
            f"90%. If 1 means alive in that column, pass --columns 'alive={column_name}'."
        )


def _find_census_columns(table: StemTable) -> tuple[StemColumn, StemColumn | None]:
    """Return the last status column, and any other from within a year of the fire."""
    columns = sorted(table.columns["status"], key=lambda column: column.header.rank)
    years = [column.header.rank for column in columns]
    if len(columns) == 1:
        return columns[0], table.get_column("immediate")
    if len(set(years)) < len(years) or years[0] < 0 or years[-1] > _MAX_YEARS_SINCE_FIRE:
        raise InputError(
            f"The columns {', '.join(column.name for column in columns)} are all status columns. "
            "Specify the final status and, if any, the immediate post-fire status, as in "
            f"--columns 'status={columns[-1].name},dead_immediate={columns[0].name}'."
        )
    return columns[-1], table.get_column("immediate") or (columns[0] if years[0] <= 1 else None)


def _parse_booleans(column: StemColumn, *, accept_words: bool = True) -> np.ndarray:
    """Return 1 for yes, 0 for no, -2 for a blank and -1 for any other cell."""
    numbers = parse_numbers(column.cells, parse_unit).values
    word_values = _BOOLEAN_WORDS if accept_words else {}
    word_codes = convert_cells(
        column, lambda text: word_values.get(normalize_name(text), -1) if text else -2
    ).astype(int)
    return np.where(np.isin(numbers, (0, 1)), np.nan_to_num(numbers), word_codes).astype(int)


def _match_code(column: StemColumn, code: str) -> BoolArray:
    text_matches = convert_cells(column, str.casefold) == code.casefold()
    number = parse_numbers(pd.Series([code]), parse_unit).values
    matches: BoolArray = text_matches | (parse_numbers(column.cells, parse_unit).values == number)
    return matches


def _parse_status_codes(table: StemTable, column: StemColumn) -> np.ndarray:
    header_word = column.header.unit
    status_codes = convert_cells(
        column, lambda text: _STATUS_WORDS.get(normalize_name(text) or text, _UNKNOWN)
    ).astype(int)
    boolean_codes = _parse_booleans(column, accept_words=header_word not in _AMBIGUOUS_HEADERS)
    status_codes[boolean_codes == 1], status_codes[boolean_codes == 0] = (
        (_ALIVE, _DEAD) if header_word in _ALIVE_HEADERS else (_DEAD, _ALIVE)
    )
    for code, status_word in (table.options.status_as or {}).items():
        if normalize_name(status_word) not in _STATUS_WORDS.keys() - {""}:
            raise InputError(
                f"Unknown status {status_word} in --status-as. Expected a mapping such as "
                f"{code}=dead."
            )
        status_codes[_match_code(column, code)] = _STATUS_WORDS[normalize_name(status_word)]
    table.reject_rows(status_codes == _BLANK, column, "is empty")
    valid_values = "live, L, A or 0; dead, D or 1; immediate, delayed or top-kill"
    table.reject_rows(
        status_codes == _UNKNOWN, column, f"is not a status ({valid_values}); see --status-as"
    )
    return status_codes

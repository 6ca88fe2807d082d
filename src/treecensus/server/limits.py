"""Limits on STAC searches, each checked before the work that it bounds."""

import re
from itertools import accumulate
from typing import Any

import orjson
from cql2 import Expr

from treecensus.errors import InputError

MAX_PAGE_ITEMS = 1000
MAX_VERTICES = 10_000
SEARCH_TIMEOUT_S = 30
TIMEOUT_MESSAGE = (
    f"exceeded the timeout of {SEARCH_TIMEOUT_S} s. Filter by collection, bbox or datetime."
)
_MAX_LIST_LENGTHS = {"ids": 10_000, "collections": 1000, "sortby": 10}
# cql2's parse time doubles with each nested bracket, and a few thousand brackets crash it.
MAX_OPERATORS, MAX_DEPTH = 200, 10
# Each filter level is an object plus a list, and a geometry adds a few more levels.
_MAX_JSON_DEPTH = 2 * MAX_DEPTH + 8
_STRING_LITERAL = re.compile(r"""'[^']*'|"[^"]*\"""")
_POSITION = re.compile(r"[(,]\s*-?[\d.]+(\s+-?[\d.]+){1,3}\s*(?=[,)])")
_OPERATOR = re.compile(r"[-+*/%^(]|[<>=]+|\b(?:and|or|div)\b|not|null", re.IGNORECASE)


def check_search(search: Any) -> None:
    for name, limit in _MAX_LIST_LENGTHS.items():
        _check_limit(len(getattr(search, name, None) or ()), limit, f"entries in `{name}`")
    geometry = search.intersects.model_dump(mode="json") if search.intersects else None
    _check_json([geometry, search.filter_expr])


def check_filter_text(text: str, language: str | None) -> None:
    if language != "cql2-text":
        return _check_json([orjson.loads(text)])
    unquoted_text = _STRING_LITERAL.sub("", text)
    depths = accumulate({"(": 1, ")": -1}.get(character, 0) for character in unquoted_text)
    _check_limit(max(depths, default=0), MAX_DEPTH, "levels of parentheses")
    operators = _OPERATOR.findall(_POSITION.sub("", unquoted_text))
    _check_limit(len(operators), MAX_OPERATORS, "operators")
    try:
        expression = Expr(text).to_json()
    except Exception as error:  # cql2 raises plain Exception
        raise InputError(f"The filter is not valid CQL2: {error}") from None
    return _check_json([expression])


def _check_json(level: list[Any]) -> None:
    """Check depth, operator and vertex limits breadth-first, to avoid a RecursionError."""
    vertex_count = operator_count = 0
    for _ in range(_MAX_JSON_DEPTH):
        objects = [value for value in level if isinstance(value, dict)]
        lists = [value for value in level if isinstance(value, list) and value]
        operator_count += sum("op" in value for value in objects)
        vertex_count += sum(isinstance(value[0], int | float) for value in lists)
        level = [child for children in (*map(dict.values, objects), *lists) for child in children]
    if level:
        raise InputError(f"The search is nested too deeply; the limit is {MAX_DEPTH} levels.")
    _check_limit(operator_count, MAX_OPERATORS, "operators")
    _check_limit(vertex_count, MAX_VERTICES, "vertices")


def _check_limit(count: int, limit: int, description: str) -> None:
    if count > limit:
        raise InputError(
            f"The search has {count:,} {description}; the limit is {limit:,}. Simplify it."
        )

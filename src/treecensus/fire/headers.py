"""Parsing of a column header into its quantity and unit."""

import re
from functools import cache
from typing import NamedTuple

from treecensus.io.tables.names import normalize_name

# Conversion factors to metres.
LENGTH_UNITS = {
    **dict.fromkeys(("mm", "millimetres", "millimeters"), 0.001),
    **dict.fromkeys(("cm", "centimetres", "centimeters"), 0.01),
    **dict.fromkeys(("m", "metres", "meters"), 1.0),
    **dict.fromkeys(("in", "inch", "inches"), 0.0254),
    **dict.fromkeys(("ft", "feet"), 0.3048),
}
FRACTION_UNITS = {
    **dict.fromkeys(("pct", "percent", "percentage", "perc"), 0.01),
    **dict.fromkeys(("frac", "fraction", "prop", "proportion"), 1.0),
}
_DEGREE_UNITS = dict.fromkeys(("deg", "degrees", "dd"), 1.0)


class QuantitySpec(NamedTuple):
    """A numeric quantity: its header aliases, accepted units, and valid range in `unit`."""

    aliases: str
    units: dict[str, float]
    unit: str
    low: float
    high: float
    # Whether a number without a unit is assumed to be in `unit`.
    has_default_unit: bool = False


_COORDINATE_SPEC = QuantitySpec("", LENGTH_UNITS, "m", -1e8, 1e8, True)
QUANTITY_SPECS = {
    "dbh_cm": QuantitySpec(
        "dbh diameter dia diam diameter_at_breast_height", LENGTH_UNITS, "cm", 0.01, 900
    ),
    "cvs_pct": QuantitySpec(
        "cvs crown_volume_scorched crown_volume_scorch crown_scorch_volume pcvs",
        *(FRACTION_UNITS, "pct", 0, 100),
    ),
    "cls_pct": QuantitySpec(
        "cls crown_length_scorched crown_length_scorch crown_scorch_length pcls",
        *(FRACTION_UNITS, "pct", 0, 100),
    ),
    "height_m": QuantitySpec("height ht tree_height total_height", LENGTH_UNITS, "m", 0.01, 120),
    "crown_ratio": QuantitySpec(
        "crown_ratio cr live_crown_ratio lcr", FRACTION_UNITS, "frac", 0, 1, True
    ),
    "scorch_height_m": QuantitySpec("scorch_height scorch_ht", LENGTH_UNITS, "m", 0, 500),
    "flame_length_m": QuantitySpec("flame_length", LENGTH_UNITS, "m", 0, 120),
    "bole_char_m": QuantitySpec(
        "bole_char char_height bole_char_height", LENGTH_UNITS, "m", 0, 120
    ),
    "x_m": _COORDINATE_SPEC._replace(aliases="x gx easting utm_x utm_e x_coord"),
    "y_m": _COORDINATE_SPEC._replace(aliases="y gy northing utm_y utm_n y_coord"),
    "longitude": QuantitySpec("longitude lon long lng", _DEGREE_UNITS, "deg", -180, 180, True),
    "latitude": QuantitySpec("latitude lat", _DEGREE_UNITS, "deg", -90, 90, True),
}
# If several columns match one quantity, the one with the earliest alias is read.
_LABEL_ALIASES = {
    "species": "species species_code usda_code spp sp spp_code taxon scientific_name latin_name "
    "species_name common_name",
    "fire": "fire fire_name fire_id burn",
    "plot": "plot plot_id plot_name",
    "severity": "severity fire_severity burn_severity",
    "resprout": "resprout resprouted resprouting sprout sprouted sprouting",
    "immediate": "immediate dead_immediate immediate_dead status_immediate immediate_status "
    "immediate_mortality",
}
_STATUS_PATTERN = re.compile(
    r"(?:(?:yr|year)(?P<before>\d+))?(?:tree|postfire)?"
    r"(?P<word>status|fate|livedead|deadalive|dead|died|mortality|alive|live|survived)"
    r"(?:(?:yr|year)?(?P<after>\d+)(?:yr)?)?"
)


class ColumnHeader(NamedTuple):
    quantity: str
    # For a status column: the header word, which determines what "yes" means.
    unit: str | None = None
    # For a status column: the census year, or -1. For a label column: the index of its alias.
    rank: int = 0


def _normalize_header(text: str) -> str:
    return normalize_name(text.replace("%", "pct"))


@cache
def _build_header_index() -> dict[str, ColumnHeader]:
    headers: dict[str, ColumnHeader] = {}
    for quantity, aliases in _LABEL_ALIASES.items():
        headers |= {
            _normalize_header(name): ColumnHeader(quantity, None, rank)
            for rank, name in enumerate(aliases.split())
        }
    for quantity, spec in QUANTITY_SPECS.items():
        for name in map(_normalize_header, spec.aliases.split()):
            headers[name] = ColumnHeader(quantity)
            for unit in spec.units:
                spellings = [name + unit, f"{name}in{unit}"]
                spellings += [unit + name] if unit in FRACTION_UNITS else []
                headers |= dict.fromkeys(spellings, ColumnHeader(quantity, unit))
    return headers


def parse_header(text: str) -> ColumnHeader | None:
    if status_match := _STATUS_PATTERN.fullmatch(_normalize_header(text)):
        year = int(status_match["before"] or status_match["after"] or -1)
        return ColumnHeader("status", status_match["word"], year)
    return _build_header_index().get(_normalize_header(text))


def parse_unit(text: str) -> str | None:
    key = _normalize_header(text)
    return key if key in LENGTH_UNITS | FRACTION_UNITS | _DEGREE_UNITS else None

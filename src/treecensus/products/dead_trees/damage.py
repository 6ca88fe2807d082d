"""Damage surveys and fire perimeters, such as the Forest Service's IDS and CAL FIRE's FRAP."""

import logging
import re
from collections.abc import Iterator
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT
from treecensus.geo.shapes import PolygonLayer
from treecensus.io.tables.columns import read_columns
from treecensus.io.tables.names import normalize_name
from treecensus.io.vector.geoparquet import set_geometries
from treecensus.io.vector.polygons import read_layers
from treecensus.products.dead_trees.agents import (
    DROUGHT_CODE,
    LEVELS,
    format_agent,
    join_agents,
    rank_surveys,
)
from treecensus.sources.ancillary.fields import (
    AttributeColumns,
    find_field,
    reproject_features,
    to_strings,
)
from treecensus.sources.ancillary.legends import (
    check_columns_filled,
    check_keys_consistent,
    parse_codes,
)
from treecensus.typing import GeometryArray

log = logging.getLogger(__name__)
# Some names are truncated to the Shapefile limit of 10 characters.
_START_DATE_FIELDS = ("alarm_date", "start_date", "ig_date", "date")
_YEAR_FIELDS = ("survey_year", "survey_yea", "fire_year", "year", "rpt_yr", *_START_DATE_FIELDS)
_AGENT_CODE_FIELDS = ("dca_code", "dca", "agent_code")
_AGENT_NAME_FIELDS = ("dca_common_name", "dca_common", "agent", "agent_name", "damage_agent")
# The IDS damage types that denote mortality.
_MORTALITY_PATTERN = r"2|11|16|(?i:mortality.*)"


class RecordFilter(NamedTuple):
    """Selects the records in `area` from `first_year` to `last_year`, up to any `last_date`."""

    area: Geometry
    first_year: int
    last_year: int
    last_date: date | None = None


def read_surveys(url: str, record_filter: RecordFilter) -> pa.Table:
    """Read one row per mortality polygon and year: `agents`, `year`, `rank` (Eq. 7), geometry."""
    records = pd.concat(_read_mortality_records(url, "survey", record_filter, 2))
    # A polygon with several agents has one record per agent.
    records["geometry"] = shapely.to_wkb(shapely.normalize(records["shape"].to_numpy()))
    groups = records.groupby(["geometry", "year"], sort=False, as_index=False)
    polygons = groups.agg(agents=("agent", join_agents), shape=("shape", "first"))
    shapes, years = polygons["shape"].to_numpy(), polygons["year"].to_numpy(int)
    agents = polygons["agents"].to_numpy(object)
    ranks = rank_surveys(years, shapely.area(shapes), agents)
    table = pa.table({"agents": pa.array(agents, pa.string()), "year": years, "rank": ranks})
    return _sort_by_tile(table, shapes, f"survey {url}", record_filter)


def read_drought_points(url: str, record_filter: RecordFilter) -> NDArray[np.float64]:
    """Read the longitude and latitude of each drought mortality point."""
    records = pd.concat(_read_mortality_records(url, "point survey", record_filter, 0))
    is_drought = records["agent"].str.contains(rf"(?i)^drought$|\({DROUGHT_CODE}\)$")
    points: NDArray[np.float64] = shapely.get_coordinates(records["shape"][is_drought].to_numpy())
    return points


def read_fires(url: str, record_filter: RecordFilter) -> pa.Table:
    """Read one row per fire perimeter: `year`, `rank` (equal to the year) and geometry."""
    shapes, years = [], []
    for layer, layer_years, is_selected in _read_filtered_layers(
        url, "fire perimeter file", record_filter, 2, [_YEAR_FIELDS]
    ):
        start_field = find_field(layer.fields, *_START_DATE_FIELDS)
        if record_filter.last_date and start_field:
            # Parse only year-first dates, since 01/02 is ambiguous.
            texts = pd.Series(to_strings(layer.fields[start_field]), dtype=object)
            date_parts = texts.str.extract(r"^(\d{4})[-/]?(\d\d)[-/]?(\d\d)").astype(float)
            start_dates = date_parts.to_numpy() @ (10_000, 100, 1)
            is_selected &= ~(start_dates > int(f"{record_filter.last_date:%Y%m%d}"))
        shapes.append(layer.shapes[is_selected])
        years.append(layer_years[is_selected])
    table = pa.table(dict.fromkeys(("year", "rank"), np.concatenate(years)))
    return _sort_by_tile(table, np.concatenate(shapes), f"fire perimeter file {url}", record_filter)


def _read_mortality_records(
    url: str, description: str, record_filter: RecordFilter, dimensions: int
) -> Iterator[pd.DataFrame]:
    """Yield data frames with one row per agent of each mortality record."""
    agent_fields = (*_AGENT_CODE_FIELDS, "dca1", *_AGENT_NAME_FIELDS)
    for layer, years, is_selected in _read_filtered_layers(
        url, description, record_filter, dimensions, [_YEAR_FIELDS, agent_fields]
    ):
        fields = {name: values[is_selected] for name, values in layer.fields.items()}
        # Older surveys have three agent columns, such as DCA1 paired with DMG_TYPE1.
        slots = [n for n in "123" if find_field(fields, f"dca{n}")]
        for slot in [""] if find_field(fields, *_AGENT_CODE_FIELDS) or not slots else slots:
            agents = _parse_agents(fields, slot, url)
            rows = pd.DataFrame(
                {"shape": layer.shapes[is_selected], "year": years[is_selected], "agent": agents}
            )
            yield rows[_is_mortality(fields, slot, len(rows)) & (agents != "")]


def _parse_agents(fields: AttributeColumns, slot: str, url: str) -> NDArray[np.object_]:
    field_aliases = [(f"dca{slot}",), ()] if slot else [_AGENT_CODE_FIELDS, _AGENT_NAME_FIELDS]
    empty_column = np.full(len(next(iter(fields.values()))), "", object)
    field_names = (find_field(fields, *names) for names in field_aliases)
    codes, names = (to_strings(fields[name]) if name else empty_column for name in field_names)
    labels = {}
    for code, name in set(zip(codes, names, strict=True)):
        if not re.fullmatch(r"-?\d*", code):
            raise InputError(
                f"The survey {url} has the invalid agent code {code!r}; expected an integer."
            )
        number = int(code) if code.isdigit() and int(code) else None
        # A record without an agent still counts as mortality, except in an unused slot 2 or 3.
        is_unused_slot = slot in ("2", "3") and number in (None, 99999)
        labels[code, name] = (
            "" if is_unused_slot else format_agent(name.lower(), number) or "unknown"
        )
    return np.array([labels[pair] for pair in zip(codes, names, strict=True)], object)


def _is_mortality(fields: AttributeColumns, slot: str, row_count: int) -> NDArray[np.bool_]:
    """Return a mask of the mortality records; all True if there is no damage type field."""
    field_pattern = rf"(damaget.*|dmgtype){slot}" if slot else r"damaget.*|dmgtype"
    type_fields = [name for name in fields if re.fullmatch(field_pattern, normalize_name(name))]
    is_mortality = np.full(row_count, not type_fields)
    for name in type_fields:
        texts = pd.Series(to_strings(fields[name]), dtype=object)
        is_mortality |= texts.str.fullmatch(_MORTALITY_PATTERN).to_numpy(bool)
    return is_mortality


def _read_filtered_layers(
    url: str,
    description: str,
    record_filter: RecordFilter,
    dimensions: int,
    required_fields: list[tuple[str, ...]],
) -> Iterator[tuple[PolygonLayer, NDArray[np.int64], NDArray[np.bool_]]]:
    """Yield (lon/lat layer, years, in-area mask) for each layer with `required_fields`.

    A survey geodatabase also has a layer of flight areas, which has no agent field.
    """
    layers = read_layers(
        url, description, fields=True, points=True, bounds=record_filter.area.bounds
    ).values()
    usable_layers = [
        layer
        for layer in layers
        if all(find_field(layer.fields, *names) for names in required_fields)
    ]
    if not usable_layers:
        expected_fields = " and one of ".join(", ".join(names) for names in required_fields)
        actual_fields = ", ".join(dict.fromkeys(name for layer in layers for name in layer.fields))
        raise InputError(
            f"The {description} {url} requires one of the fields {expected_fields}. Available "
            f"fields: {actual_fields:.500}."
        )
    dimension_masks = [
        shapely.get_dimensions(layer.shapes) == dimensions for layer in usable_layers
    ]
    if all(len(mask) and not mask.any() for mask in dimension_masks):
        raise InputError(
            f"The {description} {url} contains no {'polygons' if dimensions else 'points'}."
        )
    shapely.prepare(record_filter.area)
    for layer, has_dimension in zip(usable_layers, dimension_masks, strict=True):
        year_field = str(find_field(layer.fields, *_YEAR_FIELDS))
        years = _parse_years(layer.fields[year_field], f"{description} {url}")
        is_in_period = (years >= record_filter.first_year) & (years <= record_filter.last_year)
        is_selected = has_dimension & is_in_period
        selection = PolygonLayer(layer.shapes[is_selected], layer.crs)
        shapes = reproject_features(selection) if dimensions else selection.to_crs(LONLAT)
        fields = {name: values[is_selected] for name, values in layer.fields.items()}
        is_in_area = shapely.intersects(record_filter.area, shapes)
        yield PolygonLayer(shapes, LONLAT, fields), years[is_selected], is_in_area


def _parse_years(values: NDArray[Any], description: str) -> NDArray[np.int64]:
    """Extract four-digit years from year or date `values` in any format; 0 if missing."""
    text_indices, texts = pd.factorize(to_strings(values))
    years = np.zeros(len(texts), np.int64)
    for index, text in enumerate(texts):
        if match := re.search(r"(?<!\d)(?:1[89]|20)\d\d(?=\D|$|\d{4}$)", text):
            years[index] = int(match[0])
        elif text not in ("", "0"):
            raise InputError(
                f"The {description} has the invalid year {text!r}. Years must have four digits."
            )
    if undated_count := int((years[text_indices] == 0).sum()):
        log.warning("Skipping %d records of the %s that have no year", undated_count, description)
    row_years: NDArray[np.int64] = years[text_indices]
    return row_years


def _sort_by_tile(
    table: pa.Table, shapes: GeometryArray, description: str, record_filter: RecordFilter
) -> pa.Table:
    """Attach `shapes` and sort by tile, so that each tile reads few row groups."""
    if not len(shapes):
        log.warning(
            "The %s has no records in the area from %d to %d", description, *record_filter[1:3]
        )
    west, south, *_ = np.floor(shapely.bounds(shapes)).T
    return set_geometries(table, shapes).take(np.lexsort((table["rank"].to_numpy(), west, south)))


def read_agent_levels(url: str) -> pa.Table:
    """Read a table with the three `LEVELS` of each `code` or `agent`."""
    aliases = {
        "code": "dca_code dca agent_code",
        "agent": "name agent_name dca_common_name level_4",
    }
    aliases |= {level: f"l{level[-1]} {level}_category" for level in LEVELS}
    columns = read_columns(url, "table of agent levels", aliases, optional=["code", "agent"])
    if not {"code", "agent"} & set(columns.texts):
        raise InputError(f"The agent level table {url} requires a column `code` or `agent`.")
    check_columns_filled(columns, list(LEVELS))
    rows = columns.texts.assign(code=parse_codes(columns) if "code" in columns.texts else np.nan)
    rows = rows if "agent" in rows else rows.assign(agent="")
    for level in LEVELS:  # Merge case variants such as Biotic and biotic into the first.
        rows[level] = rows[level].groupby(rows[level].map(normalize_name)).transform("first")
    names = rows["agent"].map(normalize_name)
    if (is_blank := rows["code"].isna() & (names == "")).any():
        raise InputError(f"{url}, row {is_blank.idxmax()}: both the code and the agent are empty.")
    check_keys_consistent(rows[list(LEVELS)], rows["code"].astype(object).fillna(names), url)
    texts = {name: rows[name].tolist() for name in ("agent", *LEVELS)}
    return pa.table({"code": pa.array(rows["code"].astype("Int64")), **texts})

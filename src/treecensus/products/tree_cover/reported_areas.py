"""Reported areas of forest and other wooded land, such as FAO's, for comparison with a run."""

import logging
from collections.abc import Sequence

import pandas as pd
import pyarrow as pa

from treecensus.errors import InputError
from treecensus.geo.zonal.row_labels import ALL
from treecensus.io.tables.columns import TextColumns, read_columns
from treecensus.io.tables.names import normalize_name

log = logging.getLogger(__name__)
_QUANTITIES = {
    "forest": "forest forest_area forests reported_forest",
    "other_wooded": "other_wooded other_wooded_land owl reported_other_wooded",
}
# The aliases of each unit, and its size in hectares.
_UNITS = {
    "ha": ("ha hectares", 1),
    "km2": ("km2 sq_km", 100),
    "1000_ha": ("1000_ha thousand_ha kha", 1000),
    "acres": ("acres ac", 0.40468564224),
}


def read_reported_areas(url: str, zones: Sequence[str], year: int | None) -> pa.Table:
    """Read `reported_forest_ha` and `reported_other_wooded_ha` by `zone`, spelt as in `zones`.

    If `zones` is empty, the table must have one row, which applies to the whole run.
    """
    aliases = {"zone": "country name zone_name area", "year": "", **_QUANTITIES}
    for quantity, names in _QUANTITIES.items():
        for unit, (spellings, _) in _UNITS.items():
            pairs = [(name, spelling) for name in names.split() for spelling in spellings.split()]
            aliases[f"{quantity}_{unit}"] = " ".join(f"{n}_{u} {n}_in_{u}" for n, u in pairs)
    optional_columns = aliases.keys() - {"zone"} if zones else aliases
    columns = read_columns(url, "table of reported figures", aliases, optional_columns)
    rows = pd.DataFrame(_convert_to_hectares(columns), columns.texts.index)
    rows = rows[_select_year_rows(columns, year)]
    if zones:
        rows.insert(0, "zone", _match_zone_names(columns.texts["zone"][rows.index], zones, url))
    elif len(rows) == 1:
        rows.insert(0, "zone", ALL)
    else:
        raise InputError(
            f"{url} has {len(rows)} rows; expected 1 without zones. Set --zones to their polygons."
        )
    rows = rows.dropna(subset="zone")
    if (is_duplicate := rows["zone"].duplicated()).any():
        row = is_duplicate.idxmax()
        raise InputError(f"{url}, row {row}: duplicate zone {rows['zone'][row]}.")
    return pa.Table.from_pandas(rows, preserve_index=False).replace_schema_metadata()


def _convert_to_hectares(columns: TextColumns) -> dict[str, object]:
    areas_ha: dict[str, object] = {}
    for quantity in _QUANTITIES:
        unit = next((unit for unit in _UNITS if f"{quantity}_{unit}" in columns.texts), None)
        if unit:
            values = columns.parse_numbers(f"{quantity}_{unit}", _UNITS[unit][0].split())
            if (values < 0).any():
                row = columns.texts.index[(values < 0).argmax()]
                raise InputError(f"{columns.url}, row {row}: the {quantity} area is negative.")
            areas_ha[f"reported_{quantity}_ha"] = values * _UNITS[unit][1]
        elif quantity in columns.texts or quantity == "forest":
            raise InputError(
                f"{columns.url} requires a column {quantity} with its unit in the header: "
                f"{', '.join(f'{quantity}_{unit}' for unit in _UNITS)}."
            )
    return areas_ha


def _select_year_rows(columns: TextColumns, year: int | None) -> pd.Series:
    """Return a mask of the rows of the latest year up to `year`; all rows if there is one year."""
    if "year" not in columns.texts:
        return pd.Series(True, columns.texts.index)
    years = pd.Series(columns.parse_numbers("year"), columns.texts.index)
    if years.nunique() < 2:
        return pd.Series(True, columns.texts.index)
    if year is None or not (years <= year).any():
        raise InputError(
            f"{columns.url} has several years, and none is known to precede the imagery. Keep "
            "only one year, or set `analysis.last_year`."
        )
    log.info("%s: using the figures for %d", columns.url, latest_year := years[years <= year].max())
    return years == latest_year


def _match_zone_names(names: pd.Series, zones: Sequence[str], url: str) -> pd.Series:
    """Match `names` to `zones`, ignoring case, accents and punctuation; None if unmatched."""
    normalized_zones = {normalize_name(zone): zone for zone in (ALL, *zones)}
    zone_set = set(zones)
    matches = names.map(
        lambda name: name if name in zone_set else normalized_zones.get(normalize_name(name))
    )
    if matches.isna().all():
        raise InputError(
            f"No name in {url}, such as {names.iloc[0]!r}, matches a zone name, such as "
            f"{zones[0]!r}. Select the zone name field with --zone-field."
        )
    if len(unmatched_names := names[matches.isna()]):
        examples = ", ".join(unmatched_names[:10])
        log.warning(
            "Skipping %d rows of %s that match no zone: %s", len(unmatched_names), url, examples
        )
    return matches

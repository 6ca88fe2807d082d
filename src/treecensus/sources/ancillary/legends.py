"""Legends: the class name of each code of a categorical raster."""

import pandas as pd
import pyarrow as pa

from treecensus.errors import InputError
from treecensus.io.tables.columns import TextColumns, read_columns

_WORLDCOVER_LEGEND = {
    10: "tree cover",
    20: "shrubland",
    30: "grassland",
    40: "cropland",
    50: "built-up",
    60: "bare or sparse vegetation",
    70: "snow and ice",
    80: "permanent water",
    90: "herbaceous wetland",
    95: "mangroves",
    100: "moss and lichen",
}
_NLCD_LEGEND = {
    11: "open water",
    12: "ice and snow",
    21: "developed, open space",
    22: "developed, low intensity",
    23: "developed, medium intensity",
    24: "developed, high intensity",
    31: "barren land",
    41: "deciduous forest",
    42: "evergreen forest",
    43: "mixed forest",
    51: "dwarf scrub",
    52: "shrub and scrub",
    71: "grassland",
    72: "sedge",
    73: "lichens",
    74: "moss",
    81: "pasture and hay",
    82: "cultivated crops",
    90: "woody wetlands",
    95: "herbaceous wetlands",
}


def find_landcover_legend(codes: set[float]) -> dict[int, str]:
    """Return the built-in legend that contains all `codes`, or {} if none does."""
    legends = _WORLDCOVER_LEGEND, _NLCD_LEGEND
    return next((legend for legend in legends if codes <= set(legend)), {})


def read_legend(url: str) -> pa.Table:
    """Read a table with a `name` for each `code`."""
    aliases = {"code": "value class_code id", "name": "label class class_name description"}
    columns = read_columns(url, "class name table", aliases)
    check_columns_filled(columns, ["code", "name"])
    rows = columns.texts.assign(code=parse_codes(columns))
    check_keys_consistent(rows, rows["code"], url)
    return pa.table({"code": rows["code"].astype(int), "name": rows["name"].tolist()})


def parse_codes(columns: TextColumns) -> pd.Series:
    """Parse the `code` column, with NaN for blanks; reject ambiguous values such as 11.000."""
    texts = columns.texts["code"].str.replace(r"\s|[.,]00?$", "", regex=True)
    if (is_invalid := ~texts.str.fullmatch(r"[0-9]{0,9}")).any():
        row = is_invalid.idxmax()
        raise InputError(
            f"{columns.url}, row {row}: the code {columns.texts['code'][row]!r} is not a whole "
            "number without a thousands separator."
        )
    return pd.to_numeric(texts.replace("", None)).astype(float)


def check_columns_filled(columns: TextColumns, names: list[str]) -> None:
    for name in names:
        if (is_blank := columns.texts[name] == "").any():
            raise InputError(
                f"{columns.url}, row {is_blank.idxmax()}: the {name} is empty. Fill in every "
                "row, without merged cells."
            )


def check_keys_consistent(rows: pd.DataFrame, keys: pd.Series, url: str) -> None:
    if (is_conflict := keys[~rows.assign(key=keys).duplicated()].duplicated()).any():
        raise InputError(
            f"{url}, row {is_conflict.idxmax()} conflicts with an earlier row that has the same "
            "code."
        )

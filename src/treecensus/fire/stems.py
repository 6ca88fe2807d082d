"""The inputs of the mortality models, converted to common units."""

from functools import cache

import numpy as np
import pandas as pd

from treecensus.fire.species import find_species, suggest_species
from treecensus.fire.table import StemTable
from treecensus.io.tables.names import normalize_name
from treecensus.typing import BoolArray, FloatArray

M_PER_FT = 0.3048
CM_PER_INCH = 2.54
_MAX_SPECIES_ERRORS = 20


def has_model_inputs(table: StemTable) -> bool:
    return table.has_columns("species", "dbh_cm") and _has_scorch(table)


def read_stems(table: StemTable, *, require_scorch: bool = True) -> pd.DataFrame:
    """Return one row per tree, with NaN for missing values.

    `code` is the FOFEM code or "". `species` is the species-level code, or the input name if it is
    unknown. Measured scorch takes precedence over scorch derived from heights, and that over flame
    length.
    """
    table.require_column(table.has_columns("species"), "the species", "species")
    table.require_column(table.has_columns("dbh_cm"), "the diameter (dbh_cm or dbh_in)", "dbh_cm")
    table.require_column(
        _has_scorch(table) or not require_scorch,
        "crown scorch (cvs_pct or cls_pct; or height_m and crown_ratio, with scorch_height_m or "
        "flame_length_m)",
        "cvs_pct",
    )
    stems = _read_species(table)
    table.reject_rows((stems["species"] == "").to_numpy(), "species", "is empty")
    stems["dbh_cm"] = dbh_cm = table.read_values("dbh_cm")
    table.reject_rows(np.isnan(dbh_cm), "dbh_cm", "is empty")
    cvs_pct, cls_pct = table.read_values("cvs_pct"), table.read_values("cls_pct")
    measured_pct = _fill_nan(cls_pct, 100 * (1 - np.sqrt(1 - cvs_pct / 100)))
    lacks_scorch = np.isnan(measured_pct) & require_scorch
    flame_codes = [
        code
        for code in stems["code"].unique()
        if (species := find_species(code)) and species.requires_flame_length
    ]
    needs_flames = lacks_scorch | stems["code"].isin(flame_codes).to_numpy()
    stems["height_m"] = height_m = table.read_values(
        "height_m", needs_flames | (dbh_cm <= CM_PER_INCH)
    )
    crown_ratio = table.read_values("crown_ratio", lacks_scorch)
    flame_ft = table.read_values("flame_length_m", needs_flames) / M_PER_FT
    flame_scorch_m = ((flame_ft / 0.45) ** 2.174) ** 0.667 * M_PER_FT
    scorch_m = _fill_nan(table.read_values("scorch_height_m", needs_flames), flame_scorch_m)
    stems["bole_char_m"] = table.read_values("bole_char_m", needs_flames & np.isnan(scorch_m))
    crown_m = height_m * np.where(crown_ratio > 0, crown_ratio, np.nan)
    raw_cls_pct = np.maximum(100 * (scorch_m - height_m + crown_m) / crown_m, 0)
    # Not capped at 100 %: only equation 21 uses scorch above the crown top.
    stems["raw_cls_pct"] = np.round(_fill_nan(measured_pct, raw_cls_pct), 10)
    stems["cls_pct"] = cls_pct = np.minimum(stems["raw_cls_pct"].to_numpy(), 100)
    stems["cvs_pct"] = _fill_nan(cvs_pct, cls_pct * (2 - cls_pct / 100))
    stems["scorch_height_m"], stems["flame_length_m"] = scorch_m, flame_ft * M_PER_FT
    if require_scorch:
        _reject_missing_scorch(table, np.isnan(cls_pct))
    return stems


def reject_species(table: StemTable, stems: pd.DataFrame, rows: pd.Series, reason: str) -> None:
    """Record one row error per species, since each needs its own correction."""
    names, remedy = stems["species"].where(rows), "; use --species-as to substitute another species"
    reported_names = names.dropna().unique()[:_MAX_SPECIES_ERRORS]
    for name in reported_names:
        hint = "" if find_species(name) else suggest_species(name)
        table.reject_rows((names == name).to_numpy(), "species", reason + hint + remedy)
    table.reject_rows(rows.to_numpy(), "species", reason + remedy)


def _read_species(table: StemTable) -> pd.DataFrame:
    species_as = table.options.species_as or {}
    substitutes = {normalize_name(name): substitute for name, substitute in species_as.items()}
    spellings: dict[str, str] = {}

    @cache
    def resolve_species(text: str) -> tuple[str, str]:
        name = substitutes.get(normalize_name(text), text)
        if species := find_species(name):
            return species.code, species.taxon
        return "", spellings.setdefault(normalize_name(name), " ".join(name.upper().split()))

    return pd.DataFrame(
        {
            "code": table.read_labels("species", lambda text: resolve_species(text)[0]),
            "species": table.read_labels("species", lambda text: resolve_species(text)[1]),
        }
    )


def _has_scorch(table: StemTable) -> bool:
    has_fire_height = table.has_columns("scorch_height_m") or table.has_columns("flame_length_m")
    is_derivable = has_fire_height and table.has_columns("height_m", "crown_ratio")
    return table.has_columns("cvs_pct") or table.has_columns("cls_pct") or is_derivable


def _reject_missing_scorch(table: StemTable, is_missing: BoolArray) -> None:
    for quantity in ("cvs_pct", "cls_pct", "height_m", "crown_ratio", "scorch_height_m"):
        if table.has_columns(quantity):
            is_empty = is_missing & np.isnan(table.read_values(quantity))
            table.reject_rows(is_empty, quantity, "is empty, so the crown scorch is unknown")
    has_no_crown = is_missing & (table.read_values("crown_ratio") == 0)
    table.reject_rows(has_no_crown, "crown_ratio", "implies a crown length of zero")
    table.reject_rows(is_missing, "flame_length_m", "is empty, so the crown scorch is unknown")


def _fill_nan(values: FloatArray, fallback: FloatArray) -> FloatArray:
    return np.where(np.isnan(values), fallback, values)

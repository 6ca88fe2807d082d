"""FOFEM 6.7's crown-scorch equations: the probability of death within three years."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from treecensus.fire.species import ASPEN, BLACK_HILLS, LONGLEAF, SPRUCE, FofemSpecies, find_species
from treecensus.fire.stems import CM_PER_INCH, M_PER_FT, reject_species
from treecensus.fire.table import StemTable
from treecensus.io.tables.names import normalize_name
from treecensus.typing import BoolArray, FloatArray, IntArray


class _ScorchPolynomial(NamedTuple):
    """A Hood and Lutes 2017 model: the logit as a polynomial in scorch, and its DBH range."""

    scorch_column: str
    coefficients: tuple[float, float, float, float]
    dbh_range_cm: tuple[float, float]
    dbh_slope_per_inch: float = 0


_HOOD_LUTES_MODELS = {
    10: _ScorchPolynomial("cls_pct", (-3.5083, 0.0956, -0.00184, 1.7e-5), (15.2, 152.7)),
    11: _ScorchPolynomial("cvs_pct", (-1.695, 0.2071, -0.0047, 3.5e-5), (10.2, 75.2)),
    12: _ScorchPolynomial("cls_pct", (-4.2466, 0, 0, 7.172e-6), (25.4, 166.4)),
    14: _ScorchPolynomial("cvs_pct", (-1.6594, 0.0327, 0, 0), (10.2, 98.8), -0.1241),
    15: _ScorchPolynomial("cvs_pct", (0.0845, 0.0445, 0, 0), (12.7, 85.1)),
    16: _ScorchPolynomial("cls_pct", (-2.3085, 0, 0, 4.059e-6), (15.2, 104.6)),
    17: _ScorchPolynomial("cvs_pct", (-0.3268, 0.1387, -0.0033, 2.5e-5), (10.2, 56.4), -0.0676),
    18: _ScorchPolynomial("cls_pct", (-2.0588, 0, 0.000814, 0), (25.6, 188.0)),
    19: _ScorchPolynomial("cvs_pct", (-2.7103, 0, 0, 4.093e-6), (6.3, 178.1)),
    20: _ScorchPolynomial("cvs_pct", (-2.0346, 0.0906, -0.0022, 1.9e-5), (10.2, 105.4)),
}
_WHITEBARK_RANGE_CM = (12.4, 58.9)
# The minimum DBH in Ryan and Amman's data; their maximum is unknown.
_RYAN_AMMAN_RANGE_CM = (10.0, np.inf)


def predict_fofem(table: StemTable, stems: pd.DataFrame, *, direct: bool = False) -> pd.DataFrame:
    """Return `p_mortality` and `equation` per tree; NaN where no FOFEM equation applies.

    With `direct`, volume scorched is passed unconverted to the equations that take crown length
    scorched, as in Furniss et al. 2019.
    """
    p = np.full(len(stems), np.nan)
    equation, flags = np.full(len(stems), "", object), np.full(len(stems), "", object)
    out_of_range = np.zeros(len(stems), bool)
    for code, rows in stems.groupby("code").indices.items():
        if (species := find_species(code)) is None:
            continue
        trees = {name: stems[name].to_numpy()[rows] for name in stems.select_dtypes(float)}
        equation[rows] = f"FOFEM {species.equation}"
        if model := _HOOD_LUTES_MODELS.get(species.equation):
            scorch = trees["cvs_pct" if direct else model.scorch_column]
            logit = np.polynomial.polynomial.polyval(scorch, model.coefficients)
            p[rows] = expit(logit + model.dbh_slope_per_inch * trees["dbh_cm"] / CM_PER_INCH)
            if direct and model.scorch_column == "cls_pct":
                equation[rows] += " direct"
        elif species.equation == ASPEN:
            p[rows] = _predict_aspen(trees, _is_low_severity(table, rows))
            flags[rows[np.isnan(trees["scorch_height_m"])]] = "from bole char; "
        elif species.equation == LONGLEAF:
            p[rows] = _predict_longleaf(trees)
        elif species.equation == BLACK_HILLS:
            p[rows] = _predict_black_hills(trees)
        else:
            p[rows], lacks_height = _predict_ryan_amman(trees, species)
            flags[rows[lacks_height]] = "under 1 inch without a height, so no sapling rule; "
        if range_cm := _get_fitted_range_cm(species):
            out_of_range[rows] = (trees["dbh_cm"] < range_cm[0]) | (trees["dbh_cm"] > range_cm[1])
            flags[rows[out_of_range[rows]]] += format_range_flag("DBH", *range_cm, "cm")
        else:
            flags[rows] += "fitted range not known; "
    return pd.DataFrame(
        {"p_mortality": p, "equation": equation, "out_of_range": out_of_range, "flags": flags},
        stems.index,
    )


def format_range_flag(name: str, low: float, high: float, unit: str) -> str:
    range_text = f"{low:g} {unit} and up" if np.isinf(high) else f"{low:g} to {high:g} {unit}"
    return f"{name} outside the fitted range of {range_text}; "


def reject_unpredicted(table: StemTable, stems: pd.DataFrame, predictions: pd.DataFrame) -> None:
    """Record a row error with the reason for each tree that has no FOFEM prediction."""
    reject_species(table, stems, stems["code"] == "", "is not a species of FOFEM")
    required_inputs = {
        ASPEN: "scorch_height_m, flame_length_m or bole_char_m",
        BLACK_HILLS: "height_m and scorch_height_m or flame_length_m below 10.2 cm DBH",
    }
    for equation, description in required_inputs.items():
        rows = predictions["p_mortality"].isna() & (predictions["equation"] == f"FOFEM {equation}")
        reason = f"has FOFEM's equation {equation}, which needs {description}"
        table.reject_rows(rows.to_numpy(), "species", reason)


def _get_fitted_range_cm(species: FofemSpecies) -> tuple[float, float] | None:
    if model := _HOOD_LUTES_MODELS.get(species.equation):
        return _WHITEBARK_RANGE_CM if species.taxon == "PIAL" else model.dbh_range_cm
    return _RYAN_AMMAN_RANGE_CM if species.equation in (1, SPRUCE) else None


def _predict_ryan_amman(
    trees: dict[str, FloatArray], species: FofemSpecies
) -> tuple[FloatArray, BoolArray]:
    """Evaluate equations 1 and 3; also mask the saplings whose rule needs a missing height."""
    diameter_in = np.round(trees["dbh_cm"] / CM_PER_INCH, 9)
    height_ft = np.round(trees["height_m"] / M_PER_FT, 9)

    def predict_from_bark(dbh_in: FloatArray | float) -> FloatArray:
        bark_term = 1 - np.exp(-species.bark_per_dbh * dbh_in)
        p: FloatArray = expit(1.941 - 6.316 * bark_term + 0.000535 * trees["cvs_pct"] ** 2)
        return p

    is_spruce = species.equation == SPRUCE
    is_sapling = diameter_in <= 1 if is_spruce else diameter_in < 1
    is_killed = is_sapling & ((trees["cls_pct"] > 50) | (height_ft < 3))
    # Interpolate by height, from p = 1 at 3 ft to the probability of a 1-inch tree.
    span_ft = height_ft / diameter_in - 3
    height_fraction = np.divide(height_ft - 3, span_ft, np.zeros(len(span_ft)), where=span_ft > 0)
    is_interpolated = is_sapling & ~np.isnan(height_ft)
    sapling_p = 1 - height_fraction * (1 - predict_from_bark(1.0))
    p = np.where(is_interpolated, sapling_p, predict_from_bark(diameter_in))
    p[is_killed] = 1
    return np.maximum(p, 0.8) if is_spruce else p, is_sapling & ~is_killed & ~is_interpolated


def _estimate_flame_length_m(trees: dict[str, FloatArray]) -> FloatArray:
    """Estimate flame length from scorch height; not the exact inverse of FOFEM's formula."""
    flame_m: FloatArray = 0.45 * (trees["scorch_height_m"] / M_PER_FT) ** 0.69 * M_PER_FT
    return flame_m


def _is_low_severity(table: StemTable, rows: IntArray) -> BoolArray:
    severities = table.read_labels("severity", normalize_name)
    is_low: BoolArray = np.isin(severities, ["low", "l"])
    other_severities = ["", "other", "moderate", "mod", "medium", "m", "high", "h", "severe"]
    is_invalid = np.zeros(len(table), bool)
    is_invalid[rows] = ~(is_low | np.isin(severities, other_severities))[rows]
    table.reject_rows(is_invalid, "severity", "must be low, moderate or high")
    return is_low[rows]


def _predict_aspen(trees: dict[str, FloatArray], low_severity: BoolArray) -> FloatArray:
    dbh_cm, char_m = trees["dbh_cm"], _estimate_flame_length_m(trees) / 1.8
    char_cm = 100 * np.where(np.isnan(char_m), trees["bole_char_m"], char_m)
    low_logit = 4.407 - 0.251 * dbh_cm + 0.07 * char_cm
    other_logit = 2.157 - 0.0858 * dbh_cm + 0.118 * char_cm
    p: FloatArray = expit(np.where(low_severity, low_logit, other_logit))
    return p


def _predict_longleaf(trees: dict[str, FloatArray]) -> FloatArray:
    bark_cm, cvs_pct = 0.435 + 0.031 * trees["dbh_cm"], trees["cvs_pct"]
    p = expit(-(0.169 + 5.136 * bark_cm + 14.492 * bark_cm**2 - 0.348 * (cvs_pct / 10) ** 2))
    return np.where(cvs_pct == 0, 0, p)


def _predict_black_hills(trees: dict[str, FloatArray]) -> FloatArray:
    dbh_cm, height_m, raw_cls_pct = trees["dbh_cm"], trees["height_m"], trees["raw_cls_pct"]
    flame_m = np.where(
        np.isnan(trees["flame_length_m"]), _estimate_flame_length_m(trees), trees["flame_length_m"]
    )
    logit = np.select(
        [height_m < 1.37, dbh_cm < 10.2],
        [2.714 + 4.08 * flame_m - 3.63 * height_m, -0.7661 + 2.7981 * flame_m - 1.2487 * height_m],
        1.104 - 0.156 * dbh_cm + 0.013 * raw_cls_pct + 0.001 * dbh_cm * raw_cls_pct,
    )
    p: FloatArray = expit(logit)
    return p

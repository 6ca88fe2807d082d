"""Fitted mortality models and their JSON serialization."""

import json
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator
from scipy.special import expit

from treecensus.errors import InputError
from treecensus.fire.config import ModelForm
from treecensus.fire.fofem import format_range_flag
from treecensus.typing import FloatArray

FORMAT_VERSION = 1
# Above this, 100 ** power would overflow a float when squared in the covariance.
MAX_POWER = 70
# The powers of CVS (0 to 100) and of DBH (cm) in one term of the logit.
Term = tuple[Annotated[int, Field(ge=0, le=MAX_POWER)], Annotated[int, Field(ge=0, le=3)]]
# If no form is requested, a species uses the first of these that was fitted.
_FORM_PRIORITY: tuple[ModelForm, ...] = ("spline", "cvs_mono", "cvs", "cvs_dbh", "cvs_gt10", "dbh")
_Z_95 = 1.959963984540054
_BATCH_TREES = 50_000


def build_polynomial_design(
    cvs_pct: FloatArray, dbh_cm: FloatArray, terms: list[Term]
) -> FloatArray:
    return np.column_stack(
        [cvs_pct**cvs_power * dbh_cm**dbh_power for cvs_power, dbh_power in terms]
    )


class MortalityModel(BaseModel):
    """One model form for one species: a polynomial with `terms`, or a spline with knots."""

    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    trees: int
    dead: int
    aic: float
    parameters: float
    cvs_pct: tuple[float, float]
    dbh_cm: tuple[PositiveFloat, PositiveFloat]
    terms: list[Term] = []
    knots_pct: tuple[float, ...] = ()
    knots_cm: tuple[PositiveFloat, ...] = ()
    coefficients: list[float] = Field(min_length=1)
    covariance: list[list[float]]

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        size, knots = len(self.terms), (self.knots_pct, self.knots_cm)
        if not size and all(len(axis) > 1 and (np.diff(axis) > 0).all() for axis in knots):
            size = (len(self.knots_pct) + 1) * (len(self.knots_cm) + 1)
        if {len(self.coefficients), len(self.covariance), *map(len, self.covariance)} != {size}:
            raise ValueError(
                f"the coefficients do not match the terms or knots: expected {size} coefficients "
                f"and a {size} by {size} covariance matrix"
            )
        return self

    @property
    def term_names(self) -> list[str]:
        def format_power(name: str, exponent: int) -> list[str]:
            return [name if exponent == 1 else f"{name}^{exponent}"] if exponent else []

        return [
            ":".join(format_power("cvs", a) + format_power("dbh", b)) or "1" for a, b in self.terms
        ]

    @property
    def formula(self) -> str:
        return " + ".join(self.term_names[1:]) or "s(cvs, dbh)"

    def predict_probability(self, cvs_pct: FloatArray, dbh_cm: FloatArray) -> FloatArray:
        p: FloatArray = self.predict_interval(cvs_pct, dbh_cm)[:, 0]
        return p

    def predict_interval(self, cvs_pct: FloatArray, dbh_cm: FloatArray) -> FloatArray:
        """Return columns of the probability and its lower and upper 95 % limits.

        Predictors are clipped to the fitted range, because polynomials extrapolate badly.
        """
        cvs_pct, dbh_cm = cvs_pct.clip(*self.cvs_pct), dbh_cm.clip(*self.dbh_cm)
        logits, covariance = np.empty((len(cvs_pct), 3)), np.array(self.covariance)
        for start in range(0, len(logits), _BATCH_TREES):
            batch = slice(start, start + _BATCH_TREES)
            design = self._build_design(cvs_pct[batch], dbh_cm[batch])
            standard_error = np.sqrt(((design @ covariance) * design).sum(axis=1).clip(min=0))
            margins = np.outer(standard_error, [0, -_Z_95, _Z_95])
            logits[batch] = (design @ self.coefficients)[:, None] + margins
        limits: FloatArray = expit(logits)
        return limits

    def _build_design(self, cvs_pct: FloatArray, dbh_cm: FloatArray) -> FloatArray:
        if self.terms:
            return build_polynomial_design(cvs_pct, dbh_cm, self.terms)
        from treecensus.fire.spline import build_spline_design

        return build_spline_design(cvs_pct, dbh_cm, self.knots_pct, self.knots_cm)


class Models(BaseModel):
    """The result of `fit`: models by species and form, with notes on those not fitted."""

    kind: Literal["treecensus fire models"] = "treecensus fire models"
    format_version: int = FORMAT_VERSION
    outcome: str
    rarefied: bool
    seed: int
    species: dict[str, dict[ModelForm, MortalityModel]]
    notes: list[str] = []

    def to_json(self) -> str:
        return self.model_dump_json(indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, name: str = "The file") -> Models:
        try:
            version = json.loads(text)["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{name} has model format {version}, but this treecensus supports up to "
                    f"{FORMAT_VERSION}. Upgrade treecensus."
                )
            return cls.model_validate(json.loads(text))
        except ValidationError as error:
            first_error = error.errors()[0]
            detail = f": {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
        except ValueError, KeyError, TypeError:
            detail = ""
        raise InputError(f"{name} is not a valid model file from `treecensus fire fit`{detail}.")

    def summary(self) -> pd.DataFrame:
        """Return one row per species and form; AIC is on each model's own training trees."""
        rows = [
            (name, form, model.formula, model.trees, model.dead, model.aic)
            for name, forms in self.species.items()
            for form, model in forms.items()
        ]
        return pd.DataFrame(rows, columns=["species", "model", "formula", "trees", "dead", "aic"])

    def coefficients(self) -> pd.DataFrame:
        """Return the estimate and standard error of each term of the polynomial models."""
        rows = [
            (name, form, term, model.coefficients[index], model.covariance[index][index] ** 0.5)
            for name, forms in self.species.items()
            for form, model in forms.items()
            for index, term in enumerate(model.term_names)
        ]
        return pd.DataFrame(rows, columns=["species", "model", "term", "estimate", "std_error"])

    def predict_stems(self, stems: pd.DataFrame, form: ModelForm | None) -> pd.DataFrame:
        """Return the columns of `predict_fofem`, plus the limits `p_lower` and `p_upper`."""
        limits = np.full((len(stems), 3), np.nan)
        equation, flags = np.full((2, len(stems)), "", object)
        for name, rows in stems.groupby("species").indices.items():
            models = self.species.get(name, {})
            if not (
                forms := [key for key in ([form] if form else _FORM_PRIORITY) if key in models]
            ):
                continue
            selected_form, model = forms[0], models[forms[0]]
            cvs_pct, dbh_cm = stems["cvs_pct"].to_numpy()[rows], stems["dbh_cm"].to_numpy()[rows]
            limits[rows] = model.predict_interval(cvs_pct, dbh_cm)
            equation[rows] = f"{name} {selected_form}"
            ranges = [("DBH", dbh_cm, model.dbh_cm, "cm"), ("CVS", cvs_pct, model.cvs_pct, "%")]
            for label, values, (low, high), unit in ranges[: 1 if selected_form == "dbh" else 2]:
                is_outside = (values < low) | (values > high)
                flags[rows[is_outside]] += format_range_flag(label, low, high, unit)
        predictions = pd.DataFrame(limits, stems.index, ["p_mortality", "p_lower", "p_upper"])
        return predictions.assign(equation=equation, out_of_range=flags != "", flags=flags)

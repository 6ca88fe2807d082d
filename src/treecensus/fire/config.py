"""Configuration of the fire analyses.

Lists and key-value pairs may be given as comma-separated text.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from treecensus.config import BaseConfig, load_config

ModelForm = Literal["cvs", "cvs_mono", "cvs_dbh", "cvs_gt10", "dbh", "spline"]
MODEL_FORMS: tuple[ModelForm, ...] = get_args(ModelForm)
FofemVariant = Literal["fofem", "fofem-direct"]
FOFEM_VARIANTS: tuple[FofemVariant, ...] = get_args(FofemVariant)
EdgeCorrection = Literal["translation", "isotropic", "none"]


def _parse_list(value: Any) -> Any:
    return re.findall(r"[^,\s]+", value.lower()) if isinstance(value, str) else value


def _parse_pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [part.split("=", 1) for part in re.split(r",(?=[^,=]*=)", value) if part.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("expected comma-separated NAME=VALUE pairs")
    return {name.strip(): text.strip() for name, text in pairs}


def _check_bounds(bounds: tuple[float, ...]) -> tuple[float, ...]:
    if len(bounds) != 4 or bounds[0] >= bounds[2] or bounds[1] >= bounds[3]:
        raise ValueError("expected xmin,ymin,xmax,ymax, with xmin < xmax and ymin < ymax")
    return bounds


KeyValuePairs = Annotated[dict[str, str], BeforeValidator(_parse_pairs)]
WindowBounds = Annotated[
    tuple[float, ...], BeforeValidator(_parse_list), AfterValidator(_check_bounds)
]


class _FireConfig(BaseConfig):
    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return load_config(cls, None, settings)


class StemTableConfig(_FireConfig):
    columns: KeyValuePairs | None = Field(
        None, description="Map quantities to column names, as in dbh_in=Diam,status=Fate"
    )
    species_as: KeyValuePairs | None = Field(
        None, description="Species substitutions, as in WF=ABCO,QUGA=Quercus"
    )
    status_as: KeyValuePairs | None = Field(
        None, description="Custom status codes, as in 1=live,2=dead"
    )
    scorch_unit: Literal["percent", "fraction"] | None = Field(
        None, description="The unit of crown scorch, if ambiguous: percent or fraction"
    )
    skip_invalid: bool = Field(False, description="Skip trees with invalid values, and flag them")


class PredictConfig(StemTableConfig):
    form: ModelForm | None = Field(
        None, description="The model form to use from fitted models; by default the best available"
    )


class SeedConfig(_FireConfig):
    seed: int = Field(0, ge=0, description="The random seed")


class FitConfig(StemTableConfig, SeedConfig):
    models: Annotated[tuple[FofemVariant | ModelForm, ...], BeforeValidator(_parse_list)] = Field(
        ("fofem", *MODEL_FORMS),
        description=f"The models to use, from {', '.join((*FOFEM_VARIANTS, *MODEL_FORMS))}",
    )
    outcome: Literal["stem", "tree", "immediate", "delayed"] = Field(
        "stem",
        description="The outcome: stem, tree (resprouts count as alive), immediate or delayed",
    )
    rarefy: bool = Field(True, description="Fit the CVS polynomials on equal numbers per CVS bin")
    degree: int | None = Field(
        None, ge=1, le=3, description="The degree of the polynomials; by default chosen by AIC"
    )


class CrossValidationConfig(FitConfig, PredictConfig):
    quadrats: int = Field(10, ge=1, le=10_000, description="The number of quadrats of each size")
    folds: int = Field(10, ge=2, le=100, description="The number of cross-validation folds")
    folds_by: Literal["tree", "fire", "plot"] = Field(
        "tree", description="The grouping unit of the folds: tree, fire or plot"
    )
    threshold: float = Field(
        0.5, gt=0, lt=1, description="The probability threshold for predicting a tree as dead"
    )
    window: WindowBounds | None = Field(
        None, description="The mapped rectangle in metres, as xmin,ymin,xmax,ymax"
    )


class PatternConfig(CrossValidationConfig):
    simulations: int = Field(99, ge=19, le=999, description="Simulations per envelope")
    clump_m: float = Field(
        6, gt=0, le=100, description="The maximum distance that links trees into a clump"
    )
    max_r_m: float = Field(10, gt=0, le=1000, description="The maximum distance r of K and g(r)")
    correction: Literal["translation", "isotropic"] = Field(
        "translation", description="The edge correction: translation or isotropic"
    )
    half_width_m: float | None = Field(
        None, gt=0, le=100, description="The kernel half-width of g(r); by default Stoyan's rule"
    )


class CompareConfig(PredictConfig, SeedConfig):
    min_dbh_cm: float = Field(
        40, ge=0, description="The minimum DBH of trees assumed to be visible from above"
    )
    buffer_m: float = Field(
        6, ge=0, le=100, description="The tolerance for the imagery's positional error"
    )

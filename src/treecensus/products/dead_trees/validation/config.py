"""The settings of the dead-trees validators."""

from typing import Literal, Self

from pydantic import Field, model_validator

from treecensus.analysis.validation.config import ShapeValidationConfig
from treecensus.config import BaseConfig


class ImageryYearConfig(BaseConfig):
    # The imagery year, if the run does not record it.
    year: int | None = Field(None, ge=1900, le=2200)


class FirePerimeterConfig(ImageryYearConfig):
    fires: str | None = None
    extra_input_keys = frozenset({"fires"})


class FieldValidationConfig(ShapeValidationConfig, FirePerimeterConfig):
    buffer_m: float = Field(6, ge=0, le=100)
    crs: str | None = None
    # Cheng et al. compared 2020 imagery with fires since 2012.
    fire_years: int = Field(8, ge=0)


class PlotValidationConfig(FieldValidationConfig):
    trees: str | None = None
    extra_input_keys = frozenset({"fires", "trees"})


class StageValidationConfig(ShapeValidationConfig, ImageryYearConfig):
    min_area_ha: float = Field(1, ge=0)


class SnagValidationConfig(FirePerimeterConfig):
    unit: Literal["per-ha", "per-acre"]
    survey_year: int | None = Field(None, ge=1900, le=2200)

    @model_validator(mode="after")
    def _check_survey_year(self) -> Self:
        if self.fires and not self.survey_year:
            raise ValueError(
                "`fires` needs `survey_year`, to exclude areas that burned between the survey and "
                "the imagery"
            )
        return self

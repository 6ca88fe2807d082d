"""Configuration of each `treecensus fire` command: analysis settings plus file locations."""

from pydantic import Field

from treecensus.config import BaseConfig
from treecensus.fire.config import (
    CompareConfig,
    CrossValidationConfig,
    FitConfig,
    PatternConfig,
    PredictConfig,
)

_SAVED_MODEL_HELP = "A model file from `fire fit`, to evaluate alongside the other models"
_MODEL_HELP = "fofem, fofem-direct, or a file from `fire fit`"


class JobFilesConfig(BaseConfig):
    trees: str = Field(description="The table of trees: CSV or xlsx, local or s3://")
    out: str = Field(description="The output path, local or s3://")
    sheet: str | None = Field(None, description="The worksheet to read, if several contain trees")
    overwrite: bool = Field(
        False, description="Replace files that are not unmodified outputs of this command"
    )
    extra_input_keys = frozenset({"trees"})


class PredictJobConfig(PredictConfig, JobFilesConfig):
    model: str = Field("fofem", description=_MODEL_HELP)


class FitJobConfig(FitConfig, JobFilesConfig):
    pass


class ValidateJobConfig(CrossValidationConfig, JobFilesConfig):
    model: str | None = Field(None, description=_SAVED_MODEL_HELP)


class ReportJobConfig(PatternConfig, JobFilesConfig):
    model: str | None = Field(None, description=_SAVED_MODEL_HELP)


class CompareJobConfig(CompareConfig, JobFilesConfig):
    store: str = Field(description="The directory or bucket of the dead-trees run")
    name: str = Field(description="The run's name")
    model: str = Field("fofem", description=_MODEL_HELP)
    crs: str | None = Field(
        None, description="The coordinate system of x and y, such as EPSG:26911"
    )
    plots: str | None = Field(
        None, description="A file of plot polygons; by default the convex hull of each plot's stems"
    )

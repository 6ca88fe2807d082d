"""Configuration of `validate`, `sample`, `estimate` and `suggest`."""

from typing import Self

from pydantic import Field, model_validator

from treecensus.config import BaseConfig

MAX_UNITS = 100_000
MAX_PATCHES = 2_000


class ShapeValidationConfig(BaseConfig):
    """Settings shared by all validations against points or polygons."""

    # Below 100, because vector outlines and pixels never align exactly.
    min_observed_pct: float = Field(99, gt=0, le=99.9)


class SampleZonesConfig(BaseConfig):
    zones: str | None = None
    zone_field: str | None = None


class SampleConfig(SampleZonesConfig):
    """Sample sizes are per zone; unset sizes are derived from `precision_pct` if it is set."""

    points: int | None = Field(None, ge=0, le=MAX_UNITS)
    plots: int | None = Field(None, ge=0, le=MAX_UNITS)
    precision_pct: float | None = Field(None, gt=0, le=100)
    plot_m: int = 100
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check_plot_size(self) -> Self:
        if self.plot_m not in (30, 100):
            raise ValueError("`plot_m` must be 30 or 100, since plots are cells of the run's grids")
        return self


class EstimateConfig(SampleZonesConfig):
    precision_pct: float = Field(10, gt=0, le=100)
    earlier_map: bool = False


class SuggestConfig(BaseConfig):
    patches: int = Field(50, ge=1, le=MAX_PATCHES)
    patch_m: float = Field(150, ge=30, le=600)
    labels: tuple[str, ...] = ()
    images: str | None = None
    seed: int = Field(0, ge=0)

"""Unit prices for cost estimates, all in the same currency."""

from pydantic import Field

from treecensus.config import BaseConfig


class PriceConfig(BaseConfig):
    """Unit prices; `cpu_hour` is per core, and `gb_month` is for storage."""

    cpu_hour: float | None = Field(None, ge=0)
    gpu_hour: float | None = Field(None, ge=0)
    gb_month: float | None = Field(None, ge=0)
    planet_km2: float | None = Field(None, ge=0)

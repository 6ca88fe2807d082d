"""Configuration of a comparison between years."""

from typing import Self

from pydantic import Field, model_validator

from treecensus.analysis.change.tracks import TrackThresholds
from treecensus.config import BaseConfig
from treecensus.runtime import count_usable_cores


class ChangeConfig(BaseConfig):
    co_register: bool = False
    crowns: bool = False
    mixed_models: bool = False
    zones: str | None = None
    zone_field: str | None = None
    # Each of two NAIP years can have a position error of 6 m.
    max_shift_m: float = Field(15, ge=1, le=50)
    # The allowed crown displacement (lean or position error) after co-registration.
    tolerance_m: float = Field(2, ge=0, le=15)
    absent_below: float = Field(0.05, gt=0, le=1)
    present_from: float = Field(0.4, gt=0, le=1)
    sure_from: float = Field(0.7, ge=0, le=1)
    threads: int | None = Field(None, ge=1, le=1024)

    @model_validator(mode="after")
    def _check_threshold_order(self) -> Self:
        if self.absent_below > self.present_from:
            raise ValueError("`absent_below` must not exceed `present_from`")
        return self

    @property
    def thread_count(self) -> int:
        return self.threads or count_usable_cores()

    @property
    def needs_coregistration(self) -> bool:
        return self.co_register or self.crowns

    @property
    def thresholds(self) -> TrackThresholds:
        return TrackThresholds(self.absent_below, self.present_from, self.sure_from)

"""The settings of `train` and `evaluate` for dead trees."""

from typing import Annotated

from pydantic import BeforeValidator, Field, SerializeAsAny

from treecensus.models.architectures import UNetArchitecture
from treecensus.models.registry import get_presets
from treecensus.sources.config import FileImageryConfig
from treecensus.training.config import (
    DatasetConfig,
    EvaluationConfig,
    TrainingConfig,
    make_network_parser,
)


class ControlConfig(FileImageryConfig):
    """Negative imagery, which has no crowns outside the polygons of `exclude`."""

    exclude: str | None = None


class CrownDatasetConfig(DatasetConfig):
    labels: str = Field(
        description="Crown outlines, with a layer `areas` of the fully labelled areas"
    )
    merge_touching: bool = Field(False, description="Count touching crowns as one")


class CrownEvaluationConfig(CrownDatasetConfig, EvaluationConfig):
    crowns: str | None = Field(None, description="Score these outlines instead of a model")
    match_iou: float = Field(0.5, gt=0, le=1)


class CrownTrainingConfig(CrownDatasetConfig, TrainingConfig):
    path_fields = TrainingConfig.path_fields | {"labels", "controls"}

    controls: tuple[ControlConfig, ...] = ()
    control_share: float = Field(0.15, ge=0, lt=1)
    # Fractions of patches whose crowns are tinted brown or brightened.
    brown_share: float = Field(0.08, ge=0, le=1)
    bleached_share: float = Field(0.1, ge=0, le=1)
    network: Annotated[
        SerializeAsAny[UNetArchitecture] | None,
        BeforeValidator(make_network_parser(UNetArchitecture)),
    ] = Field(None, description=f"One of {', '.join(get_presets(UNetArchitecture))}")
    pretrained: bool = Field(True, description="Initialize the encoder with ImageNet weights")
    batch_size: int = Field(12, ge=2)
    patch_px: int = Field(128, ge=32, le=512, multiple_of=32)
    min_area_m2: float = Field(4, ge=0)
    extra_input_keys = frozenset({"exclude"})

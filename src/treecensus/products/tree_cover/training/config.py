"""Configuration of `train` and `evaluate` for tree cover."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from treecensus.models.architectures import CoverDesign
from treecensus.models.registry import get_presets
from treecensus.sources.config import NameList
from treecensus.training.config import (
    DatasetConfig,
    EvaluationConfig,
    TrainingConfig,
    make_network_parser,
)


class CoverDatasetConfig(DatasetConfig):
    """Ground truth from tree outlines or from a thresholded canopy height model."""

    labels: str | None = Field(
        None, description="Tree outlines, with a layer `areas` of the fully labelled areas"
    )
    chm: str | None = Field(None, description="A file or directory of canopy height rasters")
    min_height_m: float = Field(
        5, gt=0, le=60, description="The minimum canopy height that counts as tree"
    )
    chm_unit: Literal["m", "dm", "cm", "ft"] | None = None
    extra_input_keys = frozenset({"chm"})

    @model_validator(mode="after")
    def _check_label_source(self) -> Self:
        if (self.labels is None) == (self.chm is None):
            raise ValueError("set either `labels` or `chm`, but not both")
        return self


class CoverEvaluationConfig(CoverDatasetConfig, EvaluationConfig):
    forest_model: str | None = None
    mask: str | None = Field(None, description="Score this exported tree mask instead of a model")
    extra_input_keys = frozenset({"chm", "forest_model"})


class CoverTrainingConfig(CoverDatasetConfig, TrainingConfig):
    path_fields = TrainingConfig.path_fields | {"labels", "chm"}

    network: Annotated[
        SerializeAsAny[CoverDesign] | None, BeforeValidator(make_network_parser(CoverDesign))
    ] = Field(None, description=f"One of {', '.join(get_presets(CoverDesign))}")
    pixel_m: int | None = Field(None, ge=1, le=10)
    use_bands: NameList | None = None
    steps: int = Field(4000, ge=1, description="The number of training steps (batches)")
    batch_size: int = Field(16, ge=2)
    patch_px: int = Field(48, ge=16, le=512, multiple_of=16)
    # Fraction of patches that keep their orientation, and so their shadow direction.
    upright_share: float = Field(0, ge=0, le=1)
    gap_weight: float = Field(5, ge=1)
    # Weight of false positives in the Tversky loss; false negatives get 1 - alpha.
    tversky_alpha: float = Field(0.5, gt=0, lt=1)

    @model_validator(mode="after")
    def _check_init_overrides(self) -> Self:
        if self.init and any((self.network, self.pixel_m, self.use_bands)):
            raise ValueError(
                "`network`, `pixel_m` and `use_bands` cannot be set with `init`: a fine-tuned "
                "model keeps its own"
            )
        return self

    @property
    def peak_learning_rate(self) -> float:
        is_large = self.network is not None and self.network.design == "attention"
        return self.learning_rate or (1e-3 if self.init or is_large else 3e-3)

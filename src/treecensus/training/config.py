"""Configuration of `train` and `evaluate`."""

from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from treecensus.config import BaseConfig, ComputeConfig
from treecensus.models.registry import get_presets
from treecensus.sources.config import FileImageryConfig


def make_network_parser(config_class: type[BaseModel]) -> Callable[[Any], Any]:
    """Return a validator that resolves a preset name or a mapping to a `config_class`."""

    def parse_network(value: Any) -> Any:
        presets = get_presets(config_class)
        if isinstance(value, str) and value not in presets:
            raise ValueError(f"choose from {', '.join(presets)}, or describe an architecture")
        if isinstance(value, dict) and "design" in value:
            classes = {dict(preset)["design"]: type(preset) for preset in presets.values()}
            if (design := str(value["design"])) not in classes:
                raise ValueError(f"unknown design {design!r}; expected one of {', '.join(classes)}")
            return classes[design].model_validate(value)
        return presets[value] if isinstance(value, str) else value

    return parse_network


class DatasetConfig(FileImageryConfig):
    """Imagery with ground truth."""

    areas: str | None = Field(None, description="The labelled areas, if in a separate file")
    compute: ComputeConfig = ComputeConfig()


class EvaluationConfig(DatasetConfig):
    model: str | None = None


class SplitConfig(BaseConfig):
    """Spatial block split, which keeps neighbouring plots in the same subset."""

    block_m: float = Field(2000, gt=0)
    validation: float = Field(0.1, gt=0, le=0.45)
    test: float = Field(0.1, ge=0, le=0.45)


class ModelCardConfig(BaseConfig):
    """Model card fields that the user supplies."""

    name: str | None = Field(None, pattern=r"^[a-zA-Z][a-zA-Z0-9_. -]+[a-zA-Z0-9]$")
    training_data: str | None = None
    limits: str = ""


class TrainingConfig(DatasetConfig):
    """Training settings common to all products."""

    # Omitted from the card, because a published model must not reveal local file paths.
    path_fields: ClassVar[frozenset[str]] = frozenset({"imagery", "areas", "init", "out"})

    out: str = Field(pattern=r"\.safetensors$", description="The .safetensors file to write")
    overwrite: bool = Field(False, description="Replace another model or file at `out`")
    split: SplitConfig = SplitConfig()
    init: str | None = Field(None, description="A model file to fine-tune, or `bundled`")
    steps: int = Field(6000, ge=1, description="The number of training steps (batches)")
    validations: int = Field(12, ge=1)
    learning_rate: float | None = Field(None, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    min_confidence: float | None = Field(
        None, ge=0, le=1, description="The model's threshold. Default: fitted to counts"
    )
    seed: int = Field(0, ge=0)
    card: ModelCardConfig = ModelCardConfig()

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (3e-4 if self.init else 1e-3)

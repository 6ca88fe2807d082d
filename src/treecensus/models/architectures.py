"""Architecture configs: what a model card stores about its network, readable without torch."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from treecensus.geo.codes import UNOBSERVED

# Local scaling computes statistics over a cell and `CONTEXT_CELLS` cells on each side.
CELL_PX, CONTEXT_CELLS = 16, 4
# The forest model applies where it predicts trees on at least half of a square of about this size.
FOREST_KERNEL_M = 33


class BaseArchitecture(BaseModel):
    """The hyperparameters of a network, and the format of its prediction."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # The prediction's band count, data type, and value for unobserved or masked pixels.
    outputs: ClassVar[int] = 1
    dtype: ClassVar[Literal["uint8", "int16", "float32"]] = "uint8"
    nodata: ClassVar[float] = UNOBSERVED
    # The prediction target, as the heading of its presets in the CLI's help.
    target: ClassVar[str] = "other products"
    # The name of the logits and their tasks, for the STAC machine learning model extension.
    output_name: ClassVar[str] = "prediction"
    tasks: ClassVar[tuple[str, ...]] = ("semantic-segmentation",)

    # The number of output pixels along each side of an input pixel.
    upscale: int = Field(1, ge=1, le=10)
    # The architecture's name in the registry.
    design: str

    @property
    def description(self) -> str:
        return self.design

    @property
    def logit_count(self) -> int:
        return self.outputs

    @property
    def stride_px(self) -> int:
        """Alignment of window edges, in pixels."""
        return 1

    @property
    def context_px(self) -> int:
        """The part of a window's margin that only the scaling layer uses."""
        return 0

    @property
    def window_divisor(self) -> float:
        """Divisor of the default window size that keeps memory usage about constant."""
        return 1


class UNetArchitecture(BaseArchitecture):
    """A UNet: a timm encoder truncated to `depth` stages, and one decoder stage per width."""

    outputs = 2
    target = "dead trees"
    output_name = "energy levels"
    tasks = ("semantic-segmentation", "instance-segmentation")

    # Not serialized by default, because cards are part of cache keys and 0.1.0 stored neither.
    upscale: Literal[1] = Field(1, exclude=True)
    design: str = Field("unet", exclude_if=lambda design: design == "unet")
    encoder: str = Field(pattern=r"^\w+(\.\w+)?$")  # no hub or path prefix, so no URLs
    depth: int = Field(ge=2, le=5)
    decoder_widths: tuple[int, ...] = Field(min_length=1)
    scaling: Literal["local", "fixed"] = "local"
    skips: Literal["sum", "concat"] = "sum"
    levels: int = Field(5, ge=1, le=32)

    @model_validator(mode="after")
    def _check_decoder_depth(self) -> Self:
        max_stages = self.depth - (self.skips == "sum")
        if len(self.decoder_widths) > max_stages:
            raise ValueError(
                f"depth={self.depth} and skips={self.skips!r} allow at most {max_stages} decoder "
                f"widths, got {len(self.decoder_widths)}"
            )
        return self

    @property
    def description(self) -> str:
        return f"UNet on {self.encoder}"

    @property
    def logit_count(self) -> int:
        return self.levels

    @property
    def stride_px(self) -> int:
        return max(int(2**self.depth), CELL_PX if self.scaling == "local" else 1)

    @property
    def context_px(self) -> int:
        return CELL_PX * CONTEXT_CELLS if self.scaling == "local" else 0


class CoverDesign(BaseModel):
    """A tree-cover UNet, with one level per width."""

    model_config = BaseArchitecture.model_config

    design: str
    widths: tuple[Annotated[int, Field(ge=4, le=2048)], ...] = Field(min_length=2, max_length=5)
    # A forest model predicts at the imagery's resolution, and its logits are interpolated.
    is_coarse: bool = False


class _CoverOutput(BaseArchitecture):
    """One logit per square metre. `upscale` is the imagery's pixel size in metres."""

    target = "tree cover"
    output_name = "tree logit at 1 m"

    upscale: int = Field(ge=1, le=10)


class CoverArchitecture(CoverDesign, _CoverOutput):
    """Band statistics are integers, which every precision represents exactly."""

    means: tuple[int, ...]
    deviations: tuple[Annotated[int, Field(ge=1)], ...]

    @property
    def encoder(self) -> str:
        return f"{self.design} stages of widths {', '.join(map(str, self.widths))}"

    @property
    def description(self) -> str:
        return f"UNet on {self.encoder}"

    @property
    def subpixel_factor(self) -> int:
        """The number of predicted values along each side of an input pixel."""
        return 1 if self.is_coarse else self.upscale

    @property
    def stride_px(self) -> int:
        return int(2 ** (len(self.widths) - 1))

    @property
    def window_divisor(self) -> float:
        upsampling_cost = self.subpixel_factor * 1.5 if self.design == "attention" else 1
        return max(upsampling_cost * (self.widths[0] / 32) ** 0.5, self.upscale / 5, 1)


class EnsembleArchitecture(_CoverOutput):
    """Two member models, each with its logit threshold for the tree class."""

    design: Literal["ensemble"] = Field("ensemble", exclude=True)
    scattered: CoverArchitecture
    forest: CoverArchitecture
    scattered_threshold: float
    forest_threshold: float

    @property
    def description(self) -> str:
        return f"{self.scattered.description}; for forest, {self.forest.encoder}"

    @property
    def stride_px(self) -> int:
        return max(self.scattered.stride_px, self.forest.stride_px)

    @property
    def window_divisor(self) -> float:
        return max(self.scattered.window_divisor, self.forest.window_divisor)

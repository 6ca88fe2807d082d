"""Definitions of steps and products, shared by all runners."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel

from treecensus.errors import InputError
from treecensus.io.store import read_input
from treecensus.models.card import ModelCard, read_card
from treecensus.pipeline.ancillary import AncillaryCollector
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.config import RunConfig
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.plan import Plan, Run, TilePlan
from treecensus.sources.input_spec import InputSpec

if TYPE_CHECKING:
    from treecensus.io.vector.export import TableStream
    from treecensus.training.config import EvaluationConfig

StepResults = dict[str, Any]


class StepResources(NamedTuple):
    """The resources that a step requires for a full tile, or to summarize a continent."""

    cores: int
    memory_gib: int
    scratch_gib: int
    # After this time, a worker is assumed to hang.
    timeout_hours: int
    uses_gpu: bool = False
    # Whether the step reads from the imagery provider, which limits the request rate.
    uses_provider: bool = False


@dataclass(frozen=True, kw_only=True)
class Step[P: BaseModel]:
    """A pipeline step, whose `function` depends only on its parameters and upstream outputs.

    Increment `version` whenever the same inputs would produce a different result.
    """

    name: str
    version: int
    upstream: tuple[str, ...] = ()
    resources: StepResources
    function: Callable[[P, StepContext], StepResults]


class EmptyParameters(BaseModel):
    """The parameters of a step whose result depends only on its upstream outputs."""


def _create_empty_parameters(*_: object) -> Any:
    return EmptyParameters()


@dataclass(frozen=True, kw_only=True)
class TileStep[P: BaseModel](Step[P]):
    """A per-tile step; `list_inputs` returns the (collection, ID) of each run input it reads."""

    build_parameters: Callable[[Plan, TilePlan], P] = _create_empty_parameters
    list_inputs: Callable[[Plan, TilePlan], list[tuple[str, str]]] = lambda *_: []


@dataclass(frozen=True, kw_only=True)
class RunStep[P: BaseModel](Step[P]):
    """A step that runs once over the completed tiles; `build_parameters` gets the missing ones."""

    build_parameters: Callable[[Plan, list[str]], P]


class PredictionSpec(NamedTuple):
    """How to open a product's prediction, and which settings define its map."""

    # A layer of the infer step, or one of `tile_rasters`. Its nodata pixels are unobserved.
    layer: str
    # Whether `layer` is a finished 0/1 mask at 1 m, already clipped to the tile's own pixels.
    is_mask: bool = False
    # A layer of the infer step whose last band is the model's probability in percent.
    confidence_layer: str | None = None
    # The settings that change the map without changing the inference. Their values are hashed
    # in order into the stored map version; None holds a position that has no setting.
    map_settings: tuple[str | None, ...] = ()
    # The settings that must be equal in compared runs. Each defaults to the model card's value.
    threshold_settings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProductPipeline:
    """The part of a product that the planner, the runners and the run reader need."""

    name: str
    description: str
    config_class: type[RunConfig] = RunConfig
    # The imagery source of a workflow that specifies none.
    default_imagery: str
    input_spec: InputSpec
    prediction: PredictionSpec
    bundled_model: Path | None = None
    # The training imagery of the bundled model, as error messages name it.
    bundled_model_imagery: str = "8-bit imagery"
    # Set if the bundled model is not a default for reflectance: the URL of the training guide.
    reflectance_guide: str | None = None
    # Validates and collects the ancillary layers that a config names.
    collect_layers: Callable[[Any, AncillaryCollector], None] = lambda *_: None
    tile_steps: Sequence[TileStep[Any]]
    summary_step: RunStep[Any]
    # Additional exportable tables, built from a run, its summary and its upstream outputs.
    tables: Mapping[str, Callable[[Run, CatalogEntry, list[CatalogEntry]], TableStream]] = field(
        default_factory=dict
    )
    # Exportable rasters that are stored per tile, each with the step that produces it.
    tile_rasters: Mapping[str, str] = field(default_factory=dict)
    # Optional layers, each with the settings that enable it.
    optional_layers: Mapping[str, str] = field(default_factory=dict)

    @property
    def step_versions(self) -> dict[str, int]:
        return {step.name: step.version for step in (*self.tile_steps, self.summary_step)}

    def get_tile_step(self, name: str) -> TileStep[Any]:
        for step in self.tile_steps:
            if step.name == name:
                return step
        step_names = ", ".join(self.step_versions)
        raise InputError(f"{self.name} has no step {name}. Available steps: {step_names}.")

    def resolve_last_step(self, until: str | None) -> str | None:
        """Return the tile step after which the run stops, or None if it runs to the end."""
        if until is None or until == self.summary_step.name:
            return None
        return self.get_tile_step(until).name

    def truncate_steps(self, until: str | None) -> Self:
        """Return the product without the tile steps after `until`, which runners then skip."""
        if (last_step := self.resolve_last_step(until)) is None:
            return self
        step_count = [step.name for step in self.tile_steps].index(last_step) + 1
        return replace(self, tile_steps=self.tile_steps[:step_count])

    def has_inference(self, until: str | None) -> bool:
        """Return whether a run that stops after `until` includes the inference step."""
        return any(step.resources.uses_gpu for step in self.truncate_steps(until).tile_steps)

    def read_model(self, url: str | None, forest_url: str | None = None) -> tuple[bytes, ModelCard]:
        """Return the content and card of the model at `url`, by default the bundled one."""
        if (path := self.bundled_model if url in (None, "bundled") else url) is None:
            raise InputError(f"{self.name} has no bundled model. Pass a model file with --model.")
        content = read_input(url := str(path), "model")
        card = read_card(content, url)
        if card.product != self.name:
            raise InputError(f"{url} is a model for {card.product}, not for {self.name}.")
        if forest_url is None:
            return content, card
        from treecensus.models.ensemble import pack_ensemble

        return pack_ensemble(content, self.read_model(forest_url)[0])

    def read_configured_model(
        self, config: RunConfig | EvaluationConfig
    ) -> tuple[bytes, ModelCard]:
        return self.read_model(config.model, getattr(config, "forest_model", None))

    def check_default_model(self, config: RunConfig, is_reflectance: bool) -> None:
        """Raise InputError if reflectance is the input of a bundled model trained without it."""
        has_inference = self.has_inference(config.until)
        if self.reflectance_guide and is_reflectance and has_inference and config.model is None:
            raise InputError(
                f"The bundled {self.name} model was trained on {self.bundled_model_imagery}, but "
                f"{config.imagery} contains satellite reflectance or other values outside its "
                "training data. Specify a model for this imagery with --model. To train one, "
                "create mosaics with `--until mosaic`, which requires no model, and train on them "
                f"with labels or LiDAR: follow the guide, {self.reflectance_guide}."
            )

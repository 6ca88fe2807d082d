"""Configuration of a dead-trees run, and the step parameters derived from it."""

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, Field, model_validator

from treecensus.pipeline.config import AnalysisConfig, MapCodes, RunConfig, SourceUrl
from treecensus.pipeline.plan import Plan, TilePlan

# The ancillary layers that each tile samples for its area and crowns.
TILE_LAYERS = ("zones", "surveys", "fires", "forest_types", "live_trees", "hansen")
UNITS_PER_HA = {"hectare": 1, "acre": 1 / 0.40468564224, "km2": 0.01}
# Valid codes of a categorical map, which must be exactly representable as float32.
CLASS_CODE_RANGE = 0, 2**24 - 2


class DeadTreesAnalysisConfig(AnalysisConfig):
    raster_fields: ClassVar[tuple[str, ...]] = ("forest_types", "live_trees", "hansen")

    surveys: SourceUrl | None = None
    survey_points: SourceUrl | None = None
    fires: SourceUrl | None = None
    agent_levels: SourceUrl | None = None
    first_year: int | None = Field(None, ge=1800, le=2200)
    drought_types: MapCodes | None = None
    drought_min_pct: float = Field(10, gt=0, le=100)
    drought_min_points: int = Field(10, ge=1)
    forest_types: SourceUrl | None = None
    forest_type_names: SourceUrl | None = None
    live_trees: SourceUrl | None = None
    # No default: the paper's map is per acre, and the wrong unit is off by a factor of 2.5.
    live_trees_per: Literal["hectare", "acre", "km2"] | None = None
    hansen: SourceUrl | None = None

    @property
    def has_agents(self) -> bool:
        return any((self.surveys, self.survey_points, self.fires, self.drought_types))

    @model_validator(mode="after")
    def _check_dependencies(self) -> Self:
        if self.live_trees and not self.live_trees_per:
            raise ValueError("`live_trees` needs `live_trees_per`: hectare, acre or km2")
        if self.survey_points and self.drought_types:
            raise ValueError("set `survey_points` or `drought_types`, not both")
        if self.agent_levels and not self.has_agents:
            raise ValueError("`agent_levels` needs `surveys` or `fires`")
        dependents = ("survey_points", "drought_types", "forest_type_names")
        self.check_dependencies(dict.fromkeys(dependents, "forest_types"))
        return self


class DeadTreesRules(BaseModel):
    """Analysis values resolved during planning and shared by all tiles."""

    last_year: int = 0
    drought_types: tuple[int, ...] = ()
    live_units_per_ha: float = 1


class DeadTreesConfig(RunConfig):
    analysis: DeadTreesAnalysisConfig = DeadTreesAnalysisConfig()
    min_confidence: float | None = Field(
        None, ge=0, le=1, description="Drop crowns of lower confidence. Default: the model's"
    )
    min_area_m2: float | None = Field(
        None, ge=0, description="Drop smaller crowns. Default: the model's"
    )


class DeadTreesPostprocessParameters(BaseModel):
    min_confidence: float
    min_area_m2: float
    equal_area_crs: str
    labels: str | None
    layers: dict[str, str]
    rules: DeadTreesRules

    @classmethod
    def from_plan(cls, plan: Plan, _: TilePlan) -> Self:
        overrides = {name: value for name, value in plan.method.items() if value is not None}
        return cls(
            min_confidence=overrides.get("min_confidence", plan.card.min_confidence),
            min_area_m2=overrides.get("min_area_m2", plan.card.min_area_m2),
            equal_area_crs=plan.equal_area_crs,
            labels=plan.labels.path if plan.labels else None,
            layers=plan.get_layer_paths(*TILE_LAYERS),
            rules=DeadTreesRules(**plan.rules),
        )

"""Configuration of a tree-cover run, and the step parameters derived from it."""

from typing import ClassVar, Self

from pydantic import BaseModel, Field, model_validator

from treecensus.config import BaseConfig
from treecensus.pipeline.config import (
    AnalysisConfig,
    BinEdges,
    MapCodes,
    SatelliteRunConfig,
    SourceUrl,
)
from treecensus.pipeline.plan import Plan, TilePlan
from treecensus.pipeline.steps import infer
from treecensus.sources.ancillary.landcover import NLCD_CODES, WORLDCOVER_CODES

# Permanent water in WorldCover, and open water in NLCD.
_WATER_CODES = {80, 11}
# The ancillary layers that each tile samples.
TILE_LAYERS = ("zones", "canopy_height", "rainfall", "landcover", "hansen", "other_cover")


class TreeCoverRules(BaseConfig):
    """Classification thresholds of the tables. Defaults follow the paper where it states them."""

    sparse_pct: float = Field(10, gt=0, lt=100)
    forest_pct: float = Field(25, gt=0, lt=100)
    heights_m: BinEdges[float] = (5, 10, 20)
    fao_wooded_pct: float = Field(5, gt=0, lt=100)
    fao_forest_pct: float = Field(10, gt=0, lt=100)
    fao_min_ha: float = Field(0.5, ge=0, le=5)
    rainfall_zones_mm: BinEdges[int] = (150, 300, 600, 1200)
    rainfall_step_mm: int = Field(50, ge=1)
    # Cropland in WorldCover and NLCD.
    cropland_codes: MapCodes = (40, 82)
    # A larger patch counts as several trees of this area.
    one_tree_m2: float = Field(200, ge=1, le=1000)
    sample_cells: int = Field(100_000, ge=1, le=10_000_000)
    last_year: int | None = Field(None, ge=1900, le=2200)

    @model_validator(mode="after")
    def _check_threshold_order(self) -> Self:
        for low, high in (("sparse_pct", "forest_pct"), ("fao_wooded_pct", "fao_forest_pct")):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"`{low}` must not exceed `{high}`")
        return self


class TreeCoverAnalysisConfig(TreeCoverRules, AnalysisConfig):
    raster_fields: ClassVar[tuple[str, ...]] = TILE_LAYERS[1:]

    canopy_height: SourceUrl | None = None
    rainfall: SourceUrl | None = None
    landcover: SourceUrl | None = None
    landcover_names: SourceUrl | None = None
    hansen: SourceUrl | None = None
    other_cover: SourceUrl | None = None
    reported: SourceUrl | None = None
    region_field: SourceUrl | None = None

    @model_validator(mode="after")
    def _check_dependencies(self) -> Self:
        self.check_dependencies({"other_cover": "rainfall", "landcover_names": "landcover"})
        return self


class TreeCoverConfig(SatelliteRunConfig):
    default_landcover_keep: ClassVar[tuple[int, ...]] = tuple(
        sorted((WORLDCOVER_CODES | NLCD_CODES) - _WATER_CODES)
    )

    landcover: str | None = Field(
        None, description="The land-cover map used to mask water: `worldcover`, `none` or files"
    )
    analysis: TreeCoverAnalysisConfig = TreeCoverAnalysisConfig()
    forest_model: str | None = Field(None, description="A second model, for closed forest")
    min_confidence: float | None = Field(
        None,
        ge=0.01,
        le=0.99,
        description="The probability threshold for tree pixels. Default: the model's",
    )
    crowns: bool = Field(False, description="Also outline the crowns of scattered trees")
    max_crown_m2: float = Field(2000, gt=0)
    # Redeclared so that they are not workflow parameters: this product has no count correction.
    labels: str | None = None
    areas: str | None = None
    extra_input_keys = frozenset({"forest_model"})

    @model_validator(mode="after")
    def _check_labels_and_regions(self) -> Self:
        if self.labels or self.areas:
            raise ValueError(
                "a tree-cover run takes no labels: pass `labels` and `areas` to `train` or "
                "`evaluate`"
            )
        if self.analysis.region_field and not self.zones:
            raise ValueError("`analysis.region_field` needs `zones`")
        return self


class TreeCoverInferParameters(infer.ModelParameters):
    threshold_pct: int

    @classmethod
    def from_plan(cls, plan: Plan, tile: TilePlan) -> Self:
        min_confidence = plan.method["min_confidence"]
        threshold_pct = round(100 * min_confidence) if min_confidence else plan.card.threshold_pct
        return cls(**infer.create_parameters(plan, tile).model_dump(), threshold_pct=threshold_pct)


class TreeCoverPostprocessParameters(BaseModel):
    equal_area_crs: str
    # None disables crown delineation.
    max_crown_m2: float | None
    layers: dict[str, str]
    rules: TreeCoverRules

    @classmethod
    def from_plan(cls, plan: Plan, _: TilePlan) -> Self:
        max_crown_m2 = plan.method["max_crown_m2"] if plan.method["crowns"] else None
        return cls(
            equal_area_crs=plan.equal_area_crs,
            max_crown_m2=max_crown_m2,
            layers=plan.get_layer_paths(*TILE_LAYERS),
            rules=TreeCoverRules(**plan.rules),
        )

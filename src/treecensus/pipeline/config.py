"""Run configuration shared by all products."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from pyproj.exceptions import CRSError

from treecensus.config import BaseConfig, ComputeConfig, split_comma_list
from treecensus.geo.grid.projections import is_equal_area
from treecensus.pipeline.plan import check_run_name
from treecensus.pipeline.prices import PriceConfig
from treecensus.sources.ancillary.landcover import NAMED_MAPS
from treecensus.sources.config import ImageryConfig, SatelliteImageryConfig
from treecensus.sources.registry import format_source_names


def _join_with_commas(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


SourceUrl = Annotated[str, Field(min_length=1)]


def _check_increasing(edges: tuple[float, ...]) -> tuple[float, ...]:
    if not edges or edges[0] <= 0 or any(low >= high for low, high in pairwise(edges)):
        raise ValueError(f"must be positive and strictly increasing, got {list(edges)}")
    return edges


MapCodes = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(split_comma_list)]
type BinEdges[N] = Annotated[
    tuple[N, ...],
    BeforeValidator(split_comma_list),
    AfterValidator(_check_increasing),
    Field(max_length=50),
]


def _build_imagery_field(*, include_satellites: bool) -> Any:
    names = format_source_names(include_satellites=include_satellites)
    return Field(min_length=1, description=f"A file, a directory, {names} or a STAC API")


class AnalysisConfig(BaseConfig):
    """A product's ancillary layers, and the thresholds of its tables."""

    # The fields that name rasters, which workers read from their source without copying.
    raster_fields: ClassVar[tuple[str, ...]] = ()

    last_year: int | None = Field(None, ge=1900, le=2200)

    def check_dependencies(self, dependencies: Mapping[str, str]) -> None:
        """Raise ValueError if a field in `dependencies` is set but the one it needs is not."""
        for name, dependency in dependencies.items():
            if getattr(self, name) and not getattr(self, dependency):
                raise ValueError(f"`{name}` requires `{dependency}`")

    @property
    def raster_urls(self) -> dict[str, str]:
        urls = {name: getattr(self, name) for name in self.raster_fields}
        return {name: url for name, url in urls.items() if url and url.lower() not in NAMED_MAPS}


class RunConfig(ImageryConfig):
    """Run settings; each field with a description is also a workflow parameter."""

    imagery: str = _build_imagery_field(include_satellites=False)
    store: str = Field(min_length=1, description="The directory or bucket for the results")
    name: str = Field(description="The run's name within the store")
    aoi: Annotated[str | None, BeforeValidator(_join_with_commas)] = Field(
        None, description="A polygon file, or west,south,east,north. Default: the files' footprint"
    )
    model: str | None = Field(None, description="A model file. Default: the bundled one")
    labels: str | None = Field(
        None, description="Labels from this region, for bias correction of counts"
    )
    areas: str | None = Field(None, description="Polygons within which the labels are complete")
    zones: SourceUrl | None = Field(None, description="Polygons to aggregate by, such as countries")
    zone_field: str | None = Field(None, description="The attribute that contains the zone names")
    analysis: AnalysisConfig = AnalysisConfig()
    equal_area_crs: str | None = Field(None, description="The CRS of the summary grids")
    until: str | None = Field(None, description="Stop after this step, such as mosaic")
    # Copy imagery even if both the files and the store are local.
    copy_imagery: bool = False
    compute: ComputeConfig = ComputeConfig()
    prices: PriceConfig = PriceConfig()
    runner: Literal["local", "dask", "argo"] = "local"
    cluster: str | None = Field(None, min_length=1)
    namespace: str | None = Field(None, pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        return check_run_name(name)

    @model_validator(mode="after")
    def _check_zone_field(self) -> Self:
        if self.zone_field and not self.zones:
            raise ValueError("`zone_field` requires `zones`")
        return self

    @field_validator("equal_area_crs")
    @classmethod
    def _validate_equal_area_crs(cls, crs: str) -> str:
        try:
            if is_equal_area(crs):
                return crs.upper() if crs.lower().startswith("epsg:") else crs
        except CRSError:
            raise ValueError("is not a valid CRS") from None
        raise ValueError("must be an equal-area projection in metres, such as EPSG:5070")


class SatelliteRunConfig(SatelliteImageryConfig, RunConfig):
    """The settings of a product that also reads satellite scenes."""

    imagery: str = _build_imagery_field(include_satellites=True)

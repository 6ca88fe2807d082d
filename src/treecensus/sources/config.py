"""Configuration of imagery and land-cover sources."""

import datetime as dt
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from treecensus.config import BaseConfig, split_comma_list
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.store import strip_secrets

# WorldCover's and NLCD's legends share only 90 and 95, both wetland, so one list serves either.
FOREST_SHRUB_GRASS = (10, 20, 30, 41, 42, 43, 51, 52, 71, 72)

NAMED_REFERENCES = ("landsat", "scenes", "none")


def _parse_date_window(value: Any) -> DateWindow:
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    dates = re.findall(r"(?<!\d)(\d{4})([-/.]?)(\d\d?)\2(\d\d?)(?!\d)", text)
    if len(dates) != 2 or not all(
        separator or len(month + day) == 4 for _, separator, month, day in dates
    ):
        raise ValueError("must be two dates with the year first, such as 2019-10-01/2019-11-15")
    window = DateWindow(
        *(dt.date(int(year), int(month), int(day)) for year, _, month, day in dates)
    )
    if window.last < window.first:
        raise ValueError("must not end before it starts")
    return window


StacProviderName = Literal["planetary-computer", "earth-search"]
# These URLs are stored in plans, so their credentials are removed.
SanitizedUrl = Annotated[str, AfterValidator(strip_secrets)]
NameList = Annotated[tuple[str, ...], BeforeValidator(split_comma_list)]
ClassCodes = Annotated[
    tuple[Annotated[int, Field(ge=1, le=255)], ...], BeforeValidator(split_comma_list)
]


class FileImageryConfig(BaseConfig):
    """Imagery files, with the band order and scale that their metadata may lack."""

    imagery: str = Field(min_length=1, description="An imagery file or directory")
    bands: NameList | None = Field(None, description="The band names, in file order")
    scale: float | None = Field(None, gt=0, description="The pixel value of full brightness")


class NaipConfig(BaseConfig):
    provider: StacProviderName = "planetary-computer"
    url: SanitizedUrl | None = Field(None, description="A mirror of the provider's STAC API")
    collection: str = "naip"
    asset: str = "image"
    requester_pays: bool = False


class ImageryConfig(FileImageryConfig):
    # The land-cover codes that a product maps unless others are listed.
    default_landcover_keep: ClassVar[tuple[int, ...]] = FOREST_SHRUB_GRASS

    year: int | None = Field(None, ge=1900, le=2200, description="The year of the imagery")
    naip: NaipConfig = NaipConfig()
    # Validated by the `options_type` of the imagery source.
    source_options: dict[str, Any] = Field(default_factory=dict)
    landcover: str | None = Field(
        None, description="The mask of forest, shrub and grass: `worldcover`, `none` or files"
    )
    landcover_keep: ClassCodes | None = Field(None, description="The land-cover codes to map")

    @property
    def mirror_url(self) -> str | None:
        """The Planetary Computer mirror configured for any one collection, used for all."""
        for section in (getattr(self, name, None) for name in ("naip", "stac", "landsat")):
            if section and section.url and section.provider == "planetary-computer":
                return str(section.url)
        return None


class PlanetConfig(BaseConfig):
    """Planet contract terms and API client settings; the API key is never a setting."""

    # The highest minimum charge among Planet's plans, so that the default never undercounts.
    min_clip_km2: float = Field(100, ge=0)
    harmonize: bool = False
    # Require HTTPS except on loopback, since plain HTTP would expose the API key.
    url: str = Field(
        "https://api.planet.com", pattern=r"^(https://|http://(127\.0\.0\.1|localhost)[:/])"
    )
    requests_per_s: float = Field(3, gt=0)
    poll_s: float = Field(30, gt=0)
    # How long to wait for an unacknowledged order to be listed before treating it as not placed.
    settle_s: float = Field(600, gt=0)
    wait_hours: float = Field(3, gt=0)


class StacCollectionConfig(BaseConfig):
    """A STAC collection of surface reflectance, with metadata that its items may lack."""

    provider: StacProviderName = "planetary-computer"
    url: SanitizedUrl | None = None
    collection: str | None = None
    requester_pays: bool = False
    # The asset of each band, and of the cloud mask.
    assets: dict[str, str] = Field(default_factory=dict)
    mask: str | None = None
    # The mask values of clear pixels, if the mask is not SCL, QA_PIXEL or UDM2.
    clear_values: Annotated[tuple[int, ...], BeforeValidator(split_comma_list)] | None = None
    # Reflectance is a value times `gain`, plus `offset`.
    gain: float | None = Field(None, gt=0)
    offset: float | None = None


class SceneSelectionConfig(BaseConfig):
    coverage_pct: float = Field(99, gt=0, le=100)
    widen_days: int = Field(14, ge=1)
    max_widen_days: int = Field(84, ge=0, le=366)
    # Cloudier scenes are skipped. Default: 30 for purchased scenes, else 95.
    max_cloud_pct: float | None = Field(None, ge=0, le=100)


class SatelliteImageryConfig(ImageryConfig):
    """Settings for multi-date imagery, from which each tile selects its scenes."""

    dates: Annotated[DateWindow, BeforeValidator(_parse_date_window)] | None = Field(
        None, description="A fixed date range for all tiles, such as 2019-10-01/2019-11-15"
    )
    phenology: str | None = Field(
        None, description="MODIS MCD12Q2 files that determine each tile's date range"
    )
    forest_type: str | None = Field(None, description="Copernicus forest type files")
    reference: str | None = Field(
        None, description="The histogram matching reference: `landsat`, `scenes`, `none` or files"
    )
    budget_km2: float | None = Field(
        None, ge=0, description="The maximum total Planet quota that the run may spend, in km²"
    )
    planet: PlanetConfig = PlanetConfig()
    stac: StacCollectionConfig = StacCollectionConfig()
    landsat: StacCollectionConfig = StacCollectionConfig()
    placement: SceneSelectionConfig = SceneSelectionConfig()

    @model_validator(mode="after")
    def _check_date_settings(self) -> Self:
        if self.dates and self.phenology:
            raise ValueError("set `dates` or `phenology`, not both")
        if self.forest_type and not self.phenology:
            raise ValueError("`forest_type` requires `phenology`")
        if self.phenology and not self.year:
            raise ValueError("`phenology` requires `year`")
        if self.dates and self.year and not self.dates[0].year <= self.year <= self.dates[1].year:
            raise ValueError(f"`dates` do not overlap `year` {self.year}")
        return self

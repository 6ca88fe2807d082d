"""Satellite search settings, resolved once per run so that each tile can select its scenes."""

import datetime as dt
from collections.abc import Sequence
from statistics import median
from typing import Literal

from pydantic import BaseModel

from treecensus.errors import InputError
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.sources.config import (
    NAMED_REFERENCES,
    PlanetConfig,
    SatelliteImageryConfig,
    SceneSelectionConfig,
    StacCollectionConfig,
)
from treecensus.sources.input_spec import InputSpec, check_pixel_size
from treecensus.sources.scene import Scene

# Constant, so that a new model never requires different clips.
MARGIN_PX = 128
_SATELLITE_SETTINGS = ("dates", "phenology", "reference")


class StacCollection(BaseModel):
    url: str
    name: str
    is_signed: bool
    options: StacCollectionConfig

    @classmethod
    def from_provider(
        cls, name: str, options: StacCollectionConfig, mirror_url: str | None
    ) -> StacCollection:
        from treecensus.sources.stac.scenes import PROVIDERS

        is_signed = options.provider == "planetary-computer"
        url = options.url or (is_signed and mirror_url) or PROVIDERS[options.provider]
        return cls(url=url, name=options.collection or name, is_signed=is_signed, options=options)


class SceneSearch(BaseModel):
    """Search settings; without `planet` or `collection`, a tile uses its planned scenes."""

    bands: tuple[str, ...]
    # The requested dates or year. Scenes purchased for the same season are reused.
    season: str
    placement: SceneSelectionConfig
    planet: PlanetConfig | None = None
    collection: StacCollection | None = None
    reference: Literal["landsat", "files", "scenes", "none"]
    landsat: StacCollection | None = None


def build_local_search(
    options: SatelliteImageryConfig, scenes: Sequence[Scene]
) -> SceneSearch | None:
    """Build the search over delivered `scenes`; None for plain imagery, which is all used."""
    if scenes[0].reflectance:
        return build_search(options, tuple(scenes[0].bands), "scenes")
    if invalid_settings := [name for name in _SATELLITE_SETTINGS if getattr(options, name)]:
        raise InputError(
            f"`{invalid_settings[0]}` applies only to satellite scenes with cloud masks, and "
            f"{options.imagery} is plain imagery. Filter its files with --year."
        )
    return None


def build_search(
    options: SatelliteImageryConfig,
    bands: tuple[str, ...],
    default_reference: str,
    **source: object,
) -> SceneSearch:
    """Build a search from `options`; `source` sets its provider-specific field, if any."""
    reference = (options.reference or default_reference).lower()
    landsat = None
    if reference == "landsat":
        landsat = StacCollection.from_provider("landsat-c2-l2", options.landsat, options.mirror_url)
    fields = {
        "bands": bands,
        "season": str(options.dates or options.year),
        "placement": options.placement,
        "reference": reference if reference in NAMED_REFERENCES else "files",
        "landsat": landsat,
    }
    return SceneSearch.model_validate(source | fields)


def resolve_pixel_size(scenes: Sequence[Scene], input_spec: InputSpec) -> float:
    """Return the model's pixel size, or without a model the scenes' median in whole metres."""
    if not input_spec.accepts_any_resolution:
        for scene in scenes:
            check_pixel_size(scene.lattice, scene.extent, input_spec, scene.name)
        return input_spec.pixel_m
    sizes_m = [min(scene.lattice.measure_pixel_size_m(scene.extent)) for scene in scenes]
    return float(max(round(median(sizes_m)), 1))


def get_date_range(scenes: Sequence[Scene]) -> DateWindow:
    dates = [scene.date or dt.date.min for scene in scenes]
    return DateWindow(min(dates), max(dates))

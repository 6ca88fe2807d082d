"""The imagery sources by name. This is the only module that imports them, and only on use."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from treecensus.errors import InputError

if TYPE_CHECKING:
    from treecensus.sources.base import ImagerySource, SourceReference
    from treecensus.sources.search import SceneSearch

# Stored plans identify these by `Plan.search`. Setting `Plan.source` would change their keys.
_UNRECORDED_NAMES = ("naip", "planet", "sentinel-2")


class _SourceRegistration(NamedTuple):
    load: Callable[[], ImagerySource]
    is_satellite: bool
    default_landcover: str
    delivery_prefix: str | None


_SOURCES: dict[str, _SourceRegistration] = {}


def register_source(
    name: str,
    load: Callable[[], ImagerySource],
    *,
    is_satellite: bool = False,
    default_landcover: str = "none",
    delivery_prefix: str | None = None,
) -> None:
    """Make `--imagery name` use the source that `load` returns.

    With `is_satellite`, only products with a `SatelliteImageryConfig` accept it. `delivery_prefix`
    is the store path of its downloads: they are served, and its top directory is write-protected.
    """
    _SOURCES[name.lower()] = _SourceRegistration(
        load, is_satellite, default_landcover, delivery_prefix
    )


def list_source_names(*, include_satellites: bool = True) -> list[str]:
    return [
        name for name, source in _SOURCES.items() if include_satellites or not source.is_satellite
    ]


def format_source_names(*, include_satellites: bool = True) -> str:
    names = list_source_names(include_satellites=include_satellites)
    return ", ".join(f"`{name}`" for name in names)


def list_delivery_prefixes() -> list[str]:
    return [source.delivery_prefix for source in _SOURCES.values() if source.delivery_prefix]


def get_default_landcover(imagery: str) -> str:
    return source.default_landcover if (source := _SOURCES.get(imagery.lower())) else "none"


def find_source(imagery: str, *, include_satellites: bool) -> tuple[str | None, ImagerySource]:
    """Return the name to record in `Plan.source`, if any, and the source of `imagery`."""
    name, names = imagery.lower(), format_source_names(include_satellites=include_satellites)
    if source := _SOURCES.get(name):
        if source.is_satellite and not include_satellites:
            raise InputError(
                f"The pixels of {imagery} are too coarse for this product. Use {names}."
            )
        return None if name in _UNRECORDED_NAMES else name, source.load()
    if re.fullmatch(r"[\w-]+", imagery) and not os.path.lexists(imagery):
        raise InputError(f"The imagery {imagery} does not exist. The named sources are {names}.")
    return None, _load_stac() if is_stac_api_url(imagery) else _load_files()


def get_planned_source(
    reference: SourceReference | None, search: SceneSearch | None
) -> ImagerySource:
    """Return the source that fetches the imagery of a plan with this `source` and `search`."""
    if reference:
        if reference.name not in _SOURCES:
            raise InputError(
                f"The plan's imagery source `{reference.name}` is not registered. The named "
                f"sources are {format_source_names()}."
            )
        return _SOURCES[reference.name].load()
    if search and search.planet:
        return _load_planet()
    return _load_stac() if search and search.collection else _load_files()


def is_stac_api_url(source: str) -> bool:
    from treecensus.io.store import is_http
    from treecensus.sources.files.listing import RASTER_SUFFIXES

    return is_http(source) and not source.partition("?")[0].lower().endswith(RASTER_SUFFIXES)


def _load_files() -> ImagerySource:
    from treecensus.sources.files.source import FileSource

    return FileSource()


def _load_stac() -> ImagerySource:
    from treecensus.sources.stac_collection import StacSource

    return StacSource()


def _load_planet() -> ImagerySource:
    from treecensus.sources.planet.source import PlanetSource

    return PlanetSource()


def _load_sentinel2() -> ImagerySource:
    from treecensus.sources.sentinel2 import Sentinel2Source

    return Sentinel2Source()


def _load_naip() -> ImagerySource:
    from treecensus.sources.naip import NaipSource

    return NaipSource()


register_source(
    "planet",
    _load_planet,
    is_satellite=True,
    default_landcover="worldcover",
    delivery_prefix="planet/orders/",
)
register_source("sentinel-2", _load_sentinel2, is_satellite=True, default_landcover="worldcover")
register_source("naip", _load_naip, default_landcover="worldcover")

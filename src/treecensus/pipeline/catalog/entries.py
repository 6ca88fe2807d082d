"""Catalog records of inputs and outputs, before conversion to STAC items."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.multifile import MultiFileRaster
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store


class RasterPart(BaseModel):
    """The position of a file within the multi-file raster `layer`."""

    # The default would store a nodata value of NaN as null, which fails validation when read.
    model_config = ConfigDict(ser_json_inf_nan="strings")

    layer: str
    lattice: PixelGrid
    box: PixelWindow
    form: RasterFormat


class Asset(BaseModel):
    """A file. Stored files have a `checksum` and a store-relative `path`; others a full one."""

    path: str
    media_type: str | None
    roles: tuple[str, ...] = ("data",)
    title: str | None = None
    checksum: str | None = None
    size: int | None = None
    part: RasterPart | None = None
    fields: dict[str, Any] = {}

    def is_complete(self, sizes: Mapping[str, int]) -> bool:
        """Return whether the directory listing `sizes` has this file at its expected size."""
        return sizes.get(self.path.rpartition("/")[2]) == self.size


# Replacement assets, keyed by collection, item ID and asset name.
type Overrides = dict[str, dict[str, dict[str, Asset]]]


class CatalogEntry(BaseModel):
    id: str
    collection: str
    # GeoJSON, in longitude and latitude
    geometry: dict[str, Any]
    start: datetime
    end: datetime
    assets: dict[str, Asset]
    properties: dict[str, Any] = {}
    # URL of the provider's STAC item from which this entry is derived.
    origin: str | None = None
    # The (collection, ID) of each input that the step discovered at run time.
    found: list[tuple[str, str]] = []
    # Set only on a summary. Outputs are shared and immutable, so these apply only to run items.
    overrides: Overrides = Field({}, exclude_if=lambda overrides: not overrides)

    def list_override_assets(self) -> list[Asset]:
        items = (assets for part in self.overrides.values() for assets in part.values())
        return [asset for assets in items for asset in assets.values()]

    def get_parts(self, layer: str) -> list[tuple[RasterPart, Asset]]:
        return [(a.part, a) for a in self.assets.values() if a.part and a.part.layer == layer]

    def open_raster(
        self, layer: str, raster_format: RasterFormat, store: Store, pool: RasterPool
    ) -> MultiFileRaster:
        files = [(part.box, store.get_href(asset.path)) for part, asset in self.get_parts(layer)]
        return MultiFileRaster(files, raster_format, pool)


def read_discovered_entries(assets: Mapping[str, Asset], store: Store) -> list[CatalogEntry]:
    """Read the inputs that a step discovered at run time, listed in its `found` asset."""
    if "found" not in assets:
        return []
    return TypeAdapter(list[CatalogEntry]).validate_json(store.read_required(assets["found"].path))

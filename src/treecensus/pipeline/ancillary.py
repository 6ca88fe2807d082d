"""Ancillary layers of a run, each stored as one file named by its checksum.

Polygons and tables are copied into the store. For a raster, the file only lists its tiles.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import shapely
from pydantic import TypeAdapter
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT
from treecensus.pipeline.catalog.items import JSON_TYPE
from treecensus.pipeline.context import StepContext
from treecensus.sources.ancillary.rasters import MapSampler, filter_scenes_by_area
from treecensus.sources.files.scenes import check_scenes_unchanged
from treecensus.sources.scene import Scene

if TYPE_CHECKING:
    import pyarrow as pa

    from treecensus.sources.ancillary.zones import Zones

AOI, ZONES = "aoi", "zones"
SCENE_LIST_ADAPTER = TypeAdapter(list[Scene])
# Covers the interpolation neighbourhood of a raster as coarse as ERA5.
_MARGIN_DEGREES = 0.5


class AncillaryLayer(NamedTuple):
    """The content of a layer's file in the store, and its source files."""

    content: bytes
    suffix: str
    media_type: str
    source: str
    scenes: Sequence[Scene] = ()
    # The layer's footprint, if it differs from the run's mapped area.
    area: Geometry | None = None


class AncillaryCollector:
    """Collects and validates ancillary layers during planning, without writing to the store.

    `rules` holds the analysis thresholds, including those derived from the layers. `last_date` is
    the latest acquisition date, or the end of the imagery's year, if either is known.
    """

    def __init__(self, mapped_area: Geometry, last_date: date | None) -> None:
        self.mapped_area, self.last_date = mapped_area, last_date
        self.layers: dict[str, AncillaryLayer] = {}
        self.rules: dict[str, Any] = {}
        self.zones: Zones | None = None

    @property
    def buffered_area(self) -> Geometry:
        """The area in which records are kept, with a margin wider than any crown or cell."""
        return _buffer_bounds(self.mapped_area)

    def add_map(self, name: str, source: str, scenes: Sequence[Scene]) -> None:
        if not filter_scenes_by_area(scenes, self.mapped_area):
            raise InputError(
                f"`analysis.{name}` ({source}) does not overlap the imagery. Use another map."
            )
        nearby_scenes = filter_scenes_by_area(scenes, self.buffered_area)
        content = SCENE_LIST_ADAPTER.dump_json(nearby_scenes)
        self.layers[name] = AncillaryLayer(content, "json", JSON_TYPE, source, nearby_scenes)

    def replace_scenes(self, replace: Callable[[Sequence[Scene]], list[Scene]]) -> None:
        """Apply `replace` to the scenes of every raster layer."""
        for name, layer in self.layers.items():
            if scenes := replace(layer.scenes):
                self.layers[name] = layer._replace(
                    content=SCENE_LIST_ADAPTER.dump_json(scenes), scenes=scenes
                )

    def add_table(self, name: str, source: str, table: pa.Table) -> None:
        """Add `table` as a Parquet layer; its `geometry`, if any, must be in lon/lat."""
        from treecensus.io.vector.geoparquet import MEDIA_TYPE, serialize_table

        crs = LONLAT if "geometry" in table.column_names else None
        self.layers[name] = AncillaryLayer(
            serialize_table(table, crs), "parquet", MEDIA_TYPE, source
        )

    def add_legend(self, name: str, source: str) -> None:
        from treecensus.sources.ancillary.legends import read_legend

        self.add_table(name, source, read_legend(source))

    def add_aoi(self, source: str, aoi: Geometry) -> None:
        import pyarrow as pa

        self.add_table(AOI, source, pa.table({"geometry": [aoi.wkb]}))
        self.layers[AOI] = self.layers[AOI]._replace(area=aoi)

    def add_zones(self, source: str, field: str | None, region_field: str | None = None) -> None:
        from treecensus.sources.ancillary.zones import read_zones

        self.zones = zones = read_zones(source, field, region_field)
        shapely.prepare(self.mapped_area)
        if not shapely.intersects(self.mapped_area, zones.overlay.shapes).any():
            raise InputError(f"The zones in {source} do not overlap the imagery. Check their CRS.")
        self.add_table(ZONES, source, zones.table)

    def resolve_last_year(self, configured_year: int | None, setting_name: str) -> int:
        """Return the last year of records to use; later ones postdate the imagery."""
        if year := configured_year or (self.last_date and self.last_date.year):
            return year
        raise InputError(
            f"`analysis.{setting_name}` requires the year of the imagery, which is missing from "
            "its files. Set --year or `analysis.last_year`."
        )


class AncillaryReader:
    """Reads ancillary layers from their `paths` in the store."""

    def __init__(self, paths: Mapping[str, str], context: StepContext) -> None:
        self._paths, self._context = paths, context

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read_scenes(self, name: str, area: Geometry) -> list[Scene]:
        content = self._context.store.read_required(self._paths[name])
        all_scenes = SCENE_LIST_ADAPTER.validate_json(content)
        nearby_scenes = filter_scenes_by_area(all_scenes, _buffer_bounds(area))
        check_scenes_unchanged(nearby_scenes, self._context.store)
        return nearby_scenes

    def open_map(self, name: str, area: Geometry, **sampler_options: Any) -> MapSampler | None:
        if name not in self:
            return None
        return MapSampler(self.read_scenes(name, area), self._context.pool, **sampler_options)

    def read_table(self, name: str, area: Geometry | None = None) -> pa.Table:
        """Read a table layer, skipping row groups whose geometries are outside `area`."""
        from treecensus.io.vector.geoparquet import read_table_in_bounds

        with self._context.store.open(self._paths[name]) as file:
            return read_table_in_bounds(file, area and area.bounds)

    def read_legend(self, name: str) -> dict[int, str]:
        """Return the class name for each code, or {} if the layer is absent."""
        rows = self.read_table(name).to_pylist() if name in self else []
        return {row["code"]: row["name"] for row in rows}

    def read_zones(self) -> Zones | None:
        from treecensus.sources.ancillary.zones import Zones

        return Zones(self.read_table(ZONES)) if ZONES in self else None


def _buffer_bounds(area: Geometry) -> Geometry:
    margins, limits = np.repeat([-_MARGIN_DEGREES, _MARGIN_DEGREES], 2), np.array([180, 90] * 2)
    bounds = shapely.bounds(shapely.get_parts(area)) + margins
    return shapely.union_all(shapely.box(*bounds.clip(-limits, limits).T))

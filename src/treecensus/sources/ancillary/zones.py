"""Zones: the named polygons, such as countries or stands, by which results are totalled."""

import logging
import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.overlay import PolygonOverlay
from treecensus.geo.zonal.row_labels import ALL, OUTSIDE
from treecensus.io.vector.geoparquet import decode_geometries, set_geometries
from treecensus.io.vector.polygons import read_polygons
from treecensus.sources.ancillary.fields import (
    AttributeColumns,
    find_field,
    reproject_features,
    to_strings,
)
from treecensus.typing import GeometryArray

log = logging.getLogger(__name__)
MAX_ZONES = 100_000
_NAME_FIELDS = ("zone", "zone_name", "name", "country", "forestname", "stand", "stand_id", "label")
_UNNAMED = "unnamed"
_WORLD_EQUAL_AREA = "EPSG:6933"
_MAX_OVERLAP_CHECKS = 1000


class Zones:
    """Zones, identified by their index in `names`; index 0 is the land outside all zones.

    `table` has each polygon's `zone`, `region` and `geometry`, sorted by descending area, since the
    smallest polygon takes precedence in overlaps.
    """

    def __init__(self, table: pa.Table) -> None:
        self.table, polygon_names = table, table["zone"].to_pylist()
        self.names = [OUTSIDE, *sorted(set(polygon_names), key=_make_natural_sort_key)]
        regions = dict(zip(polygon_names, table["region"].to_pylist(), strict=True))
        self.region_names = [OUTSIDE, *sorted(set(regions.values()), key=_make_natural_sort_key)]
        index_by_name = {name: index for index, name in enumerate(self.region_names)}
        # The index in `region_names` of each zone's region.
        self.region_indices = [index_by_name[regions.get(name, OUTSIDE)] for name in self.names]
        index_by_name = {name: index for index, name in enumerate(self.names)}
        self._zone_indices = np.array([index_by_name[name] for name in polygon_names])
        self._shapes = decode_geometries(table)
        self.overlay = PolygonOverlay(self._shapes, self._zone_indices)

    @cached_property
    def areas_ha(self) -> NDArray[np.float64]:
        """The ellipsoidal area of each zone, including parts overlapped by smaller zones."""
        areas = np.bincount(self._zone_indices, _compute_areas_m2(self._shapes))
        for index in np.flatnonzero(np.bincount(self._zone_indices) > 1):
            zone_shape = shapely.union_all(self._shapes[self._zone_indices == index])
            areas[index] = _compute_areas_m2(zone_shape)
        areas[0] = np.nan
        return areas / M2_PER_HA


def read_zones(url: str, field: str | None = None, region_field: str | None = None) -> Zones:
    """Read zones, merging polygons by name; without `region_field`, each zone is a region."""
    layer = read_polygons(url, "zones file", fields=True)
    if (field := field or _detect_name_field(layer.fields, url)) is None:
        names = np.arange(1, len(layer.shapes) + 1).astype(str).astype(object)
    else:
        names = _get_name_column(layer.fields, field, url)
        log.info("Zone names in %s are read from the field %s", url, field)
    regions = _get_name_column(layer.fields, region_field, url) if region_field else names
    _check_names(names, regions, url)
    shapes = reproject_features(layer)
    # Round the areas, so that ties are broken by name and not by floating-point noise.
    order = np.lexsort((names, _compute_areas_m2(shapes).round(1)))[::-1]
    _warn_on_overlap(shapes, names, url)
    table = pa.table({"zone": names[order].tolist(), "region": regions[order].tolist()})
    return Zones(set_geometries(table, shapes[order]))


def _detect_name_field(fields: AttributeColumns, url: str) -> str | None:
    nonempty_fields = {name: values for name, values in fields.items() if any(to_strings(values))}
    text_fields = [name for name, values in nonempty_fields.items() if values.dtype == object]
    if field := find_field(nonempty_fields, *_NAME_FIELDS):
        return field
    if len(candidates := text_fields or list(nonempty_fields)) > 1:
        raise InputError(
            f"The zone name field of {url} is ambiguous. Set --zone-field to one of: "
            f"{', '.join(nonempty_fields):.500}."
        )
    return next(iter(candidates), None)


def _get_name_column(fields: AttributeColumns, name: str, url: str) -> NDArray[np.object_]:
    if (field := find_field(fields, name)) is None:
        actual_fields = ", ".join(fields) or "none"
        raise InputError(
            f"The zones file {url} has no field {name}. Available fields: {actual_fields:.500}."
        )
    texts = to_strings(fields[field])
    return np.where(texts == "", _UNNAMED, texts)


def _check_names(names: NDArray[np.object_], regions: NDArray[np.object_], url: str) -> None:
    if len(set(names)) > MAX_ZONES:
        raise InputError(f"{url} has {len(set(names)):,} zones; the limit is {MAX_ZONES:,}.")
    if reserved_names := {ALL, OUTSIDE} & {*names, *regions}:
        raise InputError(
            f"Rename {min(reserved_names)!r} in {url}: the name is reserved for a row of the "
            "output tables."
        )
    zone_regions: dict[str, str] = {}
    for name, region in zip(names, regions, strict=True):
        if zone_regions.setdefault(name, region) != region:
            raise InputError(
                f"In {url}, {name} is in two regions, {zone_regions[name]} and {region}."
            )


def _warn_on_overlap(shapes: GeometryArray, names: NDArray[np.object_], url: str) -> None:
    index = shapely.STRtree(shapes)
    pairs = np.hstack([index.query(shapes, predicate) for predicate in ("contains", "overlaps")])
    for pair in pairs.T[names[pairs[0]] != names[pairs[1]]][:_MAX_OVERLAP_CHECKS]:
        # Tolerate the slivers between adjacent polygons that were digitised separately.
        if shapely.intersection(*shapes[pair]).area > 0.01 * shapely.area(shapes[pair]).min():
            log.warning(
                "Zones of %s overlap, such as %s and %s. The overlap is counted only in the "
                "smaller zone",
                *(url, *names[pair]),
            )
            return


def _compute_areas_m2(shapes: GeometryArray) -> NDArray[np.float64]:
    dense_shapes = shapely.segmentize(shapes, 0.02)
    return np.asarray(shapely.area(reproject_geometry(dense_shapes, LONLAT, _WORLD_EQUAL_AREA)))


def _make_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts "stand 2" before "stand 10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name

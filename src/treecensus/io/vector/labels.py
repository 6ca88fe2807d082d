"""Reading of labels: crown polygons, and the areas that were labelled exhaustively."""

import logging
from typing import NamedTuple

import numpy as np
import shapely

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.geo.shapes import PolygonLayer
from treecensus.io.vector.polygons import get_single_layer, read_layers

log = logging.getLogger(__name__)
AREAS_LAYER = "areas"
# If the areas have this field, only those where it is true were labelled.
DONE_FIELD = "done"
_TRUE_VALUES = {"1", "1.0", "true", "t", "yes", "y", "x", DONE_FIELD}
_FALSE_VALUES = {"0", "0.0", "false", "f", "no", "n", "", "none", "nan"}
# Crowns farther than this from every area indicate a wrongly declared CRS.
_MAX_DISTANCE_DEGREES = 0.5


class CrownLabels(NamedTuple):
    """Crown polygons. The absence of a crown is a true negative only inside `areas`."""

    crowns: PolygonLayer
    areas: PolygonLayer


def read_labels(url: str, areas_url: str | None = None) -> CrownLabels:
    """Read crowns from `url`, and areas from `areas_url` or else from the `areas` layer."""
    layers = read_layers(url, "label file", fields=True, extra_layer=AREAS_LAYER)
    areas = _pop_areas_layer(layers)
    areas = read_areas(areas_url) if areas_url else areas and _filter_done_areas(areas, url)
    if areas is None or not len(areas.shapes):
        raise InputError(
            f"{url} has no labelled areas. Add a polygon layer named `{AREAS_LAYER}`, or pass "
            "those polygons with --areas."
        )
    crowns = _extract_crowns(layers, url, "label file")
    query_nearest = shapely.STRtree(areas.to_crs(LONLAT)).query_nearest
    centroids = reproject_geometry(shapely.centroid(crowns.shapes), crowns.crs, LONLAT)
    sample = centroids[:: len(centroids) // 1000 + 1]
    if len(sample) and not query_nearest(sample, _MAX_DISTANCE_DEGREES).size:
        raise InputError(
            f"The crowns of {url} are all outside its labelled areas. Check the CRS of both layers."
        )
    return CrownLabels(crowns, areas)


def read_areas(url: str) -> PolygonLayer:
    """Read the `areas` layer of `url`, or its only layer."""
    layers = read_layers(url, description := "labelled areas file", fields=True)
    areas = _pop_areas_layer(layers) or get_single_layer(layers, url, description)
    return _filter_done_areas(areas, url)


def read_crowns(url: str) -> PolygonLayer:
    """Read the crown polygons of `url`, ignoring any `areas` layer."""
    layers = read_layers(url, description := "crown file")
    _pop_areas_layer(layers)
    return _extract_crowns(layers, url, description)


def _filter_done_areas(areas: PolygonLayer, url: str) -> PolygonLayer:
    """Drop areas not marked as done, which would otherwise be trained on as background."""
    fields = [values for name, values in areas.fields.items() if name.strip().lower() == DONE_FIELD]
    if not fields:
        return areas
    flags = [str(value).strip().lower() for value in fields[0]]
    if invalid_flags := set(flags) - _TRUE_VALUES - _FALSE_VALUES:
        raise InputError(
            f"In {url}, an area has the invalid `{DONE_FIELD}` value {min(invalid_flags)!r:.80}. "
            "Expected yes or no."
        )
    is_done = np.array([flag in _TRUE_VALUES for flag in flags], bool)
    if not is_done.any():
        raise InputError(
            f"No area of {url} is marked as `{DONE_FIELD}`. Set `{DONE_FIELD}` to yes for the "
            "labelled areas."
        )
    if skipped_count := (~is_done).sum():
        log.warning(
            "Skipping %d areas of %s that are not marked as `%s`", skipped_count, url, DONE_FIELD
        )
    return PolygonLayer(areas.shapes[is_done], areas.crs)


def _pop_areas_layer(layers: dict[str, PolygonLayer]) -> PolygonLayer | None:
    names = [name for name in layers if name.strip().lower() == AREAS_LAYER]
    return layers.pop(names[0]) if names else None


def _extract_crowns(layers: dict[str, PolygonLayer], url: str, description: str) -> PolygonLayer:
    if not layers:
        raise InputError(
            f"The {description} {url} has no polygon layer other than `{AREAS_LAYER}`. Crowns "
            "must be polygons, not points or lines."
        )
    nonempty_layers = {name: layer for name, layer in layers.items() if len(layer.shapes)}
    crowns = get_single_layer(nonempty_layers or layers, url, description)
    if not len(crowns.shapes):
        log.warning("The %s %s contains no crowns", description, url)
    # Drop duplicate geometries: a layer pasted twice would double the tree count.
    index_by_wkb = {wkb: index for index, wkb in enumerate(shapely.to_wkb(crowns.shapes))}
    if duplicate_count := len(crowns.shapes) - len(index_by_wkb):
        log.warning(
            "In the %s %s: %d duplicate polygons skipped", description, url, duplicate_count
        )
    return PolygonLayer(crowns.shapes[np.array(sorted(index_by_wkb.values()), int)], crowns.crs)

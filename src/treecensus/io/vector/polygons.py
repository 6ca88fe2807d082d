"""Reading of user-supplied polygons in any format and CRS, with validation and repair."""

import logging
import warnings
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import parse_crs
from treecensus.geo.grid.repair import check_self_intersections, reduce_to_polygons, repair_polygons
from treecensus.geo.shapes import PolygonLayer
from treecensus.io.vector.datasets import ARCHIVE_SUFFIXES, VECTOR_SUFFIXES, open_local_datasets
from treecensus.io.vector.layers import Bounds, VectorLayer, iter_layers

log = logging.getLogger(__name__)


class VectorLimits(NamedTuple):
    """Limits on a file's uncompressed size, and on each layer's features and vertices."""

    bytes: int
    features: int
    vertices: int


DEFAULT_LIMITS = VectorLimits(bytes=2**31, features=5_000_000, vertices=100_000_000)


class _ReadOptions(NamedTuple):
    repair: bool = True
    fields: bool = False
    points: bool = False
    bounds: Bounds | None = None
    limits: VectorLimits = DEFAULT_LIMITS


def read_polygons(url: str, description: str, **options: Any) -> PolygonLayer:
    """Read the single polygon layer of `url`. `options` are those of `read_layers`."""
    layers = read_layers(url, description, **options)
    nonempty_layers = {name: layer for name, layer in layers.items() if len(layer.shapes)}
    if not nonempty_layers:
        raise InputError(f"The {description} {url} contains no polygons.")
    if not url.lower().endswith((".kml", ".kmz")):  # KML layers are only groupings.
        return get_single_layer(nonempty_layers, url, description)
    first_part, *_ = parts = list(nonempty_layers.values())
    names = [name for name in first_part.fields if all(name in part.fields for part in parts)]
    fields = {name: np.concatenate([part.fields[name] for part in parts]) for name in names}
    return PolygonLayer(np.concatenate([part.shapes for part in parts]), first_part.crs, fields)


def get_single_layer(layers: dict[str, PolygonLayer], url: str, description: str) -> PolygonLayer:
    first_name, *other_names = layers
    if other_names:
        raise InputError(
            f"The {description} {url} has {len(layers)} polygon layers: {', '.join(layers):.300}. "
            f"Select one, as in '{url}#{first_name}'."
        )
    return layers[first_name]


def read_layers(
    url: str, description: str, *, extra_layer: str = "", **options: Any
) -> dict[str, PolygonLayer]:
    """Read every layer that has polygons or is empty, by name.

    `file#name` reads only that layer and `extra_layer`. `options` are `fields` (keep attributes),
    `points` (keep points as well), `bounds` (in degrees; features outside may be skipped), `repair`
    and `limits`.
    """
    read_options, (source, _, layer_name) = _ReadOptions(**options), url.rpartition("#")
    if not source.lower().endswith((*VECTOR_SUFFIXES, *ARCHIVE_SUFFIXES)):
        source, layer_name = url, ""
    label = f"{description} {source}"
    layers, other_types = dict[str, PolygonLayer](), set[str]()
    with (
        open_local_datasets(source, description, read_options.limits.bytes) as paths,
        # GDAL warns about what is repaired or ignored below, such as open rings and M values.
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            source_layers = [layer for path in paths for layer in iter_layers(path)]
            for layer in _select_layers(source_layers, layer_name, extra_layer, label):
                name = layer.name
                polygons, geometry_types = _read_layer(
                    layer, f"layer {name} of the {label}", read_options
                )
                if len(polygons.shapes) or not geometry_types:
                    layers[f"{name} ({len(layers) + 1})" if name in layers else name] = polygons
                other_types |= geometry_types
        except (DataSourceError, DataLayerError, ValueError) as error:
            reason = str(error).partition("; It might help")[0]
            raise InputError(f"Cannot read the {label}: {reason}") from None
    if not layers or (other_types and not any(len(layer.shapes) for layer in layers.values())):
        detail = f", only {' and '.join(sorted(other_types))}" if other_types else ""
        raise InputError(f"The {description} {url} contains no polygons{detail}.")
    return layers


def _select_layers(
    layers: list[VectorLayer], layer_name: str, extra_layer: str, description: str
) -> list[VectorLayer]:
    names = [layer.name.strip().lower() for layer in layers]
    if layer_name and layer_name.lower() not in names:
        available_names = ", ".join(layer.name for layer in layers)
        raise InputError(
            f"The {description} has no layer {layer_name}, only {available_names:.300}."
        )
    selected_names = (layer_name.lower(), extra_layer) if layer_name else names
    return [layer for layer, name in zip(layers, names, strict=True) if name in selected_names]


def _read_layer(
    layer: VectorLayer, description: str, read_options: _ReadOptions
) -> tuple[PolygonLayer, set[str]]:
    """Return the polygons of `layer` and the names of its other geometry types."""
    limits = read_options.limits
    _check_count(layer.size_bytes, limits.bytes, "bytes", description)
    crs, wkb, fields = layer.read(read_options.fields, read_options.bounds, limits.features + 1)
    _check_count(len(wkb), limits.features, "features", description)
    # Estimate from the WKB size, because parsed geometries need four times the memory.
    _check_count(sum(map(len, filter(None, wkb))) // 16, limits.vertices, "vertices", description)
    shapes = shapely.force_2d(shapely.from_wkb(wkb, on_invalid="fix"))
    dimensions = np.where(shapely.is_empty(shapes), -1, shapely.get_dimensions(shapes))
    other_types = {name for index, name in enumerate(("points", "lines")) if index in dimensions}
    is_selected = np.isin(dimensions, (0, 2) if read_options.points else 2)
    if other_types and not is_selected.any():
        return PolygonLayer(shapes[:0], ""), other_types
    if crs is None or not (parse_crs(crs).is_geographic or parse_crs(crs).is_projected):
        raise InputError(
            f"The {description} has no CRS. Assign one (for a Shapefile, add its .prj)."
        )
    shapes[~is_selected] = None
    _check_coordinates(shapely.get_coordinates(shapes), crs, description)
    shapes = reduce_to_polygons(shapes)
    is_invalid = (dimensions == 2) & ~shapely.is_valid(shapes)
    check_self_intersections(shapes[is_invalid], description)
    if read_options.repair:
        shapes[is_invalid] = repair_polygons(shapes[is_invalid])
    keep_mask = is_selected & ~shapely.is_empty(shapes)
    if (is_invalid.any() and read_options.repair) or not keep_mask.all():
        log.warning(
            "In the %s: %d invalid polygons repaired, %d empty or unsupported geometries skipped",
            description, is_invalid.sum(), (~keep_mask).sum(),
        )  # fmt: skip
    kept_fields = {str(name): values[keep_mask] for name, values in fields.items()}
    return PolygonLayer(shapes[keep_mask], crs, kept_fields), other_types


def _check_count(count: int, limit: int, unit: str, description: str) -> None:
    if count > limit:
        raise InputError(
            f"The {description} exceeds the limit of {limit:,} {unit}. Simplify it, or save only "
            "the features that you need."
        )


def _check_coordinates(points: NDArray[Any], crs: str, description: str) -> None:
    if not np.isfinite(points).all():
        raise InputError(
            f"The {description} has NaN or infinite coordinates, possibly from a failed "
            "reprojection."
        )
    if parse_crs(crs).is_geographic and (np.abs(points) > (360, 90 + 1e-6)).any():
        raise InputError(
            f"The {description} has latitudes beyond ±90° or longitudes beyond ±360°. Longitude "
            "and latitude may be swapped, or projected coordinates saved without their CRS."
        )

"""Reference points or polygons with attribute columns, from a vector file or a spreadsheet."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from pyproj.exceptions import CRSError

from treecensus.analysis.validation.config import ShapeValidationConfig
from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.geo.grid.tiles import Tile
from treecensus.io.tables.columns import TextColumns, read_columns
from treecensus.io.vector.polygons import read_polygons
from treecensus.pipeline.run_reader import RunReader
from treecensus.sources.ancillary.fields import find_field, to_strings
from treecensus.typing import FloatArray, GeometryArray, IntArray

log = logging.getLogger(__name__)
_LONLAT_ALIASES = {"longitude": "lon long lng", "latitude": "lat"}
_XY_ALIASES = {"x": "easting utm_e utm_x x_m", "y": "northing utm_n utm_y y_m"}
_GROUP_DEGREES = 0.05


def is_spreadsheet(url: str) -> bool:
    return url.lower().endswith((".csv", ".tsv", ".txt", ".xlsx", ".xls"))


def get_filename(url: str) -> str:
    """Strip the directory and any signed query string, which must not reach the catalog."""
    return PurePosixPath(url.partition("?")[0]).name


def read_reference(
    url: str, description: str, column_aliases: Mapping[str, str], crs: str | None
) -> tuple[GeometryArray, TextColumns]:
    """Return lon/lat shapes and the available columns; `crs` is of a spreadsheet's x and y."""
    if not is_spreadsheet(url):
        layer = read_polygons(url, description, fields=True, points=True)
        fields = {
            name: find_field(layer.fields, name, *aliases.split())
            for name, aliases in column_aliases.items()
        }
        texts = {name: to_strings(layer.fields[field]) for name, field in fields.items() if field}
        return layer.to_crs(LONLAT), TextColumns(
            url, pd.DataFrame(texts, np.arange(len(layer.shapes)) + 1)
        )
    axes = _XY_ALIASES if crs else _LONLAT_ALIASES
    all_aliases = {**_LONLAT_ALIASES, **_XY_ALIASES, **column_aliases}
    columns = read_columns(url, description, all_aliases, list(all_aliases))
    if not axes.keys() <= set(columns.texts):
        raise InputError(
            f"The {description} {url} needs longitude and latitude, or x and y with their --crs."
        )
    coordinates = (_parse_coordinates(columns, axis, crs) for axis in axes)
    try:
        points = reproject_geometry(shapely.points(*coordinates), crs or LONLAT, LONLAT)
    except CRSError:
        raise InputError(
            f"--crs {crs} is not a coordinate system. Expected a code such as EPSG:26911."
        ) from None
    is_valid = (np.abs(shapely.bounds(points)[:, :2]) <= (180, 90)).all(axis=1)
    raise_for_rows(
        columns, ~is_valid, list(axes)[1], "is out of range, or the coordinates are swapped"
    )
    return points, columns


def _parse_coordinates(columns: TextColumns, axis: str, crs: str | None) -> FloatArray:
    """Parse one axis; in degrees a comma is always a decimal mark, given the value range."""
    texts = columns.texts[axis] if crs else columns.texts[axis].str.replace(",", ".")
    values = columns._replace(texts=texts.to_frame()).parse_numbers(axis)
    raise_for_rows(columns, np.isnan(values), axis, "is missing")
    return values


def raise_for_rows(
    columns: TextColumns, rows: NDArray[np.bool_], column_name: str, reason: str
) -> None:
    for row, cell in columns.texts.loc[rows, column_name].items():
        raise InputError(f"{columns.url}, row {row}: the {column_name} {cell!r} {reason}.")


def parse_years(columns: TextColumns) -> FloatArray:
    """Extract four-digit years from the column `year`, or else `date`; NaN if blank."""
    for name in ("year", "date"):
        if name in columns.texts:
            cells = columns.texts[name].astype(str)
            years = cells.str.extract(r"(?<!\d)((?:18|19|20)\d\d)(?:\d{4})?(?!\d)")[0]
            is_invalid = (years.isna() & (cells != "")).to_numpy()
            raise_for_rows(columns, is_invalid, name, "has no four-digit year")
            return np.array(years, float)
    return np.full(len(columns.texts), np.nan)


def iter_utm_groups(shapes: GeometryArray) -> Iterator[tuple[IntArray, str, GeometryArray]]:
    """Yield groups of nearby shapes as (rows, UTM CRS, shapes in that CRS)."""
    corners = shapely.bounds(shapes)[:, :2]
    for rows in pd.DataFrame(corners // _GROUP_DEGREES).groupby([0, 1]).indices.values():
        crs = Tile.from_lonlat(*corners[rows[0]].clip(max=179.9)).utm_crs
        yield rows, crs, reproject_geometry(shapes[rows], LONLAT, crs)


def buffer_shapes(shapes: GeometryArray, distance_m: FloatArray | float) -> GeometryArray:
    buffers, distances = shapes.copy(), np.broadcast_to(distance_m, len(shapes))
    for rows, crs, utm_shapes in iter_utm_groups(shapes):
        buffers[rows] = reproject_geometry(
            shapely.buffer(utm_shapes, distances[rows], quad_segs=16), crs, LONLAT
        )
    return buffers


def compute_areas_m2(shapes: GeometryArray) -> FloatArray:
    areas: FloatArray = shapely.area(reproject_geometry(shapes, LONLAT, "EPSG:6933"))
    return areas


def build_lonlat_columns(shapes: GeometryArray) -> dict[str, FloatArray]:
    points = shapely.point_on_surface(shapes)
    return {"longitude": shapely.get_x(points), "latitude": shapely.get_y(points)}


def select_observed(
    reader: RunReader,
    observed_fraction: FloatArray,
    description: str,
    options: ShapeValidationConfig,
) -> NDArray[np.bool_]:
    """Return the mask of shapes with `observed_fraction` of at least `min_observed_pct`."""
    is_observed = 100 * observed_fraction >= options.min_observed_pct
    if not is_observed.any():
        hint = (
            "Lower --min-observed-pct."
            if observed_fraction.any()
            else "Check their coordinates and CRS."
        )
        raise InputError(
            f"The run {reader.run.plan.name} fully observed none of the {description}. {hint}"
        )
    if unobserved_count := (~is_observed).sum():
        log.warning(
            "%d of the %s were not fully observed and are excluded from the comparison",
            unobserved_count,
            description,
        )
    return is_observed


def resolve_imagery_year(
    reader: RunReader, shapes: GeometryArray, year_override: int | None
) -> int:
    if year := year_override or reader.run.plan.year:
        return year
    tiles = reader.find_tiles(shapely.GeometryCollection(list(shapely.envelope(shapes))))
    if len(years := {year for tile in tiles for year in tile.years}) != 1:
        raise InputError(
            "The imagery is undated or spans several years. Specify its year with --year."
        )
    return years.pop()

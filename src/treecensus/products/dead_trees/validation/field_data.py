"""Readers of field trees and plots, with the year and dataset of each record."""

import logging
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import shapely

from treecensus.analysis.validation import references
from treecensus.analysis.validation.references import (
    buffer_shapes,
    build_lonlat_columns,
    raise_for_rows,
)
from treecensus.errors import InputError
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.overlay import PolygonOverlay
from treecensus.io.tables.columns import TextColumns
from treecensus.io.tables.names import normalize_name
from treecensus.io.vector.geoparquet import decode_geometries
from treecensus.pipeline.run_reader import RunReader
from treecensus.products.dead_trees.damage import RecordFilter, read_fires
from treecensus.products.dead_trees.validation.config import PlotValidationConfig
from treecensus.typing import FloatArray, GeometryArray

log = logging.getLogger(__name__)
_RECORD_COLUMNS = {"year": "survey_year", "date": "survey_date", "dataset": ""}
_TREE_COLUMNS = _RECORD_COLUMNS | {"id": "tree tree_id tag", "status": "fate condition"}
_PLOT_COLUMNS = _RECORD_COLUMNS | {
    "id": "plot plot_id name",
    "count": "dead_trees dead snags",
    "radius_m": "",
    "area_ha": "",
}
_DEAD_STATUSES = ("dead", "d", "died", "killed", "snag")
_LIVE_STATUSES = ("live", "alive", "living", "l", "a")


def _build_records(shapes: GeometryArray, columns: TextColumns) -> pd.DataFrame:
    """Build the columns shared by trees and plots; `dataset` defaults to the file name."""
    texts, years = columns.texts, pd.Series(references.parse_years(columns), columns.texts.index)
    filename = references.get_filename(columns.url)
    records = {
        "dataset": texts.get("dataset", filename.partition("#")[2] or PurePosixPath(filename).stem),
        "id": texts.get("id", texts.index.astype(str)),
        "year": years.map(lambda year: "unknown" if np.isnan(year) else f"{year:.0f}"),
    }
    return pd.DataFrame({**records, **build_lonlat_columns(shapes), "geometry": shapes})


def read_field_trees(url: str, crs: str | None) -> pd.DataFrame:
    shapes, columns = references.read_reference(url, "file of field trees", _TREE_COLUMNS, crs)
    trees = _build_records(shapes, columns)
    if "status" not in columns.texts:
        return trees
    status = columns.texts["status"].map(normalize_name)
    is_dead, is_live = status.isin(_DEAD_STATUSES), status.isin(_LIVE_STATUSES)
    raise_for_rows(columns, ~(is_dead | is_live).to_numpy(), "status", "is neither dead nor live")
    if not is_dead.any():
        raise InputError(f"None of the trees in {url} is dead.")
    log.info("Excluding %d live trees in %s", is_live.sum(), url)
    return trees[is_dead]


def read_field_plots(url: str, options: PlotValidationConfig) -> pd.DataFrame:
    shapes, columns = references.read_reference(
        url, "file of field plots", _PLOT_COLUMNS, options.crs
    )
    if (is_centre := shapely.area(shapes) == 0).any():
        radii_m = _read_radii_m(columns, is_centre)
        shapes[is_centre] = buffer_shapes(shapes[is_centre], radii_m[is_centre])
    if options.trees:
        trees = read_field_trees(options.trees, options.crs)["geometry"].to_numpy()
        plot_index, _ = shapely.STRtree(shapely.centroid(trees)).query(shapes, "intersects")
        counts = np.bincount(plot_index, minlength=len(shapes)).astype(float)
    elif "count" in columns.texts:
        counts = columns.parse_numbers("count")
        raise_for_rows(columns, ~(counts >= 0) | (counts % 1 > 0), "count", "is not a whole number")
    else:
        raise InputError(
            f"{url} has no column `count`. Add it, or pass the dead trees with --trees."
        )
    return _build_records(shapes, columns).assign(reference=counts)


def _read_radii_m(columns: TextColumns, is_centre: np.ndarray) -> FloatArray:
    name = next((name for name in ("radius_m", "area_ha") if name in columns.texts), None)
    if name is None:
        raise InputError(
            f"The plots of {columns.url} are points, and need a `radius_m` or `area_ha`."
        )
    sizes = columns.parse_numbers(name)
    raise_for_rows(
        columns, is_centre & ~((sizes > 0) & (sizes <= 1000)), name, "is out of range (0 to 1,000)"
    )
    return sizes if name == "radius_m" else np.sqrt(sizes.clip(min=0) * M2_PER_HA / np.pi)


def read_fire_overlay(
    reader: RunReader, url: str, first_year: int, last_year: int
) -> PolygonOverlay:
    shapes = decode_geometries(read_fires(url, RecordFilter(reader.outline, first_year, last_year)))
    return PolygonOverlay(shapes, np.ones(len(shapes)))

"""Validation of dead crowns against field trees, plots and aerial surveys (Cheng et al. 2024)."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import shapely
from shapely import Geometry

from treecensus.analysis.validation.agreement import (
    AgreementMetrics,
    compute_count_agreement,
    count_centroids_in_plots,
    flag_detected_trees,
)
from treecensus.analysis.validation.references import (
    buffer_shapes,
    build_lonlat_columns,
    compute_areas_m2,
    iter_utm_groups,
    resolve_imagery_year,
    select_observed,
)
from treecensus.analysis.validation.results import ResultTables
from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry, to_lonlat
from treecensus.geo.metrics import M2_PER_HA, divide_or_none
from treecensus.geo.zonal.row_labels import ALL
from treecensus.io.vector.geoparquet import decode_geometries
from treecensus.pipeline.run_reader import RunReader, get_centroids
from treecensus.products.dead_trees.damage import RecordFilter, read_surveys
from treecensus.products.dead_trees.validation.config import (
    FieldValidationConfig,
    PlotValidationConfig,
    StageValidationConfig,
)
from treecensus.products.dead_trees.validation.field_data import (
    read_field_plots,
    read_field_trees,
    read_fire_overlay,
)
from treecensus.typing import GeometryArray, IntArray

# An upper bound on the crown radius.
_MAX_CROWN_RADIUS_M = 60


def validate_trees(
    reader: RunReader, urls: Sequence[str], options: FieldValidationConfig
) -> ResultTables:
    trees = pd.concat([read_field_trees(url, options.crs) for url in urls], ignore_index=True)
    shapes = trees.pop("geometry").to_numpy()
    # The whole buffer must be observed, since a tree's crown may be mapped anywhere within it.
    buffers = buffer_shapes(shapes, max(options.buffer_m, 0.01))
    observed_fraction = reader.compute_fractions(buffers)[0]
    is_observed = select_observed(reader, observed_fraction, "field trees", options)
    is_detected = np.zeros(len(trees), bool)
    for rows, crs, utm_shapes in iter_utm_groups(shapes[is_observed]):
        search_area = _build_search_area(utm_shapes, options.buffer_m + _MAX_CROWN_RADIUS_M, crs)
        crowns = decode_geometries(reader.read_crowns(search_area, ["geometry"], crs))
        is_detected[np.flatnonzero(is_observed)[rows]] = flag_detected_trees(
            utm_shapes, crowns, options.buffer_m
        )
    trees = trees.assign(
        **_classify_by_fire(reader, shapes, options), observed=is_observed, found=is_detected
    )

    def compute_metrics(group: pd.DataFrame) -> AgreementMetrics:
        observed_count, detected_count = int(group["observed"].sum()), int(group["found"].sum())
        return {
            "trees": observed_count,
            "found": detected_count,
            "missed_pct": divide_or_none(100 * (observed_count - detected_count), observed_count),
        }

    table = _compute_group_metrics(trees, compute_metrics)
    # As in the paper, a year's bias is the mean of its datasets' biases.
    missed_pct = 100 * (1 - trees[is_observed].groupby(["year", "dataset"])["found"].mean())
    for year, mean in missed_pct.groupby("year").mean().items():
        table.loc[(table["by"] == "year") & (table["group"] == year), "missed_pct"] = mean
    return ResultTables(table, trees)


def validate_plots(
    reader: RunReader, urls: Sequence[str], options: PlotValidationConfig
) -> ResultTables:
    plots = pd.concat([read_field_plots(url, options) for url in urls], ignore_index=True)
    shapes = plots.pop("geometry").to_numpy()
    is_observed = select_observed(
        reader, reader.compute_fractions(shapes)[0], "field plots", options
    )
    plots = plots.assign(
        **_classify_by_fire(reader, shapes, options),
        area_ha=compute_areas_m2(shapes) / M2_PER_HA,
        observed=is_observed,
        mapped=np.where(is_observed, _count_crowns(reader, shapes, options.buffer_m)[0], np.nan),
        mapped_unbuffered=np.where(is_observed, _count_crowns(reader, shapes, 0)[0], np.nan),
    )

    def compute_metrics(group: pd.DataFrame) -> AgreementMetrics:
        if not len(group := group[group["observed"]]):
            return {"plots": 0}
        area_ha, reference_counts, mapped_counts = (
            group[["area_ha", "reference", "mapped"]].to_numpy().T
        )
        agreement = compute_count_agreement(area_ha * M2_PER_HA, reference_counts, mapped_counts)
        return agreement | {"mapped_unbuffered": group["mapped_unbuffered"].sum()}

    return ResultTables(_compute_group_metrics(plots, compute_metrics), plots)


def validate_stage(reader: RunReader, url: str, options: StageValidationConfig) -> ResultTables:
    """Check that same-year survey polygons, which mark recent deaths, contain a brown crown."""
    year = resolve_imagery_year(reader, np.array([reader.outline]), options.year)
    shapes = decode_geometries(read_surveys(url, RecordFilter(reader.outline, year, year)))
    area_ha = compute_areas_m2(shapes) / M2_PER_HA
    if not (is_large := area_ha >= options.min_area_ha).any():
        raise InputError(
            f"{url} has no mortality polygon of at least {options.min_area_ha:g} ha for {year}."
        )
    shapes = shapes[is_large]
    is_observed = select_observed(
        reader, reader.compute_fractions(shapes)[0], "survey's polygons", options
    )
    crown_counts, brown_counts = _count_crowns(reader, shapes[is_observed], 0)
    row = {
        "year": year,
        "polygons": len(brown_counts),
        "with_brown": (brown_counts > 0).sum(),
        "without_brown_pct": 100 * (brown_counts == 0).mean(),
        "only_grey": ((brown_counts == 0) & (crown_counts > 0)).sum(),
        "without_crowns": (crown_counts == 0).sum(),
        "too_small": (~is_large).sum(),
        "unobserved": (~is_observed).sum(),
    }
    details = pd.DataFrame(build_lonlat_columns(shapes[is_observed])).assign(
        area_ha=area_ha[is_large][is_observed], crowns=crown_counts, brown=brown_counts
    )
    return ResultTables(pd.DataFrame([row]), details)


def _build_search_area(shapes: GeometryArray, distance_m: float, crs: str) -> Geometry:
    boxes = shapely.box(*(shapely.bounds(shapes) + np.array([-1, -1, 1, 1]) * (distance_m + 1)).T)
    return to_lonlat(shapely.union_all(boxes), crs)


def _count_crowns(reader: RunReader, plots: GeometryArray, buffer_m: float) -> IntArray:
    """Count all crowns, and brown crowns, with a centroid within `buffer_m` of each plot."""
    counts = np.zeros((2, len(plots)), int)
    for rows, crs, utm_shapes in iter_utm_groups(plots):
        crowns = reader.read_crowns(_build_search_area(utm_shapes, buffer_m, crs), ["stage"])
        centroids = reproject_geometry(shapely.points(*get_centroids(crowns)), LONLAT, crs)
        brown_centroids = centroids[crowns["stage"].to_numpy() == "brown"]
        counts[:, rows] = [
            count_centroids_in_plots(utm_shapes, points, buffer_m)
            for points in (centroids, brown_centroids)
        ]
    return counts


def _classify_by_fire(
    reader: RunReader, shapes: GeometryArray, options: FieldValidationConfig
) -> dict[str, np.ndarray]:
    if not options.fires:
        return {}
    year = resolve_imagery_year(reader, shapes, options.year)
    fire_overlay = read_fire_overlay(reader, options.fires, year - options.fire_years, year)
    lonlat = shapely.get_coordinates(shapely.point_on_surface(shapes)).T
    return {"fire": np.where(fire_overlay.sample_points(*lonlat) > 0, "inside", "outside")}


def _compute_group_metrics(
    rows: pd.DataFrame, compute_metrics: Callable[[pd.DataFrame], AgreementMetrics]
) -> pd.DataFrame:
    groups: list[tuple[str, str, pd.DataFrame]] = [(ALL, ALL, rows)]
    for column in ("year", "dataset", "fire"):
        if column in rows and (column == "fire" or rows[column].nunique() > 1):
            groups += [(column, name, group) for name, group in rows.groupby(column)]
    return pd.DataFrame(
        {"by": by, "group": name, **compute_metrics(group), "unobserved": sum(~group["observed"])}
        for by, name, group in groups
    )

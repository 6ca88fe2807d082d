"""Validation of a tree mask against canopy heights and reference crowns (Reiner et al. 2023)."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import shapely
from pydantic import Field
from shapely import Geometry

from treecensus.analysis.validation.agreement import (
    AgreementMetrics,
    build_size_masks,
    compute_squared_correlation,
    describe_bias_direction,
)
from treecensus.analysis.validation.config import ShapeValidationConfig
from treecensus.analysis.validation.references import (
    build_lonlat_columns,
    compute_areas_m2,
    select_observed,
)
from treecensus.analysis.validation.results import ResultTables
from treecensus.analysis.validation.spec import Validator
from treecensus.config import BaseConfig
from treecensus.errors import InputError
from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.lonlat import LONLAT
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import extract_polygons, split_into_windows
from treecensus.geo.metrics import M2_PER_HA, divide_or_none
from treecensus.io.vector.labels import read_areas, read_crowns
from treecensus.pipeline.run_reader import RunReader
from treecensus.products.tree_cover.heights import CanopyHeightReader, threshold_heights
from treecensus.products.tree_cover.metrics import (
    CoverHistogram,
    build_cover_histogram,
    score_cover,
)
from treecensus.typing import FloatArray

# Plots below this fraction of the median area are dropped, as all plots are weighted equally.
_MIN_PLOT_FRACTION = 0.1
# A smaller overlap fraction is rounding error from a crown that only touches a tree pixel.
_MIN_CROWN_OVERLAP = 1e-4


class HeightValidationConfig(BaseConfig):
    heights_m: tuple[Annotated[float, Field(gt=0, le=60)], ...] = Field(
        (3, 4, 5, 6, 7), min_length=1, max_length=50
    )
    plots: str | None = None
    plot_ha: float = Field(50, ge=0.01, le=10_000)
    chm_unit: Literal["m", "dm", "cm", "ft"] | None = None


def validate_heights(
    reader: RunReader, source: str, options: HeightValidationConfig
) -> ResultTables:
    areas_flag = None if options.plots else "--plots"
    heights = CanopyHeightReader(source, options.chm_unit, areas_flag, reader.pool)
    if options.plots:
        plots = read_areas(options.plots).to_crs(LONLAT)
    else:
        plots = np.array(list(_split_into_plots(reader, heights, options.plot_ha)), object)
    histograms = np.array(
        [_build_histograms(reader, heights, plot, options.heights_m) for plot in plots]
    )
    if not histograms.any():
        raise InputError(
            f"{options.plots or source} has no heights on land that the run "
            f"{reader.run.plan.name} observed. Check that both cover the same area and that each "
            "has the correct CRS."
        )
    areas_m2 = histograms[:, 0].sum((1, 2))
    min_area_m2 = 0 if options.plots else _MIN_PLOT_FRACTION * np.median(areas_m2[areas_m2 > 0])
    plot_indices = np.flatnonzero(areas_m2 > min_area_m2)
    lonlat_columns = build_lonlat_columns(plots[plot_indices])
    rows, details = [], []
    for height_index, height_m in enumerate(options.heights_m):
        plot_histograms = list(histograms[plot_indices, height_index])
        rows.append({"height_m": height_m, **compute_cover_agreement(plot_histograms)})
        names = ("area_ha", "reference_cover_pct", "mapped_cover_pct")
        covers = dict(zip(names, compute_plot_cover(plot_histograms), strict=True))
        columns = {"plot": plot_indices + 1, "height_m": height_m, **lonlat_columns, **covers}
        details.append(pd.DataFrame(columns))
    return ResultTables(pd.DataFrame(rows), pd.concat(details, ignore_index=True))


def validate_detection(reader: RunReader, url: str, options: ShapeValidationConfig) -> ResultTables:
    """Compute detection rates by crown size; any overlap with a tree pixel is a detection."""
    crowns = read_crowns(url).to_crs(LONLAT)
    observed_fraction, cover_fraction = reader.compute_fractions(crowns)
    is_observed = select_observed(reader, observed_fraction, "crowns", options)
    area_m2 = compute_areas_m2(crowns)
    is_detected = is_observed & (cover_fraction > _MIN_CROWN_OVERLAP)
    rows = [
        {
            "crown_m2": name,
            "crowns": (in_class & is_observed).sum(),
            "detected": (in_class & is_detected).sum(),
            "detected_pct": divide_or_none(
                100 * (in_class & is_detected).sum(), (in_class & is_observed).sum()
            ),
            "unobserved": (in_class & ~is_observed).sum(),
        }
        for name, in_class in build_size_masks(area_m2).items()
    ]
    details = {"area_m2": area_m2, "observed": is_observed, "detected": is_detected}
    return ResultTables(pd.DataFrame(rows), pd.DataFrame(build_lonlat_columns(crowns) | details))


def _split_into_plots(
    reader: RunReader, heights: CanopyHeightReader, plot_ha: float
) -> Iterator[Geometry]:
    """Split the surveyed area into plots of about `plot_ha`, merging adjacent files first."""
    survey_area = shapely.union_all([scene.footprint for scene in heights.scenes])
    tiles = [tile for tile in reader.find_tiles(survey_area) if tile.extent.pixel_count]
    mapped_area = shapely.union_all([tile.grid.to_lonlat(tile.extent.polygon) for tile in tiles])
    for polygon in extract_polygons(survey_area & mapped_area):
        grid = PixelGrid.from_origin(Tile.from_lonlat(*polygon.bounds[:2]).utm_crs, 1)
        polygon_px = grid.from_lonlat(polygon)
        for window in split_into_windows(polygon_px, round(math.sqrt(plot_ha * M2_PER_HA))):
            parts = extract_polygons(polygon_px & window.polygon)
            yield grid.to_lonlat(shapely.MultiPolygon(parts))


def _build_histograms(
    reader: RunReader, heights: CanopyHeightReader, plot: Geometry, heights_m: tuple[float, ...]
) -> CoverHistogram:
    """Cross-tabulate, per threshold, the area in m² where both map and heights are valid."""
    histograms = np.zeros((len(heights_m), 2, 101), np.int64)
    for tile, shape, window in reader.iter_windows(plot):
        mask = tile.read(window)
        is_valid = rasterize_mask(shape, window) & (mask <= 1)
        percent = np.where(is_valid, mask * np.uint8(100), UNOBSERVED)
        if is_valid.any():
            height_m = heights.read_heights_m(tile.grid, window)
            histograms += [
                build_cover_histogram(threshold_heights(height_m, threshold_m), percent)
                for threshold_m in heights_m
            ]
    return histograms


def compute_cover_agreement(histograms: Sequence[CoverHistogram]) -> AgreementMetrics:
    """Compute cover metrics over plots.

    `r2` is relative to the least-squares line, `r2_identity` to the 1:1 line.
    """
    scores, (_, reference, mapped) = score_cover(histograms, 50), compute_plot_cover(histograms)
    return {
        "plots": scores["plots"],
        "area_ha": scores["area_ha"],
        "reference_cover_pct": scores["labelled_cover_pct"],
        "mapped_cover_pct": scores["predicted_cover_pct"],
        "r2": compute_squared_correlation(reference, mapped),
        "r2_identity": scores["cover_r2"],
        "rmse_points": scores["cover_rmse"],
        "plot_bias_pct": scores["plot_bias_pct"],
        "total_bias_pct": scores["bias_pct"],
        "direction": describe_bias_direction(scores["bias_pct"]),
        "iou": scores["iou"],
    }


def compute_plot_cover(
    histograms: Sequence[CoverHistogram],
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each plot's area in hectares, reference cover and mapped cover in percent."""
    counts = np.array(histograms, float)
    area_m2, reference, mapped = counts.sum((1, 2)), counts[:, 1].sum(1), counts[..., -1].sum(1)
    return area_m2 / M2_PER_HA, 100 * reference / area_m2, 100 * mapped / area_m2


VALIDATORS = {
    "heights": Validator(
        "Tree cover against the canopy heights of",
        HeightValidationConfig,
        validate_heights,
        file_settings=("plots",),
    ),
    "detection": Validator(
        "Detection by size of the crowns of", ShapeValidationConfig, validate_detection
    ),
}

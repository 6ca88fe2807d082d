"""Sampling of candidate patches from a run, and export of the selected ones for labelling."""

import logging
import math
import tempfile
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from shapely import Geometry

from treecensus.analysis.validation.config import SuggestConfig
from treecensus.analysis.validation.geopackage import CROWNS_LAYER, LabellingLayer, write_geopackage
from treecensus.analysis.validation.patch_selection import (
    PatchCandidates,
    compute_uncertainty,
    select_patches,
)
from treecensus.analysis.validation.references import build_lonlat_columns
from treecensus.analysis.validation.sampling_frame import SamplingFrame, select_point_cell_m
from treecensus.analysis.validation.spec import SamplingSpec
from treecensus.analysis.validation.strata import POINTS
from treecensus.errors import InputError
from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.store import Store
from treecensus.io.store.outputs import OutputWriter
from treecensus.io.vector.labels import AREAS_LAYER, DONE_FIELD, read_areas
from treecensus.pipeline.export_rasters import iter_mosaic_rasters, rescale_raster, write_geotiff
from treecensus.pipeline.run_reader import RunReader, TileReader
from treecensus.sources.radiometry import detect_value_encoding
from treecensus.typing import FloatArray

log = logging.getLogger(__name__)
_CANDIDATES_PER_PATCH, _CANDIDATE_COUNT_RANGE = 20, (400, 10_000)
_MIN_OBSERVED_FRACTION = 0.5
# Training crops extend beyond a labelled area, so exported images include this margin.
_MARGIN_PX = 64


class _CandidatePatch(NamedTuple):
    tile: TileReader
    window: PixelWindow
    shape: Geometry
    uncertainty: float
    band_statistics: FloatArray


def suggest_patches(
    reader: RunReader,
    spec: SamplingSpec,
    output_url: str,
    options: SuggestConfig,
    writer: OutputWriter,
) -> pd.DataFrame:
    crs = reader.run.plan.equal_area_crs
    frame = SamplingFrame(reader, spec, POINTS, select_point_cell_m(reader), None)
    labelled_areas = np.concatenate(
        [np.empty(0, object), *(read_areas(url).to_crs(crs) for url in options.labels)]
    )
    sizes = frame.compute_totals().sizes
    results = [
        _read_patch(reader, point, options.patch_m)
        for point in _sample_candidate_points(frame, sizes, options)
    ]
    if not (patches := [patch for patch in results if patch]):
        raise InputError(
            f"The run has no observed patch of {options.patch_m:g} m. Lower --patch-m."
        )
    shapes = np.array([patch.shape for patch in patches])
    features = np.array([p.band_statistics for p in patches])
    training_statistics = np.array(
        reader.run.plan.card.band_statistics or np.median(features, axis=0)
    )
    scale = training_statistics[1].clip(min=1)
    candidates = PatchCandidates(
        reproject_geometry(shapes, LONLAT, crs),
        np.array([patch.uncertainty for patch in patches]),
        (features / scale).reshape(len(patches), -1),
    )
    spacing_m = max(math.sqrt(sizes.sum() / options.patches) / 2, options.patch_m)
    selections = select_patches(
        candidates, (training_statistics / scale).ravel(), labelled_areas, spacing_m
    )
    table = pd.DataFrame(
        islice(selections, options.patches), columns=["candidate", "reason", "unfamiliarity"]
    )
    if table.empty:
        raise InputError("Every candidate patch overlaps an area that is already labelled.")
    if len(table) < options.patches:
        log.warning("Only %d patches fit in the available area", len(table))
    indices = table.pop("candidate").to_numpy()
    table = table.assign(
        doubt=candidates.uncertainty[indices], **build_lonlat_columns(shapes[indices])
    )
    table.insert(0, "patch", np.arange(len(table)) + 1)
    _save_images(
        [patches[index] for index in indices], reader, list_image_urls(output_url, options), writer
    )
    columns = {DONE_FIELD: pa.array([False] * len(table)), **{n: pa.array(table[n]) for n in table}}
    layers = {
        AREAS_LAYER: LabellingLayer(
            f"Tick `{DONE_FIELD}` once a patch is outlined.", columns, shapes[indices]
        ),
        CROWNS_LAYER: LabellingLayer(
            f"Outline {spec.outline_target} in a patch.",
            {"note": pa.nulls(0, pa.string())},
            shapes[:0],
        ),
    }
    write_geopackage(output_url, reader, layers, writer)
    return table


def list_image_urls(output_url: str, options: SuggestConfig) -> list[str]:
    """List `options.patches` image URLs, or none without `options.images`."""
    if not options.images:
        return []
    directory, stem = Store(options.images), Store.split_url(output_url)[1].rpartition(".")[0]
    return [directory.get_href(f"{stem}-patch{index + 1}.tif") for index in range(options.patches)]


def _sample_candidate_points(
    frame: SamplingFrame, sizes: FloatArray, options: SuggestConfig
) -> list[Geometry]:
    """Sample equally from each stratum, so that rare cells with crowns are represented."""
    rng, nonempty_strata = np.random.default_rng(options.seed), np.flatnonzero(sizes)
    if not len(nonempty_strata):
        return []
    strata = np.resize(
        nonempty_strata, np.clip(_CANDIDATES_PER_PATCH * options.patches, *_CANDIDATE_COUNT_RANGE)
    )
    cells = frame.locate_cells(strata, rng.random(len(strata)) * sizes[strata])
    cell_indices = np.column_stack([cells["row"], cells["column"]]).astype(np.int64)
    # Points less than half a patch apart would give nearly identical patches.
    spacing_cells = max(options.patch_m / 2 // frame.grid.pixel_m, 1)
    rows, columns = (
        cell_indices[np.unique(cell_indices // spacing_cells, axis=0, return_index=True)[1]].T + 0.5
    )
    return list(
        reproject_geometry(shapely.points(*frame.grid.to_xy(columns, rows)), frame.grid.crs, LONLAT)
    )


def _read_patch(reader: RunReader, point: Geometry, side_m: float) -> _CandidatePatch | None:
    """Read the square around `point`, fitted to the imagery; None if too little is mapped."""
    tile = next((tile for tile in reader.find_tiles(point) if tile.polygon.intersects(point)), None)
    if tile is None:
        return None
    imagery = tile.imagery
    grid, side_px = imagery.grid, round(side_m / imagery.grid.pixel_m)
    centre = shapely.get_coordinates(grid.to_pixels(point, LONLAT))[0].astype(int)
    search_window = PixelWindow(*centre.tolist() * 2).pad(2 * side_px)
    if (imagery_region := shapely.clip_by_rect(imagery.region, *search_window)).is_empty:
        return None
    bounds_window = PixelWindow.from_bounds(imagery_region.bounds)
    corner = np.maximum(
        np.minimum(centre - side_px // 2, np.subtract(bounds_window[2:], side_px)),
        bounds_window[:2],
    )
    window = PixelWindow(*corner.tolist(), *(corner + side_px).tolist()).intersect(bounds_window)
    percent, bands = tile.read_confidence(window), imagery.read_bands(window)
    is_mapped = (percent != UNOBSERVED) & (bands[0] > 0) & imagery.tile_mask.read_mask(window)
    if is_mapped.sum() < _MIN_OBSERVED_FRACTION * side_px**2:
        return None
    pixels = bands[:, is_mapped].astype(np.float32)
    uncertainty = compute_uncertainty(percent[is_mapped], reader.run.plan.card.threshold_pct)
    band_statistics = np.array([pixels.mean(axis=1), pixels.std(axis=1)], float)
    return _CandidatePatch(
        tile, window, grid.to_lonlat(window.polygon), uncertainty, band_statistics
    )


def _save_images(
    patches: list[_CandidatePatch], reader: RunReader, urls: list[str], writer: OutputWriter
) -> None:
    with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:
        path = Path(scratch_directory, "patch.tif")
        for patch, url in zip(patches, urls, strict=False):
            imagery = patch.tile.imagery
            raster = next(iter_mosaic_rasters(imagery, reader.run.plan.card.bands))
            raster = raster._replace(windows=[patch.window.pad(_MARGIN_PX)])
            if (value_type := detect_value_encoding(imagery.scenes)) == "scaled":
                raster = rescale_raster(raster, imagery.scenes[0].scale or 255)
            write_geotiff(
                raster, path, {"values": value_type} | reader.results.completeness.tags, 1
            )
            writer.write_file(url, path)
            path.unlink()

"""Each tile's date window, from MODIS MCD12Q2 and the Copernicus forest type."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise

import numpy as np
from rasterio.io import DatasetReader
from shapely import Geometry

from treecensus.errors import InputError, StorageError
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.seasons import (
    DateWindow,
    GrowthCycles,
    compute_leaf_window,
    get_default_window,
)
from treecensus.io.raster.reader import RasterAddress, RasterPool, to_rasterio_window
from treecensus.runtime import count_usable_cores, prefetch_map
from treecensus.sources.ancillary.modis import LAYER_PATTERN, LayerSamples, sample_hdf
from treecensus.sources.ancillary.points import Array, TileSamplePoints
from treecensus.sources.files.listing import (
    RASTER_SUFFIXES,
    SourceFile,
    list_files,
    make_read_error,
)
from treecensus.sources.headers import read_georeference

log = logging.getLogger(__name__)
_DATE_LAYERS = ("senescence", "midgreendown", "dormancy")
_FIRST_DAY, _FILL_VALUE = 11138, 32767
_POOR_QUALITY = 3
# Codes of the forest type layer and of the discrete classification, which share the last digit.
_EVERGREEN_CODES, _DECIDUOUS_CODES = (1, 2, 111, 112, 121, 122), (3, 4, 113, 114, 123, 124)


def compute_phenology_windows(
    tile_areas: Mapping[Tile, Geometry], year: int, phenology: str, forest_type: str | None
) -> dict[Tile, DateWindow]:
    """Compute each tile's date window from the phenology within its part of the AOI."""
    points = TileSamplePoints(tile_areas)
    cycles, is_covered = _read_cycles(phenology, points)
    points.check_coverage(is_covered, f"The phenology {phenology}")
    if forest_type:
        leaf_types, is_covered = _read_leaf_types(forest_type, points)
        points.check_coverage(is_covered, f"The forest type {forest_type}")
    else:
        log.warning(
            "`forest_type` is not set, so every tile uses the earlier date range for deciduous "
            "forest"
        )
        leaf_types = np.ones(points.count)
    windows = {}
    for tile, (start, stop) in zip(tile_areas, pairwise(points.tile_offsets), strict=True):
        tile_cycles = cycles.select(slice(*cycles.point.searchsorted([start, stop])))
        is_deciduous = leaf_types[start:stop].sum() > 0
        window = compute_leaf_window(tile_cycles, stop - start, year, is_deciduous)
        windows[tile] = window or get_default_window(year, tile.south + 0.5)
    return windows


def _read_cycles(source: str, points: TileSamplePoints) -> tuple[GrowthCycles, Array]:
    """Return the valid cycles sorted by point, and a mask of the points that a file covers."""
    cycles: dict[str, dict[str, list[LayerSamples]]] = defaultdict(lambda: defaultdict(list))
    is_covered = np.zeros(points.count, bool)
    files = list_files(source, "phenology", (".hdf", *RASTER_SUFFIXES))
    sample_file = partial(_sample_cycles, points=points)
    for file_samples in prefetch_map(sample_file, files, count_usable_cores()):
        for samples in file_samples:
            cycles[samples.cycle][samples.layer].append(samples)
            is_covered[samples.point_indices] = True
    complete_cycles = [layers for layers in cycles.values() if set(_DATE_LAYERS) <= set(layers)]
    if not complete_cycles:
        raise InputError(
            f"The phenology {source} is missing MCD12Q2's Senescence, MidGreendown or Dormancy "
            "layer. In GeoTIFFs, these names must be in the band descriptions or the file names."
        )
    table = np.hstack([_build_cycle_table(layers, source) for layers in complete_cycles])
    table = table[:, table[0].argsort(kind="stable")]
    return GrowthCycles(*table[:4].astype(np.int64), table[4]), is_covered  # type: ignore[call-arg]


def _build_cycle_table(layers: dict[str, list[LayerSamples]], source: str) -> Array:
    """Return rows of point index, three dates and amplitude, where the cycle is valid."""
    points = np.unique(np.concatenate([samples.point_indices for samples in layers["senescence"]]))

    def gather_layer(layer: str) -> Array:
        column = np.full(points.size, np.nan)
        for samples in layers.get(layer, ()):
            _, target_indices, source_indices = np.intersect1d(
                points, samples.point_indices, True, return_indices=True
            )
            values = samples.values[source_indices]
            column[target_indices] = np.where(values < _FILL_VALUE, values, np.nan)
        return column

    dates = np.array([gather_layer(layer) for layer in _DATE_LAYERS])
    if (dates > 0).any() and not (dates >= _FIRST_DAY).any():
        raise InputError(
            f"The phenology {source} has dates such as {np.nanmax(dates):g}. Expected days since "
            "1970, as NASA publishes them, not days of the year."
        )
    is_valid = (dates[0] >= _FIRST_DAY) & (np.diff(dates, axis=0) >= 0).all(axis=0)
    is_good = is_valid & (gather_layer("qaoverall") != _POOR_QUALITY)
    is_kept = is_good if is_good.sum() > is_valid.sum() / 2 else is_valid
    return np.vstack([points, dates, gather_layer("eviamplitude")])[:, is_kept]


def _sample_cycles(file: SourceFile, points: TileSamplePoints) -> list[LayerSamples]:
    if file.name.lower().endswith(".hdf"):
        return sample_hdf(file, points)
    labels: dict[int, tuple[str, str]] = {}

    def select_bands(raster: DatasetReader) -> list[int]:
        for number, description in enumerate(raster.descriptions, start=1):
            # A band description takes precedence over the file name.
            for text in (description or "", file.name):
                if number not in labels and (match := LAYER_PATTERN.search(text.lower())):
                    band_id = description if text == description else number
                    cycle = LAYER_PATTERN.sub("", f"{file.name}/{band_id}".lower())
                    labels[number] = re.sub(r"[\W_]", "", match[0]), cycle
        return list(labels)

    point_indices, values = _sample_raster(file, points, select_bands)
    return [
        LayerSamples(*label, point_indices, row)
        for label, row in zip(labels.values(), values, strict=True)
    ]


def _read_leaf_types(source: str, points: TileSamplePoints) -> tuple[Array, Array]:
    """Return 1 (deciduous), -1 (evergreen) or 0 per point, and a mask of the covered points."""

    def select_bands(raster: DatasetReader) -> list[int]:
        names = [(name or "").lower().replace("-", "_") for name in raster.descriptions]
        if raster.count > 1 and "forest_type" not in names:
            raise InputError(
                f"The forest type {source} must have one band, or a band named forest_type; got "
                f"{raster.count} bands."
            )
        return [names.index("forest_type") + 1 if raster.count > 1 else 1]

    files = list_files(source, "forest type", RASTER_SUFFIXES)
    # A Copernicus download has a dozen layers in one directory.
    files = [file for file in files if re.search(r"forest[\W_]?type", file.name.lower())] or files
    leaf_types, is_covered = np.zeros(points.count), np.zeros(points.count, bool)
    for file in files:
        point_indices, (codes,) = _sample_raster(file, points, select_bands)
        leaf_types[point_indices] += np.isin(codes, _DECIDUOUS_CODES)
        leaf_types[point_indices] -= np.isin(codes, _EVERGREEN_CODES)
        is_covered[point_indices] = True
    return leaf_types, is_covered


def _sample_raster(
    file: SourceFile, points: TileSamplePoints, select_bands: Callable[[DatasetReader], list[int]]
) -> tuple[Array, Array]:
    """Return the indices of the points in `file`, and their values in the selected bands."""

    def sample_dataset(raster: DatasetReader) -> tuple[Array, Array]:
        bands = select_bands(raster)
        point_indices, values = [np.zeros(0, int)], [np.zeros((len(bands), 0))]
        tiles = points.locate_by_tile(*read_georeference(raster, file.href)) if bands else ()
        for tile_points, rows, columns in tiles:
            window = PixelWindow(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
            block = raster.read(bands, window=to_rasterio_window(window))
            point_indices.append(tile_points)
            values.append(block[:, rows - window.top, columns - window.left])
        return np.concatenate(point_indices), np.hstack(values)

    address = RasterAddress(file.href, sidecars=file.may_have_sidecars, georeferenced=True)
    with RasterPool() as pool:
        try:
            return pool.apply(address, sample_dataset)
        except StorageError as error:
            raise make_read_error(file.href, error) from None

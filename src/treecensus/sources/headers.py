"""A raster file's georeference, band metadata and pixel sample, read without a full decode."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.io import DatasetReader

from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import parse_crs
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import to_rasterio_window
from treecensus.io.store import is_http, read_input
from treecensus.io.store.lookup import find_file_info

_SAMPLE_PX = 64


class RasterHeader(NamedTuple):
    grid: PixelGrid
    extent: PixelWindow
    data_windows: tuple[PixelWindow, ...] | None
    block_width_px: int
    descriptions: tuple[str | None, ...]
    color_interps: tuple[str, ...]
    nodata: float | None
    tags: dict[str, str]
    member_files: list[str]
    driver: str
    # (band, pixel) values from small windows spread over the file
    sample: NDArray[Any]


def read_georeference(dataset: DatasetReader, href: str) -> tuple[PixelGrid, PixelWindow]:
    if dataset.transform.is_identity and (dataset.gcps[0] or dataset.rpcs):
        raise InputError(
            f"{href} is georeferenced only by ground control points or RPCs. Orthorectify it "
            "first, for example with `gdalwarp`."
        )
    crs = dataset.crs or _read_prj_sidecar(href)
    if crs is None or not (crs.is_projected or crs.is_geographic):
        raise InputError(
            f"{href} has no CRS (geographic or projected). Assign one with `rio edit-info`."
        )
    if dataset.transform.is_identity or dataset.transform.is_degenerate:
        raise InputError(
            f"{href} has a CRS but no geotransform. Georeference it first; "
            "a world file is read only on a local disk."
        )
    grid = PixelGrid(normalize_crs(crs), tuple(dataset.transform)[:6])
    extent = PixelWindow(0, 0, dataset.width, dataset.height)
    return _normalize_longitudes(grid, extent) if crs.is_geographic else grid, extent


def _read_prj_sidecar(href: str) -> CRS | None:
    """Read the .prj sidecar of a world file, which GDAL ignores for most formats."""
    for url in (f"{href.rpartition('.')[0]}.{suffix}" for suffix in ("prj", "PRJ")):
        if not is_http(url) and find_file_info(url):
            try:
                return CRS.from_wkt(read_input(url, "CRS").decode("utf-8-sig", "replace"))
            except CRSError:
                raise InputError(f"{url} does not contain a valid CRS in WKT.") from None
    return None


def normalize_crs(crs: CRS) -> str:
    return _to_horizontal_crs(crs.to_wkt())


@lru_cache(maxsize=256)
def _to_horizontal_crs(wkt: str) -> str:
    """Return the 2D CRS, as an EPSG code if it has one; cached, as the lookup can take 0.1 s."""
    if len(parse_crs(wkt).axis_info) > 2:
        wkt = parse_crs(wkt).to_2d().to_wkt()
    epsg_code = CRS.from_wkt(wkt).to_epsg(confidence_threshold=90)
    return f"EPSG:{epsg_code}" if epsg_code else wkt


def _normalize_longitudes(grid: PixelGrid, extent: PixelWindow) -> PixelGrid:
    """Adjust a geographic `grid` so that PROJ's longitudes, -180 to 180, map to its pixels."""
    a, b, x, d, e, y = grid.coefficients
    west, _, east, _ = grid.to_map(extent.polygon).bounds
    tolerance = abs(a)  # Global rasters extend past ±180° by half a pixel.
    if (west >= -180 - tolerance and east <= 180 + tolerance) or max(-west, east) > 360 + tolerance:
        return grid
    if west >= 180 or east <= -180:
        return PixelGrid(grid.crs, (a, b, x - math.copysign(360, west), d, e, y))
    crs = f"{CRS.from_user_input(grid.crs).to_proj4()} +lon_wrap=180"
    return PixelGrid(crs, (a, b, x + 360 * (east <= 180 + tolerance), d, e, y))


def read_header(
    dataset: DatasetReader, href: str, size_bytes: int, *, with_sample: bool = True
) -> RasterHeader:
    grid, extent = read_georeference(dataset, href)
    data_windows = _find_data_windows(dataset, extent, size_bytes)
    sample = np.zeros((dataset.count, 0), dataset.dtypes[0])
    if with_sample:
        sample = _sample_pixels(dataset, data_windows or (extent,))
    return RasterHeader(
        grid,
        extent,
        data_windows,
        dataset.block_shapes[0][1],
        dataset.descriptions,
        tuple(colour.name for colour in dataset.colorinterp),
        dataset.nodata,
        {name.upper(): value for name, value in dataset.tags().items()},
        dataset.files,
        dataset.driver,
        sample,
    )


def _find_data_windows(
    dataset: DatasetReader, extent: PixelWindow, size_bytes: int
) -> tuple[PixelWindow, ...] | None:
    """Return the windows of a VRT's sources or a sparse GeoTIFF's blocks; None if it is dense."""
    if dataset.driver == "VRT":
        root = ElementTree.fromstring(dataset.tags(ns="xml:VRT")["xml:VRT"])
        sources = [node for node in root.iter() if node.tag.endswith("Source")]
        rects = [source.find("DstRect") for source in sources]
        if not rects or None in rects:
            return None
        windows = set()
        for rect in root.iter("DstRect"):
            x, y, width, height = (
                float(rect.attrib[key]) for key in ("xOff", "yOff", "xSize", "ySize")
            )
            windows.add(PixelWindow.from_bounds((x, y, x + width, y + height)).intersect(extent))
        return tuple(sorted(window for window in windows if window.pixel_count))
    # Real imagery never compresses below 1 byte per 20 pixels, so larger files are not scanned.
    if dataset.driver != "GTiff" or extent.pixel_count < max(20 * size_bytes, 2**26):
        return None
    height, width = dataset.block_shapes[0]
    runs: list[PixelWindow] = []
    for row, column in product(range(0, dataset.height, height), range(0, dataset.width, width)):
        if dataset.get_tag_item(f"BLOCK_OFFSET_{column // width}_{row // height}", "TIFF", bidx=1):
            left = runs.pop().left if runs and runs[-1][1:3] == (row, column) else column
            runs.append(PixelWindow(left, row, column + width, row + height).intersect(extent))
    return None if sum(run.pixel_count for run in runs) == extent.pixel_count else tuple(runs)


def _sample_pixels(dataset: DatasetReader, data_windows: tuple[PixelWindow, ...]) -> NDArray[Any]:
    """Read three windows on the diagonal, and more if those are constant, as a collar is."""
    samples: list[NDArray[Any]] = []
    for window in _iter_sample_windows(data_windows):
        samples.append(dataset.read(window=to_rasterio_window(window)).reshape(dataset.count, -1))
        if len(samples) >= 3 and not all(map(_is_constant, samples[:3] + samples[-1:])):
            break
    return np.hstack(samples)


def _iter_sample_windows(data_windows: tuple[PixelWindow, ...]) -> Iterator[PixelWindow]:
    positions = [(2, 2), (4, 4), (6, 6), *product((4, 1, 7), repeat=2)]
    for x_eighths, y_eighths in dict.fromkeys(positions):
        data_window = data_windows[len(data_windows) * y_eighths // 8]
        column = data_window.left + data_window.shape[1] * x_eighths // 8
        row = data_window.top + data_window.shape[0] * y_eighths // 8
        yield PixelWindow(column, row, column, row).pad(_SAMPLE_PX // 2).intersect(data_window)


def _is_constant(sample: NDArray[Any]) -> bool:
    return bool((np.nan_to_num(sample) == np.nan_to_num(sample[:, :1])).all())

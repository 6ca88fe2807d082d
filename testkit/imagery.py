"""Writers of small raster and vector files that do not depend on treecensus."""

import geopandas
import numpy as np
import rasterio
import rasterio.warp
from pyproj import Transformer
from rasterio.transform import Affine

CRS = "EPSG:26911"
SHAPE = (480, 640)


def make_centred_transform(longitude, latitude, crs=CRS):
    """Return the transform of the test landscape, centred on `longitude` and `latitude`."""
    x, y = Transformer.from_crs(4326, crs, always_xy=True).transform(longitude, latitude)
    left, top = round(x / 0.6) - SHAPE[1] // 2, round(y / 0.6) + SHAPE[0] // 2
    return Affine(0.6, 0, left * 0.6, 0, -0.6, top * 0.6)


DEFAULT_TRANSFORM = make_centred_transform(-118.5, 37.5)


def shift_transform(transform, columns, rows):
    a, b, x, d, e, y = transform[:6]
    return Affine(a, b, x + columns * a, d, e, y + rows * e)


def write_scene(
    path, bands, transform=DEFAULT_TRANSFORM, crs=CRS, names=None, mask=None, **options
):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = (
        options
        if "driver" in options
        else {"driver": "GTiff", "photometric": "MINISBLACK"} | options
    )
    count, height, width = bands.shape
    profile = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    with rasterio.open(path, "w", crs=crs, transform=transform, **profile, **options) as dataset:
        dataset.write(bands)
        if names:
            dataset.descriptions = names
        if mask is not None:
            dataset.write_mask(mask)
    return path


def write_split_scene(directory, bands, transform, crs, columns, rows, overlap=0):
    """Split `bands` at `columns` and `rows` into files that overlap by `overlap` pixels."""
    lefts, tops = [0, *columns], [0, *rows]
    for left, right in zip(lefts, [*columns, bands.shape[2]], strict=True):
        for top, bottom in zip(tops, [*rows, bands.shape[1]], strict=True):
            part = bands[:, top : bottom + overlap, left : right + overlap]
            write_scene(
                directory / f"c{left}r{top}.tif", part, shift_transform(transform, left, top), crs
            )
    return directory


def warp_bands(bands, transform, source_crs, crs, resolution=None):
    """Return `bands` warped to `crs` and `resolution`, with 0 for nodata, and the transform."""
    bounds = rasterio.transform.array_bounds(*bands.shape[1:], transform)
    target_transform, width, height = rasterio.warp.calculate_default_transform(
        source_crs, crs, *bands.shape[:0:-1], *bounds, resolution=resolution
    )
    result = np.zeros((len(bands), height, width), bands.dtype)
    rasterio.warp.reproject(
        bands,
        result,
        src_transform=transform,
        src_crs=source_crs,
        dst_transform=target_transform,
        dst_crs=crs,
        src_nodata=0,
        dst_nodata=0,
        resampling=rasterio.warp.Resampling.lanczos,
    )
    return result, target_transform


def write_layers(path, crs=CRS, **layers):
    for name, shapes in layers.items():
        geopandas.GeoDataFrame(geometry=list(shapes), crs=crs).to_file(path, layer=name)
    return path


def write_four_tiles(directory, images):
    """Write five `images`: one inside each of four tiles and one on their shared corner."""
    centres = {
        "N36W119": (-118.5, 36.5),
        "N36W120": (-119.5, 36.5),
        "N37W119": (-118.5, 37.5),
        "N37W120": (-119.5, 37.5),
        "corner": (-119, 37),
    }
    for (name, centre), bands in zip(centres.items(), images, strict=True):
        transform = shift_transform(
            make_centred_transform(*centre), *(np.subtract(SHAPE, bands.shape[1:])[::-1] // 2)
        )
        write_scene(
            directory / f"{name}_2020.tif", bands, transform, tiled=True, compress="deflate"
        )
    return directory

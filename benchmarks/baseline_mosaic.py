"""Baseline mosaic: warp each scene, apply `match_histograms`, and write a deflate COG."""

import argparse
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import Affine
from rasterio.warp import reproject
from rasterio.windows import from_bounds
from skimage.exposure import match_histograms

from treecensus.runtime import count_usable_cores

_THREADS = count_usable_cores()


def read_reference(directory: Path) -> tuple[np.ndarray, Affine]:
    """Read Landsat reflectance in Planet's units, with 0 under cloud."""
    bands = []
    for suffix in ("SR_B2", "SR_B3", "SR_B4", "SR_B5", "QA_PIXEL"):
        with rasterio.open(next(directory.glob(f"*_{suffix}.TIF"))) as dataset:
            bands.append(dataset.read(1))
    reflectance = (np.stack(bands[:4]) * 0.275 - 2000).clip(1).astype(np.uint16)
    return reflectance * (bands[4] & 0b111111 == 0), dataset.transform


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("scenes", "reference", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--best", action="store_true", help="no warp, and zstd at level 1")
    arguments = parser.parse_args()
    reference, reference_transform = read_reference(arguments.reference)
    datasets = [rasterio.open(path) for path in sorted(arguments.scenes.glob("*_SR.tif"))]
    bounds = np.array([dataset.bounds for dataset in datasets])
    (left, bottom), (right, top) = bounds[:, :2].min(0), bounds[:, 2:].max(0)
    shape = round((top - bottom) / 3), round((right - left) / 3)
    transform = Affine(3, 0, left, 0, -3, top)
    mosaic = np.zeros((4, *shape), np.uint16)
    for dataset in datasets:
        with rasterio.open(dataset.name.replace("AnalyticMS_SR", "udm2")) as mask:
            values = dataset.read() * mask.read(1)
        window = from_bounds(*dataset.bounds, transform).round_offsets().round_lengths()
        target = mosaic[:, *window.toslices()]
        warped = values
        if not arguments.best:
            warped, _ = reproject(
                values,
                np.zeros_like(target),
                src_transform=dataset.transform,
                src_crs=dataset.crs,
                dst_transform=rasterio.windows.transform(window, transform),
                dst_crs=dataset.crs,
                src_nodata=0,
                num_threads=_THREADS,
            )
        reference_window = from_bounds(*dataset.bounds, reference_transform)
        templates = reference[:, *reference_window.round_offsets().round_lengths().toslices()]
        clear = warped[0] > 0
        fill_mask = clear & (target[0] == 0)
        for band, template, result in zip(warped, templates, target, strict=True):
            band[clear] = match_histograms(band[clear], template[template > 0])
            np.copyto(result, band, where=fill_mask)
    georef = {"crs": datasets[0].crs, "transform": transform, "height": shape[0], "width": shape[1]}
    creation_options = {
        "driver": "COG",
        "compress": "deflate",
        "count": 4,
        "dtype": "uint16",
        "nodata": 0,
    }
    creation_options |= {"compress": "zstd", "level": 1} if arguments.best else {}
    with rasterio.open(
        arguments.out, "w", num_threads=_THREADS, **georef, **creation_options
    ) as output:
        output.write(mosaic)


if __name__ == "__main__":
    main()

"""Synthetic second epochs of real imagery, with a known shift and known mortality."""

from pathlib import Path

import geopandas
import numpy as np
import rasterio
from rasterio.features import geometry_mask
from rasterio.transform import Affine
from scipy import ndimage

# A 6 m shift, in whole 0.6 m pixels that are not a multiple of the network's stride.
EAST_M, NORTH_M = 4.8, -3.6


def write_year(
    scenes: list[Path], directory: Path, year: int, augment=None, *, shifted=False
) -> Path:
    """Write each scene, transformed by `augment(bands, dataset)`, under a name with `year`."""
    directory.mkdir(parents=True)
    for index, scene in enumerate(scenes):
        with rasterio.open(scene) as dataset:
            bands = augment(dataset.read(), dataset) if augment else dataset.read()
            translation = Affine.translation(EAST_M * shifted, NORTH_M * shifted)
            georef = {"crs": dataset.crs, "transform": translation @ dataset.transform}
        shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
        profile = {"dtype": "uint8", "tiled": True, "photometric": "MINISBLACK", **shape, **georef}
        with rasterio.open(directory / f"scene{index}_{year}.tif", "w", **profile) as output:
            output.write(bands)
    return directory


def simulate_reacquisition(bands: np.ndarray, _: object) -> np.ndarray:
    """Simulate a new acquisition: random gain and haze per band, blur and noise."""
    rng = np.random.default_rng(int(bands.sum()))
    gain, haze = rng.uniform(0.75, 1, (4, 1, 1)), rng.uniform(0, 25, (4, 1, 1))
    blurred_bands = ndimage.gaussian_filter(bands.astype(float), (0, 0.6, 0.6))
    pixels = blurred_bands * gain + haze + rng.normal(0, 3, bands.shape)
    return (pixels.clip(1, 255) * bands.any(axis=0)).astype(np.uint8)


class DeadTreeInpainter:
    """Inpaints every third labelled dead tree with the nearest pixels that have no dead tree."""

    def __init__(self, labels: Path) -> None:
        self._dead_crowns = geopandas.read_file(labels, layer=0).geometry
        self.inpainted_crowns = self._dead_crowns[::3]

    def __call__(self, bands: np.ndarray, dataset: rasterio.DatasetReader) -> np.ndarray:
        def rasterize_shapes(shapes: geopandas.GeoSeries) -> np.ndarray:
            left, bottom, right, top = dataset.bounds
            buffers = shapes.cx[left:right, bottom:top].buffer(1.5)
            return geometry_mask(buffers, dataset.shape, dataset.transform, invert=True)

        excluded_mask = rasterize_shapes(self._dead_crowns) | ~bands.any(axis=0)
        result = bands.copy()
        patches, _ = ndimage.label(rasterize_shapes(self.inpainted_crowns))
        for index, slices in enumerate(ndimage.find_objects(patches), start=1):
            rows, columns = np.nonzero(patches[slices] == index)
            rows, columns = rows + slices[0].start, columns + slices[1].start
            offsets = [(r, c) for r in range(-60, 61, 6) for c in range(-60, 61, 6)]
            for row_offset, column_offset in sorted(offsets, key=lambda offset: np.hypot(*offset)):
                source = (
                    (rows + row_offset) % dataset.height,
                    (columns + column_offset) % dataset.width,
                )
                if not excluded_mask[source].any():
                    result[:, rows, columns] = bands[:, *source]
                    break
        return result

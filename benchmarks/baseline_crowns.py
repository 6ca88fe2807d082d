"""Baseline crown extraction: scikit-image's watershed and `regionprops`, GDAL's polygonizer."""

import geopandas
import numpy as np
import rasterio
import rasterio.features
import shapely
from skimage import measure, segmentation

from treecensus.products.dead_trees.stage import classify_colours

# The minimum crown area of the bundled model.
_MIN_AREA_M2 = 4


def find_crowns(
    levels: np.ndarray, image: np.ndarray, transform: rasterio.Affine, crs: object
) -> geopandas.GeoDataFrame:
    labels = segmentation.watershed(-levels.astype(np.int16), mask=levels > 0, connectivity=2)
    polygons = rasterio.features.shapes(labels, labels > 0, connectivity=8, transform=transform)
    outlines = {int(label): shapely.geometry.shape(outline) for outline, label in polygons}
    regions = measure.regionprops(labels, image[:3].transpose(1, 2, 0))
    regions = [region for region in regions if region.area_filled * transform.a**2 >= _MIN_AREA_M2]
    colours = np.array([region.intensity_mean for region in regions]).reshape(-1, 3)
    columns = {
        "area_m2": [region.area_filled * transform.a**2 for region in regions],
        "eccentricity": [region.eccentricity for region in regions],
        "stage": classify_colours(colours / 255),
    }
    geometry = [outlines[region.label] for region in regions]
    return geopandas.GeoDataFrame(columns, geometry=geometry, crs=crs)

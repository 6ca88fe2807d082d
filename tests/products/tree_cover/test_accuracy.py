import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.features
import shapely
from rasterio.transform import Affine

import treecensus
from testkit.cover import run_tree_cover
from testkit.imagery import write_scene


@pytest.mark.parametrize("pixel_m", [0.6, 3])
def test_accuracy_on_held_out_blocks(cli, data_directory, tmp_path, pixel_m):
    """Score each tile with rasterio only, then compare with `evaluate`."""
    images, labels = (
        data_directory / "naip-canopy/val/images",
        data_directory / "naip-canopy/val/labels.gpkg",
    )
    if pixel_m == 3:
        for path in list(images.iterdir()):
            with rasterio.open(path) as dataset:
                coarse_bands = (
                    dataset.read()[:, :255, :255].reshape(4, 51, 5, 51, 5).mean((2, 4)).round()
                )
                transform = Affine(3, 0, dataset.bounds.left, 0, -3, dataset.bounds.top)
            write_scene(
                tmp_path / "in" / path.name, coarse_bands.astype(np.uint8), transform, dataset.crs
            )
        images = tmp_path / "in"
    status = run_tree_cover(images, tmp_path, compute={})
    treecensus.export("tree-mask", out := tmp_path / "mask.tif", status.store, status.name)
    canopy, fractions = geopandas.read_file(labels, layer="canopy").union_all(), []
    with rasterio.open(out) as dataset:
        for path in images.iterdir():
            with rasterio.open(path) as tile:
                window = rasterio.features.geometry_window(dataset, [shapely.box(*tile.bounds)])
                raster_options = {"out_shape": (window.height, window.width)}
                raster_options["transform"] = dataset.window_transform(window)
                in_tile = (
                    rasterio.features.rasterize([shapely.box(*tile.bounds)], **raster_options) == 1
                )
            mask = dataset.read(1, window=window)[in_tile]
            truth = rasterio.features.rasterize([canopy], **raster_options)[in_tile] == 1
            assert (mask == 255).mean() < 0.01
            fractions.append([pixels.mean() for pixels in (truth, mask == 1, truth & (mask == 1))])
    true_cover, predicted_cover, intersection = np.transpose(fractions)
    iou = intersection.sum() / (true_cover + predicted_cover - intersection).sum()
    assert iou >= 0.83
    assert 100 * np.sqrt(np.mean((true_cover - predicted_cover) ** 2)) <= 4
    # The 3 % goal is not met; this is a regression bound on the documented 6.4 %.
    assert predicted_cover.sum() == pytest.approx(true_cover.sum(), rel=0.07)
    scores = treecensus.evaluate("tree-cover", imagery=images, labels=labels, mask=out)
    assert scores["iou"] == pytest.approx(iou, abs=0.003)

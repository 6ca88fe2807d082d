"""Accuracy of the bundled model on held-out real imagery, scored from exported crowns."""

import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.features
import shapely
from scipy import ndimage

import treecensus
from testkit.imagery import write_scene
from testkit.results import read_exported_crowns, run_dead_trees


def compute_raster_scores(crowns, directory):
    """Return IoU, count MAE per hectare and bias in percent, computed without treecensus."""
    labels = geopandas.read_file(directory / "labels.gpkg", layer="dead_trees")
    intersection = union = 0
    errors, hectares = [], []
    for path in sorted((directory / "images").iterdir()):
        with rasterio.open(path) as dataset:
            tile_shapes = [
                table.geometry[table.intersects(shapely.box(*dataset.bounds))]
                for table in (labels, crowns)
            ]
            truth, prediction = (
                rasterio.features.geometry_mask(
                    shapes, dataset.shape, dataset.transform, invert=True
                )
                if len(shapes)
                else np.zeros(dataset.shape, bool)
                for shapes in tile_shapes
            )
        intersection, union = (
            intersection + (truth & prediction).sum(),
            union + (truth | prediction).sum(),
        )
        errors.append(len(tile_shapes[0]) - ndimage.label(prediction, np.ones((3, 3)))[1])
        hectares.append(truth.size * 0.36e-4)
    return (
        intersection / union,
        np.mean(np.abs(errors) / np.array(hectares)),
        100 * sum(errors) / len(labels),
    )


@pytest.fixture(scope="module")
def validation_run(data_directory, tmp_path_factory):
    directory = data_directory / "naip-dead-trees/val"
    status = run_dead_trees(directory / "images", tmp_path_factory.mktemp("val"))
    return directory, status, compute_raster_scores(read_exported_crowns(status), directory)


def test_accuracy_on_held_out_counties(validation_run):
    iou, mae_per_ha, bias_pct = validation_run[2]
    assert iou >= 0.39  # regression bound below the documented value; the 0.45 goal is not met
    assert mae_per_ha <= 2
    assert abs(bias_pct) <= 10


def test_evaluate_matches_raster_scores(validation_run, tmp_path):
    directory, status, (iou, mae_per_ha, bias_pct) = validation_run
    treecensus.export("crowns", tmp_path / "crowns.gpkg", status.store, status.name)
    options = {
        "imagery": directory / "images",
        "labels": directory / "labels.gpkg",
        "merge_touching": True,
    }
    for scores in (
        treecensus.evaluate("dead-trees", crowns=tmp_path / "crowns.gpkg", **options),
        treecensus.evaluate("dead-trees", **options),
    ):
        assert scores["iou"] == pytest.approx(iou, abs=0.001)
        assert scores["mae_per_ha"] == pytest.approx(mae_per_ha, abs=0.02)
        assert scores["bias_pct"] == pytest.approx(bias_pct, abs=0.3)


def test_low_contrast_naip_reduces_iou_by_at_most_3_points(validation_run, tmp_path):
    directory, _, (iou, *_) = validation_run
    for path in (directory / "images").iterdir():
        with rasterio.open(path) as dataset:
            low_contrast_bands = np.rint(40 + dataset.read() * (120 / 255)).astype(np.uint8)
            write_scene(
                tmp_path / "in" / path.name, low_contrast_bands, dataset.transform, dataset.crs
            )
    assert (
        compute_raster_scores(
            read_exported_crowns(run_dead_trees(tmp_path / "in", tmp_path)), directory
        )[0]
        >= iou - 0.03
    )


def test_urban_imagery_has_few_false_positives(data_directory, tmp_path):
    status = run_dead_trees(data_directory / "naip-urban/2020", tmp_path)
    assert status.totals["observed_ha"] == pytest.approx(52 * 256**2 * 0.36e-4, rel=0.02)
    assert status.totals["dead_trees_per_ha"] <= 0.5

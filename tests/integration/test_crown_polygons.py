"""Predicted components that touch diagonally yield valid polygons."""

import geopandas
import numpy as np

from treecensus.models.predictor import Predictor

# Two components that touch at a corner, and a ring that is closed only at a corner.
PATTERN = np.kron(
    [
        [1, 0, 0, 0, 1, 1, 0, 0],
        [0, 1, 0, 0, 1, 0, 1, 0],
        [0, 0, 0, 0, 1, 1, 1, 0],
        *[[0] * 8] * 5,
    ],
    np.ones((4, 4), np.uint8),
).astype(np.uint8)


def test_diagonally_touching_components_yield_valid_polygons(harness, monkeypatch):
    predict = Predictor.predict

    def predict_pattern(*arguments):
        values = predict(*arguments)
        rows, columns = np.indices(values.shape[1:]) % len(PATTERN)
        # The lowest energy level, and then the confidence in percent.
        pattern_values = np.uint8([1, 100][-len(values) :])[:, None, None] * PATTERN[rows, columns]
        return np.where(values == 255, values, pattern_values)

    monkeypatch.setattr(Predictor, "predict", predict_pattern)
    flags = () if harness.is_dead_trees else ("--crowns",)
    assert (
        harness.run_command("run", harness.write_scene(bands=harness.bands[:, :96, :96]), *flags)[0]
        == 0
    )
    pixel_m2 = 0.36 if harness.is_dead_trees else 1
    for name in ("a.gpkg", "a.geojson"):
        output_path = harness.directory / name
        assert (
            harness.cli("export", "crowns", output_path, "--store", harness.store, "--name", "run")[
                0
            ]
            == 0
        )
        crowns = geopandas.read_file(output_path)
        assert (crowns.is_valid.all(), set(crowns.geom_type)) == (True, {"Polygon"})
        assert np.isclose(crowns.area_m2, 32 * pixel_m2).sum() >= 4

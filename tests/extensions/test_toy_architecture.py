import numpy as np
import pytest
from scipy import ndimage

from tests.extensions.toy_architecture import ToyArchitecture, write_toy_model
from treecensus.geo.grid.windows import PixelWindow
from treecensus.models.predictor import Predictor
from treecensus.models.serialization import load_model
from treecensus.models.windows import plan_windows


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02)])
def test_windowed_float_prediction_matches_unwindowed(tmp_path, precision, tolerance):
    path = write_toy_model(tmp_path / "toy.safetensors", "heights")
    card, network = load_model(path.read_bytes(), path.name)
    assert (card.product, card.architecture) == ("heights", ToyArchitecture(design="toy"))
    extent = PixelWindow(0, 0, 96, 64)
    padded_extent = extent.pad(card.margin_px)
    image = np.random.default_rng(0).integers(1, 256, (4, *padded_extent.shape), np.uint8)
    image[:, :40, :40] = 0  # all of the first window, and parts of its neighbours
    predictor = Predictor(card, network, "cpu", precision)

    windows = plan_windows(extent.polygon, card, 32)
    windowed = np.full((1, *extent.shape), np.inf, np.float32)
    stream = predictor.stream(lambda window: image[:, *window.to_slices(padded_extent)], windows, 2)
    for window, values in stream:
        assert values.dtype == np.float32
        windowed[:, *window.to_slices(extent)] = values

    assert len(windows) == 6
    np.testing.assert_allclose(windowed, predictor.predict(image), rtol=0, atol=tolerance)
    expected = ndimage.uniform_filter((image.clip(min=1).mean(axis=0) - 115) / 57, 3)
    expected[image[0] == 0] = np.nan
    np.testing.assert_allclose(windowed[0], expected[1:-1, 1:-1], rtol=0, atol=tolerance + 1e-3)

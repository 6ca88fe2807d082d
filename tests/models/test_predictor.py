import threading
from contextlib import nullcontext

import numpy as np
import pytest
import shapely
import torch

from treecensus.geo.grid.windows import PixelWindow
from treecensus.models.devices import select_precision
from treecensus.models.predictor import Predictor
from treecensus.models.registry import UNET_PRESETS
from treecensus.models.serialization import load_model
from treecensus.models.unet import UNet
from treecensus.models.windows import plan_windows
from treecensus.products.registry import PRODUCTS
from treecensus.products.tree_cover.inference import compute_mask_and_confidence

PADDED_EXTENT = PixelWindow(-512, -512, 1280, 1024)
IMAGE_EXTENT = PixelWindow(0, 0, 640, 480)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(scope="module")
def model():
    return load_model(PRODUCTS["dead-trees"].bundled_model.read_bytes(), "bundled")


@pytest.fixture(scope="module")
def padded_image(landscape):
    padded = np.zeros((4, *PADDED_EXTENT.shape), np.uint8)
    padded[:, *IMAGE_EXTENT.to_slices(PADDED_EXTENT)] = landscape.bands
    return padded


def predict_region(predictor, padded_image, region, window_px, threads=2):
    energy = np.full((2, *PADDED_EXTENT.shape), 99, np.uint8)
    windows = plan_windows(region.polygon, predictor.card, window_px)
    for window, values in predictor.stream(
        lambda window: padded_image[:, *window.to_slices(PADDED_EXTENT)].copy(), windows, threads
    ):
        energy[:, *window.to_slices(PADDED_EXTENT)] = values
    return energy[:, *region.to_slices(PADDED_EXTENT)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("window_px", [100, 2048])
def test_windowed_inference_matches_whole_image_forward_pass(
    model, padded_image, device, window_px
):
    card, network = model
    context_window = IMAGE_EXTENT.pad(256)
    with torch.no_grad():
        image = torch.from_numpy(padded_image[None, :, *context_window.to_slices(PADDED_EXTENT)])
        logits = network(image)[0, :, *IMAGE_EXTENT.to_slices(context_window)]
    expected = (logits > 0).cumprod(0).sum(0).numpy()
    level, confidence = predict_region(
        Predictor(card, network, device, "fp32"), padded_image, IMAGE_EXTENT, window_px
    )
    assert (expected > 0).sum() > 2000
    assert (level != expected).sum() <= (2 if device == "cpu" else 50)
    percent = 100 * logits[0].sigmoid().numpy()
    assert np.abs(confidence - percent)[percent > 5].max() < 1
    assert not confidence[percent < 4].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("half_precision", ["bf16", "fp16"])
def test_half_precision_closely_matches_fp32(model, padded_image, device, half_precision):
    first, second = (
        predict_region(Predictor(*model, device, p), padded_image, IMAGE_EXTENT, 1024)[0] > 0
        for p in ("fp32", half_precision)
    )
    assert (first & second).sum() / (first | second).sum() > 0.98


def test_global_pooling_network_output_is_independent_of_region(model, padded_image):
    torch.manual_seed(0)
    architecture = UNET_PRESETS["efficientunet-b0"]
    network = UNet(architecture, 4)
    network.head.bias.data.zero_()
    card = model[0].model_copy(
        update={"architecture": architecture, "margin_px": 32, "lattice_px": 256}
    )
    predictor, subregion = Predictor(card, network, "cpu", "fp32"), PixelWindow(200, 100, 330, 300)
    full_prediction = predict_region(predictor, padded_image, IMAGE_EXTENT, 2048)
    assert (
        predict_region(predictor, padded_image, subregion, 64)
        == full_prediction[:, *subregion.to_slices(IMAGE_EXTENT)]
    ).all()
    assert len(np.unique(full_prediction[0])) > 1


def test_empty_windows_skip_the_network(model, padded_image):
    predictor = Predictor(*model, "cpu")
    predictor.network = None
    assert (
        predict_region(predictor, padded_image, PixelWindow(-368, -368, -16, 400), 256) == 255
    ).all()


def test_stream_propagates_read_error(model):
    def raise_read_error(window):
        raise OSError("cut off")

    with pytest.raises(OSError, match="cut off"):
        list(
            Predictor(*model, "cpu").stream(
                raise_read_error, plan_windows(shapely.box(0, 0, 900, 900), model[0], 64), 2
            )
        )


@pytest.mark.parametrize(
    ("capability", "expected"), [((9, 0), torch.float16), ((6, 1), torch.float32)]
)
def test_auto_precision_is_fp16_only_with_tensor_cores(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert select_precision("auto", torch.device("cuda")) == expected


@pytest.mark.parametrize("product", PRODUCTS)
def test_forward_pass_stays_on_device_without_host_sync(product, monkeypatch):
    """Meta tensors have no values, and raise if combined with CPU tensors."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    card, network = load_model(PRODUCTS[product].bundled_model.read_bytes(), "bundled")
    network = Predictor(card, network, "cpu", "fp16").network.to("meta")
    image = torch.empty((1, 4, 512, 512), dtype=torch.uint8, device="meta")
    values = network.decode(network(image, trim=True)[0])
    assert (values.device.type, values.dtype) == ("meta", torch.uint8)
    assert len(values) == card.architecture.outputs


def test_gpu_workers_reuse_streams_across_tiles(model, padded_image, monkeypatch):
    """Exercise the GPU worker threads with the network on the CPU."""
    predictor, stream_threads, forward_threads = Predictor(*model, "cpu", "fp32"), [], []
    expected = predict_region(predictor, padded_image, IMAGE_EXTENT, 200)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    monkeypatch.setattr(
        torch.cuda, "set_stream", lambda _: stream_threads.append(threading.get_ident())
    )
    predictor.network.register_forward_hook(
        lambda *_: forward_threads.append(threading.get_ident())
    )
    predictor._gpu_workers = predictor._start_gpu_workers()
    assert forward_threads == [threading.get_ident()]
    for _ in range(2):
        assert (
            predict_region(predictor, padded_image, IMAGE_EXTENT, 200, threads=16) != expected
        ).sum() <= 4
    assert set(forward_threads[1:]) == set(stream_threads)
    assert len(stream_threads) == 3


@pytest.mark.parametrize("pixel_m", [1, 3, 10])
@pytest.mark.parametrize("unobserved_fraction", [0, 0.8])
def test_confidence_is_mean_of_observed_subpixels(pixel_m, unobserved_fraction):
    rng = np.random.default_rng(0)
    percent = rng.integers(0, 101, (7 * pixel_m, 9 * pixel_m), np.uint8)
    percent[:pixel_m] = 100
    percent[rng.random(percent.shape) < unobserved_fraction] = 255
    (mask,), (confidence,) = compute_mask_and_confidence(percent, 57, pixel_m)
    assert np.array_equal(mask, np.where(percent == 255, 255, percent >= 57))
    means = np.ma.masked_equal(percent, 255).reshape(7, pixel_m, 9, pixel_m).mean((1, 3))
    assert np.array_equal(confidence, (5 * np.floor(means / 5 + 0.5)).filled(255))

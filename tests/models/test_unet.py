import json

import pytest
import safetensors.torch
import timm
import torch

import treecensus
from treecensus.errors import InputError
from treecensus.models.card import read_card
from treecensus.models.fusion import fold_batch_norm, measure_receptive_field
from treecensus.models.registry import UNET_PRESETS
from treecensus.models.serialization import dump_model, load_model
from treecensus.models.unet import ResNet18, UNet
from treecensus.products.registry import PRODUCTS

BUNDLED_MODEL = PRODUCTS["dead-trees"].bundled_model


def make_noise(*shape):
    return torch.randint(2, 255, shape, dtype=torch.uint8)


def make_random_network(name):
    torch.manual_seed(0)
    network = UNet(UNET_PRESETS[name], 4)
    network(make_noise(2, 4, 64, 64))  # initializes the batch norm statistics
    return network.eval()


def test_resnet18_matches_timm():
    reference = timm.create_model(
        "resnet18", in_chans=4, features_only=True, out_indices=range(4), zero_init_last=False
    )
    resnet, image = ResNet18(4, 4), torch.randn(2, 4, 64, 64)
    resnet.load_state_dict(reference.state_dict())
    torch.testing.assert_close(resnet(image), reference(image))


@pytest.mark.parametrize("name", UNET_PRESETS)
def test_fold_batch_norm_removes_norms_and_preserves_output(name):
    network, image = make_random_network(name), make_noise(1, 4, 64, 96)
    folded = fold_batch_norm(network)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(image), network(image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet-s", "resnet-m"])
def test_pixels_outside_receptive_field_have_zero_gradient(name):
    network = make_random_network(name)
    radius_px = measure_receptive_field(network, UNET_PRESETS[name].stride_px)
    image = torch.randn(1, 8, 64, 2 * radius_px + 96, requires_grad=True)
    network.compute_logits(image)[..., radius_px + 32 : radius_px + 64].sum().backward()
    active_columns = image.grad.abs().sum((0, 1, 2)).nonzero()
    assert 32 <= active_columns.min() < 32 + 2 * UNET_PRESETS[name].stride_px
    assert active_columns.max() < 2 * radius_px + 64


def test_squeeze_excitation_has_unbounded_receptive_field():
    assert measure_receptive_field(make_random_network("efficientunet-b0"), 32) is None


def test_model_file_round_trips():
    card, network = load_model(BUNDLED_MODEL.read_bytes(), "bundled")
    loaded_card, loaded_network = load_model(dump_model(card, network), "copy")
    assert loaded_card == card
    torch.testing.assert_close(loaded_network.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_bundled_card_documents_training_data_and_limits():
    card = treecensus.model_card("dead-trees")
    assert "Ahishali" in card.training_data
    assert "unverified" in card.training_data
    assert "California" in card.limits
    assert card.scores["validation"]["bias_pct"] is not None


def make_model_file(**changes):
    card = treecensus.model_card("dead-trees").model_dump() | changes
    return safetensors.torch.save({"x": torch.zeros(1)}, {"treecensus": json.dumps(card)})


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: b"PK\x03\x04 a pickle", "not a treecensus model"),
        (lambda: safetensors.torch.save({"x": torch.zeros(1)}), "not a treecensus model"),
        (lambda: BUNDLED_MODEL.read_bytes()[:-100], "corrupt"),
        (lambda: make_model_file(format_version=2, future=1), "Upgrade treecensus"),
        (
            lambda: make_model_file(
                architecture={"encoder": "hf-hub:a/b", "depth": 3, "decoder_widths": [8]}
            ),
            "is invalid",
        ),
    ],
)
def test_invalid_model_files_are_rejected(make_content, message):
    with pytest.raises(InputError, match=message):
        read_card(make_content(), "model")

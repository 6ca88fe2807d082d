import numpy as np
import pytest
import torch

from treecensus.errors import InputError
from treecensus.models.architectures import CoverArchitecture, CoverDesign, EnsembleArchitecture
from treecensus.models.card import ModelCard
from treecensus.models.ensemble import pack_ensemble
from treecensus.models.fusion import fold_batch_norm, measure_receptive_field
from treecensus.models.predictor import Predictor
from treecensus.models.registry import build_network, get_presets
from treecensus.models.serialization import dump_model, load_model


def make_architecture(name, upscale=3, **changes):
    design = get_presets(CoverDesign)[name].model_dump() | changes
    return CoverArchitecture(**design, upscale=upscale, means=(100,) * 4, deviations=(30,) * 4)


def make_model(name, upscale=3, **fields):
    """Return the card and a narrow network with initialized batch norm statistics."""
    torch.manual_seed(0)
    architecture = make_architecture(name, upscale, widths=(8, 8, 8))
    network = build_network(architecture, 4)
    for _ in range(30):
        network(torch.randint(1, 256, (2, 4, 8, 8), dtype=torch.uint8))
    input_fields = {
        "bands": tuple("rgbn"),
        "pixel_m": upscale,
        "margin_px": measure_receptive_field(network, 4),
    }
    card = ModelCard(
        name=name,
        product="tree-cover",
        architecture=architecture,
        created="",
        **input_fields,
        **fields,
    )
    return card, network.eval()


def test_attention_unet_matches_published_size():
    """About 32 million parameters and 0.875 million multiply-adds per square metre."""
    with torch.device("meta"):
        network, mac_counts = build_network(make_architecture("attention-unet"), 4), []
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_hook(
                    lambda conv, _, out: mac_counts.append(conv.weight.numel() * out[0, 0].numel())
                )
        assert network(torch.zeros(1, 4, 32, 32, dtype=torch.uint8)).shape == (1, 1, 96, 96)
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(32e6, rel=0.01)
    assert sum(mac_counts) / 96**2 == pytest.approx(0.875e6, rel=0.01)


@pytest.mark.parametrize("upscale", [1, 3, 10])
@pytest.mark.parametrize("name", ["subpixel", "attention-unet", "forest", "forest-s", "ensemble"])
def test_windowed_prediction_matches_whole_image(name, upscale):
    if name == "ensemble":
        members = (
            dump_model(*make_model(member_name, upscale)) for member_name in ("subpixel", "forest")
        )
        card, network = load_model(pack_ensemble(*members)[0], name)
    else:
        card, network = load_model(dump_model(*make_model(name, upscale)), name)
    margin = card.margin_px
    image = torch.randint(1, 256, (1, 4, 2 * margin + 8, 2 * margin + 20), dtype=torch.uint8)
    core = np.s_[..., margin * upscale : -margin * upscale, margin * upscale : -margin * upscale]
    with torch.no_grad():
        full_logits, window_logits = (
            network(image)[core],
            fold_batch_norm(network)(image[..., 12:])[core],
        )
    assert full_logits.shape[2:] == (8 * upscale, 20 * upscale)
    assert full_logits.std() > 1e-3
    torch.testing.assert_close(window_logits, full_logits[..., 12 * upscale :], atol=1e-5, rtol=0)
    image[..., margin, margin + 1] = 0
    percent = Predictor(card, network, "cpu").predict(image[0].numpy())[0]
    assert (percent > 100).sum() == upscale**2
    assert (percent[:upscale, upscale : 2 * upscale] == 255).all()


def test_ensemble_uses_forest_model_only_in_forest():
    members = {"scattered": make_architecture("subpixel"), "forest": make_architecture("forest-s")}
    ensemble = build_network(
        EnsembleArchitecture(upscale=3, **members, scattered_threshold=-1, forest_threshold=2), 4
    )
    scattered, forest = torch.full((2, 1, 1, 150, 300), -3.0)
    scattered[..., 30:36, 240:246] = -0.5  # an isolated tree
    forest[..., :, :120] = 2.5  # a forest stand
    forest[..., 90:102, 240:252] = 2.5  # a small isolated detection
    forest[..., :, 150:210] = 1.5  # below the forest model's own threshold
    ensemble.scattered.forward, ensemble.forest.forward = lambda _: scattered, lambda _: forest
    expected = torch.zeros(150, 300, dtype=torch.bool)
    expected[:, :120] = expected[30:36, 240:246] = True
    interior = np.s_[15:-15, 15:-15]
    assert torch.equal((ensemble(None)[0, 0] > -1)[interior], expected[interior])


def test_pack_ensemble_requires_compatible_single_models():
    scattered = dump_model(*make_model("subpixel", training_data="Fields."))
    packed, card = pack_ensemble(
        scattered, dump_model(*make_model("forest", training_data="Woods."))
    )
    assert card.training_data == "Fields. The forest model: Woods."
    with pytest.raises(InputError, match="two single"):
        pack_ensemble(packed, scattered)
    with pytest.raises(InputError, match="different imagery"):
        pack_ensemble(scattered, dump_model(*make_model("forest", 10)))

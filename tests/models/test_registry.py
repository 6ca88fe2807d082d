import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from treecensus.models.architectures import UNetArchitecture
from treecensus.models.card import METADATA_KEY, ModelCard, read_card
from treecensus.models.ensemble import pack_ensemble
from treecensus.models.registry import ARCHITECTURES, ArchitectureEntry, register_architecture
from treecensus.products.dead_trees.training.config import CrownTrainingConfig
from treecensus.products.registry import PRODUCTS


def read_bundled_model(product):
    return PRODUCTS[product].bundled_model.read_bytes()


@pytest.mark.parametrize("product", ["dead-trees", "tree-cover"])
def test_bundled_architecture_serializes_as_stored(product):
    content = read_bundled_model(product)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    stored = json.loads(header["__metadata__"][METADATA_KEY])["architecture"]
    serialized = json.loads(read_card(content, product).model_dump_json())["architecture"]
    assert list(serialized.items()) == list(stored.items())


def test_ensemble_serializes_with_the_keys_of_format_1():
    content, card = pack_ensemble(*[read_bundled_model("tree-cover")] * 2)
    assert read_card(content, "ensemble") == card
    keys = ["upscale", "scattered", "forest", "scattered_threshold", "forest_threshold"]
    assert list(card.model_dump()["architecture"]) == keys


def test_card_with_unregistered_design_is_rejected():
    fields = read_card(read_bundled_model("dead-trees"), "bundled").model_dump()
    fields["architecture"]["design"] = "transformer"
    with pytest.raises(ValidationError, match="unknown design 'transformer'; expected one of unet"):
        ModelCard.model_validate(fields)


def test_duplicate_architecture_name_is_rejected():
    with pytest.raises(ValueError, match="'unet' is already registered"):
        register_architecture("unet", UNetArchitecture, ARCHITECTURES["unet"].builder)


def test_registered_preset_is_accepted_by_config_and_listed_in_help(cli, monkeypatch):
    class DilatedArchitecture(UNetArchitecture):
        dilation: int = 2

    preset = DilatedArchitecture(design="dilated", encoder="resnet18", depth=2, decoder_widths=(8,))
    entry = ArchitectureEntry(DilatedArchitecture, ARCHITECTURES["unet"].builder, {"wide": preset})
    monkeypatch.setitem(ARCHITECTURES, "dilated", entry)
    settings = {"imagery": "a.tif", "labels": "a.gpkg", "out": "a.safetensors"}
    serialized = CrownTrainingConfig(network="wide", **settings).model_dump()["network"]
    assert CrownTrainingConfig(network=serialized, **settings).network == preset
    with pytest.raises(ValidationError, match="'subpixel'; expected one of unet, dilated"):
        CrownTrainingConfig(network={"design": "subpixel"}, **settings)
    exit_code, output = cli("train", "--help")
    assert (exit_code, "wide." in output, "forest-s" in output) == (0, True, True)


def test_reading_a_card_does_not_import_torch():
    script = (
        "import sys; from treecensus.models.card import read_card;"
        "read_card(sys.stdin.buffer.read(), 'stdin'); assert 'torch' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", script], input=read_bundled_model("tree-cover"), check=True
    )

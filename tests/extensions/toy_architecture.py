"""A regression network with a float output. Importing this module registers it."""

import math

from treecensus.models.architectures import BaseArchitecture
from treecensus.models.card import ModelCard
from treecensus.models.registry import build_network, register_architecture


class ToyArchitecture(BaseArchitecture):
    outputs = 1
    dtype = "float32"
    nodata = math.nan
    tasks = ("regression",)

    kernel_size: int = 3


def build_toy_network(architecture, band_count, pretrained):
    # Imported here, so that reading a model card does not import torch.
    from torch import nn

    from treecensus.models.network import SegmentationNetwork
    from treecensus.models.normalization import FixedScaling

    class ToyNetwork(SegmentationNetwork):
        def __init__(self):
            super().__init__()
            self.scaling = FixedScaling(band_count)
            self.head = nn.Conv2d(band_count, 1, architecture.kernel_size, padding="same")

        def compute_logits(self, scaled):
            return self.head(scaled)

    return ToyNetwork()


register_architecture("toy", ToyArchitecture, build_toy_network)


def write_toy_model(path, product, bands=("red", "green", "blue", "nir"), pixel_m=0.6):
    """Write a model for `product` that predicts the 3 x 3 mean of the scaled bands."""
    from treecensus.models.serialization import dump_model

    architecture = ToyArchitecture(design="toy")
    network = build_network(architecture, len(bands))
    network.head.weight.data.fill_(1 / network.head.weight.numel())
    network.head.bias.data.zero_()
    card = ModelCard(
        name="toy",
        product=product,
        architecture=architecture,
        bands=bands,
        pixel_m=pixel_m,
        margin_px=1,
        created="2026-01-01",
    )
    path.write_bytes(dump_model(card, network))
    return path

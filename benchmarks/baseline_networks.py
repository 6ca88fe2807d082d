"""Network helpers for the baseline commands."""

from importlib.resources import files

import torch

from treecensus.models.devices import select_precision
from treecensus.models.fusion import fold_batch_norm
from treecensus.models.network import SegmentationNetwork
from treecensus.models.serialization import load_model
from treecensus.runtime import configure_allocator


def load_dead_trees_network() -> SegmentationNetwork:
    """Load the bundled network without importing the pipeline, which would slow a baseline."""
    file = files("treecensus") / "products/dead_trees/model.safetensors"
    return load_model(file.read_bytes(), "bundled")[1]


def optimize_network(network: SegmentationNetwork) -> SegmentationNetwork:
    """Apply treecensus's settings: half precision, channels-last, fused norms, allocator tuning."""
    configure_allocator()
    dtype = select_precision("auto", torch.device("cpu"))
    return fold_batch_norm(network).to(dtype, memory_format=torch.channels_last)


def compute_logits(network: SegmentationNetwork, batch: torch.Tensor) -> torch.Tensor:
    """Return the logits of a normalized `batch`, cast to the dtype and layout of `network`."""
    weight = network.head.weight
    if weight.dtype != torch.float32:
        batch = batch.to(weight.dtype, memory_format=torch.channels_last)
    return network.compute_logits(batch)

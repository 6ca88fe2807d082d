"""Model serialization with safetensors, which unlike pickle cannot execute code."""

import safetensors.torch

from treecensus.errors import InputError
from treecensus.models.card import METADATA_KEY, ModelCard, read_card
from treecensus.models.network import SegmentationNetwork
from treecensus.models.registry import build_network


def dump_model(card: ModelCard, network: SegmentationNetwork) -> bytes:
    """Serialize kernels in half precision, and batch norm statistics in full precision."""
    tensors = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
    }
    return safetensors.torch.save(tensors, {METADATA_KEY: card.model_dump_json()})


def load_model(content: bytes, source: str) -> tuple[ModelCard, SegmentationNetwork]:
    card = read_card(content, source)
    try:
        network = build_network(card.architecture, len(card.bands))
        network.load_state_dict(safetensors.torch.load(content))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"The weights in {source} do not match its model card: {error}") from None
    return card, network.eval()

"""Packing of a non-forest and a forest model into one file, without torch."""

import math

import safetensors.numpy

from treecensus.errors import InputError
from treecensus.models.architectures import FOREST_KERNEL_M, CoverArchitecture, EnsembleArchitecture
from treecensus.models.card import METADATA_KEY, ModelCard, read_card


def pack_ensemble(scattered: bytes, forest: bytes) -> tuple[bytes, ModelCard]:
    """Return the ensemble's file content and card. Each member keeps its own threshold."""
    scattered_card = read_card(scattered, "the model")
    forest_card = read_card(forest, "the forest model")
    first, second = scattered_card.architecture, forest_card.architecture
    if not (isinstance(first, CoverArchitecture) and isinstance(second, CoverArchitecture)):
        raise InputError("An ensemble requires two single tree-cover models.")
    cards = scattered_card, forest_card
    if len({(card.bands, card.pixel_m, card.values) for card in cards}) > 1:
        requirements = (
            f"{card.name} expects {', '.join(card.bands)} at {card.pixel_m:g} m, as {card.values}"
            for card in cards
        )
        raise InputError(f"The two models require different imagery: {'; '.join(requirements)}.")
    architecture = EnsembleArchitecture(
        upscale=first.upscale,
        scattered=first,
        forest=second,
        scattered_threshold=_to_logit(scattered_card.min_confidence),
        forest_threshold=_to_logit(forest_card.min_confidence),
    )
    forest_margin_px = forest_card.margin_px + FOREST_KERNEL_M // architecture.upscale // 2
    margin_px = max(scattered_card.margin_px, forest_margin_px)
    updates = {
        "name": f"{scattered_card.name} with {forest_card.name}",
        "architecture": architecture,
        "margin_px": math.ceil(margin_px / architecture.stride_px) * architecture.stride_px,
        "training_data": (
            f"{scattered_card.training_data} The forest model: {forest_card.training_data}"
        ),
        "limits": " ".join(dict.fromkeys((scattered_card.limits, forest_card.limits))).strip(),
        "training": {},
        "scores": {},
    }
    card = scattered_card.model_copy(update=updates)
    tensors = {
        f"{member}.{name}": values
        for member, content in (("scattered", scattered), ("forest", forest))
        for name, values in safetensors.numpy.load(content).items()
    }
    return safetensors.numpy.save(tensors, {METADATA_KEY: card.model_dump_json()}), card


def _to_logit(probability: float) -> float:
    probability = min(max(probability, 0.01), 0.99)
    return math.log(probability / (1 - probability))

"""The architecture registry. Builders import their networks lazily, so that it needs no torch."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel

from treecensus.models.architectures import (
    BaseArchitecture,
    CoverArchitecture,
    CoverDesign,
    EnsembleArchitecture,
    UNetArchitecture,
)

if TYPE_CHECKING:
    from treecensus.models.network import SegmentationNetwork


class ArchitectureEntry(NamedTuple):
    config_class: type[BaseArchitecture]
    builder: Callable[[Any, int, bool], SegmentationNetwork]
    presets: Mapping[str, BaseModel]


ARCHITECTURES: dict[str, ArchitectureEntry] = {}


def register_architecture[A: BaseArchitecture](
    name: str,
    config_class: type[A],
    builder: Callable[[A, int, bool], SegmentationNetwork],
    presets: Mapping[str, BaseModel] | None = None,
) -> None:
    """Register the architecture whose configs have `design=name`.

    `builder(architecture, band_count, pretrained)` returns a new network. `presets` are the named
    configs that the `network` setting of a training accepts.
    """
    if name in ARCHITECTURES:
        raise ValueError(f"The architecture {name!r} is already registered.")
    ARCHITECTURES[name] = ArchitectureEntry(config_class, builder, presets or {})


def parse_architecture(value: Any) -> Any:
    """Validate a card's `architecture` mapping with the config class of its `design`."""
    if not isinstance(value, dict):
        return value
    # The UNet and the ensemble do not serialize their `design`.
    design = str(value.get("design", "ensemble" if "scattered" in value else "unet"))
    if design not in ARCHITECTURES:
        raise ValueError(f"unknown design {design!r}; expected one of {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[design].config_class.model_validate(value)


def build_network(
    architecture: BaseArchitecture, band_count: int, *, pretrained: bool = False
) -> SegmentationNetwork:
    return ARCHITECTURES[architecture.design].builder(architecture, band_count, pretrained)


def get_presets[C: BaseModel](config_class: type[C]) -> dict[str, C]:
    """Return the registered presets that are instances of `config_class`, by name."""
    return {
        name: preset
        for entry in ARCHITECTURES.values()
        for name, preset in entry.presets.items()
        if isinstance(preset, config_class)
    }


def describe_presets() -> str:
    """List the names of the registered presets, in one sentence per target."""
    presets_by_target = defaultdict[str, list[str]](list)
    for entry in ARCHITECTURES.values():
        for name in entry.presets:
            presets_by_target[entry.config_class.target].append(name)
    return " ".join(
        f"For {target}: {', '.join(names)}." for target, names in presets_by_target.items()
    )


def _build_unet(
    architecture: UNetArchitecture, band_count: int, pretrained: bool
) -> SegmentationNetwork:
    from treecensus.models.unet import UNet

    return UNet(architecture, band_count, pretrained=pretrained)


def _build_subpixel_unet(architecture: CoverArchitecture, *_: object) -> SegmentationNetwork:
    from treecensus.models.subpixel_unet import SubpixelUNet

    return SubpixelUNet(architecture)


def _build_attention_unet(architecture: CoverArchitecture, *_: object) -> SegmentationNetwork:
    from treecensus.models.attention_unet import AttentionUNet

    return AttentionUNet(architecture)


def _build_ensemble(
    architecture: EnsembleArchitecture, band_count: int, _: bool
) -> SegmentationNetwork:
    from treecensus.models.cover_network import CoverEnsemble

    members = architecture.scattered, architecture.forest
    return CoverEnsemble(architecture, *(build_network(member, band_count) for member in members))


def _build_efficient_unet(encoder: str) -> UNetArchitecture:
    return UNetArchitecture(
        encoder=encoder,
        depth=5,
        decoder_widths=(256, 128, 64, 32, 16),
        scaling="fixed",
        skips="concat",
    )


UNET_PRESETS = {
    "resnet-s": UNetArchitecture(encoder="resnet18.a1_in1k", depth=3, decoder_widths=(64, 32)),
    "resnet-m": UNetArchitecture(encoder="resnet18.a1_in1k", depth=4, decoder_widths=(96, 64, 32)),
    "efficientunet-b0": _build_efficient_unet("efficientnet_b0.ra_in1k"),
    "efficientunet-v2s": _build_efficient_unet("tf_efficientnetv2_s.in21k_ft_in1k"),
}
_PAPER_WIDTHS = (64, 128, 256, 512, 1024)
_SUBPIXEL_WIDTHS = (32, 48, 64, 96)
_SUBPIXEL_PRESETS = {
    "subpixel": CoverDesign(design="subpixel", widths=_SUBPIXEL_WIDTHS),
    "forest-s": CoverDesign(design="subpixel", widths=_SUBPIXEL_WIDTHS, is_coarse=True),
}
_ATTENTION_PRESETS = {
    "attention-unet": CoverDesign(design="attention", widths=_PAPER_WIDTHS),
    "attention-unet-half": CoverDesign(design="attention", widths=(32, 64, 128, 256, 512)),
    "forest": CoverDesign(design="attention", widths=_PAPER_WIDTHS, is_coarse=True),
}

register_architecture("unet", UNetArchitecture, _build_unet, UNET_PRESETS)
register_architecture("subpixel", CoverArchitecture, _build_subpixel_unet, _SUBPIXEL_PRESETS)
register_architecture("attention", CoverArchitecture, _build_attention_unet, _ATTENTION_PRESETS)
register_architecture("ensemble", EnsembleArchitecture, _build_ensemble)

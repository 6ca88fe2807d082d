"""The crown UNet with an ordinal head, and the layers that it shares with other networks."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from treecensus.models.architectures import UNetArchitecture
from treecensus.models.network import SegmentationNetwork, upsample_bilinear
from treecensus.models.normalization import FixedScaling, LocalWhitening

# A lower confidence is stored as 0, so that most of the raster compresses well.
_MIN_CONFIDENCE_PCT = 5


class ConvUnit(nn.Sequential):
    """A convolution with batch norm and ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        )


class ResidualBlock(nn.Module):
    """ResNet basic block. Attribute names match timm's, so that its weights load."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.act1: nn.Module = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 1, stride, bias=False),
                nn.BatchNorm2d(out_channels),
            )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x)))))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """The first stages of ResNet-18, reimplemented because importing timm slows startup."""

    def __init__(self, band_count: int, depth: int) -> None:
        super().__init__()
        self.channels = [64, 64, 128, 256, 512][:depth]
        self.conv1 = nn.Conv2d(band_count, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.act1: nn.Module = nn.ReLU(inplace=True)
        self.pool = nn.MaxPool2d(3, 2, 1)
        for index, (in_channels, out_channels) in enumerate(pairwise(self.channels), start=1):
            first_block = ResidualBlock(in_channels, out_channels, stride=1 if index == 1 else 2)
            stage = nn.Sequential(first_block, ResidualBlock(out_channels, out_channels))
            self.add_module(f"layer{index}", stage)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [self.act1(self.bn1(self.conv1(x)))]
        x = self.pool(features[0])
        for index in range(1, len(self.channels)):
            x = self.get_submodule(f"layer{index}")(x)
            features.append(x)
        return features


class ConcatStage(nn.Module):
    """Standard UNet decoder stage: upsample, concatenate the skip, convolve twice."""

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            ConvUnit(in_channels + skip_channels, out_channels),
            ConvUnit(out_channels, out_channels),
        )

    def forward(self, x: Tensor, skip: Tensor | None) -> Tensor:
        x = nn.functional.interpolate(x, scale_factor=2)
        output: Tensor = self.mix(x if skip is None else torch.cat([x, skip], dim=1))
        return output


class SumStage(nn.Module):
    """Cheaper decoder stage: project both inputs with 1 x 1 convolutions, add, convolve once."""

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.coarse = ConvUnit(in_channels, out_channels, kernel_size=1)
        self.skip = ConvUnit(skip_channels, out_channels, kernel_size=1)
        self.mix = ConvUnit(out_channels, out_channels)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = nn.functional.interpolate(self.coarse(x), scale_factor=2)
        output: Tensor = self.mix(x.add_(self.skip(skip)))
        return output


class UNet(SegmentationNetwork):
    """Maps uint8 imagery to one logit per energy level and pixel.

    Logit k predicts that the level is at least k + 1. If the decoder ends below the input
    resolution, the logits are interpolated, because a sub-pixel head causes artefacts that split
    crowns.
    """

    def __init__(
        self, architecture: UNetArchitecture, band_count: int, *, pretrained: bool = False
    ) -> None:
        super().__init__()
        scaling_class = LocalWhitening if architecture.scaling == "local" else FixedScaling
        self.scaling = scaling_class(band_count)
        self.encoder, channels = _build_encoder(architecture, self.scaling.channels, pretrained)
        if pretrained:
            _adapt_stem(self.encoder, band_count)
        stage_class = ConcatStage if architecture.skips == "concat" else SumStage
        skips = [*channels[-2::-1], 0]
        widths = pairwise([channels[-1], *architecture.decoder_widths])
        self.decoder = nn.ModuleList(
            stage_class(in_channels, skip, out_channels)
            for (in_channels, out_channels), skip in zip(widths, skips, strict=False)
        )
        self.zoom = 2 ** (architecture.depth - len(architecture.decoder_widths))
        self.head = nn.Conv2d(architecture.decoder_widths[-1], architecture.levels, 1)
        # Initialize the bias to the low prior probability of a crown, to speed up early training.
        assert self.head.bias is not None
        nn.init.constant_(self.head.bias, -4.0)

    @staticmethod
    def decode(logits: Tensor) -> Tensor:
        """Return the level (count of leading positive logits) and the first logit's confidence."""
        is_active = logits[0] > 0
        confidence = logits[0].sigmoid().mul_(100).round_().to(torch.uint8)
        level = is_active.to(torch.uint8)
        for level_logits in logits[1:]:
            is_active &= level_logits > 0
            level += is_active
        return torch.stack([level, torch.threshold_(confidence, _MIN_CONFIDENCE_PCT - 1, 0)])

    def compute_logits(self, scaled: Tensor) -> Tensor:
        *skips, x = self.encoder(scaled)
        for stage in self.decoder:
            x = stage(x, skips.pop() if skips else None)
        return upsample_bilinear(self.head(x).float().contiguous(), self.zoom)


def _build_encoder(
    architecture: UNetArchitecture, band_count: int, pretrained: bool
) -> tuple[nn.Module, list[int]]:
    if architecture.encoder.partition(".")[0] != "resnet18":
        encoder = _build_timm_encoder(architecture, band_count, pretrained)
        return encoder, encoder.feature_info.channels()  # type: ignore[operator, union-attr]
    resnet = ResNet18(band_count, architecture.depth)
    if pretrained:
        timm_encoder = _build_timm_encoder(architecture, band_count, pretrained)
        resnet.load_state_dict(timm_encoder.state_dict())
    return resnet, resnet.channels


def _adapt_stem(encoder: nn.Module, band_count: int) -> None:
    """Keep timm's repeated RGB filters for the bands; give other channels weak grey filters."""
    stem = next(module for module in encoder.modules() if isinstance(module, nn.Conv2d))
    weights = stem.weight.data.mul_(stem.in_channels / band_count)
    for channel in range(band_count, stem.in_channels):
        weights[:, channel] = 0.3 * weights[torch.randperm(len(weights)), :3].mean(dim=1)


def _build_timm_encoder(
    architecture: UNetArchitecture, band_count: int, pretrained: bool
) -> nn.Module:
    import timm

    return timm.create_model(
        architecture.encoder,
        pretrained=pretrained,
        in_chans=band_count,
        features_only=True,
        out_indices=tuple(range(architecture.depth)),
    )

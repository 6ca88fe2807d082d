"""A UNet with attention gates on its skip connections."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from treecensus.models.architectures import CoverArchitecture
from treecensus.models.cover_network import CoverNetwork
from treecensus.models.network import upsample_bilinear
from treecensus.models.normalization import StandardScaling
from treecensus.models.unet import ConvUnit


class GatedStage(nn.Module):
    """Decoder stage with an additive attention gate on its skip (Oktay et al. 2018)."""

    def __init__(self, coarse_channels: int, fine_channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(coarse_channels, coarse_channels // 4, 1)
        self.key = nn.Conv2d(fine_channels, coarse_channels // 4, 1)
        self.gate = nn.Conv2d(coarse_channels // 4, 1, 1)
        self.mix = _build_double_conv(coarse_channels + fine_channels, fine_channels)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = interpolate(x, scale_factor=2)
        attention = self.gate((self.query(x) + self.key(skip)).relu_()).sigmoid()
        output: Tensor = self.mix(torch.cat([x, skip * attention], dim=1))
        return output


class AttentionUNet(CoverNetwork):
    """The network of Reiner et al. 2023; all but the forest variant upsample the input to 1 m.

    It normalizes with training-set statistics, whereas the original uses per-patch statistics.
    """

    def __init__(self, architecture: CoverArchitecture) -> None:
        super().__init__()
        self._shape = architecture
        self.scaling = StandardScaling(architecture.means, architecture.deviations)
        widths = (self.scaling.channels, *architecture.widths)
        self.encoder = nn.ModuleList(_build_double_conv(*pair) for pair in pairwise(widths))
        self.decoder = nn.ModuleList(
            GatedStage(*pair) for pair in pairwise(architecture.widths[::-1])
        )
        self.head = nn.Conv2d(architecture.widths[0], 1, 1)

    def compute_logits(self, scaled: Tensor) -> Tensor:
        x, skips = upsample_bilinear(scaled, self._shape.subpixel_factor), list[Tensor]()
        for stage in self.encoder:
            skips.append(x := stage(max_pool2d(x, 2) if skips else x))
        for stage, skip in zip(self.decoder, skips[-2::-1], strict=True):
            x = stage(x, skip)
        logits = self.head(x).float()
        return upsample_bilinear(logits, self._shape.upscale // self._shape.subpixel_factor)


def _build_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(ConvUnit(in_channels, out_channels), ConvUnit(out_channels, out_channels))

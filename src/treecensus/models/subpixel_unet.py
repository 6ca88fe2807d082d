"""A residual UNet with a sub-pixel convolution head."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from treecensus.models.architectures import CoverArchitecture
from treecensus.models.cover_network import CoverNetwork
from treecensus.models.network import upsample_bilinear
from treecensus.models.normalization import StandardScaling
from treecensus.models.unet import ConvUnit, ResidualBlock, SumStage


class SubpixelUNet(CoverNetwork):
    """UNet at the imagery's resolution, with a sub-pixel head for one logit per square metre."""

    def __init__(self, architecture: CoverArchitecture) -> None:
        super().__init__()
        self._shape, widths = architecture, architecture.widths
        self.scaling = StandardScaling(architecture.means, architecture.deviations)
        stem = nn.Sequential(
            ConvUnit(self.scaling.channels, widths[0]), ResidualBlock(widths[0], widths[0])
        )
        self.encoder = nn.ModuleList(
            [stem, *(ResidualBlock(*pair, stride=2) for pair in pairwise(widths))]
        )
        self.decoder = nn.ModuleList(
            SumStage(coarse_channels, fine_channels, fine_channels)
            for coarse_channels, fine_channels in pairwise(widths[::-1])
        )
        self.head = nn.Conv2d(widths[0], architecture.subpixel_factor**2, 3, padding=1)
        # Initialize all sub-pixel channels identically, to avoid checkerboard artefacts.
        for parameter in self.head.parameters():
            parameter.data[1:] = parameter.data[0]

    def compute_logits(self, scaled: Tensor) -> Tensor:
        x, skips = scaled, []
        for stage in self.encoder:
            skips.append(x := stage(x))
        for stage, skip in zip(self.decoder, skips[-2::-1], strict=True):
            x = stage(x, skip)
        logits = pixel_shuffle(self.head(x), self._shape.subpixel_factor).float()
        return upsample_bilinear(logits, self._shape.upscale // self._shape.subpixel_factor)

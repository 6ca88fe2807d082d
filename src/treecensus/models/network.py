"""The base class of all networks."""

import torch
from torch import Tensor, nn

from treecensus.models.normalization import FixedScaling, LocalWhitening, StandardScaling


class SegmentationNetwork(nn.Module):
    """Base class that maps uint8 imagery, with 0 for unobserved, to logits."""

    scaling: FixedScaling | LocalWhitening | StandardScaling
    head: nn.Conv2d

    def forward(self, image: Tensor, trim: bool = False) -> Tensor:
        """Return logits; with `trim`, cropped by the architecture's `context_px` on every side."""
        scaled = self.scaling(image, trim).to(self.head.weight.dtype)
        return self.compute_logits(scaled.contiguous(memory_format=torch.channels_last))

    def compute_logits(self, scaled: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def decode(logits: Tensor) -> Tensor:
        """Convert the logits of one image to the architecture's output bands."""
        return logits


def upsample_bilinear(values: Tensor, factor: int) -> Tensor:
    if factor == 1:
        return values
    upsampled: Tensor = nn.functional.interpolate(values, scale_factor=factor, mode="bilinear")
    return upsampled

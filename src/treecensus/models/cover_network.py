"""Tree-cover networks, which map uint8 imagery to one logit per square metre."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from treecensus.models.architectures import FOREST_KERNEL_M, EnsembleArchitecture
from treecensus.models.network import SegmentationNetwork


class CoverNetwork(SegmentationNetwork):
    @staticmethod
    def decode(logits: Tensor) -> Tensor:
        """Return the tree-cover probability as an integer percentage, rounded down."""
        return logits.sigmoid().mul_(100).to(torch.uint8)


class CoverEnsemble(CoverNetwork):
    """Union of the non-forest model's trees and, within forest, the forest model's.

    The paper states no combination rule. This one keeps every scattered tree, and prevents the
    coarse model from predicting any.
    """

    def __init__(
        self,
        architecture: EnsembleArchitecture,
        scattered: SegmentationNetwork,
        forest: SegmentationNetwork,
    ) -> None:
        super().__init__()
        self._shape = architecture
        self.scattered, self.forest = scattered, forest

    def forward(self, image: Tensor, trim: bool = False) -> Tensor:
        architecture = self._shape
        scattered = self.scattered(image)
        forest = self.forest(image) - architecture.forest_threshold
        forest_fraction = avg_pool2d((forest > 0).float(), architecture.upscale)
        radius = FOREST_KERNEL_M // architecture.upscale // 2
        is_forest = avg_pool2d(forest_fraction, 2 * radius + 1, 1, radius) >= 0.5
        is_forest = interpolate(is_forest.to(torch.uint8), scale_factor=architecture.upscale).bool()
        combined_logits = torch.maximum(scattered, forest + architecture.scattered_threshold)
        return torch.where(is_forest, combined_logits, scattered)

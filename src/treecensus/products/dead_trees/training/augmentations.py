"""Augmentation of crown patches."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from treecensus.training.augmentations import RandomTransform


class CrownAugmenter(RandomTransform):
    """Augments one patch at a time. Images are float (band, row, column) in [0, 1]."""

    def __init__(
        self,
        generator: torch.Generator,
        size_px: int,
        brown_share: float = 0,
        bleached_share: float = 0,
    ) -> None:
        super().__init__(generator, size_px)
        self.brown_share = brown_share
        self.bleached_share = bleached_share

    def __call__(
        self, image: Tensor, distance_px: Tensor, label_mask: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the augmented `image`, `distance_px` and `label_mask`."""
        stack, zoom = self.apply_geometric(torch.cat([image, distance_px[None], label_mask[None]]))
        image, distance_px, label_mask = stack[:-2], stack[-2] * zoom, stack[-1]
        observed_mask = image.amax(dim=0) > 0
        if self.draw_bool(0.1):
            observed_mask &= self._draw_half_plane()
        if self.draw_bool(self.brown_share):
            image = self._tint_crowns(image, distance_px)
        if self.draw_bool(self.bleached_share):
            image = self._brighten_crowns(image, distance_px)
        return self._jitter_colours(image) * observed_mask, distance_px * observed_mask, label_mask

    def _draw_half_plane(self) -> Tensor:
        """Return a random mask that simulates a scene edge, which must not produce crowns."""
        angle = self.draw_float(0, 2 * math.pi) if self.draw_bool(0.3) else 0.0
        axis = torch.linspace(-1, 1, self.size_px)
        plane = axis * math.cos(angle) + axis[:, None] * math.sin(angle) < self.draw_float(0.3, 1)
        return plane.rot90(int(self.draw_float(0, 4)))

    def _tint_crowns(self, image: Tensor, distance_px: Tensor) -> Tensor:
        """Tint crowns to simulate the red-needle stage, which labels often lack."""
        tint = torch.ones(len(image), 1, 1)
        tint[:3] = torch.tensor([1.25, 0.9, 0.62])[:, None, None] * self.draw_uniform(0.92, 1.08, 3)
        return image.lerp(image * tint, _compute_soft_mask(distance_px) * self.draw_float(0.4, 1))

    def _brighten_crowns(self, image: Tensor, distance_px: Tensor) -> Tensor:
        """Make crowns much brighter than the canopy, like snags in raw imagery.

        Contrast-stretched imagery clips them, so the model would otherwise classify them as roofs.
        """
        brightness = image[:3].mean(dim=0)
        highlight = brightness * _compute_soft_mask(distance_px) * self.draw_float(0.3, 1)
        tint = self.draw_uniform(0.85, 1.15, len(image))
        tint[3:] *= self.draw_float(0, 0.7)
        canopy_gain = self.draw_float(0.3, 0.6)
        return (image * canopy_gain + highlight * tint * (1 - canopy_gain)).clamp(max=1)

    def _jitter_colours(self, image: Tensor) -> Tensor:
        """Jitter colours across the range from raw, low-contrast NAIP to a full stretch.

        All patches get the same distribution of changes, so that a source's appearance (raw control
        patches, stretched forest) does not predict the label.
        """
        band_count = len(image)
        if self.draw_bool(0.5):
            gamma = self.draw_uniform(-0.3, 0.3) + self.draw_uniform(-0.1, 0.1, band_count)
            image = image.clamp(1e-4, 1) ** gamma.exp()
        if self.draw_bool(0.25):
            blurred = avg_pool2d(image, 3, 1, 1, count_include_pad=False)
            image = image.lerp(blurred, self.draw_float(-0.5, 0.7))
        if self.draw_bool(0.5):
            gain = self.draw_uniform(0.33, 0.9) * self.draw_uniform(0.75, 1.25, band_count)
            gain = gain.clamp(max=1)
            offset = self.draw_uniform(0.1, 0.6) + self.draw_uniform(-0.1, 0.1, band_count)
            offset[3:] += self.draw_uniform(0, 0.4)  # vegetation is bright in raw near infrared
            image = image * gain + (1 - gain) * offset
        if self.draw_bool(0.2):
            noise = torch.randn(image.shape, generator=self.generator)
            image = image + noise * self.draw_float(0, 0.008)
        return image.clamp(0, 1)


def _compute_soft_mask(distance_px: Tensor) -> Tensor:
    return avg_pool2d(distance_px[None] / 2, 3, 1, 1).clamp(max=1)

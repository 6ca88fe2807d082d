"""Random geometric augmentation of training patches."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

# Patches are cropped this much larger than their final size, so rotation leaves no empty corners.
CROP_FACTOR = 1.7


def create_generators(seed: int, step: int) -> tuple[np.random.Generator, torch.Generator]:
    """Return the NumPy and torch generators of the batch at `step`."""
    rng = np.random.default_rng([seed, step])
    return rng, torch.Generator().manual_seed(int(rng.integers(2**62)))


class RandomTransform:
    """Seeded random draws, and geometric transforms to a patch of `size_px`."""

    def __init__(self, generator: torch.Generator, size_px: int) -> None:
        self.generator = generator
        self.size_px = size_px

    def draw_uniform(self, low: float, high: float, count: int = 1) -> Tensor:
        return torch.rand(count, 1, 1, generator=self.generator) * (high - low) + low

    def draw_float(self, low: float, high: float) -> float:
        return float(self.draw_uniform(low, high))

    def draw_bool(self, probability: float) -> bool:
        return self.draw_float(0, 1) < probability

    def apply_geometric(
        self, stack: Tensor, keep_orientation: bool = False
    ) -> tuple[Tensor, float]:
        """Flip `stack` randomly and, with p=0.5, warp it like an off-nadir view; return the zoom.

        With `keep_orientation`, skip flips and limit the rotation, to preserve the shadow
        direction.
        """
        zoom = 1.0
        if self.draw_bool(0.5):
            angle, zoom = self.draw_float(0, 2 * math.pi), math.exp(self.draw_float(-0.25, 0.25))
            angle = (angle - math.pi) / 9 if keep_orientation else angle
            stretch, shear = math.exp(self.draw_float(-0.12, 0.12)), self.draw_float(-0.15, 0.15)
            cos, sin = math.cos(angle), math.sin(angle)
            rotation = torch.tensor([[cos, -sin], [sin, cos]])
            matrix = rotation @ torch.tensor([[stretch, shear, 0], [0, 1 / stretch, 0]])
            matrix *= self.size_px / stack.shape[-1] / zoom
            grid = affine_grid(matrix[None], [1, 1, self.size_px, self.size_px], False)
            stack = grid_sample(stack[None].float(), grid, align_corners=False)[0]
        else:
            start = (stack.shape[-1] - self.size_px) // 2
            stack = stack[:, start : start + self.size_px, start : start + self.size_px]
        if keep_orientation:
            return stack, zoom
        stack = stack.flip([axis for axis in (1, 2) if self.draw_bool(0.5)])
        return stack.transpose(1, 2) if self.draw_bool(0.5) else stack, zoom
